//! One transaction: the inbox rows, then the handlers, then the fence.

use std::{
    collections::BTreeSet,
    fmt::Display,
    ops::Range,
    panic::AssertUnwindSafe,
    time::{Duration, Instant},
};

use evenkeel_store::{Cause, Dialect, Error, Result, Session, TransactionOptions, Tx, UserTransaction, sql};
use futures_util::FutureExt;
use tokio::time::timeout;

use super::{Lanes, pace::Signal, queue::Item};
use crate::{
    Failure, Isolation,
    inbox::{self, BUSINESS_KEY, Identity},
    tally::Count,
};

/// How long a batch's handlers should take, since it holds its locks meanwhile.
const BUDGET: Duration = Duration::from_millis(50);
/// The same for a handler of whole batches, which cannot be stopped halfway and may have a fixed cost.
const BATCHED_BUDGET: Duration = Duration::from_millis(500);
/// A handler that takes longer in a batch is cancelled and run alone, so that the others need not wait.
const BATCH_DEADLINE: Duration = Duration::from_secs(2);
const BATCH_LOCK_WAIT: Duration = Duration::from_millis(20);
const PROBE_DEADLINE: Duration = Duration::from_secs(3);

pub(super) enum Attempt {
    /// The first `messages` are committed. There was no time for the rest.
    Committed { messages: usize, signal: Signal },
    /// Nothing is committed, through one of the items in this range.
    Failed { among: Range<usize>, failure: Failure },
    /// Nothing is committed, yet the items in this range may have taken effect.
    InDoubt { among: Range<usize>, doubt: String },
}

impl Attempt {
    fn failed_at(index: usize, failure: Failure) -> Self {
        Self::Failed { among: index..index + 1, failure }
    }

    fn in_doubt(among: Range<usize>, cause: impl Display) -> Self {
        Self::InDoubt { among, doubt: format!("{cause}. Retry this message only if it has had no effect") }
    }
}

/// What the inbox says of an item.
#[derive(Default)]
struct Admission<'a> {
    duplicate: bool,
    /// The rows that this transaction wrote for it.
    recorded: [Option<Identity<'a>>; 2],
}

