//! What librdkafka calls back: logs, errors and token requests, for producers and consumers alike.

use std::{
    error::Error as StdError,
    fmt,
    time::{Duration, Instant},
};

use evenkeel_store::Error;
use jiff::Timestamp;
use parking_lot::Mutex;
use rdkafka::{
    ClientContext,
    client::OAuthToken,
    config::RDKafkaLogLevel,
    consumer::{BaseConsumer, ConsumerContext, Rebalance},
    error::{KafkaError, RDKafkaErrorCode},
};

use super::{Kafka, TokenSource};

/// A client that cannot connect says so several times a second.
const WARNING_GAP: Duration = Duration::from_secs(30);

/// What one kind of client adds to the callbacks that all share.
pub trait Role: Send + Sync + Sized + 'static {
    /// Called before a consumer's assignment changes.
    fn before_rebalance(&self, _change: &Rebalance<'_>) {}
    /// Called after it has changed.
    fn after_rebalance(&self, _consumer: &BaseConsumer<Context<Self>>) {}
}

impl Role for () {}

/// The callbacks of a client.
pub struct Context<R> {
    /// Its own part.
    pub role: R,
    brokers: String,
    tokens: Option<TokenSource>,
    trouble: Mutex<Trouble>,
}

#[derive(Default)]
struct Trouble {
    latest: Option<String>,
    warned: Option<Instant>,
}

impl<R> Context<R> {
    pub(super) fn new(kafka: &Kafka, role: R) -> Self {
        Self { role, brokers: kafka.brokers.clone(), tokens: kafka.tokens.clone(), trouble: Mutex::default() }
    }

    /// An outage. A call only sees a timeout; the reason, such as a refused login, came to the callback.
    pub fn outage(&self, symptom: impl fmt::Display) -> Error {
        let latest = self.trouble.lock().latest.clone();
        Error::Unavailable(format!(
            "cannot reach Kafka at {}: {}; check that it is running, its address, and the security settings",
            self.brokers,
            latest.unwrap_or_else(|| symptom.to_string())
        ))
    }
}

impl<R: Role> ClientContext for Context<R> {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(target: "librdkafka", "{facility} {message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        // That one follows the error that says why.
        if error.rdkafka_error_code() == Some(RDKafkaErrorCode::AllBrokersDown) {
            return;
        }
        let mut trouble = self.trouble.lock();
        trouble.latest = Some(reason.into());
        if trouble.warned.is_none_or(|warned| warned.elapsed() > WARNING_GAP) {
            trouble.warned = Some(Instant::now());
            tracing::warn!("Kafka: {reason}");
        }
    }

    fn generate_oauth_token(&self, _: Option<&str>) -> Result<OAuthToken, Box<dyn StdError>> {
        let tokens = self
            .tokens
            .as_ref()
            .ok_or("OAUTHBEARER needs `Kafka::oauth`, or `token_command` under [kafka]")?;
        let token = tokens().map_err(|error| error as Box<dyn StdError>)?;
        let lifetime_ms = Timestamp::now().checked_add(token.expires_in)?.as_millisecond();
        Ok(OAuthToken { token: token.value, principal_name: token.principal, lifetime_ms })
    }
}

impl<R: Role> ConsumerContext for Context<R> {
    fn pre_rebalance(&self, _: &BaseConsumer<Self>, change: &Rebalance<'_>) {
        self.role.before_rebalance(change);
    }

    fn post_rebalance(&self, consumer: &BaseConsumer<Self>, _: &Rebalance<'_>) {
        self.role.after_rebalance(consumer);
    }
}
