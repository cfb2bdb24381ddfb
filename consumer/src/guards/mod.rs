//! Idempotency for work that does not come as a message. Each guard runs in the caller's transaction.

mod request;
mod transition;

pub use request::{Request, RequestKeys, Started};
pub use transition::{Transition, Transitions};
