//! Telling a new consumer from a renamed one.
//!
//! The inbox, the offsets and the held messages all go by the consumer's name. Under another name it would handle again
//! whatever Kafka still has or a relay repeats, and leave its held messages behind. So a name's first start is refused
//! while another consumer that has read one of its topics shows no sign of life.

use std::{
    sync::{Arc, OnceLock, Weak},
    time::{Duration, Instant},
};

use evenkeel_store::{Error, Executor, Result, now, sql};
use jiff::Timestamp;
use parking_lot::Mutex;

use crate::{
    Progress,
    consumer::{Setup, check_name},
    offsets::on_kafka,
};

const BEAT_GAP: Duration = Duration::from_secs(2);
/// How long a new consumer waits for a sign of life from the others.
const PATIENCE: Duration = Duration::from_secs(7);
/// The partitions of write buffers, whose journals know their names.
const BUFFER: &str = "local:buffer:";

/// Local consumers start one after another, so a new one cannot wait for those behind it.
static IN_PROCESS: Mutex<Vec<Weak<Setup>>> = Mutex::new(Vec::new());

/// What an instance keeps in memory of its consumer's registration.
#[derive(Default)]
pub(crate) struct Registration {
    /// The consumers that it is known not to replace.
    pub(crate) beside: Vec<String>,
    /// By the database's clock.
    first_tried: OnceLock<Timestamp>,
    /// Set once it is admitted.
    next_beat: Mutex<Option<Instant>>,
}

pub(crate) fn note_in_process(setup: &Arc<Setup>) {
    let mut all = IN_PROCESS.lock();
    all.retain(|other| other.strong_count() > 0);
    all.push(Arc::downgrade(setup));
}

fn is_in_process(name: &str) -> bool {
    IN_PROCESS.lock().iter().filter_map(Weak::upgrade).any(|setup| setup.name == name)
}

/// Registers a consumer that is about to read these partitions, unless it may be another one under a new name.
pub(crate) async fn admit(on: &mut impl Executor, setup: &Setup, parts: &[String]) -> Result<()> {
    if parts.iter().any(|part| part.starts_with(BUFFER)) {
        return Ok(());
    }
    let name = &setup.name;
    let own = sql("SELECT topics, renamed_to FROM evenkeel_registrations WHERE consumer = $1").bind(name);
    let mut stored_topics = None;
    match own.optional(on).await? {
        Some(row) => {
            if let Some(new) = row.get::<Option<String>>(1)? {
                return Err(Error::Invalid(format!(
                    "the consumer `{name}` was renamed to `{new}`: use that name"
                )));
            }
            stored_topics = Some(row.get::<String>(0)?);
        }
        None => {
            refuse_if_renamed(on, setup, parts).await?;
            register(on, name).await?;
        }
    }
    let topics = Vec::from_iter(setup.topics()).join(" ");
    if stored_topics.as_ref() != Some(&topics) {
        let update = sql("UPDATE evenkeel_registrations SET topics = $2 WHERE consumer = $1");
        update.bind(name).bind(&topics).execute(on).await?;
    }
    *setup.registration.next_beat.lock() = Some(Instant::now());
    Ok(())
}

/// Says whether the name was not registered before.
pub(crate) async fn register(on: &mut impl Executor, name: &str) -> Result<bool> {
    let insert =
        sql("INSERT {ignore} INTO evenkeel_registrations (consumer, topics) VALUES ($1, '') {if absent}");
    Ok(insert.bind(name).execute(on).await? == 1)
}

async fn refuse_if_renamed(on: &mut impl Executor, setup: &Setup, parts: &[String]) -> Result<()> {
    let Setup { name, registration, .. } = setup;
    let now = now(on).await?;
    let since = *registration.first_tried.get_or_init(|| now);
    let readers = sql("SELECT o.consumer, o.part, o.next_offset, r.topics, r.seen_at
                       FROM evenkeel_offsets o LEFT JOIN evenkeel_registrations r ON r.consumer = o.consumer
                       ORDER BY r.seen_at");
    let topics = setup.topics();
    let mut abandoned = None;
    for row in readers.rows(on).await? {
        let other: String = row.get(0)?;
        // It has run before, under a release that registered no names.
        if other == *name {
            return Ok(());
        }
        let part: String = row.get(1)?;
        let shares_topic = match (on_kafka(&part), row.get::<Option<String>>(3)?) {
            (Some((topic, _)), _) => topics.contains(topic),
            (None, Some(theirs)) => theirs.split(' ').any(|topic| topics.contains(topic)),
            (None, None) => parts.contains(&part),
        };
        let has_read = row.get::<Option<i64>>(2)? > Some(0);
        let is_wanted = row.get::<Option<Timestamp>>(4)? > Some(since)
            || registration.beside.contains(&other)
            || is_in_process(&other);
        if shares_topic && has_read && !is_wanted {
            abandoned = Some(other);
        }
    }
    let Some(old) = abandoned else { return Ok(()) };
    if now.duration_since(since).unsigned_abs() < PATIENCE {
        return Err(Error::Later(format!(
            "`{name}` is a new name, and `{old}` has yet to show that it still runs"
        )));
    }
    Err(Error::Invalid(format!(
        "the consumer `{name}` is new, and `{old}`, which read the same topic, no longer runs. If it was renamed, run \
         `evenkeel consumers rename {old} {name}`, or it would handle messages again. If it is another consumer, run \
         `evenkeel consumers add {name}`"
    )))
}

/// Gives a sign of life, if one is due.
pub(crate) async fn beat(setup: &Setup) -> Result<()> {
    match &mut *setup.registration.next_beat.lock() {
        Some(due) if *due <= Instant::now() => *due = Instant::now() + BEAT_GAP,
        _ => return Ok(()),
    }
    let update =
        sql("UPDATE evenkeel_registrations SET seen_at = {now} WHERE consumer = $1").bind(&setup.name);
    update.execute(&mut setup.database.session().await?).await.map(drop)
}

impl Progress {
    /// Says that this name is a new consumer's and not a renamed one's, so that it may start from the earliest message.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if no consumer can have this name.
    pub async fn add(&self, name: &str) -> Result<()> {
        check_name(name)?;
        let mut session = self.database.session().await?;
        register(&mut session, name).await?;
        let reuse = sql("UPDATE evenkeel_registrations SET renamed_to = NULL WHERE consumer = $1");
        reuse.bind(name).execute(&mut session).await.map(drop)
    }
}
