//! What is compared with what.

use anyhow::Result;
use evenkeel_store::Dialect;

use super::consume::{Consume, Consumer, Feed};
use super::debezium::Tuning;
use super::drain::{Drain, Hindrance};
use super::effects::Work;
use super::enqueue::Enqueue;
use super::latency;
use super::relay::Relay;
use super::testbed::Testbed;
use super::workload::Shape;
use crate::report::Figures;

pub(super) struct Scenario {
    pub(super) name: &'static str,
    pub(super) about: &'static str,
    /// Ratios are to the first.
    pub(super) contenders: Vec<(&'static str, Trial)>,
}

/// One contender doing one piece of work.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Trial {
    Drain(Drain),
    Latency(Relay),
    AfterQuiet,
    Enqueue(Enqueue),
    Consume(Consume),
}

impl Trial {
    pub(super) async fn run(self, testbed: &mut Testbed) -> Result<Figures> {
        match self {
            Self::Drain(drain) => drain.run(testbed).await,
            Self::Latency(relay) => latency::steady(testbed, relay).await,
            Self::AfterQuiet => latency::after_quiet(testbed, Relay::Command).await,
            Self::Enqueue(enqueue) => enqueue.run(testbed).await,
            Self::Consume(consume) => consume.run(testbed).await,
        }
    }

    pub(super) fn is_debezium(self) -> bool {
        matches!(
            self,
            Self::Drain(Drain { relay: Relay::Debezium(_), .. }) | Self::Latency(Relay::Debezium(_))
        )
    }

    pub(super) fn is_peer(self) -> bool {
        self.is_debezium() || matches!(self, Self::Consume(Consume { consumer: Consumer::UsualLoop, .. }))
    }

    /// A minute of waiting is spent once, however many rounds there are.
    pub(super) fn is_repeated(self) -> bool {
        self != Self::AfterQuiet
    }
}

const SHAPE: Shape = Shape::STANDARD;
const DEBEZIUM: Relay = Relay::Debezium(Tuning::Throughput);
const STANDARD: Drain =
    Drain { relay: Relay::Command, dialect: Dialect::Postgres, shape: SHAPE, hindrance: None };

/// Unmeasured runs, because a cold JVM runs at half speed: Debezium's, and the broker's too.
pub(super) fn warm_up() -> [Trial; 4] {
    [
        drain(Relay::Command, Shape { messages: 300_000, ..SHAPE }),
        Trial::Latency(Relay::Command),
        Trial::Latency(Relay::Debezium(Tuning::Latency)),
        drain(DEBEZIUM, Shape { messages: 600_000, ..SHAPE }),
    ]
}

pub(super) fn targets() -> Vec<Scenario> {
    let singly = Shape { per_transaction: 1, ..SHAPE };
    vec![
        Scenario {
            name: "drain",
            about: "Drain 1,000,000 messages of 256 bytes over 10,000 keys, written 100 a transaction",
            contenders: vec![("Debezium", drain(DEBEZIUM, SHAPE)), ("evenkeel", Trial::Drain(STANDARD))],
        },
        Scenario {
            name: "drain-singly",
            about: "Drain 1,000,000 messages written one a transaction",
            contenders: vec![
                ("Debezium", drain(DEBEZIUM, singly)),
                ("evenkeel", drain(Relay::Command, singly)),
            ],
        },
        Scenario {
            name: "latency",
            about: "From sending the committing statement to a consumer having the message, at 1,000 a second",
            contenders: vec![
                ("Debezium", Trial::Latency(Relay::Debezium(Tuning::Latency))),
                ("evenkeel", Trial::Latency(Relay::Command)),
            ],
        },
        Scenario {
            name: "idle",
            about: "The first message after a minute of quiet, measured once",
            contenders: vec![("evenkeel", Trial::AfterQuiet)],
        },
        variant(
            "old-snapshot",
            "Drain with an old snapshot and an open writer held",
            Drain { hindrance: Some(Hindrance::OldTransactions), ..STANDARD },
        ),
        Scenario {
            name: "enqueue",
            about: "8 connections each insert an order and a message, and commit",
            contenders: vec![
                ("plain table", Trial::Enqueue(Enqueue::PlainTable)),
                ("evenkeel, library", Trial::Enqueue(Enqueue::Library)),
                ("evenkeel, SQL", Trial::Enqueue(Enqueue::Sql)),
            ],
        },
        Scenario {
            name: "consume",
            about: "Consume from Kafka with one insert per message, on 8 connections",
            contenders: vec![
                ("usual loop", consume(Consumer::UsualLoop, Work::Insert, 20_000)),
                ("evenkeel, handler", consume(Consumer::Library(Feed::Kafka), Work::Insert, 100_000)),
                ("evenkeel, batch handler", consume(Consumer::Batch(Feed::Kafka), Work::Insert, 250_000)),
                ("evenkeel consume", consume(Consumer::Command, Work::Insert, 100_000)),
            ],
        },
        Scenario {
            name: "hot-rows",
            about: "Consume with handlers that each update one of the same ten rows",
            contenders: vec![
                ("usual loop", consume(Consumer::UsualLoop, Work::UpdateStock, 15_000)),
                ("evenkeel", consume(Consumer::Library(Feed::Kafka), Work::UpdateStock, 15_000)),
            ],
        },
        Scenario {
            name: "slow-handler",
            about: "Consume one partition of 1,000 keys with a 5 ms handler",
            contenders: vec![
                ("in sequence", slow(Consumer::UsualLoop, 1, 400)),
                ("evenkeel, 64 lanes", slow(Consumer::Library(Feed::Kafka), 64, 25_000)),
            ],
        },
    ]
}

