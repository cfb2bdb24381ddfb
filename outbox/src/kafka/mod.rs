//! Kafka: how to reach it, and the publisher.

mod context;
mod producer;
mod publisher;
mod topics;

use std::{collections::BTreeMap, error::Error as StdError, fmt, sync::Arc, time::Duration};

#[doc(hidden)]
pub use context::{Context, Role};
use evenkeel_store::{Error, Result};
pub use publisher::KafkaPublisher;
use rdkafka::{ClientConfig, config::FromClientConfigAndContext, error::KafkaError};

/// Properties that a promise rests on, each with the values that a user may repeat.
const RESERVED: &[(&str, &[&str])] = &[
    ("acks", &["all", "-1"]),
    ("request.required.acks", &["all", "-1"]),
    ("enable.idempotence", &["true"]),
    ("enable.gapless.guarantee", &["true"]),
    ("partitioner", &["murmur2_random"]),
    ("message.timeout.ms", &["0"]),
    ("delivery.timeout.ms", &["0"]),
    ("retries", &[]),
    ("message.send.max.retries", &[]),
    ("queuing.strategy", &["fifo"]),
    ("queue.buffering.max.messages", &[]),
    ("queue.buffering.max.kbytes", &[]),
    ("delivery.report.only.error", &["false"]),
    ("transactional.id", &[]),
    ("group.id", &[]),
    ("enable.auto.commit", &["false"]),
    ("auto.commit.enable", &["false"]),
    ("enable.auto.offset.store", &["false"]),
    ("auto.offset.reset", &["earliest"]),
    ("isolation.level", &["read_committed"]),
];

/// A token for SASL/OAUTHBEARER.
#[derive(Clone)]
pub struct Token {
    /// The token itself.
    pub value: String,
    /// Whom it was issued to. It is used only in logs.
    pub principal: String,
    /// How long it lasts from now. A new one is asked for at four fifths of that.
    pub expires_in: Duration,
}

type TokenSource = Arc<dyn Fn() -> Result<Token, Box<dyn StdError + Send + Sync>> + Send + Sync>;

/// How to reach a Kafka cluster, for relays and consumers alike.
#[derive(Clone)]
#[must_use]
pub struct Kafka {
    brokers: String,
    properties: BTreeMap<String, String>,
    tokens: Option<TokenSource>,
}

impl Kafka {
    /// The cluster behind these brokers: `host:port`, with commas between several.
    pub fn new(brokers: impl Into<String>) -> Self {
        Self { brokers: brokers.into(), properties: BTreeMap::new(), tokens: None }
    }

    /// Sets a librdkafka property, such as `security.protocol`. One that would break a promise is refused.
    pub fn property(mut self, name: &str, value: &str) -> Result<Self> {
        // librdkafka also takes a topic's properties with this prefix.
        let plain = name.strip_prefix("topic.").unwrap_or(name);
        match RESERVED.iter().find(|(reserved, _)| *reserved == plain) {
            Some((_, allowed)) if allowed.contains(&value) => return Ok(self),
            Some(_) => {
                return Err(Error::Invalid(format!(
                    "the Kafka property `{name}` is set by evenkeel, since messages could otherwise be lost or \
                     reordered: remove it"
                )));
            }
            None => drop(ClientConfig::new().set(name, value).create_native_config().map_err(invalid)?),
        }
        self.properties.insert(name.into(), value.into());
        Ok(self)
    }

    /// Logs in with SASL/OAUTHBEARER. `token` runs on a thread of its own and may block.
    /// A failure, like a refused token, is an outage.
    pub fn oauth(
        mut self,
        token: impl Fn() -> Result<Token, Box<dyn StdError + Send + Sync>> + Send + Sync + 'static,
    ) -> Self {
        self.properties.entry("security.protocol".into()).or_insert_with(|| "SASL_SSL".into());
        self.properties.insert("sasl.mechanism".into(), "OAUTHBEARER".into());
        Self { tokens: Some(Arc::new(token)), ..self }
    }

    /// The publisher for a [`Relay`](crate::Relay).
    pub fn publisher(&self) -> KafkaPublisher {
        KafkaPublisher::new(self.clone())
    }

    /// A property that the user has set.
    #[doc(hidden)]
    pub fn given(&self, name: &str) -> Option<&str> {
        self.properties.get(name).map(String::as_str)
    }

    /// A client with our `defaults`, then the user's properties, then what is `fixed`.
    #[doc(hidden)]
    pub fn client<R: Role, C: FromClientConfigAndContext<Context<R>>>(
        &self,
        defaults: &[(&str, &str)],
        fixed: &[(&str, &str)],
        role: R,
    ) -> Result<C> {
        // Started by librdkafka, OpenSSL would free its state at exit, under client threads that still run.
        openssl_sys::init();
        let common = [
            ("bootstrap.servers", self.brokers.as_str()),
            ("client.id", "evenkeel"),
            ("socket.keepalive.enable", "true"),
            ("socket.nagle.disable", "true"),
            ("reconnect.backoff.max.ms", "1000"),
        ];
        let own = self.properties.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let mut config = ClientConfig::new();
        for (name, value) in
            common.into_iter().chain(defaults.iter().copied()).chain(own).chain(fixed.iter().copied())
        {
            // The client applies them in no order, so each must have one spelling.
            let name = match name {
                "compression.codec" => "compression.type",
                "queue.buffering.max.ms" => "linger.ms",
                "max.in.flight.requests.per.connection" => "max.in.flight",
                "sasl.mechanisms" => "sasl.mechanism",
                name => name,
            };
            config.set(name, value);
        }
        config.create_with_context(Context::new(self, role)).map_err(invalid)
    }
}

/// The error's own text repeats the property's value, which may be a password.
fn invalid(error: KafkaError) -> Error {
    Error::Invalid(match error {
        KafkaError::ClientConfig(_, problem, name, _) => {
            format!("the Kafka property `{name}` is wrong: {problem}")
        }
        other => format!("the Kafka settings are wrong: {other}"),
    })
}

impl fmt::Debug for Kafka {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kafka").field("brokers", &self.brokers).finish_non_exhaustive()
    }
}
