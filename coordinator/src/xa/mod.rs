//! Two- and three-phase commit, on the databases' own prepared transactions.
//!
//! The log has a transaction's row before any of its branches is prepared, and the decision before any is committed.
//! So whoever finds a prepared branch can ask the log, and nobody ever guesses. A branch's name holds the log's
//! identity, which keeps recovery away from the prepared transactions of everyone else.

mod recovery;
mod resource;
mod two_phase;

use evenkeel_store::{NameRule, Result, sql};
pub use recovery::InDoubt;
pub use resource::Readiness;
pub(crate) use resource::Resource;
pub use two_phase::{Branches, TwoPhase};

use crate::Coordinator;

/// A branch's name stands in SQL as a literal, and MySQL allows it 64 bytes.
pub(crate) fn check_id(id: &str) -> Result<()> {
    NameRule { longest: 36, ..NameRule::ASCII }.check("two-phase commit", id)
}

impl Coordinator {
    /// The name of a branch.
    pub(crate) async fn xid(&self, id: &str, step: usize) -> Result<String> {
        Ok(format!("{}:{id}:{:02}", self.source().await?, step + 1))
    }

    /// The transaction that a branch belongs to, if it is one of this log's.
    async fn owner<'a>(&self, xid: &'a str) -> Result<Option<&'a str>> {
        let rest = xid.strip_prefix(self.source().await?).and_then(|rest| rest.strip_prefix(':'));
        let is_ours = |(id, step): &(&str, &str)| check_id(id).is_ok() && step.parse::<u8>().is_ok();
        Ok(rest.and_then(|rest| rest.split_once(':')).filter(is_ours).map(|(id, _)| id))
    }

    async fn source(&self) -> Result<&str> {
        let read = async || {
            let mut session = self.shared.database.session().await?;
            sql("SELECT source FROM evenkeel_log").row(&mut session).await?.get(0)
        };
        self.shared.source.get_or_try_init(read).await.map(String::as_str)
    }
}
