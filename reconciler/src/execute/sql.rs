//! A compensation's SQL, which takes effect once on whichever database it runs.
//!
//! It runs in one transaction on its target, which the statement cannot commit by itself, and which:
//!
//! 1. inserts a guard row under the idempotency key. If that is there already, so is the effect. If another worker
//!    is inserting it, this one waits and learns how that ended.
//! 2. runs the statement, which locks the rows that it changes.
//! 3. reads the side again on another connection. That still sees the rows as they were, and nobody can change them
//!    now, so this is the last word on whether the evidence holds.
//! 4. makes sure that the work has not been taken over, and commits. A successor who claims it later meets the guard.

use std::time::Duration;

use evenkeel_compare::Hand;
use evenkeel_store::{
    Database, Dialect, Error, Item, Result, Session, TransactionOptions, Tx, UserTransaction, rehearse,
    run_statement, sql,
};

use super::{Attempted, last_look::LastLook};
use crate::{Action, Remedy, case::Case, worker::Worker};

async fn begin(session: &mut Session) -> Result<UserTransaction<'_>> {
    let options = TransactionOptions {
        characteristics: Some("ISOLATION LEVEL READ COMMITTED"),
        lock_wait: Duration::from_secs(5),
        ..TransactionOptions::default()
    };
    UserTransaction::begin(session, options).await
}

/// Whether the guard is new.
async fn guard(tx: &mut Tx<'_>, target: &Database, key: &str) -> Result<bool> {
    let insert = sql(
        "INSERT {ignore} INTO evenkeel_applied (idempotency_key, applied_at) VALUES ($1, {now}) {if absent}",
    );
    match insert.bind(key).execute(tx).await {
        Err(Error::Setup(_)) => Err(Error::Setup(format!(
            "{target} needs the table evenkeel_applied, and the right to write it: run `evenkeel migrate` with this \
             configuration, or as that database's owner `evenkeel migrate --database-url URL --grant ROLE`"
        ))),
        inserted => Ok(inserted? == 1),
    }
}

impl Worker {
    /// The databases on which the rules run SQL.
    pub(crate) fn sql_targets(&self) -> Vec<&Database> {
        let used = |hand| {
            self.job
                .compensations
                .iter()
                .any(|rule| matches!(rule.remedy, Remedy::Sql { on, .. } if on.is_none_or(|on| on == hand)))
        };
        Hand::BOTH
            .into_iter()
            .filter(|hand| used(*hand))
            .filter_map(|hand| self.targets[hand as usize].as_ref())
            .collect()
    }

    fn target(&self, on: Hand) -> Result<&Database> {
        self.targets[on as usize]
            .as_ref()
            .ok_or_else(|| Error::Invalid(format!("the {on} side is no longer a database")))
    }

    /// Whether an earlier attempt has committed. It fails if one may have taken effect without that.
    pub(super) async fn was_applied(&self, on: Hand, key: &str) -> Result<bool> {
        let target = self.target(on)?;
        let mut session = self.connect(target).await?;
        let mut tx = begin(&mut session).await?;
        let new = guard(&mut tx, target, key).await?;
        tx.rollback().await?;
        if new && let Some(table) = target.table_without_rollback().await? {
            return Err(Error::NotRolledBack(format!(
                "an earlier attempt may have taken effect, since the table {table} cannot roll back; check that, and \
                 then complete this compensation, or convert the table to InnoDB and retry it"
            )));
        }
        Ok(!new)
    }

    async fn connect(&self, target: &Database) -> Result<Session> {
        // A file has no administrator who would migrate it.
        if target.dialect() == Dialect::Sqlite {
            target.create_guard().await?;
        }
        target.session().await
    }

    pub(super) async fn apply(
        &self,
        item: &Item,
        case: &Case,
        last_look: &LastLook,
        action: Action,
        key: &str,
    ) -> Attempted {
        let Action::Sql { on, statement, args, expect_rows } = action else {
            return Attempted::Refused(Error::Invalid("it is not SQL".into()));
        };
        // From the statement on, only a rollback shows that it had no effect.
        let mut may_have_effect = false;
        let attempt = async {
            let target = self.target(on)?;
            let mut session = self.connect(target).await?;
            let mut tx = begin(&mut session).await?;
            if !guard(&mut tx, target, key).await? {
                return tx.rollback().await.map(|()| Attempted::Done);
            }
            rehearse(&mut tx, &statement, args.len()).await?;
            let values = args.into_iter().map(|(_, value)| value.into()).collect();
            may_have_effect = true;
            let verdict = async {
                let changed = run_statement(&mut tx, &statement, values).await?;
                if !last_look.confirms(on, case).await?
                    || !item.is_ours(&mut self.database.session().await?).await?
                {
                    return Ok(Attempted::Overtaken);
                }
                match expect_rows {
                    Some(expected) if expected != changed => Err(Error::Conflict(format!(
                        "the statement changed {changed} rows where `expect_rows` is {expected}"
                    ))),
                    _ => Ok(Attempted::Done),
                }
            };
            match verdict.await {
                Ok(Attempted::Done) => tx.commit().await.map(|()| Attempted::Done),
                Ok(overtaken) => tx.rollback().await.map(|()| overtaken),
                Err(error) => match (tx.rollback().await, error) {
                    (Ok(()), Error::Conflict(why)) => {
                        Ok(Attempted::Refused(Error::Conflict(format!("{why}, and was rolled back"))))
                    }
                    (Ok(()), error) => Ok(Attempted::Refused(error)),
                    (Err(Error::NotRolledBack(doubt)), error) => {
                        Err(Error::NotRolledBack(format!("{error}; {doubt}")))
                    }
                    (Err(_), error) => Err(error),
                },
            }
        };
        match attempt.await {
            Ok(attempted) => attempted,
            Err(error) if may_have_effect => Attempted::Unknown(error),
            Err(error) => Attempted::Refused(error),
        }
    }
}
