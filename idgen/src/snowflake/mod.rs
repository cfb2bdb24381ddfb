//! Time-based 64-bit ids: a space's settings, and its generators.

mod issuer;
mod layout;
mod worker;

use std::{fmt, sync::Arc, time::Duration};

use evenkeel_store::{Cause, Database, Error, Health, Result, Supervisor, sql};
use issuer::{Issuer, Step};
pub use layout::{Layout, Parts};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use worker::Worker;

use crate::{
    Id,
    supply::{Supply, check_name},
};

/// What the names of worker numbers' leases begin with.
const LEASE_PREFIX: &str = "ids:";
pub(crate) const DEFAULT_LEASE: Duration = Duration::from_secs(30);

/// A space of time-based ids. No two of its generators ever issue the same one.
#[derive(Clone, Debug)]
#[must_use]
pub struct Space {
    database: Database,
    name: String,
    layout: Option<Layout>,
    lease: Duration,
}

impl Space {
    /// The space `default` of this database.
    pub fn new(database: impl Into<Database>) -> Self {
        Self { database: database.into(), name: "default".into(), layout: None, lease: DEFAULT_LEASE }
    }

    /// Another space, with worker numbers and a layout of its own. Its ids may equal those of other spaces.
    pub fn named(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    /// The layout. A space keeps that of its first generator, and refuses any other.
    /// Without this call, it is the one that the space has, or else the default.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout: Some(layout), ..self }
    }

    /// How long a dead process keeps its worker number. An outage of up to four fifths of it goes unnoticed.
    /// The default is 30 s, and the least 1 s.
    pub fn lease(self, term: Duration) -> Self {
        Self { lease: term.clamp(Duration::from_secs(1), Duration::from_secs(86_400)), ..self }
    }

    async fn stored_layout(&self) -> Result<Option<String>> {
        check_name("space", &self.name)?;
        let stored = sql("SELECT layout FROM evenkeel_id_spaces WHERE name = $1").bind(&self.name);
        Ok(stored.column(&mut self.database.session().await?).await?.pop())
    }

    /// Whether it has ever had a generator.
    pub async fn exists(&self) -> Result<bool> {
        Ok(self.stored_layout().await?.is_some())
    }

    /// The layout that its ids have, or would have, for decoding them.
    pub async fn current_layout(&self) -> Result<Layout> {
        let Some(stored) = self.stored_layout().await? else {
            return Ok(self.layout.unwrap_or_default());
        };
        let refusal =
            |what| Error::Setup(format!("the space `{}` has the layout ({stored}), {what}", self.name));
        match self.layout {
            Some(given) if given.to_string() != stored => Err(refusal(format!(
                "so ids of ({given}) could repeat its ids: use its layout, or another space"
            ))),
            _ => Layout::from_stored(&stored).ok_or_else(|| refusal("which this release cannot read".into())),
        }
    }

    /// Leases a worker number, and starts a task that keeps it until the generator is closed or dropped.
    pub async fn snowflakes(self) -> Result<Snowflakes> {
        let wanted = self.current_layout().await?;
        wanted.check()?;
        // A layout that has no room for the present must not become the space's for good.
        wanted.check_time(worker::read_clock(&self.database).await?.now())?;
        let record =
            sql("INSERT {ignore} INTO evenkeel_id_spaces (name, layout) VALUES ($1, $2) {if absent}");
        record.bind(&self.name).bind(wanted.to_string()).execute(&mut self.database.session().await?).await?;
        let layout = self.current_layout().await?;

        let mut worker = Worker::new(self.clone(), layout);
        let mut tries = 0;
        let (clock, grant) = loop {
            match worker.renew(None).await {
                // Processes that start together may ask for the same number.
                Err(error) if error.cause() == Cause::Contention && tries < 5 => tries += 1,
                taken => break taken?,
            }
        };
        let shared = Arc::new(Shared {
            issuer: Mutex::new(Issuer::new(layout, clock, grant)),
            supply: Supply::new(format!("the generator of the space `{}`", self.name)),
            stop: CancellationToken::new(),
            stopped: CancellationToken::new(),
        });
        tokio::spawn(self.keep(worker, shared.clone()));
        Ok(Snowflakes { _running: Arc::new(shared.stop.clone().drop_guard()), shared, layout, business: 0 })
    }

    async fn keep(self, mut worker: Worker, shared: Arc<Shared>) {
        let _stopped = shared.stopped.drop_guard_ref();
        let mut supervisor =
            Supervisor::new(shared.supply.name.clone(), &self.database, &shared.supply.health);
        let renewing = async {
            loop {
                let _ = timeout(self.lease / 5, shared.supply.wanted()).await;
                let renewal = async {
                    let own = shared.issuer.lock().clock;
                    let (clock, grant) = worker.renew(Some(own)).await?;
                    shared.issuer.lock().adopt(clock, grant);
                    Ok(())
                };
                shared.supply.refill(&mut supervisor, renewal).await;
            }
        };
        shared.stop.run_until_cancelled(renewing).await;
        let unused = shared.issuer.lock().close();
        // If this fails, the lease runs out by itself.
        let _ = timeout(Duration::from_secs(2), worker.release(unused)).await;
    }
}

/// Issues time-based ids, which rise for each business code. Clones share one worker number.
#[derive(Clone)]
pub struct Snowflakes {
    shared: Arc<Shared>,
    layout: Layout,
    business: u16,
    _running: Arc<DropGuard>,
}

struct Shared {
    issuer: Mutex<Issuer>,
    supply: Supply,
    stop: CancellationToken,
    stopped: CancellationToken,
}

impl Snowflakes {
    /// The next id. At the layout's rate it waits for the clock. If the reserved time has run out, it waits up to
    /// 3 s for the database, and then fails.
    pub async fn next(&self) -> Result<Id> {
        // A caller in a tight loop would otherwise keep the renewal from running.
        tokio::task::coop::consume_budget().await;
        loop {
            let step = match self.step() {
                Some(step) => step,
                None => Box::pin(self.shared.supply.wait(|| self.step())).await?,
            };
            match step {
                Step::Issued(id) => return Ok(id),
                Step::Wait(time) => sleep(time).await,
                Step::Closed => return Err(Error::Invalid(format!("{} is closed", self.shared.supply.name))),
            }
        }
    }

    fn step(&self) -> Option<Step> {
        let mut issuer = self.shared.issuer.lock();
        let now = issuer.clock.now();
        issuer.step(now, self.business)
    }

    /// A clone whose ids carry this business code. The first one's carry 0.
    pub fn business(&self, code: u16) -> Result<Self> {
        match 1_u32 << self.layout.business_bits {
            codes if u32::from(code) < codes => Ok(Self { business: code, ..self.clone() }),
            codes => Err(Error::Invalid(format!(
                "the business code {code} does not fit the layout, whose highest is {}",
                codes - 1
            ))),
        }
    }

    /// The layout, which decodes its ids.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// Has a problem while renewals fail, which is before callers notice.
    pub fn health(&self) -> Health {
        self.shared.supply.health.clone()
    }

    /// Ends this generator and its clones, and frees the worker number for the next process at once.
    pub async fn close(&self) {
        self.shared.stop.cancel();
        self.shared.stopped.cancelled().await;
    }
}

impl fmt::Debug for Snowflakes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Snowflakes").field("layout", &self.layout).field("business", &self.business).finish()
    }
}
