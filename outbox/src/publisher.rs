//! The seam between the relay and a broker.

use evenkeel_store::{Health, Record, Result, held::Fault};

/// Where a relay sends messages.
///
/// An `Err` from any method is an outage. The relay blames no message, waits, calls [`open`](Self::open) again and
/// resumes from its stored position, so a publisher must bear repeats. Any call may be cancelled.
pub trait Publisher: Send {
    /// The kind of destination. A subscription records it, and refuses a relay of another kind.
    fn kind(&self) -> &'static str;

    /// Gets ready to publish, and forgets whatever was under way. Called each time the relay becomes the leader.
    fn open(&mut self, subscription: &Subscription) -> impl Future<Output = Result<()>> + Send;

    /// Stores the records durably, those of each topic and key in order, and returns those that cannot be stored.
    ///
    /// After a rejected record, no later one of its topic and key may be stored. Those need not be returned.
    /// A record that is still under way may be returned with [`Next::Wait`](crate::Next::Wait), and then comes again.
    fn publish(&mut self, records: &[Record<'_>]) -> impl Future<Output = Result<Vec<Rejection>>> + Send;

    /// How many pages of a backlog it wants in one call, where a call has a high fixed cost.
    fn pages_wanted(&self) -> usize {
        1
    }

    /// Whether it has work of its own that is due or under way, which [`Relay::drain`](crate::Relay::drain) waits for.
    fn is_busy(&mut self) -> impl Future<Output = Result<bool>> + Send {
        std::future::ready(Ok(false))
    }

    /// Ends with an error if the publisher breaks down between calls. Called, and cancelled, while the relay is idle.
    fn watch(&mut self) -> impl Future<Output = evenkeel_store::Error> + Send {
        std::future::pending()
    }

    /// Ends what [`open`](Self::open) began.
    fn close(&mut self) -> impl Future<Output = ()> + Send;
}

/// What a publisher is opened for.
#[derive(Clone, Debug)]
pub struct Subscription {
    /// Its name.
    pub name: String,
    /// The identity of the outbox that it reads.
    pub source: String,
    /// The relay's health. A publisher that takes long over a batch beats it while it makes progress.
    pub health: Health,
}

/// A record that cannot be stored.
#[derive(Clone, Debug)]
pub struct Rejection {
    /// Its index in the batch.
    pub index: usize,
    /// Why, and whether to try again.
    pub fault: Fault,
}
