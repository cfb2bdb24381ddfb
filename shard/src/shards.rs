//! The list of shards.

use evenkeel_store::{Database, Error, NameRule, Result, Schema, quoted, sql};

use crate::{Node, Table, node};

/// One database among [`Shards`].
#[derive(Clone, Debug)]
pub struct Shard {
    pub(crate) name: String,
    pub(crate) node: Node,
    pub(crate) database: Database,
}

impl Shard {
    /// Its name, which the other shards know it by, and so must never change.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its primary and its replicas.
    pub fn node(&self) -> &Node {
        &self.node
    }

    /// Its primary, for a relay, or to look into its messages.
    pub fn database(&self) -> &Database {
        &self.database
    }

    /// Whether its database has joined the shards. It fails if that was under another name.
    pub(crate) async fn has_joined(&self) -> Result<bool> {
        match stored_name(&self.database).await? {
            Some(stored) if stored != self.name => Err(Error::Setup(format!(
                "{} is listed as the shard {}, and is the shard {stored}: correct the name or the URL",
                self.database, self.name
            ))),
            stored => Ok(stored.is_some()),
        }
    }

    /// Fails unless it can be reached, is up to date, and is the shard that it is listed as.
    pub async fn check(&self) -> Result<()> {
        self.database.check().await?;
        self.has_joined().await?.then_some(()).ok_or_else(|| {
            Error::Setup(format!("{} is no shard yet: run `evenkeel migrate` with [shards]", self.database))
        })
    }

    /// Says on which shard an error came, and keeps what it says about trying again.
    pub(crate) fn blame(&self, error: Error) -> Error {
        let text = format!("on the shard {}: {error}", self.name);
        match error.cause() {
            evenkeel_store::Cause::Outage => Error::Unavailable(text),
            evenkeel_store::Cause::Contention => error,
            _ => Error::Setup(text),
        }
    }
}

async fn stored_name(database: &Database) -> Result<Option<String>> {
    Ok(sql("SELECT name FROM evenkeel_shard").column(&mut database.session().await?).await?.pop())
}

/// The databases among which keys are spread, and the tables whose rows go with their keys. Nothing connects yet.
#[derive(Clone, Debug)]
pub struct Shards {
    /// By name.
    pub(crate) all: Vec<Shard>,
    pub(crate) tables: Option<Vec<Table>>,
}

impl Shards {
    /// The shards by name. Their order does not matter. Call it within a tokio runtime.
    pub fn new<S: Into<String>>(shards: impl IntoIterator<Item = (S, Node)>) -> Result<Self> {
        let mut all = Vec::<Shard>::new();
        for (name, node) in shards {
            let name = name.into();
            NameRule { longest: 64, ascii: true, marks: &['_', '-'] }.check("shard", &name)?;
            let clashes = |other: &&Shard| {
                other.name == name
                    || other.node.url == node.url
                    || other.node.url.dialect() != node.url.dialect()
            };
            if let Some(other) = all.iter().find(clashes) {
                return Err(Error::Invalid(format!(
                    "the shards {} and {name} must have different names and URLs, and be databases of one kind",
                    other.name
                )));
            }
            all.push(Shard { name, database: node::open(&node.url, None)?, node });
        }
        all.sort_by(|a, b| a.name.cmp(&b.name));
        if all.is_empty() {
            return Err(Error::Invalid("no shard is listed: add NAME = \"URL\" under [shards]".into()));
        }
        Ok(Self { all, tables: None })
    }

    /// Uses evenkeel's tables in this schema, on every shard.
    pub fn in_schema(mut self, name: &str) -> Result<Self> {
        for shard in &mut self.all {
            shard.database = shard.database.clone().in_schema(name)?;
        }
        Ok(self)
    }

    /// Declares the tables whose rows move with their buckets, parents before children. No bucket moves without this.
    #[must_use]
    pub fn tables(self, tables: impl IntoIterator<Item = Table>) -> Self {
        Self { tables: Some(tables.into_iter().collect()), ..self }
    }

    /// The shards, by name.
    pub fn iter(&self) -> std::slice::Iter<'_, Shard> {
        self.all.iter()
    }

    /// The shard of this name.
    pub fn get(&self, name: &str) -> Result<&Shard> {
        self.position(name).map(|index| &self.all[index])
    }

    /// The shard that this database is, whatever its URL.
    pub async fn find(&self, database: &Database) -> Result<Option<&Shard>> {
        Ok(stored_name(database).await?.and_then(|name| self.get(&name).ok()))
    }

    pub(crate) fn position(&self, name: &str) -> Result<usize> {
        self.all.iter().position(|shard| shard.name == name).ok_or_else(|| {
            let names: Vec<_> = self.iter().map(Shard::name).collect();
            Error::Missing(format!("no shard is listed as {}; there are {}", quoted(name), names.join(", ")))
        })
    }

    pub(crate) fn schema(&self) -> Option<&Schema> {
        self.all[0].database.schema()
    }
}
