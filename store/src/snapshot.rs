//! Reading with several statements that must agree.

use crate::{Executor, Result, Session, Tx};

impl Session {
    /// Begins a transaction that only reads, and sees one moment throughout. End it with a rollback.
    pub async fn snapshot(&mut self) -> Result<Tx<'_>> {
        let begin = self.dialect().pick(
            // Estimates for our smallest tables are far too high, and compiling takes longer than any of our reads.
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;
             SET LOCAL jit = off;
             SET LOCAL idle_in_transaction_session_timeout = '10s'",
            "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; START TRANSACTION READ ONLY",
            "BEGIN",
        );
        self.begin_with(begin.into()).await
    }
}
