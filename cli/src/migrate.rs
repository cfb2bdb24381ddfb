//! `evenkeel migrate`.

use std::io::{self, Write};

use anyhow::Result;
use evenkeel_store::{Database, migration_script};
use serde_json::json;

use crate::{output::count, settings::Settings};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Gives this existing role the rights that services need, and no more. On MySQL, USER or USER@HOST
    #[arg(long, value_name = "ROLE")]
    grant: Option<String>,
    /// Prints the SQL for an empty database, without connecting
    #[arg(long)]
    print: bool,
}

pub(crate) async fn run(args: Args, settings: Settings) -> Result<()> {
    let grant = args.grant.as_deref();
    let database = settings.with_schema(Database::create(&settings.url)?)?;
    if args.print {
        return Ok(write!(
            io::stdout(),
            "{}",
            migration_script(database.dialect(), database.schema(), grant)
        )?);
    }
    // Before the database, so that they are migrated even if it is down.
    let on_shards = match &settings.shards {
        Some(shards) => shards.migrate(grant).await.map(|steps| shards.iter().zip(steps).collect()),
        None => Ok(Vec::new()),
    };
    let applied = database.migrate(grant).await? as u64;
    for target in settings.reconciler(&database)?.sql_targets() {
        match target.create_guard().await {
            Ok(false) => {}
            Ok(true) => tracing::info!("created evenkeel_applied in {target}, where compensations run"),
            Err(error) => tracing::warn!(
                "compensations cannot run on {target} yet ({error}); as its owner, run `evenkeel migrate --database-url URL --grant ROLE`"
            ),
        }
    }
    for (shard, applied) in on_shards? {
        let text = format!(
            "the shard {} is up to date: {} applied",
            shard.name(),
            count(applied as u64, "migration")
        );
        settings.format.print(&json!({ "shard": shard.name(), "applied": applied }), text)?;
    }
    if settings.is_shard() {
        return Ok(());
    }
    let granted = grant.map(|role| format!(", and {role} has the services' rights")).unwrap_or_default();
    let text = format!("{database} is up to date: {} applied{granted}", count(applied, "migration"));
    settings.format.print(&json!({ "applied": applied }), text)
}
