//! Due work: durable reminders that something needs doing.
//!
//! An item is a row with a subject and a due time. It says only *that* the subject needs attention; what to do
//! follows from the subject's own rows, so handling an item once too often is harmless. Three rules lose none:
//!
//! - An item is added in the transaction that makes the work necessary.
//! - A claim expires unless it is renewed, and whatever a worker then says about the item is ignored.
//! - An item that is asked for again while it is claimed is not finished by that claim.

use std::{collections::HashMap, pin::pin, time::Duration};

use futures_util::future::{Either, select};

use crate::{Database, Executor, Insert, Result, Tx, Value, sql};

/// How soon a dead worker's items are taken over.
const TERM: Duration = Duration::from_secs(10);
const UNCLAIMED: &str = "due_at <= {now} AND (claimed_until IS NULL OR claimed_until <= {now})";

/// The due work of one kind.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Queue(String);

/// A claimed item.
#[derive(Clone, Debug)]
pub struct Item {
    /// What it is about.
    pub subject: String,
    /// How often it has been claimed since it was last asked for, this time included.
    pub attempts: u32,
    /// Whether the last claim on it ran out, so that its worker may have done more than it stored.
    pub was_abandoned: bool,
    queue: Queue,
    requests: i64,
    claim: i64,
}

impl Queue {
    /// How often a claim must be renewed.
    pub const RENEW_EVERY: Duration = Duration::from_millis(TERM.as_millis() as u64 / 4);

    /// The queue of this name.
    pub fn named(name: impl Into<String>) -> Self {
        Self(name.into())
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.0
    }

    /// Those of these queues that have an item to claim.
    pub async fn with_work(queues: &[Self], on: &mut impl Executor) -> Result<Vec<Self>> {
        let mut found = Vec::new();
        // A probe for each, so that a long queue costs no more than a short one.
        for some in queues.chunks(50) {
            let probe = |number| {
                format!(
                    "SELECT queue FROM (SELECT queue FROM evenkeel_due WHERE queue = ${number} AND {UNCLAIMED} LIMIT 1) q"
                )
            };
            let probes = sql((1..=some.len()).map(probe).collect::<Vec<_>>().join(" UNION ALL "));
            let names = some.iter().fold(probes, |probes, queue| probes.bind(&queue.0)).column(on).await?;
            found.extend(names.into_iter().map(Self));
        }
        Ok(found)
    }

    /// Has these subjects looked at within `delay`. One that is due sooner keeps its time.
    pub async fn add(&self, tx: &mut Tx<'_>, subjects: &[String], delay: Duration) -> Result<()> {
        for subjects in subjects.chunks(5000) {
            sql("UPDATE evenkeel_due
                 SET requests = requests + 1, attempts = 0,
                     due_at = CASE WHEN due_at > {now + $3} THEN {now + $3} ELSE due_at END
                 WHERE queue = $1 AND subject = ANY($2)")
            .bind(&self.0)
            .bind(Value::list(subjects))
            .bind(delay)
            .execute(tx)
            .await?;
            self.add_new(tx, subjects, delay).await?;
        }
        Ok(())
    }

    /// Like [`add`](Self::add), for subjects that the same transaction creates. It may be a user's.
    pub async fn add_new(&self, tx: &mut impl Executor, subjects: &[String], delay: Duration) -> Result<()> {
        self.insert(subjects, delay).execute(tx).await.map(drop)
    }

    /// Like [`add_new`](Self::add_new), but the items are the caller's from the start, which saves a claim.
    pub async fn add_claimed(&self, tx: &mut Tx<'_>, subjects: &[String]) -> Result<Vec<Item>> {
        let claim = fastrand::i64(..);
        self.insert(subjects, Duration::ZERO)
            .constant("attempts", 1_i64)
            .constant("claim", claim)
            .converted("claimed_until", "{now + ?}", subjects.iter().map(|_| TERM))
            .execute(tx)
            .await?;
        let item = |subject| Item {
            subject,
            attempts: 1,
            was_abandoned: false,
            queue: self.clone(),
            requests: 0,
            claim,
        };
        Ok(subjects.iter().cloned().map(item).collect())
    }

    fn insert<'a>(&'a self, subjects: &'a [String], delay: Duration) -> Insert<'a> {
        Insert::into("evenkeel_due")
            .constant("queue", &self.0)
            .column("subject", subjects)
            .converted("due_at", "{now + ?}", subjects.iter().map(|_| delay))
            .if_absent()
    }

    /// Removes items, whoever has them. The transaction must hold the subjects' own rows, and leave no work in them.
    pub async fn remove(&self, tx: &mut Tx<'_>, subjects: &[String]) -> Result<()> {
        let remove = sql("DELETE FROM evenkeel_due WHERE queue = $1 AND subject = ANY($2)");
        remove.bind(&self.0).bind(Value::list(subjects)).execute(tx).await.map(drop)
    }

    /// Claims the items that have been due longest.
    pub async fn claim(&self, database: &Database, limit: usize) -> Result<Vec<Item>> {
        let mut session = database.session().await?;
        let mut tx = session.begin().await?;
        let due = sql(format!(
            "SELECT subject, attempts, requests, claim FROM evenkeel_due WHERE queue = $1 AND {UNCLAIMED}
             ORDER BY due_at, subject LIMIT {limit} {{skip locked}}"
        ));
        let (mut items, claim) = (Vec::new(), fastrand::i64(..));
        for row in due.bind(&self.0).rows(&mut tx).await? {
            let attempts = u32::try_from(row.get::<i64>(1)? + 1).unwrap_or(u32::MAX);
            items.push(Item {
                subject: row.get(0)?,
                attempts,
                was_abandoned: row.get::<Option<i64>>(3)?.is_some(),
                queue: self.clone(),
                requests: row.get(2)?,
                claim,
            });
        }
        if !items.is_empty() {
            sql("UPDATE evenkeel_due SET claim = $3, claimed_until = {now + $4}, attempts = attempts + 1
                 WHERE queue = $1 AND subject = ANY($2)")
            .bind(&self.0)
            .bind(subjects(&items))
            .bind(claim)
            .bind(TERM)
            .execute(&mut tx)
            .await?;
        }
        tx.commit().await?;
        Ok(items)
    }

    /// Those of these items that nobody has taken over. There must be at least one.
    pub async fn ours<'i>(&self, on: &mut impl Executor, items: &'i [Item]) -> Result<Vec<&'i Item>> {
        let claims = sql("SELECT subject, claim FROM evenkeel_due WHERE queue = $1 AND subject = ANY($2)");
        let rows = claims.bind(&self.0).bind(subjects(items)).rows(on).await?;
        let claims: HashMap<String, Option<i64>> =
            rows.iter().map(|row| Ok((row.get(0)?, row.get(1)?))).collect::<Result<_>>()?;
        Ok(items.iter().filter(|item| claims.get(&item.subject) == Some(&Some(item.claim))).collect())
    }

