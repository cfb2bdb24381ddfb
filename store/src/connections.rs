//! The connections that a [`Database`](crate::Database) keeps, and the limit on their number.
//!
//! Each place in the source that asks for a connection has one to itself, and competes with the others for the rest. A
//! plain limit would deadlock once every holder of a connection waited for a second. Here the second is asked for in
//! another place, so the innermost work can always go on. For the same reason a flood of one call starves no other, and
//! the number of connections depends on the kinds of work that run at once, not on the load.

use std::{
    collections::HashMap,
    panic::Location,
    sync::{Arc, LazyLock, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{database::Pool, session::Owned};

/// Below [`Database::patience`](crate::Database::patience), after which MySQL closes an idle connection.
const KEEP_IDLE: Duration = Duration::from_secs(5);

/// By the address of their pool's options, which no other pool can have while they hold the pool.
static OF_POOLS: LazyLock<Mutex<HashMap<usize, Weak<Connections>>>> = LazyLock::new(Mutex::default);

pub(crate) type Caller = &'static Location<'static>;

pub(crate) struct Connections {
    pub(crate) pool: Pool,
    idle: Mutex<Vec<(Owned, Instant)>>,
    shared: Arc<Semaphore>,
    reserved: Mutex<HashMap<Caller, Arc<Semaphore>>>,
}

impl Connections {
    /// One caller can have `limit` at once.
    pub(crate) fn new(pool: Pool, limit: usize) -> Arc<Self> {
        let shared = Arc::new(Semaphore::new(limit.clamp(1, Semaphore::MAX_PERMITS) - 1));
        Arc::new(Self { pool, idle: Mutex::default(), shared, reserved: Mutex::default() })
    }

    /// The same for every handle over this pool, since a service may make a handle for each request.
    pub(crate) fn of(pool: Pool) -> Arc<Self> {
        let address = each_driver!(&pool, Pool(pool) => std::ptr::from_ref(pool.options()).addr());
        let mut known = OF_POOLS.lock();
        if let Some(connections) = known.get(&address).and_then(Weak::upgrade) {
            return connections;
        }
        let limit = each_driver!(&pool, Pool(pool) => pool.options().get_max_connections());
        let connections = Self::new(pool, limit as usize);
        known.retain(|_, connections| connections.strong_count() > 0);
        known.insert(address, Arc::downgrade(&connections));
        connections
    }

    /// Waits for the right to use a connection.
    pub(crate) async fn permit(&self, caller: Caller) -> OwnedSemaphorePermit {
        let reserved =
            self.reserved.lock().entry(caller).or_insert_with(|| Arc::new(Semaphore::new(1))).clone();
        let permit = tokio::select! {
            biased;
            permit = reserved.acquire_owned() => permit,
            permit = self.shared.clone().acquire_owned() => permit,
        };
        permit.expect("the semaphores are never closed")
    }

    pub(crate) fn reuse(&self) -> Option<Owned> {
        let mut idle = self.idle.lock();
        idle.retain(|(_, since)| since.elapsed() < KEEP_IDLE);
        idle.pop().map(|(connection, _)| connection)
    }

    pub(crate) fn keep(&self, connection: Owned) {
        self.idle.lock().push((connection, Instant::now()));
    }

    pub(crate) fn close_idle(&self) {
        self.idle.lock().clear();
    }
}
