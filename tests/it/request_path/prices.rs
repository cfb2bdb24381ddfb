//! An instance of a service with a cache of the table `prices`, whose loads and feed a test can hold up.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use evenkeel_cache::{Builder, Cache, Caches, LoadError, invalidation};
use evenkeel_outbox::Outbox;
use evenkeel_servers::Proxy;
use evenkeel_store::{Database, sql};
use evenkeel_tests::{Db, until};
use tokio::{sync::oneshot, task::JoinHandle};

/// So long that a busy machine does not make a cache pass itself by.
pub(super) const LAX: Duration = Duration::from_secs(10);

type Gate = (oneshot::Sender<()>, oneshot::Receiver<()>);

pub(super) struct Instance {
    pub(super) caches: Caches,
    pub(super) cache: Cache<i64, i64>,
    loads: Arc<AtomicU64>,
    gate: Arc<Mutex<Option<Gate>>>,
}

/// A read whose load has its value from the database, and has not returned it yet.
pub(super) struct HeldRead {
    open: oneshot::Sender<()>,
    read: JoinHandle<Result<Option<i64>, LoadError>>,
}

impl HeldRead {
    pub(super) async fn finish(self) -> Option<i64> {
        self.open.send(()).unwrap();
        self.read.await.unwrap().unwrap()
    }
}

/// Keys 0 to 3 have the value 0.
pub(super) async fn with_prices(db: Db) -> Db {
    db.create_table("prices", "k BIGINT PRIMARY KEY, n BIGINT NOT NULL").await;
    db.run("INSERT INTO prices VALUES (0, 0), (1, 0), (2, 0), (3, 0)").await;
    db
}

/// Commits a value and its invalidation, as a service with no cache would.
pub(super) async fn write(db: &Db, key: i64, value: i64) {
    let mut session = db.app.session().await.unwrap();
    let mut tx = session.begin().await.unwrap();
    sql("UPDATE prices SET n = $2 WHERE k = $1").bind(key).bind(value).execute(&mut tx).await.unwrap();
    Outbox::new().enqueue(&mut tx.connection(), invalidation("prices", &key).unwrap()).await.unwrap();
    tx.commit().await.unwrap();
}

/// Caches whose feed, and nothing else, goes through the proxy.
pub(super) async fn behind_proxy(db: &Db, staleness: Duration) -> (Caches, Proxy) {
    let proxy = Proxy::start(db.port()).unwrap();
    let database = Database::open(&db.url_through(proxy.port()).parse().unwrap()).unwrap();
    (Caches::builder(database).max_staleness(staleness).start().await.unwrap(), proxy)
}

pub(super) async fn caches(db: &Db) -> Caches {
    Caches::builder(&db.app).max_staleness(LAX).start().await.unwrap()
}

impl Instance {
    pub(super) async fn new(db: &Db) -> Self {
        Self::over(db, caches(db).await, |cache| cache)
    }

    pub(super) fn over(
        db: &Db,
        caches: Caches,
        set: impl FnOnce(Builder<i64, i64>) -> Builder<i64, i64>,
    ) -> Self {
        let (loads, gate) = (Arc::<AtomicU64>::default(), Arc::<Mutex<Option<Gate>>>::default());
        let (database, counted, gated) = (db.app.clone(), loads.clone(), gate.clone());
        let cache = set(caches.cache("prices").timeout(Duration::from_secs(90))).load(move |key: i64| {
            counted.fetch_add(1, SeqCst);
            let (database, gate) = (database.clone(), gated.lock().unwrap().take());
            async move {
                let select = sql("SELECT n FROM prices WHERE k = $1").bind(key);
                let value = select.column(&mut database.session().await?).await?.pop();
                if let Some((reached, open)) = gate {
                    reached.send(()).unwrap();
                    open.await.unwrap();
                }
                evenkeel_store::Result::<_>::Ok(value)
            }
        });
        Self { caches, cache: cache.unwrap(), loads, gate }
    }

    pub(super) async fn get(&self, key: i64) -> Option<i64> {
        self.cache.get(&key).await.unwrap()
    }

    pub(super) fn loads(&self) -> u64 {
        self.loads.load(SeqCst)
    }

    /// Returns once it has applied every invalidation so far, and serves from its cache.
    pub(super) async fn settle(&self) {
        self.caches.catch_up().await;
        until("the caches are fresh", async || self.caches.is_fresh()).await;
    }

    pub(super) async fn until_it_reads(&self, key: i64, value: i64) {
        until(&format!("key {key} reads {value}"), async || self.get(key).await == Some(value)).await;
    }

    pub(super) async fn hold_a_read(&self, key: i64) -> HeldRead {
        let ((reached, has_read), (open, opened), cache) =
            (oneshot::channel(), oneshot::channel(), self.cache.clone());
        *self.gate.lock().unwrap() = Some((reached, opened));
        let read = tokio::spawn(async move { cache.get(&key).await });
        tokio::time::timeout(Duration::from_secs(60), has_read).await.expect("it did not load").unwrap();
        HeldRead { open, read }
    }
}
