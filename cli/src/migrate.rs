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
    let text = format!("{database} is up to date: {} applied", count(applied, "migration"));
    settings.format.print(&json!({ "applied": applied }), text)
}
