//! The trigger by which a declared table refuses a row whose bucket is on another shard, where nobody would look for it.
//!
//! It locks the bucket as the router does, so a move waits for the insert. A bucket that is leaving still takes rows,
//! since the transactions that have it open must be able to end. The move finds any that came after its copy.

use std::time::Duration;

use evenkeel_store::{Database, Dialect, Result, Session, sql};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Table, catalog,
    table::{Path, computed_bucket},
};
use crate::{Shard, node};

pub(super) const PREFIX: &str = "evenkeel_fence_";
const IS_HERE: &str = "state IN ('owned', 'leaving', 'arriving')";
const REFUSAL: &str = "'evenkeel: the bucket of this row is on another shard; write it through the router'";
/// While a trigger waits to be created, the table's writers wait behind it.
const PATIENCE: Duration = Duration::from_secs(2);

/// Fences those of the tables that are there, as far as the role may.
pub(crate) async fn install(shard: &Shard, tables: &[Table]) {
    for table in tables {
        if let Err(error) = install_one(shard, table).await {
            tracing::warn!(
                "on the shard {}, the table {} cannot refuse the rows of other shards yet ({error}); \
                 run `evenkeel migrate` as a role that may create triggers on it",
                shard.name,
                table.name
            );
        }
    }
}

async fn install_one(shard: &Shard, table: &Table) -> Result<()> {
    let (path, name) = (table.path(), format!("{PREFIX}{:x}", xxh3_64(table.name.as_bytes())));
    let mut session = shard.database.session().await?;
    let columns = catalog::columns(&mut session, &path).await?;
    // A table that is not as it was declared is reported by `doctor`, and by a move.
    let is_there = |name: &String| columns.iter().any(|column| column.name == *name && !column.binary);
    if !table.bucket.iter().chain([&table.key]).all(is_there)
        || catalog::triggers(&mut session, &path).await?.contains(&name)
    {
        return Ok(());
    }
    // With a connection of its own, since on MySQL it keeps the limit on waiting.
    let database = node::open(&shard.node.url, shard.database.schema())?;
    let mut session = database.session().await?;
    match definition(&database, &mut session, table, &name).await? {
        Some(statements) => sql(statements).verbatim().script(&mut session).await.map(drop),
        None => Ok(()),
    }
}

/// `None` if the database cannot tell a row's bucket.
async fn definition(
    database: &Database,
    session: &mut Session,
    table: &Table,
    name: &str,
) -> Result<Option<String>> {
    let dialect = database.dialect();
    let of_row = |column: &str| format!("NEW.{}", dialect.quote(column));
    let (key, path) = (of_row(&table.key), table.path());
    let Some(bucket) = computed_bucket(database, &key).or(table.bucket.as_deref().map(of_row)) else {
        return Ok(None);
    };
    let (on, seconds) = (path.quoted(dialect), PATIENCE.as_secs());
    Ok(Some(match dialect {
        // It runs with its owner's rights, so that a writer needs none on evenkeel's tables.
        Dialect::Postgres => {
            let schema = own_schema(database, session).await?;
            format!(
                "SET LOCAL lock_timeout = '{seconds}s';
                 CREATE OR REPLACE FUNCTION {schema}.{name}() RETURNS trigger
                 LANGUAGE plpgsql SECURITY DEFINER SET search_path = {schema}, pg_temp AS $fence$ BEGIN
                     PERFORM 1 FROM evenkeel_buckets WHERE bucket = {bucket} AND {IS_HERE} FOR KEY SHARE;
                     IF NOT FOUND THEN RAISE check_violation USING MESSAGE = {REFUSAL}; END IF;
                     RETURN NULL;
                 END $fence$;
                 CREATE TRIGGER {name} AFTER INSERT ON {on} FOR EACH ROW WHEN ({key} IS NOT NULL)
                 EXECUTE FUNCTION {schema}.{name}()"
            )
        }
        Dialect::MySql => {
            let schema = own_schema(database, session).await?;
            let name = Path { name: name.into(), ..path }.quoted(dialect);
            format!(
                "SET lock_wait_timeout = {seconds};
                 CREATE TRIGGER {name} AFTER INSERT ON {on} FOR EACH ROW BEGIN
                     DECLARE wanted BIGINT DEFAULT {bucket};
                     DECLARE is_here BIGINT;
                     SELECT count(*) INTO is_here FROM {schema}.evenkeel_buckets
                     WHERE bucket = wanted AND {IS_HERE} LOCK IN SHARE MODE;
                     IF wanted IS NOT NULL AND is_here = 0 THEN SIGNAL SQLSTATE '23000' SET MESSAGE_TEXT = {REFUSAL}; END IF;
                 END"
            )
        }
        Dialect::Sqlite => format!(
            "CREATE TRIGGER {name} AFTER INSERT ON {on}
             WHEN {key} IS NOT NULL AND NOT EXISTS (SELECT 1 FROM evenkeel_buckets WHERE bucket = {bucket} AND {IS_HERE})
             BEGIN SELECT RAISE(ABORT, {REFUSAL}); END"
        ),
    }))
}

/// The quoted schema of evenkeel's tables. A trigger must name it, since its writer may have another default.
async fn own_schema(database: &Database, session: &mut Session) -> Result<String> {
    let dialect = database.dialect();
    if let Some(schema) = database.schema() {
        return Ok(dialect.quote(schema.name()));
    }
    let postgres = "SELECT nspname::text FROM pg_namespace n JOIN pg_class c ON c.relnamespace = n.oid
                    WHERE c.oid = 'evenkeel_buckets'::regclass";
    let row =
        sql(dialect.pick(postgres, "SELECT DATABASE()", "SELECT 'main'")).verbatim().row(session).await?;
    Ok(dialect.quote(&row.get::<String>(0)?))
}
