//! Opening the snapshots: on a replica only once it has caught up, and on shards only such as fit together.

use evenkeel_store::{
    Connection, DatabaseUrl, Dialect, Executor, Heartbeat, Holding, Link, Schema, Settling, rehearse, sql,
};
use futures_util::future::try_join_all;

use super::{Database, Failure, Member, Relation};
use crate::{
    Request, Sink,
    error::{Error, Result, invalid},
};

macro_rules! snapshot {
    ($($feature:literal: $dialect:ident($connection:ident) in $module:ident),*) => {
        /// A connection, and from [`begin`](Self::begin) on a read-only transaction.
        pub(super) enum Snapshot {
            $(#[cfg(feature = $feature)] $dialect(sqlx::$connection),)*
        }

        impl Snapshot {
            async fn open(url: &DatabaseUrl) -> Result<Self, Failure> {
                match url.dialect() {
                    $(#[cfg(feature = $feature)] Dialect::$dialect => super::$module::open(url).await.map(Self::$dialect),)*
                    #[allow(unreachable_patterns, reason = "reachable when a database's feature is off")]
                    _ => Err(invalid!("{url} needs evenkeel-compare's cargo feature for its database").into()),
                }
            }

            /// The connection, and the statements that begin its transaction.
            fn parts(&mut self) -> (Connection<'_>, &'static str) {
                match self {
                    $(#[cfg(feature = $feature)] Self::$dialect(typed) => (Connection::$dialect(typed), super::$module::BEGIN),)*
                }
            }

            pub(super) async fn read(self, relation: &Relation, request: &Request, sink: &mut dyn Sink) -> Result<(), Failure> {
                match self {
                    $(#[cfg(feature = $feature)] Self::$dialect(typed) => super::$module::read(typed, relation, request, sink).await,)*
                }
            }
        }
    };
}

snapshot!(
    "postgres": Postgres(PgConnection) in postgres,
    "mysql": MySql(MySqlConnection) in mysql,
    "sqlite": Sqlite(SqliteConnection) in sqlite
);

impl Snapshot {
    /// Refuses a query that does not take exactly its arguments.
    pub(super) async fn rehearse(&mut self, relation: &Relation) -> Result<(), Failure> {
        if !relation.path.is_empty() {
            return Ok(());
        }
        let link = &mut Link::borrowed(self.parts().0, None);
        rehearse(link, &relation.everything(), relation.args.len())
            .await
            .map_err(|error| relation.failure(error))
    }

    /// Begins, or begins `again`. On a shard it returns the buckets as the snapshot has them.
    async fn begin(&mut self, source: &Database, again: bool) -> evenkeel_store::Result<Vec<Holding>> {
        let (connection, begin) = self.parts();
        let link = &mut Link::borrowed(connection, source.schema.as_ref());
        if again {
            sql("ROLLBACK").script(link).await?;
        }
        sql(begin).script(link).await?;
        if !source.sharded {
            return Ok(Vec::new());
        }
        // The nodes of Citus or Vitess may have no map. On PostgreSQL that error would end the transaction.
        let postgres = link.dialect() == Dialect::Postgres;
        if postgres {
            sql("SAVEPOINT map").script(link).await?;
        }
        match Holding::read(link, None).await {
            Err(error) if error.is_not_migrated() && postgres => {
                sql("ROLLBACK TO map").script(link).await.map(|()| Vec::new())
            }
            Err(error) if error.is_not_migrated() => Ok(Vec::new()),
            read => read,
        }
    }
}

impl Database {
    /// One for each member.
    pub(super) async fn snapshots(&self, request: &Request) -> Result<Vec<Snapshot>> {
        let open = async |member: &Member| {
            // A look-up decides about a repair, so it never asks a copy.
            let replica = member.replica.as_ref().filter(|_| request.only.is_none());
            if let Some(replica) = replica {
                self.catch_up(&member.url, replica).await?;
            }
            let opened = Snapshot::open(replica.unwrap_or(&member.url)).await;
            opened.map_err(|failure| failure.explain(&member.relation.name))
        };
        let (mut snapshots, mut settling) =
            (try_join_all(self.members.iter().map(open)).await?, Settling::default());
        for round in 0.. {
            let begin = async |(member, snapshot): (&Member, &mut Snapshot)| {
                snapshot.begin(self, round > 0).await.map_err(|error| unreadable(&member.url, &error))
            };
            let holdings = try_join_all(self.members.iter().zip(&mut snapshots).map(begin)).await?.concat();
            match Holding::are_whole(&holdings, &mut settling).await {
                Ok(true) => break,
                Ok(false) => request.check()?,
                Err(error) => {
                    return Err(Error::unavailable(format!("the shards cannot be read whole: {error}")));
                }
            }
        }
        Ok(snapshots)
    }

    /// Waits until the replica has all that the primary has now, so that no lag can pass for a difference.
    async fn catch_up(&self, primary: &DatabaseUrl, replica: &DatabaseUrl) -> Result<()> {
        let open = |url| {
            let database = evenkeel_store::Database::open(url)?;
            self.schema.iter().map(Schema::name).try_fold(database, evenkeel_store::Database::in_schema)
        };
        let beat = async { Heartbeat::write(&open(primary)?).await };
        let beat = beat.await.map_err(|error| unreadable(primary, &error))?;
        match async { beat.await_on(&open(replica)?, self.max_lag).await }.await {
            Ok(behind) if behind.is_zero() => Ok(()),
            Ok(_) => Err(Error::unavailable(format!(
                "the replica {replica} did not catch up in {:?}: mend its replication, or raise `max_lag`",
                self.max_lag
            ))),
            Err(error) => Err(unreadable(replica, &error)),
        }
    }
}

fn unreadable(url: &DatabaseUrl, error: &evenkeel_store::Error) -> Error {
    let message = format!("cannot read {url}: {error}");
    match error {
        evenkeel_store::Error::Invalid(_) | evenkeel_store::Error::Setup(_) => Error::invalid(message),
        _ => Error::unavailable(message),
    }
}
