//! The leader's pipeline. Reading, publishing and saving the position run side by side, and the position that
//! is saved is always that of a page whose every message is published or set aside.

use std::time::Duration;

use evenkeel_store::{
    Cause, Error, Lease, Records, Result,
    held::{self, HeldKeys, Side},
};
use tokio::{
    sync::{Mutex, Notify, mpsc},
    time::{MissedTickBehavior, sleep},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    Relay,
    dispatch::{Aside, Dispatch},
    poll::{self, Page},
    schedule, subscription,
};
use crate::{
    Publisher, Subscription,
    log::{self, Pages, Position, Reader},
};

/// How often held and scheduled messages are looked for.
const DUE_POLL: Duration = Duration::from_millis(250);
/// The least time between two saves of the position. A crash repeats at most what was published in between.
const SAVE_GAP: Duration = Duration::from_millis(100);

struct Positions {
    published: Position,
    saved: Position,
}

pub(super) struct Leader<'a> {
    relay: &'a Relay,
    lease: &'a Lease,
    source: String,
    dispatch: Dispatch<'a>,
    positions: Mutex<Positions>,
    advanced: Notify,
}

impl<'a> Leader<'a> {
    pub(super) async fn start(
        relay: &'a Relay,
        lease: &'a Lease,
        publisher: &mut impl Publisher,
    ) -> Result<Self> {
        let name = &relay.subscription;
        let held = HeldKeys::new(Side::Relay, name, vec![String::new()], relay.retry);
        let source = log::source(&mut relay.database.session().await?).await?;
        publisher
            .open(&Subscription { name: name.clone(), source: source.clone(), health: relay.health() })
            .await?;

        let mut session = relay.database.session().await?;
        let mut tx = session.begin().await?;
        lease.check(&mut tx).await?;
        let position = Position::load(&mut tx, name).await?;
        subscription::adopt(relay, &mut tx, publisher.kind()).await?;
        position.save(&mut tx, name).await?;
        held.take_over(&mut tx, &[]).await?;
        tx.commit().await?;
        drop(session);
        let dispatch = Dispatch::new(relay, lease, held);
        dispatch.load().await?;

        tracing::info!("{} leads, and publishes to {}", relay.title(), publisher.kind());
        relay.set_leading(true);
        let positions = Mutex::new(Positions { published: position.clone(), saved: position });
        Ok(Self { relay, lease, source, dispatch, positions, advanced: Notify::new() })
    }

    async fn reader(&self) -> Reader {
        let pages = Pages::new(self.relay.database.dialect(), self.source.clone(), self.relay.max_size);
        Reader::new(self.positions.lock().await.saved.clone(), pages)
    }

    pub(super) async fn run(&self, publisher: &mut impl Publisher, stop: &CancellationToken) -> Result<()> {
        let (sender, pages) = mpsc::channel(1);
        let reading = AbortOnDropHandle::new(tokio::spawn(poll::read(
            self.relay.database.clone(),
            self.reader().await,
            sender,
        )));
        tokio::select! {
            published = self.publish_pages(pages, publisher, stop) => published,
            read = reading => read.unwrap_or_else(|panic| Err(Error::Unavailable(format!("the reader stopped: {panic}")))),
            saved = self.keep_saving() => saved,
            appended = self.keep_appending() => appended,
            never = self.keep_cleaning() => match never {},
        }
    }

    pub(super) async fn drain(&self, publisher: &mut impl Publisher) -> Result<()> {
        let mut reader = self.reader().await;
        loop {
            // It comes first, so that the read finds what that work has enqueued.
            let busy = publisher.is_busy().await?;
            let appended = schedule::append_due(self.relay, self.lease).await?;
            let retried = self.dispatch.retry_due(publisher).await?;
            let (records, _) = reader.read(&mut self.relay.database.session().await?).await?;
            let read = !records.is_empty();
            self.publish(&[records], reader.position().clone(), publisher).await?;
            if let Some(wait) = self.dispatch.take_wait() {
                sleep(wait).await;
            } else if !(appended || retried || read) {
                if !busy {
                    return self.save(None).await;
                }
                tokio::select! {
                    () = sleep(Duration::from_millis(5)) => {}
                    broken = publisher.watch() => return Err(broken),
                }
            }
        }
    }

    async fn publish_pages(
        &self,
        mut pages: mpsc::Receiver<Page>,
        publisher: &mut impl Publisher,
        stop: &CancellationToken,
    ) -> Result<()> {
        let mut retries = tokio::time::interval(DUE_POLL);
        retries.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut more_due = false;
        while !stop.is_cancelled() {
            tokio::select! {
                Some(page) = pages.recv() => {
                    let (gathered, position) = poll::gather(page, &mut pages, publisher.pages_wanted()).await;
                    self.publish(&gathered, position, publisher).await?;
                }
                () = async { if !more_due { retries.tick().await; } } => more_due = self.dispatch.retry_due(publisher).await?,
                broken = publisher.watch() => return Err(broken),
                () = stop.cancelled() => {}
            }
        }
        self.save(None).await
    }

    async fn publish(
        &self,
        pages: &[Records],
        position: Position,
        publisher: &mut impl Publisher,
    ) -> Result<()> {
        let aside = self.dispatch.publish(pages, publisher).await?;
        if aside.is_empty() {
            self.positions.lock().await.published = position;
            self.advanced.notify_one();
        } else {
            // The next page must find these keys held.
            self.save(Some((&aside, position))).await?;
        }
        self.relay.health.beat();
        Ok(())
    }

    /// Saves the latest position, or a new one together with the messages that its page set aside.
    async fn save(&self, page: Option<(&Aside<'_>, Position)>) -> Result<()> {
        let (aside, position) = page.unzip();
        let mut positions = self.positions.lock().await;
        let position = position.unwrap_or_else(|| positions.published.clone());
        if position == positions.saved && aside.is_none() {
            return Ok(());
        }
        let mut session = self.relay.database.session().await?;
        let mut tx = session.begin().await?;
        if let Some(aside) = aside {
            self.dispatch.set_aside(&mut tx, aside).await?;
        }
        self.lease.check(&mut tx).await?;
        position.save(&mut tx, &self.relay.subscription).await?;
        tx.commit().await?;
        *positions = Positions { published: position.clone(), saved: position };
        Ok(())
    }

    async fn keep_saving(&self) -> Result<()> {
        loop {
            self.advanced.notified().await;
            match self.save(None).await {
                Err(error) if error.cause() == Cause::Contention => self.advanced.notify_one(),
                saved => saved?,
            }
            sleep(SAVE_GAP).await;
        }
    }

    async fn keep_appending(&self) -> Result<()> {
        loop {
            match schedule::append_due(self.relay, self.lease).await {
                Ok(true) => poll::wake(),
                Err(error) if error.cause() != Cause::Contention => return Err(error),
                _ => sleep(DUE_POLL).await,
            }
        }
    }

    /// A failure here must not stop delivery, so it is only reported.
    async fn keep_cleaning(&self) -> std::convert::Infallible {
        let Relay { database, subscription, retention, .. } = self.relay;
        loop {
            sleep((*retention / 6).clamp(Duration::from_millis(100), Duration::from_secs(60))).await;
            let cleaned = async {
                log::remove_old(database, self.lease, *retention).await?;
                held::sweep(database, Side::Relay, subscription, *retention).await?;
                held::sweep(database, Side::Relay, schedule::OWNER, *retention).await
            };
            if let Err(error) = cleaned.await {
                tracing::warn!("the relay could not remove old messages, and will try again: {error}");
            }
        }
    }
}
