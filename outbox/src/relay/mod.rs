//! The relay: its settings, and its life as a standby and as the leader.

mod dispatch;
mod leader;
mod poll;
pub(crate) mod schedule;
mod sharing;
mod subscription;

use std::time::Duration;

use evenkeel_store::{Database, Error, Health, Lease, Pause, Result, RetryPolicy, Supervisor, holder_name};
use leader::Leader;
pub(crate) use poll::wake;
pub use sharing::Sharing;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::{Publisher, log};

/// What a shutdown may take: to finish the page in hand, to close the publisher, and to hand over the lease.
const GRACE: Duration = Duration::from_secs(8);

/// Publishes an outbox. Any number may run: one leads under a lease, and the others stand by.
#[derive(Clone, Debug)]
#[must_use]
pub struct Relay {
    database: Database,
    subscription: String,
    lease: Duration,
    retention: Duration,
    retry: RetryPolicy,
    max_size: usize,
    switch_publisher: bool,
    health: Health,
    seat: sharing::Seat,
}

impl Relay {
    /// A relay for the outbox in this database.
    pub fn new(database: impl Into<Database>) -> Self {
        Self {
            database: database.into(),
            subscription: "default".into(),
            lease: Duration::from_secs(10),
            retention: Duration::from_secs(7 * 86_400),
            // About an hour, for someone to create a topic or grant a right.
            retry: RetryPolicy { max_attempts: 22, ..RetryPolicy::default() },
            max_size: log::MAX_SIZE,
            switch_publisher: false,
            health: Health::default(),
            seat: sharing::Seat::default(),
        }
    }

    /// Reads the outbox under another name, with a position of its own that starts at the oldest message.
    pub fn subscription(self, name: impl Into<String>) -> Self {
        Self { subscription: name.into(), ..self }
    }

    /// How long after a leader dies another takes over. The default is 10 s, and the least 1 s.
    pub fn lease(self, term: Duration) -> Self {
        Self { lease: term.clamp(Duration::from_secs(1), Duration::from_secs(86_400)), ..self }
    }

    /// How long published messages stay, for look-up and replay. The default is 7 days.
    pub fn retention(self, retention: Duration) -> Self {
        Self { retention, ..self }
    }

    /// How a message that the publisher rejects is tried again.
    pub fn retry(self, retry: RetryPolicy) -> Self {
        Self { retry, ..self }
    }

    /// The largest message that it reads, in bytes. A larger one fails unread. The default is 16 MiB.
    pub fn max_size(self, bytes: usize) -> Self {
        Self { max_size: bytes, ..self }
    }

    /// Accepts a publisher of another kind than the subscription has had. What is pending goes to the new one.
    pub fn switch_publisher(self, accept: bool) -> Self {
        Self { switch_publisher: accept, ..self }
    }

    /// Its health, for a readiness check. A standby is healthy while it reaches the database.
    pub fn health(&self) -> Health {
        self.health.clone()
    }

    /// Runs until `shutdown` completes. It waits out every outage, and fails only if it is set up wrongly.
    pub async fn run(self, mut publisher: impl Publisher, shutdown: impl Future<Output = ()>) -> Result<()> {
        let stop = CancellationToken::new();
        let deadline = async {
            shutdown.await;
            stop.cancel();
            sleep(GRACE).await;
        };
        tokio::select! {
            ended = self.serve_unless_paused(&mut publisher, &stop) => ended,
            () = deadline => Ok(()),
        }
    }

    /// Publishes all that is committed and due, and what local handlers enqueue on the way, and returns.
    /// It is for tests and one-off jobs: an outage is an error here.
    pub async fn drain(&self, publisher: &mut impl Publisher) -> Result<()> {
        self.database.check().await?;
        subscription::register(self, publisher.kind()).await?;
        let lease = self.acquire(&holder_name()).await?;
        let drained = tokio::select! {
            drained = async { Leader::start(self, &lease, publisher).await?.drain(publisher).await } => drained,
            lost = lease.keep() => Err(lost),
        };
        publisher.close().await;
        drained.and(lease.release().await)
    }

    async fn serve_unless_paused(
        &self,
        publisher: &mut impl Publisher,
        stop: &CancellationToken,
    ) -> Result<()> {
        let service = format!("relay:{}", self.subscription);
        while let Some(stint) = Pause::wait(&self.database, &service, &self.health, stop).await {
            Pause::watch(&self.database, &service, &stint, self.serve(publisher, &stint)).await?;
        }
        Ok(())
    }

    async fn serve(&self, publisher: &mut impl Publisher, stop: &CancellationToken) -> Result<()> {
        let mut supervisor = Supervisor::new(self.title(), &self.database, &self.health);
        stop.run_until_cancelled(supervisor.start()).await.transpose()?;
        let holder = holder_name();
        let mut has_led = false;
        while !stop.is_cancelled() {
            match self.take_a_turn(&holder, publisher, stop, &mut has_led).await {
                Ok(()) => {}
                Err(error @ Error::Invalid(_)) => return Err(error),
                Err(error @ Error::Setup(_)) if !has_led => return Err(error),
                Err(error) => drop(stop.run_until_cancelled(supervisor.wait(&error)).await),
            }
        }
        Ok(())
    }

    async fn take_a_turn(
        &self,
        holder: &str,
        publisher: &mut impl Publisher,
        stop: &CancellationToken,
        has_led: &mut bool,
    ) -> Result<()> {
        let kind = publisher.kind();
        let elected = async {
            subscription::register(self, kind).await?;
            self.acquire(holder).await
        };
        let Some(lease) = stop.run_until_cancelled(elected).await.transpose()? else { return Ok(()) };
        let lead = async {
            let starting = stop.run_until_cancelled(Leader::start(self, &lease, publisher));
            let Some(leader) = starting.await.transpose()? else { return Ok(()) };
            *has_led = true;
            leader.run(publisher, stop).await
        };
        let led = tokio::select! {
            led = lead => led,
            lost = lease.keep() => Err(lost),
        };
        self.set_leading(false);
        publisher.close().await;
        // A standby may reach what this instance cannot. If this fails too, the lease runs out by itself.
        let _ = timeout(Duration::from_secs(1), lease.release()).await;
        led
    }

    async fn acquire(&self, holder: &str) -> Result<Lease> {
        let name = format!("relay:{}", self.subscription);
        let mut announced = false;
        loop {
            if let Some(lease) = Lease::acquire(&self.database, &name, holder, self.lease).await? {
                return Ok(lease);
            }
            if !std::mem::replace(&mut announced, true) {
                tracing::info!("{} is standing by: another instance leads", self.title());
            }
            self.health.beat();
            sleep((self.lease / 20).min(Duration::from_secs(1))).await;
        }
    }
}
