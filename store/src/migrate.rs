//! Creating, upgrading and checking the tables.

use evenkeel_migrations::{GRANTS, MIGRATIONS, MYSQL_GRANTS, Migration, POSTGRES_GRANTS};

use crate::{Cause, Database, Dialect, Error, Executor, Result, Schema, sql};

const LATEST: i64 = MIGRATIONS[MIGRATIONS.len() - 1].version;

/// Our own, since sqlx's default table belongs to the application.
const VERSIONS: &str = "CREATE TABLE IF NOT EXISTS evenkeel_migrations (
    version         BIGINT NOT NULL PRIMARY KEY,
    compatible_with BIGINT NOT NULL
);
";

/// The SQL that sets up an empty database, for those who apply migrations with a tool of their own.
pub fn migration_script(dialect: Dialect, schema: Option<&Schema>, grant: Option<&str>) -> String {
    let mut script =
        dialect.pick("BEGIN;\n", "", "PRAGMA journal_mode = WAL;\nBEGIN IMMEDIATE;\n").to_owned();
    script += &preamble(dialect, schema);
    script.extend(MIGRATIONS.iter().map(|migration| step(dialect, migration)));
    script.extend(grant.map(|role| grants(dialect, schema, role)));
    script + dialect.pick("COMMIT;\n", "", "COMMIT;\n")
}

impl Database {
    /// Creates or upgrades the tables, and gives `grant` the rights that services need and no more.
    /// Returns the number of steps applied. Any number of processes may call it at once.
    pub async fn migrate(&self, grant: Option<&str>) -> Result<usize> {
        if grant.is_some() && self.dialect() == Dialect::Sqlite {
            return Err(Error::Invalid("SQLite has no roles: leave out `--grant`".into()));
        }
        let mut tries = 0;
        loop {
            tries += 1;
            match self.migrate_once(grant).await {
                // SQLite does not wait for its lock when it changes the journal mode.
                Err(error) if error.cause() == Cause::Contention && tries < 20 => {
                    tokio::time::sleep(std::time::Duration::from_millis(fastrand::u64(10..200))).await;
                }
                Err(error) if error.is_forbidden() => {
                    return Err(Error::Setup(format!(
                        "{error}; migrate as a role that may create tables, and name the services' role with `--grant`"
                    )));
                }
                migrated => return migrated,
            }
        }
    }

    async fn migrate_once(&self, grant: Option<&str>) -> Result<usize> {
        let dialect = self.dialect();
        let mut session = self.session().await?;
        session.discard_on_drop();
        let before =
            dialect.pick("SELECT 1", "DO GET_LOCK('evenkeel migrate', 3600)", "PRAGMA journal_mode = WAL");
        sql(before).patient().script(&mut session).await?;
        let mut tx = session.begin().await?;
        if dialect == Dialect::Postgres {
            sql("SELECT pg_advisory_xact_lock(hashtext('evenkeel migrate'))")
                .patient()
                .script(&mut tx)
                .await?;
        }
        sql(preamble(dialect, self.schema())).verbatim().script(&mut tx).await?;
        let installed = installed_version(&mut tx).await?;
        let missing: Vec<_> = MIGRATIONS.iter().filter(|migration| migration.version > installed).collect();
        for migration in &missing {
            sql(step(dialect, migration)).verbatim().patient().script(&mut tx).await?;
        }
        if let Some(role) = grant {
            let granted = sql(grants(dialect, self.schema(), role)).verbatim().script(&mut tx).await;
            granted.map_err(|error| {
                Error::Setup(format!("cannot grant to {role:?}, which must exist: {error}"))
            })?;
        }
        tx.commit().await?;
        Ok(missing.len())
    }

