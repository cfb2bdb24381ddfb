//! Making databases shards. The first ones share the buckets out, and a later one starts with none.
//!
//! Each founder stores the list of all until the last has its buckets. So a founding that was cut short goes on in
//! the same way, and afterwards a database that is wrongly empty is never given buckets that are elsewhere.

use evenkeel_store::{Bucket, Database, Dialect, Error, Insert, Result, Tenure, sql};
use futures_util::future::join_all;

use crate::{
    Shard, Shards,
    mover::{fence, has_rows, own_table},
    node,
};

/// What a shard has stored about the founding.
enum Standing {
    Outside,
    Founding(Vec<String>),
    Member,
}

impl Shards {
    /// Creates or upgrades evenkeel's tables on every shard, as [`Database::migrate`] does, and returns the number of
    /// steps for each. A failure on one stops no other, and is returned at the end.
    ///
    /// The first time, it also shares the buckets out evenly. If one shard already has rows in the declared tables, or
    /// is the only one whose outbox or inbox is in use, it gets them all. Each declared table gets a trigger that refuses
    /// the rows of other shards.
    pub async fn migrate(&self, grant: Option<&str>) -> Result<Vec<usize>> {
        let migrated = join_all(self.iter().map(|shard| async move {
            let migrated = async {
                let applied = node::in_schema(Database::create(&shard.node.url)?, self.schema())?
                    .migrate(grant)
                    .await?;
                Ok((applied, standing(shard).await?))
            };
            migrated.await.map_err(|error| shard.blame(error))
        }))
        .await;
        let reached: Vec<_> = self
            .iter()
            .zip(&migrated)
            .filter_map(|(shard, it)| Some((shard, &it.as_ref().ok()?.1)))
            .collect();
        let all_reached = reached.len() == self.all.len();
        let stored = reached
            .iter()
            .find_map(|(_, it)| if let Standing::Founding(names) = it { Some(names) } else { None });
        let founders = match stored {
            // The list is cleared only once every founder has its buckets.
            _ if reached.iter().any(|(_, it)| matches!(it, Standing::Member)) => Some(Vec::new()),
            Some(names) => Some(names.clone()),
            None if all_reached => Some(self.choose_founders().await?),
            None => None,
        };
        if let Some(founders) = founders {
            for (shard, _) in reached.iter().filter(|(_, it)| matches!(it, Standing::Outside)) {
                join(shard, &founders).await.map_err(|error| shard.blame(error))?;
            }
            for (shard, _) in &reached {
                fence::install(shard, self.tables.as_deref().unwrap_or_default()).await;
            }
            if all_reached && founders.iter().all(|name| self.get(name).is_ok()) {
                for shard in self.iter() {
                    let done = sql("UPDATE evenkeel_shard SET founders = NULL WHERE founders IS NOT NULL");
                    done.execute(&mut shard.database.session().await?).await?;
                }
            }
        }
        migrated.into_iter().map(|it| Ok(it?.0)).collect()
    }

    async fn choose_founders(&self) -> Result<Vec<String>> {
        let mut filled = Vec::new();
        for shard in self.iter() {
            if has_rows(&shard.database, self.tables.as_deref().unwrap_or_default()).await? {
                filled.push(shard.name.clone());
            }
        }
        // Its tables may be undeclared or misspelt. Several in use are nodes of another system, such as Citus.
        if filled.is_empty() {
            for shard in self.iter() {
                if is_in_use(&shard.database).await? {
                    filled.push(shard.name.clone());
                }
            }
            filled.truncate(usize::from(filled.len() == 1));
        }
        match filled.len() {
            0 => Ok(self.iter().map(|shard| shard.name.clone()).collect()),
            1 => Ok(filled),
            _ => Err(Error::Setup(format!(
                "the shards {} already have rows in the declared tables, which no map would find: \
                 start with the rows on one shard, and rebalance",
                filled.join(" and ")
            ))),
        }
    }
}

async fn is_in_use(database: &Database) -> Result<bool> {
    let any = ["outbox", "inbox", "requests", "subscriptions"]
        .map(|table| format!("EXISTS (SELECT 1 FROM evenkeel_{table})"));
    let used = sql(format!("SELECT 1 FROM evenkeel_log WHERE {}", any.join(" OR ")));
    Ok(used.optional(&mut database.session().await?).await?.is_some())
}

async fn standing(shard: &Shard) -> Result<Standing> {
    if !shard.has_joined().await? {
        return Ok(Standing::Outside);
    }
    let row = sql("SELECT founders FROM evenkeel_shard").row(&mut shard.database.session().await?).await?;
    Ok(row.json::<Option<_>>(0)?.map_or(Standing::Member, Standing::Founding))
}

async fn join(shard: &Shard, founders: &[String]) -> Result<()> {
    index_buckets(&shard.database).await?;
    let mut session = shard.database.session().await?;
    let mut tx = session.begin().await?;
    let list = (!founders.is_empty()).then(|| serde_json::json!(founders).to_string());
    let identity =
        sql("INSERT {ignore} INTO evenkeel_shard (one, name, founders) VALUES (1, $1, $2) {if absent}");
    if identity.bind(&shard.name).bind(list).execute(&mut tx).await? == 1 && !founders.is_empty() {
        let ours = Bucket::all()
            .filter(|bucket| founders[bucket.index() * founders.len() / Bucket::COUNT] == shard.name);
        Insert::into("evenkeel_buckets")
            .constant("state", Tenure::Owned)
            .column("bucket", ours)
            .execute(&mut tx)
            .await?;
    }
    tx.commit().await?;
    // Two names may lead to one database.
    shard.has_joined().await.map(drop)
}

/// A move finds evenkeel's own rows by these. Only shards have them, since they cost every consumer a write.
async fn index_buckets(database: &Database) -> Result<()> {
    let (dialect, mut session) = (database.dialect(), database.session().await?);
    for table in ["evenkeel_inbox", "evenkeel_held", "evenkeel_requests"] {
        let (if_absent, on) =
            (if dialect == Dialect::MySql { "" } else { "IF NOT EXISTS" }, own_table(database, table));
        let create = sql(format!("CREATE INDEX {if_absent} {table}_by_bucket ON {on} (bucket)"));
        match create.verbatim().patient().script(&mut session).await {
            // MySQL has no IF NOT EXISTS, and on PostgreSQL it fails for the second of two at once.
            Err(error) if error.to_string().to_lowercase().contains("duplicate key") => {}
            created => created?,
        }
    }
    Ok(())
}