    /// Extends the claims on these items. If that goes on failing, they expire and their workers find out when they
    /// next speak.
    pub async fn renew(&self, database: &Database, items: &[Item]) -> Result<()> {
        if items.is_empty() {
            return Ok(());
        }
        sql("UPDATE evenkeel_due SET claimed_until = {now + $4}
             WHERE queue = $1 AND subject = ANY($2) AND claim = ANY($3)")
        .bind(&self.0)
        .bind(subjects(items))
        .bind(Value::list(items.iter().map(|item| item.claim)))
        .bind(TERM)
        .execute(&mut database.session().await?)
        .await
        .map(drop)
    }

    /// Runs `work`, and renews the claims on these items meanwhile.
    pub async fn holding<T>(&self, database: &Database, items: &[Item], work: impl Future<Output = T>) -> T {
        let keep = async {
            loop {
                tokio::time::sleep(Self::RENEW_EVERY).await;
                _ = self.renew(database, items).await;
            }
        };
        let (Either::Left((outcome, _)) | Either::Right((outcome, _))) = select(pin!(work), pin!(keep)).await;
        outcome
    }
}

fn subjects(items: &[Item]) -> Value<'_> {
    Value::list(items.iter().map(|item| &item.subject))
}

impl Item {
    /// Whether nobody has taken it over.
    pub async fn is_ours(&self, on: &mut impl Executor) -> Result<bool> {
        Ok(!self.queue.ours(on, std::slice::from_ref(self)).await?.is_empty())
    }

    /// Removes it, unless it was asked for again.
    pub async fn finish(&self, on: &mut impl Executor) -> Result<()> {
        let done = sql(
            "DELETE FROM evenkeel_due WHERE queue = $1 AND subject = $2 AND claim = $3 AND requests = $4",
        );
        match done
            .bind(&self.queue.0)
            .bind(&self.subject)
            .bind(self.claim)
            .bind(self.requests)
            .execute(on)
            .await?
        {
            0 => self.put_off(on, Duration::ZERO).await,
            _ => Ok(()),
        }
    }

    /// Gives it back, to be due after `delay`, or at once if it was asked for again.
    pub async fn put_off(&self, on: &mut impl Executor, delay: Duration) -> Result<()> {
        sql("UPDATE evenkeel_due
             SET due_at = CASE WHEN requests = $4 THEN {now + $5} ELSE due_at END, claim = NULL, claimed_until = NULL
             WHERE queue = $1 AND subject = $2 AND claim = $3")
        .bind(&self.queue.0)
        .bind(&self.subject)
        .bind(self.claim)
        .bind(self.requests)
        .bind(delay)
        .execute(on)
        .await
        .map(drop)
    }
}
