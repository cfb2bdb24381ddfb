//! Noticing a commit that did not wait for its synchronous standbys.
//!
//! If that wait is cancelled, as by `pg_cancel_backend`, PostgreSQL reports success, and adds only a warning that the
//! transaction may not have been replicated. No query shows it to an ordinary role, and sqlx hands warnings to nothing
//! but `tracing`. So a commit is polled under a subscriber of our own.

use std::{cell::Cell, future::poll_fn, pin::pin, sync::LazyLock, task::Poll};

use tracing::{
    Dispatch, Event, Level, Metadata, Subscriber, dispatcher,
    level_filters::{LevelFilter, STATIC_MAX_LEVEL},
    span,
};

use crate::{Error, Result, Session, sql};

thread_local! {
    static WARNED: Cell<bool> = const { Cell::new(false) };
}

/// While `tracing` knows of only one subscriber, it lets whichever thread first comes by an event turn it off for all.
static LISTENERS: LazyLock<[Dispatch; 2]> =
    LazyLock::new(|| [Dispatch::new(Listener), Dispatch::new(Listener)]);

/// Once any subscriber has been used, `tracing` no longer falls back on the `log` crate. A process that has none is
/// spared that, unless its server has synchronous standbys.
fn is_listening() -> bool {
    dispatcher::has_been_set() && STATIC_MAX_LEVEL >= LevelFilter::WARN
}

/// For each new connection to PostgreSQL.
pub(crate) async fn listen_if_needed(session: &mut Session) -> Result<()> {
    let named = sql("SELECT 1 WHERE current_setting('synchronous_standby_names', true) <> ''");
    if is_listening() || named.optional(session).await?.is_none() {
        return Ok(());
    }
    tracing::warn!(
        "the server has synchronous standbys, so evenkeel listens to `tracing`: for its events to keep reaching `log`, \
         turn on its feature `log-always`"
    );
    dispatcher::with_default(&LISTENERS[0], || {});
    if is_listening() {
        return Ok(());
    }
    session.discard_on_drop();
    Err(Error::Setup(
        "a commit that missed the synchronous standbys would go unnoticed, since `tracing` is built without warnings: \
         remove its `max_level_` feature, or raise it to `warn`"
            .into(),
    ))
}

/// Runs the commit of a transaction of our own, which nothing else gives PostgreSQL cause to warn about.
pub(crate) async fn awaited(commit: impl Future<Output = Result<()>>) -> Result<()> {
    if !is_listening() {
        return commit.await;
    }
    let (mut commit, mut warned) = (pin!(commit), false);
    poll_fn(|context| -> Poll<Result<()>> {
        let polled = dispatcher::with_default(&LISTENERS[0], || commit.as_mut().poll(context));
        warned |= WARNED.take();
        polled
    })
    .await?;
    if warned {
        let doubt =
            "a commit's wait for the synchronous standbys was cancelled, so a failover could still undo it";
        return Err(Error::Unavailable(doubt.into()));
    }
    Ok(())
}

struct Listener;

impl Subscriber for Listener {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "sqlx::postgres::notice" && *metadata.level() == Level::WARN
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::WARN)
    }

    fn event(&self, event: &Event<'_>) {
        WARNED.set(WARNED.get() || self.enabled(event.metadata()));
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