pub(super) async fn run(lanes: &Lanes, items: &[Item]) -> Result<Attempt> {
    let business_keys = match business_keys(lanes, items) {
        Ok(keys) => keys,
        Err(failed) => return Ok(failed),
    };
    let parts: BTreeSet<_> = items.iter().map(|item| item.part).collect();
    let saved = lanes.partitions.saved_now(&parts);
    if let Some(claimed) = items[0].claimed().filter(|claimed| claimed.suspect) {
        let mut session = lanes.setup.database.session().await?;
        let mut tx = session.begin().await?;
        lanes.held.start(&mut tx, claimed).await?;
        lanes.partitions.check(&mut tx, &parts, &saved).await?;
        tx.commit().await?;
    }

    let alone = items.len() == 1;
    let deadline = if alone { lanes.setup.timeout } else { lanes.setup.timeout.min(BATCH_DEADLINE) };
    let mut session = lanes.for_handlers.session().await?;
    let mut tx = begin(&mut session, lanes, alone, deadline).await?;
    lanes.lock_buckets(&mut tx, items).await?;
    let admissions = admit(lanes, &mut tx, items, &business_keys).await?;
    if let Some(refused) = refusal(lanes, &mut tx, items, &admissions).await? {
        tx.rollback().await?;
        return Ok(refused);
    }

    let mut current = 0..0;
    let handlers =
        AssertUnwindSafe(call_handlers(lanes, &mut tx, items, &admissions, &mut current)).catch_unwind();
    let Ok(called) = timeout(deadline, handlers).await else {
        // A statement may still be running, so the connection is closed. A database that hangs is not the message's fault.
        let abandoned = tx.abandon();
        drop(session);
        probe(lanes).await?;
        abandoned.stop(&lanes.setup.database).await?;
        let failure = Failure::unproven(format_args!("the handler timed out after {deadline:?}"));
        return Ok(Attempt::Failed { among: current, failure });
    };
    let (messages, signal) = match called.unwrap_or_else(|panic| Err(Failure::of_panic(panic))) {
        Ok(measured) => measured,
        Err(failure) => {
            return match tx.rollback().await {
                Err(error @ Error::NotRolledBack(_)) => {
                    // A refused commit shows that the transaction was intact until this call, and has undone the rest.
                    let only_this =
                        failure.is_refused_commit && lanes.for_handlers.dialect() == Dialect::Postgres;
                    let first = if only_this { current.start } else { 0 };
                    Ok(Attempt::in_doubt(first..current.end, format_args!("{failure}; {error}")))
                }
                Err(error) if error.cause() == Cause::Outage => {
                    Err(broken(lanes, &items[current], &failure, error).await)
                }
                _ => Ok(Attempt::Failed { among: current, failure }),
            };
        }
    };

    let last_statements = async {
        let unhandled: Vec<_> =
            admissions[messages..].iter().flat_map(|admission| admission.recorded).flatten().collect();
        let claimed: Vec<_> = items[..messages].iter().filter_map(Item::claimed).collect();
        if !unhandled.is_empty() || !claimed.is_empty() {
            tx.ensure_open().await?;
        }
        inbox::withdraw(&mut tx, &lanes.setup.name, &unhandled).await?;
        lanes.held.succeed(&mut tx, &claimed).await?;
        lanes.partitions.check(&mut tx, &parts, &saved).await
    };
    let finished = match last_statements.await {
        Ok(()) => tx.commit().await,
        Err(error) if error.cause() == Cause::Outage => Err(error),
        Err(error) => tx.rollback().await.and(Err(error)),
    };
    match finished {
        Ok(()) => {}
        Err(error @ Error::NotRolledBack(_)) => return Ok(Attempt::in_doubt(0..messages, error)),
        Err(error @ Error::Database(_)) if error.cause() != Cause::Outage => {
            let mut failure = Failure::from(error);
            failure.fault.error.insert_str(0, "the commit failed, or the handler ignored a database error: ");
            return Ok(Attempt::Failed { among: 0..messages, failure });
        }
        Err(error @ Error::Database(_)) => {
            return Err(broken(lanes, &items[..messages], &error.to_string(), error).await);
        }
        Err(error) => return Err(error),
    }
    let duplicates = admissions[..messages].iter().filter(|admission| admission.duplicate).count();
    lanes.setup.tally.add(&lanes.setup.name, Count::Duplicate, duplicates);
    lanes.setup.tally.add(&lanes.setup.name, Count::Handled, messages - duplicates);
    Ok(Attempt::Committed { messages, signal })
}

/// A message that is `alone` may wait for locks. A batch, which holds many, gives up soon.
async fn begin<'s>(
    session: &'s mut Session,
    lanes: &Lanes,
    alone: bool,
    deadline: Duration,
) -> Result<UserTransaction<'s>> {
    let isolation = match lanes.setup.isolation {
        Isolation::ReadCommitted => "ISOLATION LEVEL READ COMMITTED",
        Isolation::RepeatableRead => "ISOLATION LEVEL REPEATABLE READ",
        Isolation::Serializable => "ISOLATION LEVEL SERIALIZABLE",
    };
    // The server's own limit ends a statement that we have stopped waiting for, and frees its locks.
    let limit = deadline + Duration::from_millis(500);
    let options = TransactionOptions {
        characteristics: Some(isolation),
        lock_wait: if alone { limit } else { BATCH_LOCK_WAIT },
        statement_timeout: Some(limit),
        ..TransactionOptions::default()
    };
    UserTransaction::begin(session, options).await
}

fn business_keys(lanes: &Lanes, items: &[Item]) -> Result<Vec<String>, Attempt> {
    let Some(key_of) = &lanes.setup.business_key else { return Ok(Vec::new()) };
    let key = |(index, item): (usize, &Item)| {
        let key = std::panic::catch_unwind(AssertUnwindSafe(|| key_of(&item.message)));
        match key.unwrap_or_else(|panic| Err(Failure::of_panic(panic))) {
            Ok(key) if key.is_empty() => {
                Err(Attempt::failed_at(index, Failure::give_up("its business key is empty")))
            }
            Ok(key) => Ok(inbox::storable(key.as_bytes()).into_owned()),
            Err(failure) => Err(Attempt::failed_at(index, failure)),
        }
    };
    items.iter().enumerate().map(key).collect()
}