    /// The rights that services need and this role does not have, each as `RIGHT on TABLE`.
    pub async fn lacking_rights(&self) -> Result<Vec<String>> {
        let (mut session, mut lacking) = (self.session().await?, Vec::new());
        let needed = GRANTS.iter().chain(self.dialect().pick(POSTGRES_GRANTS, MYSQL_GRANTS, &[]));
        let needed = needed.flat_map(|(rights, tables)| {
            tables.iter().flat_map(|table| rights.split(", ").map(move |right| (right, table)))
        });
        for (right, table) in needed.collect::<Vec<_>>() {
            let probe = match (self.dialect(), right) {
                (Dialect::Postgres, _) => format!("SELECT 1 WHERE has_table_privilege('{table}', '{right}')"),
                // MySQL cannot be asked about a role's rights. These two touch no row, and it checks them first.
                (Dialect::MySql, "SELECT") => format!("SELECT count(*) FROM {table} WHERE FALSE"),
                (Dialect::MySql, "DELETE") => format!("DELETE FROM {table} WHERE FALSE"),
                _ => continue,
            };
            match sql(probe).rows(&mut session).await {
                Ok(rows) if right == "DELETE" && self.dialect() == Dialect::MySql || !rows.is_empty() => {}
                Ok(_) | Err(Error::Setup(_)) => lacking.push(format!("{right} on {table}")),
                Err(error) => return Err(error),
            }
        }
        Ok(lacking)
    }

    /// Fails unless the database can be reached and has tables that this release can use.
    pub async fn check(&self) -> Result<()> {
        match installed_version(&mut self.session().await?).await? {
            0 => Err(Error::not_migrated()),
            version if version < LATEST => Err(Error::Setup(format!(
                "the schema is at version {version} and this release needs {LATEST}: run `evenkeel migrate`"
            ))),
            _ => Ok(()),
        }
    }
}

/// A newer schema is accepted unless it says otherwise, so that old instances run on during an upgrade.
async fn installed_version(on: &mut impl Executor) -> Result<i64> {
    let row = sql("SELECT max(version), max(compatible_with) FROM evenkeel_migrations").row(on).await?;
    let (version, needed) =
        (row.get::<Option<i64>>(0)?.unwrap_or(0), row.get::<Option<i64>>(1)?.unwrap_or(0));
    if needed > LATEST {
        return Err(Error::Setup(format!(
            "the schema is at version {version}, which is incompatible with this release (version {LATEST}): \
             upgrade evenkeel"
        )));
    }
    Ok(version)
}

fn preamble(dialect: Dialect, schema: Option<&Schema>) -> String {
    let enter = schema.map(|schema| match (dialect, dialect.quote(schema.name())) {
        // `IF NOT EXISTS` would need the right to create schemas even where this one exists.
        (Dialect::Postgres, name) => format!(
            "DO $$ BEGIN IF to_regnamespace('{name}') IS NULL THEN CREATE SCHEMA {name}; END IF; END $$;\n\
             SET LOCAL search_path = {name};\n"
        ),
        (_, name) => format!("CREATE DATABASE IF NOT EXISTS {name};\nUSE {name};\n"),
    });
    let quiet = dialect.pick("SET LOCAL client_min_messages = warning;\n", "", "");
    format!("{quiet}{}{VERSIONS}", enter.unwrap_or_default())
}

fn step(dialect: Dialect, migration: &Migration) -> String {
    let Migration { version, compatible_with, postgres, mysql, sqlite } = migration;
    let statements = dialect.pick(postgres, mysql, sqlite);
    format!("\n{statements}\nINSERT INTO evenkeel_migrations VALUES ({version}, {compatible_with});\n")
}

fn grants(dialect: Dialect, schema: Option<&Schema>, role: &str) -> String {
    let role = match role.rsplit_once('@') {
        Some((user, host)) if dialect == Dialect::MySql => {
            format!("{}@{}", dialect.quote(user), dialect.quote(host))
        }
        _ => dialect.quote(role),
    };
    let mut script = String::new();
    if let (Dialect::Postgres, Some(schema)) = (dialect, schema) {
        script += &format!("GRANT USAGE ON SCHEMA {} TO {role};\n", dialect.quote(schema.name()));
    }
    for (rights, tables) in GRANTS.iter().chain(dialect.pick(POSTGRES_GRANTS, MYSQL_GRANTS, &[])) {
        script.extend(tables.iter().map(|table| format!("GRANT {rights} ON {table} TO {role};\n")));
    }
    script
}
