//! Waiting for the database without keeping partitions from an instance that can reach it.
//!
//! Kafka sees only that this instance is alive. So while the database is out of its reach, it stays out of the group,
//! unless the group would then be empty: a broker waits some seconds before it forms one anew.

use std::time::Duration;

use evenkeel_store::{Cause, Error, Result, Supervisor, sql};
use tokio::time::timeout;

use super::member::Member;
use crate::consumer::Setup;

const PROBE_DEADLINE: Duration = Duration::from_secs(3);

/// Returns once the database can be used, and this instance has asked for its share again.
pub(super) async fn sit_out(setup: &Setup, member: &Member, supervisor: &mut Supervisor) -> Result<()> {
    let mut aside = false;
    while let Some(outage) = outage(setup).await {
        match (aside, member.group_size().await) {
            (false, Some(2..) | None) => {
                tracing::warn!(
                    "the consumer `{}` leaves its partitions to instances that reach the database",
                    setup.group()
                );
                member.step_aside();
                aside = true;
            }
            (true, Some(0)) => {
                member.step_in()?;
                aside = false;
            }
            _ => {}
        }
        supervisor.wait(&outage).await;
    }
    if aside { member.step_in() } else { Ok(()) }
}

async fn outage(setup: &Setup) -> Option<Error> {
    let database = &setup.database;
    // A demoted primary refuses the lock.
    let lock = sql("SELECT 1 FROM evenkeel_offsets WHERE 1 = 0 {for update}");
    match timeout(PROBE_DEADLINE, async { lock.rows(&mut database.session().await?).await }).await {
        Ok(answer) => answer.err().filter(|error| error.cause() == Cause::Outage),
        Err(_) => Some(Error::Unavailable(format!("{database} does not answer"))),
    }
}
