//! Messages under which the connection broke while the database was well.
//!
//! Once or twice, that is the network. A message that does it every time, say by crashing its server process,
//! would otherwise pass for an outage for ever.

use std::collections::HashMap;

use evenkeel_store::held::{Fault, Next};
use parking_lot::Mutex;

use super::queue::Item;

const RUN_ALONE: u32 = 2;
const CHARGE: u32 = 4;
const MAX_REMEMBERED: usize = 50_000;

/// It outlives a run of the lanes, which each broken connection ends.
#[derive(Default)]
pub(crate) struct Strikes(Mutex<HashMap<String, (u32, String)>>);

impl Strikes {
    pub(super) fn add(&self, items: &[Item], error: &str) {
        let mut all = self.0.lock();
        if all.len() > MAX_REMEMBERED {
            all.clear();
        }
        for item in items {
            let (count, last_error) = all.entry(item.message.id().into()).or_default();
            // Only what it does alone can be charged to it.
            *count = if items.len() == 1 { *count + 1 } else { (*count + 1).min(RUN_ALONE) };
            error.clone_into(last_error);
        }
    }

    pub(super) fn apply(&self, item: &mut Item) {
        let mut all = self.0.lock();
        match all.get(item.message.id()) {
            Some((CHARGE.., error)) => {
                let error = format!("the connection broke each time that it was handled: {error}");
                item.fault = Some(Fault { error, next: Next::Retry });
                all.insert(item.message.id().into(), (CHARGE - 1, String::new()));
            }
            Some((RUN_ALONE.., _)) => item.limit = 1,
            _ => {}
        }
    }
}