/// Writes the inbox rows: for the ids of fresh messages, and then for the business keys of those that are new.
async fn admit<'a>(
    lanes: &Lanes,
    tx: &mut Tx<'_>,
    items: &'a [Item],
    business_keys: &'a [String],
) -> Result<Vec<Admission<'a>>> {
    let mut admissions: Vec<Admission<'a>> = items.iter().map(|_| Admission::default()).collect();
    for pass in 0..2 {
        let identity = |index: usize| match (pass, &items[index]) {
            (0, item) => item.claimed().is_none().then(|| (item.message.source(), item.message.id())),
            _ => business_keys.get(index).map(|key| (BUSINESS_KEY, key.as_str())),
        };
        let new = (0..items.len()).filter(|index| !admissions[*index].duplicate);
        let (indexes, identities): (Vec<_>, Vec<_>) =
            new.filter_map(|index| Some((index, identity(index)?))).unzip();
        let buckets = indexes.iter().map(|index| items[*index].bucket).collect();
        let accepted = inbox::accept(tx, &lanes.setup.name, &identities, buckets).await?;
        for ((index, identity), accepted) in indexes.into_iter().zip(identities).zip(accepted) {
            admissions[index].duplicate = !accepted;
            admissions[index].recorded[pass] = accepted.then_some(identity);
        }
    }
    Ok(admissions)
}

/// The first new message that must not run.
async fn refusal(
    lanes: &Lanes,
    tx: &mut Tx<'_>,
    items: &[Item],
    admissions: &[Admission<'_>],
) -> Result<Option<Attempt>> {
    let new = || items.iter().enumerate().filter(|(index, _)| !admissions[*index].duplicate);
    let oldest =
        new().filter(|(_, item)| item.claimed().is_none()).map(|(_, item)| item.message.time()).min();
    let horizon = inbox::horizon(tx, &lanes.setup, oldest).await?;
    Ok(new().find_map(|(index, item)| {
        let reason = match (item.doubt_by(horizon), item.route) {
            (Some(doubt), _) => doubt,
            (_, None) => "the consumer no longer has a handler for it",
            _ => return None,
        };
        Some(Attempt::failed_at(index, Failure::give_up(reason)))
    }))
}

/// Calls handlers until the items or the time run out, and returns how many items that covers.
/// `current` follows the running call, so that it is known after a panic or a timeout.
async fn call_handlers(
    lanes: &Lanes,
    tx: &mut Tx<'_>,
    items: &[Item],
    admissions: &[Admission<'_>],
    current: &mut Range<usize>,
) -> Result<(usize, Signal), Failure> {
    let routes = &lanes.setup.routes;
    let new: Vec<_> = (0..items.len()).filter(|index| !admissions[*index].duplicate).collect();
    let batched = |index: usize| items[index].route.is_some_and(|route| routes[route].batched);
    let budget = if new.iter().any(|index| batched(*index)) { BATCHED_BUDGET } else { BUDGET };
    let (started, mut covered) = (Instant::now(), items.len());
    let calls: Vec<_> = new.chunk_by(|a, b| items[*a].route == items[*b].route && batched(*a)).collect();
    for call in calls {
        let Some(route) = items[call[0]].route else { continue };
        // The size aims at the budget, so this is for a handler that has become slower.
        if started.elapsed() > budget * 2 && call[0] > new[0] {
            covered = call[0];
            break;
        }
        *current = call[0]..call[call.len() - 1] + 1;
        let messages: Vec<_> = call.iter().map(|index| &items[*index].message).collect();
        if let Err((culprit, failure)) = (routes[route].call)(&messages, tx.connection()).await {
            if let Some(culprit) = culprit {
                *current = call[culprit]..call[culprit] + 1;
            }
            return Err(failure);
        }
    }
    Ok((covered, Signal::Committed { messages: covered, busy: started.elapsed(), budget }))
}

/// Asks on a new connection whether the database is there.
async fn probe(lanes: &Lanes) -> Result<()> {
    let database = &lanes.setup.database;
    database.disconnect();
    let answer = async { sql("SELECT 1").row(&mut database.session().await?).await.map(drop) };
    timeout(PROBE_DEADLINE, answer)
        .await
        .unwrap_or_else(|_| Err(Error::Unavailable(format!("{database} does not answer"))))
}

/// The connection broke under these items. If the database is well, they may be the cause.
async fn broken(lanes: &Lanes, items: &[Item], symptom: &(impl ToString + Sync), error: Error) -> Error {
    if matches!(error, Error::Database(sqlx::Error::Io(_) | sqlx::Error::Database(_)))
        && probe(lanes).await.is_ok()
    {
        lanes.setup.strikes.add(items, &symptom.to_string());
    }
    error
}