pub(super) fn shapes() -> Vec<Scenario> {
    let shaped = |shape| Drain { shape, ..STANDARD };
    vec![
        variant("mysql", "Drain from MySQL", Drain { dialect: Dialect::MySql, ..STANDARD }),
        variant("sqlite", "Drain from SQLite", Drain { dialect: Dialect::Sqlite, ..STANDARD }),
        Scenario {
            name: "local",
            about: "Deliver from the outbox to a consumer in the same process, with no broker",
            contenders: vec![
                ("from Kafka, handler", consume(Consumer::Library(Feed::Kafka), Work::Insert, 100_000)),
                ("local, handler", consume(Consumer::Library(Feed::Local), Work::Insert, 100_000)),
                ("local, batch handler", consume(Consumer::Batch(Feed::Local), Work::Insert, 250_000)),
            ],
        },
        variant(
            "library",
            "Drain with the relay inside the service",
            Drain { relay: Relay::Library, ..STANDARD },
        ),
        variant("small", "Drain payloads of 50 bytes", shaped(Shape { payload_bytes: 50, ..SHAPE })),
        variant(
            "large",
            "Drain 1,000 payloads of 500 KB",
            shaped(Shape { messages: 1000, payload_bytes: 500_000, per_transaction: 1, ..SHAPE }),
        ),
        variant("hot-key", "Drain messages that all have one key", shaped(Shape { keys: 1, ..SHAPE })),
        variant(
            "held-keys",
            "Drain behind 10,000 keys that are held because their topic is missing",
            Drain { hindrance: Some(Hindrance::HeldKeys(10_000)), ..STANDARD },
        ),
        Scenario {
            name: "backlog",
            about: "Drain ten times the backlog",
            contenders: vec![
                ("500,000", drain(Relay::Command, Shape { messages: 500_000, ..SHAPE })),
                ("5,000,000", drain(Relay::Command, Shape { messages: 5_000_000, ..SHAPE })),
            ],
        },
        // Last, because the broker goes on deleting its topics for a while.
        variant(
            "many-topics",
            "Drain to 1,000 topics of one partition",
            shaped(Shape { topics: 1000, partitions: 1, ..SHAPE }),
        ),
    ]
}

/// Compares a drain with the standard one.
fn variant(name: &'static str, about: &'static str, drain: Drain) -> Scenario {
    Scenario {
        name,
        about,
        contenders: vec![("standard drain", Trial::Drain(STANDARD)), (name, Trial::Drain(drain))],
    }
}

fn drain(relay: Relay, shape: Shape) -> Trial {
    Trial::Drain(Drain { relay, shape, ..STANDARD })
}

/// Each contender gets enough messages for a few seconds' work.
fn consume(consumer: Consumer, work: Work, messages: usize) -> Trial {
    Trial::Consume(Consume { consumer, work, connections: 8, shape: Shape { messages, ..SHAPE } })
}

fn slow(consumer: Consumer, connections: u32, messages: usize) -> Trial {
    let shape = Shape { messages, partitions: 1, keys: 1000, ..SHAPE };
    Trial::Consume(Consume { consumer, work: Work::Wait, connections, shape })
}
