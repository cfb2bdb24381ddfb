//! The attempts of one batch, side by side.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use evenkeel_compare::Layout;
use evenkeel_store::{Dialect, Error, Item, Result};
use futures_util::{StreamExt, stream};

use super::{Checked, due, last_look::LastLook};
use crate::{Action, Job, Rule, case::Case, rule::Facts, run::Basis, worker::Worker};

/// The attempts that are under way at once.
const SIDE_BY_SIDE: usize = 8;
/// For how long a look counts as just made.
pub(super) const FRESH: Duration = Duration::from_secs(1);

/// How an attempt ended.
pub(super) enum Attempted {
    Done,
    /// It had no effect, since the evidence or the worker changed under it.
    Overtaken,
    /// It had no effect.
    Refused(Error),
    /// It may have had one.
    Unknown(Error),
}

/// A compensation that may go ahead.
pub(super) struct Task<'a> {
    pub rule: &'a Rule,
    /// With its idempotency key filled in.
    pub action: Action,
    pub place: String,
    pub key: String,
    /// Whether an earlier attempt may have taken effect.
    pub is_repeat: bool,
}

impl<'a> Task<'a> {
    /// For the compensation that is due in a case.
    pub(super) fn new(rule: &'a Rule, job: &Job, case: &Case, layout: &Layout) -> Result<Self> {
        let (key, is_repeat) =
            due(case).map(|it| (it.idempotency_key.clone(), it.unconfirmed)).unwrap_or_default();
        let (action, place) = rule.remedy.render(job, &Facts::new(&case.discrepancy, layout)?.keyed(&key))?;
        Ok(Self { rule, action, place, key, is_repeat })
    }

    /// How long after its batch's look it may begin without another.
    fn patience(&self, look_took: Duration) -> Duration {
        match self.action {
            // Another look at such slow sides would be just as old by its end.
            _ if look_took > FRESH => look_took,
            // SQL reads its own side again in any case.
            Action::Sql { .. } => FRESH,
            _ => Duration::ZERO,
        }
    }
}

impl Worker {
    /// Gives, by discrepancy, how its attempt ended, and whether an earlier one may have taken effect.
    pub(super) async fn attempt_all(
        &self,
        tasks: &[(&Item, &Case, &Task<'_>)],
        checked: &Checked,
    ) -> HashMap<i64, (Attempted, bool)> {
        let last_look =
            |(run, basis): (&i64, &Basis)| (*run, LastLook::new(&self.job, &basis.layout, &checked.files));
        let last_looks: HashMap<_, _> = checked.looked.bases.iter().map(last_look).collect();
        let mut attempts = Vec::new();
        for (item, case, task) in tasks {
            let stale_at = checked.ended + task.patience(checked.took);
            let attempt = self.attempt_one(item, case, task, &last_looks[&case.discrepancy.run], stale_at);
            attempts.push(async move { (case.discrepancy.id, (attempt.await, task.is_repeat)) });
        }
        let has_one_writer = |task: &Task<'_>| match task.action {
            Action::Sql { on, .. } => {
                self.targets[on as usize].iter().any(|it| it.dialect() == Dialect::Sqlite)
            }
            _ => false,
        };
        let width = if tasks.iter().any(|(_, _, task)| has_one_writer(task)) { 1 } else { SIDE_BY_SIDE };
        stream::iter(attempts).buffer_unordered(width).collect().await
    }

    async fn attempt_one(
        &self,
        item: &Item,
        case: &Case,
        task: &Task<'_>,
        last_look: &LastLook,
        stale_at: Instant,
    ) -> Attempted {
        // Its turn may come minutes after the look, behind slow attempts.
        if Instant::now() >= stale_at {
            match last_look.confirms_both(case).await {
                Ok(true) => {}
                Ok(false) => return Attempted::Overtaken,
                Err(error) => return Attempted::Refused(error),
            }
        }
        let attempt = async {
            match task.action {
                Action::Sql { .. } => self.apply(item, case, last_look, task.action.clone(), &task.key).await,
                _ => self.call(item, case, task).await,
            }
        };
        let late =
            |_| Attempted::Unknown(Error::Later(format!("it took longer than {:?}", task.rule.timeout)));
        tokio::time::timeout(task.rule.timeout, attempt).await.unwrap_or_else(late)
    }
}
