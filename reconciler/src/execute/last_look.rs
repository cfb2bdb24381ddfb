//! The read that a compensation makes at the last moment: a call before it is sent, and SQL before it commits. A read
//! opens a connection, which costs far more than the compensation itself, so those that ask at the same time share one.

use std::{sync::Arc, time::Duration};

use evenkeel_compare::{Hand, Layout};
use evenkeel_store::{Batcher, Error, Result};
use futures_util::{FutureExt, future::try_join};

use crate::{Job, Stamp, case::Case, look::Subject, reread::reread, run::files};

/// Others wait for a shared read with their rows locked, and no rule's timeout ends it.
const SHARED_DEADLINE: Duration = Duration::from_secs(2);

/// For the cases of one run, since only their keys are distinct.
pub(super) struct LastLook {
    job: Arc<Job>,
    layout: Arc<Layout>,
    /// The files that the batch rests on, as its look found them.
    files: Vec<Stamp>,
    sides: [Arc<Batcher<Subject, Subject>>; 2],
}

impl LastLook {
    pub(super) fn new(job: &Job, layout: &Layout, files: &[Stamp]) -> Self {
        let (job, layout) = (Arc::new(job.clone()), Arc::new(layout.clone()));
        let sides = Hand::BOTH.map(|hand| {
            let (job, layout) = (job.clone(), layout.clone());
            Batcher::new(move |subjects| read_together(job.clone(), layout.clone(), hand, subjects).boxed())
        });
        Self { job, layout, files: files.to_vec(), sides }
    }

    /// Whether both sides are still as the case's evidence has them.
    pub(super) async fn confirms_both(&self, case: &Case) -> Result<bool> {
        let (left, right) =
            try_join(self.confirms(Hand::Left, case), self.confirms(Hand::Right, case)).await?;
        Ok(left
            && right
            && self.files.iter().all(|file| files::look_again(file).is_none_or(|now| now == *file)))
    }

    /// Whether a read that begins after this call finds the side as the case's evidence has it.
    pub(super) async fn confirms(&self, hand: Hand, case: &Case) -> Result<bool> {
        let mut subject = [Subject::of(case)?];
        match self.sides[hand as usize].ask(Subject::of(case)?).await {
            Ok(found) => subject[0] = found,
            // One key that cannot be looked up, or one frozen connection, must not fail the others.
            Err(_) => reread(&self.job, &self.layout, hand, &mut subject).await?,
        }
        Ok(subject[0].evidence.same_as(&case.discrepancy.evidence.get()?))
    }
}

async fn read_together(
    job: Arc<Job>,
    layout: Arc<Layout>,
    hand: Hand,
    mut subjects: Vec<Subject>,
) -> Result<Vec<Result<Subject>>> {
    let read = tokio::time::timeout(SHARED_DEADLINE, reread(&job, &layout, hand, &mut subjects));
    read.await.map_err(|late| Error::Later(late.to_string()))??;
    Ok(subjects.into_iter().map(Ok).collect())
}
