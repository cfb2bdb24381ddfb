//! Request keys: a repeated request gets the first one's result.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use evenkeel_store::{Database, Error, InTransaction, Link, Result, Schema, sql};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};

use crate::inbox::digest;

/// Remembers the results of requests by the key that the client sent with them, such as an `Idempotency-Key`.
///
/// ```no_run
/// # use evenkeel_consumer::{Request, RequestKeys};
/// # async fn pay(pool: sqlx::PgPool, keys: RequestKeys, key: &str, cents: i64) -> anyhow::Result<i64> {
/// let mut tx = pool.begin().await?;
/// let payment = match keys.start(&mut tx, "customer 7", key, &cents).await? {
///     Request::Repeat(payment) => payment,
///     Request::Different => anyhow::bail!("this key was used for another request"),
///     Request::First(started) => {
///         let insert = sqlx::query_scalar("INSERT INTO payments (cents) VALUES ($1) RETURNING id");
///         let payment: i64 = insert.bind(cents).fetch_one(&mut *tx).await?;
///         started.finish(&mut tx, payment).await?
///     }
/// };
/// tx.commit().await?;
/// # Ok(payment)
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct RequestKeys {
    database: Database,
    retention: Duration,
    /// By shard, when it was last swept.
    swept: Arc<Mutex<HashMap<Option<String>, Instant>>>,
}

/// What is known of a request's key.
#[derive(Debug)]
#[must_use]
pub enum Request<T> {
    /// It is new. Do the work, and [`finish`](Started::finish) in the same transaction.
    First(Started),
    /// The same request was done before, with this result.
    Repeat(T),
    /// The key was used for a different request. Refuse this one.
    Different,
}

/// A request whose result is yet to be stored.
#[derive(Debug)]
#[must_use = "call `finish`, or repeats will find no result"]
pub struct Started {
    key: String,
    schema: Option<Schema>,
}

impl RequestKeys {
    /// Keys in this database, remembered for 7 days. Expired ones are removed in the background as new ones come.
    pub fn new(database: impl Into<Database>) -> Self {
        Self { database: database.into(), retention: Duration::from_secs(7 * 86_400), swept: Arc::default() }
    }

    /// How long a key is remembered at least.
    #[must_use]
    pub fn retention(self, retention: Duration) -> Self {
        Self { retention, ..self }
    }

    /// Claims a key. If another transaction has it, this waits for that one's outcome; a rollback frees the key.
    ///
    /// `scope` says whose key it is, so that no client can get another's result by sending the same key.
    /// In a transaction that was opened on a key's shard, it is stored there, and moves with that key's bucket.
    pub async fn start<T: DeserializeOwned>(
        &self,
        tx: &mut impl InTransaction,
        scope: &str,
        key: &str,
        request: &(impl Serialize + ?Sized),
    ) -> Result<Request<T>> {
        if key.is_empty() {
            return Err(Error::Invalid("the request key is empty".into()));
        }
        let key = digest(serde_json::json!([scope, key]).to_string().as_bytes());
        let mut request = serde_json::to_value(request).map_err(not_json)?;
        request.sort_all_objects();
        let request = digest(request.to_string().as_bytes());
        let (schema, route) = (self.database.schema(), tx.route().cloned());
        let mut link = Link::borrowed(tx.in_transaction()?, schema);
        self.sweep_now_and_then(route.as_ref().map(|route| &route.database));
        let bucket = route.map(|route| i64::from(route.bucket.number()));
        // MySQL's INSERT IGNORE leaves waiters with shared locks, and they deadlock if the first rolls back.
        let claim = self.database.dialect().pick(
            "{if absent}",
            "ON DUPLICATE KEY UPDATE key_digest = key_digest",
            "{if absent}",
        );
        let token = format!("started {}", fastrand::u128(..));
        loop {
            let insert = sql(format!(
                "INSERT INTO evenkeel_requests (key_digest, request_digest, result, expires_at, bucket)
                 VALUES ($1, $2, $3, {{now + $4}}, $5) {claim}"
            ));
            insert
                .bind(&key)
                .bind(&request)
                .bind(&token)
                .bind(self.retention)
                .bind(bucket)
                .execute(&mut link)
                .await?;
            let stored =
                sql("SELECT request_digest, result FROM evenkeel_requests WHERE key_digest = $1 {for share}");
            // It may have expired between the two statements.
            let Some(stored) = stored.bind(&key).optional(&mut link).await? else { continue };
            let result: String = stored.get(1)?;
            return if result == token {
                Ok(Request::First(Started { key, schema: schema.cloned() }))
            } else if stored.get::<String>(0)? != request {
                Ok(Request::Different)
            } else if result.starts_with("started ") {
                Err(Error::Invalid(
                    "this request was done before, but `finish` stored no result for it".into(),
                ))
            } else {
                let unreadable =
                    |error| Error::Invalid(format!("the stored result is of another type: {error}"));
                serde_json::from_str(&result).map(Request::Repeat).map_err(unreadable)
            };
        }
    }

    fn sweep_now_and_then(&self, shard: Option<&Database>) {
        let (mut swept, name) = (self.swept.lock(), shard.map(Database::to_string));
        if swept.get(&name).is_none_or(|at| at.elapsed() > self.retention.min(Duration::from_secs(60))) {
            swept.insert(name, Instant::now());
            let database = shard.unwrap_or(&self.database).clone();
            tokio::spawn(async move {
                if let Err(error) = sweep(&database).await {
                    tracing::warn!("expired request keys could not be removed, and will be later: {error}");
                }
            });
        }
    }
}

impl Started {
    /// Stores the result for repeats, and gives it back.
    pub async fn finish<T: Serialize>(self, tx: &mut impl InTransaction, result: T) -> Result<T> {
        let json = serde_json::to_string(&result).map_err(not_json)?;
        let update =
            sql("UPDATE evenkeel_requests SET result = $2 WHERE key_digest = $1").bind(&self.key).bind(json);
        match update.execute(&mut Link::borrowed(tx.in_transaction()?, self.schema.as_ref())).await? {
            0 => Err(Error::Invalid("a request must finish in the transaction that started it".into())),
            _ => Ok(result),
        }
    }
}

fn not_json(error: serde_json::Error) -> Error {
    Error::Invalid(format!("a request and its result must be expressible as JSON: {error}"))
}

async fn sweep(database: &Database) -> Result<()> {
    let find = sql("SELECT key_digest FROM evenkeel_requests WHERE expires_at < {now} LIMIT 500");
    let remove = sql("DELETE FROM evenkeel_requests WHERE key_digest = ANY($1) AND expires_at < {now}");
    database.sweep::<String>(find, remove).await
}
