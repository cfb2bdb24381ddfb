//! Branches that are prepared and not finished.

use std::time::Duration;

use evenkeel_store::{Error, Result};
use futures_util::future::join_all;

use super::{Readiness, Resource};
use crate::{Coordinator, Mode, Op, journal::Change, machine::Event, record::Record};

/// A prepared transaction on a participating database.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct InDoubt {
    /// Its name there.
    pub xid: String,
    /// How long it has been so, if that is known. MySQL does not say, so there it is known only of our own.
    pub age: Option<Duration>,
    /// Whether it was prepared for this coordinator's log. Others are never touched.
    pub is_ours: bool,
    /// Whether the log knows its transaction. If it is ours and the log does not, a person must decide.
    pub is_logged: bool,
}

impl Coordinator {
    /// The names of its databases.
    pub fn databases(&self) -> impl Iterator<Item = &str> {
        self.participants.databases.keys().map(String::as_str)
    }

    /// Whether one of its databases can take part now.
    pub async fn readiness(&self, database: &str) -> Result<Readiness> {
        self.participants.database(database)?.readiness().await
    }

    /// The prepared transactions on one of its databases.
    pub async fn in_doubt(&self, database: &str) -> Result<Vec<InDoubt>> {
        let mut found = Vec::new();
        for (xid, age) in self.participants.database(database)?.prepared().await? {
            let (is_ours, record) = (self.owner(&xid).await?.is_some(), self.logged(&xid).await?);
            let age = age.or(record.as_ref().map(Record::age));
            found.push(InDoubt { xid, age, is_ours, is_logged: record.is_some() });
        }
        Ok(found)
    }

    /// Finishes our branches on its databases whose timeout has passed, as the log says, and counts them. Where the log
    /// has no decision, it first writes "abort" there. [`serve`](Self::serve) does this every few seconds.
    ///
    /// It needs only the branch's own database and the log. So a participant can free its locks while the coordinator
    /// that began the transaction is gone.
    pub async fn recover(&self) -> Result<usize> {
        let each = self.participants.databases.values().map(|resource| self.recover_on(resource));
        join_all(each.collect::<Vec<_>>()).await.into_iter().sum()
    }

    async fn recover_on(&self, resource: &Resource) -> Result<usize> {
        let mut finished = Ok(0);
        for (xid, _) in resource.prepared().await? {
            let Some(record) = self.logged(&xid).await? else { continue };
            if record.plan.timeout.is_some_and(|timeout| record.age() < timeout) {
                continue;
            }
            let record = self.amend(record, Event::Expired, Change::handing_over).await?;
            if let Some(commit) = record.progress.phase.commits() {
                // One that cannot be finished holds up no other.
                let outcome = resource.finish(&xid, commit).await;
                finished = finished.and_then(|count| outcome.map(|()| count + 1));
            }
        }
        finished
    }

    /// A log that was restored from a backup may have lost a decision to commit, so a missing row proves nothing.
    async fn logged(&self, xid: &str) -> Result<Option<Record>> {
        let Some(id) = self.owner(xid).await? else { return Ok(None) };
        match self.load(id).await {
            Err(Error::Missing(_)) => Ok(None),
            record => Ok(Some(record?).filter(|record| record.plan.mode == Mode::Xa)),
        }
    }

    /// A branch that was never prepared would pass for one that was committed.
    pub(crate) async fn expect_prepared(&self, record: &Record) -> Result<()> {
        for (index, step) in record.plan.steps.iter().enumerate() {
            let (name, xid) = (&step.targets[&Op::Commit], self.xid(record.id(), index).await?);
            if !self.participants.database(name)?.has_prepared(&xid).await? {
                return Err(Error::Conflict(format!("the branch '{xid}' is not prepared on {name}")));
            }
        }
        Ok(())
    }
}
