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
    let text = format!("{database} is up to date: {} applied", count(applied, "migration"));
    settings.format.print(&json!({ "applied": applied }), text)
}
