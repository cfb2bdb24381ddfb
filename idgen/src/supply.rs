//! Between the callers who take ids and the task that reserves more.

use std::time::Duration;

use evenkeel_store::{Error, Health, Result, Supervisor, quoted};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout, timeout_at},
};

/// How long after the database was first asked a caller with no id in stock gives up.
const CALLER_PATIENCE: Duration = Duration::from_secs(3);
/// A call over a dead link is dropped after this long, while there is still stock.
const ATTEMPT_DEADLINE: Duration = Duration::from_secs(10);

pub(crate) struct Supply {
    /// What the generator is called in messages.
    pub(crate) name: String,
    pub(crate) health: Health,
    wanted: Notify,
    /// Set from the start of a refill until one succeeds.
    asked: watch::Sender<Option<Instant>>,
    waits: metrics::Counter,
}

impl Supply {
    pub(crate) fn new(name: String) -> Self {
        let (health, waits) = (Health::default(), metrics::counter!("evenkeel_id_waits_total"));
        health.beat_within(Duration::MAX);
        Self { name, health, wanted: Notify::new(), asked: watch::Sender::new(None), waits }
    }

    pub(crate) fn want(&self) {
        self.wanted.notify_one();
    }

    pub(crate) async fn wanted(&self) {
        self.wanted.notified().await;
    }

    /// Waits until `take` gives something. Once an outage is known, it fails without waiting.
    pub(crate) async fn wait<T>(&self, take: impl Fn() -> Option<T>) -> Result<T> {
        self.waits.increment(1);
        let mut refills = self.asked.subscribe();
        loop {
            let asked = refills.borrow_and_update().unwrap_or_else(Instant::now);
            if let Some(taken) = take() {
                return Ok(taken);
            }
            self.want();
            if timeout_at(asked + CALLER_PATIENCE, refills.changed()).await.is_err() {
                let cause = self.health.problem().unwrap_or_else(|| "the database does not answer".into());
                let spent =
                    || Error::Unavailable(format!("{} has no id that is sure to be new: {cause}", self.name));
                return take().ok_or_else(spent);
            }
        }
    }

    /// Tries one refill. After a failure it reports, waits, and asks for another.
    pub(crate) async fn refill(
        &self,
        supervisor: &mut Supervisor,
        attempt: impl Future<Output = Result<()>>,
    ) {
        self.asked.send_modify(|asked| *asked = asked.or(Some(Instant::now())));
        let silent = |_| Err(Error::Unavailable("the database did not answer in 10 s".into()));
        match timeout(ATTEMPT_DEADLINE, attempt).await.unwrap_or_else(silent) {
            Ok(()) => {
                self.health.beat_within(Duration::MAX);
                self.asked.send_replace(None);
            }
            Err(error) => {
                supervisor.wait(&error).await;
                self.want();
            }
        }
    }
}

/// Fails unless every database stores the name as it is, and tells it from all others.
pub(crate) fn check_name(kind: &str, name: &str) -> Result<()> {
    if (1..=100).contains(&name.len()) && name.trim() == name && !name.contains('\0') {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{} cannot name a {kind}: use 1 to 100 bytes, with no space at the ends",
        quoted(name)
    )))
}
