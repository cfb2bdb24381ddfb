//! `evenkeel runs`.

use anyhow::Result;
use evenkeel_reconciler::{Desk, Run};

use super::words;
use crate::{paging::Paging, settings::Settings};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Lists runs, newest first
    List {
        /// Only this job's
        #[arg(long, value_name = "NAME")]
        job: Option<String>,
        #[command(flatten)]
        paging: Paging,
    },
    /// Shows one, with its counts and totals
    Show {
        /// The run's number
        id: i64,
    },
}

pub(crate) async fn run(command: Command, settings: Settings) -> Result<()> {
    let desk = Desk::new(settings.checked_database().await?);
    match command {
        Command::List { job, paging } => {
            let list = async |before, size| desk.runs(job.as_deref(), before, size).await;
            let columns = ["id", "job", "period", "key", "status", "started_at", "duration_ms", "error"];
            paging.print(settings.format, &columns, |run: &Run| run.id, list).await
        }
        Command::Show { id } => {
            let run = desk.run(id).await?;
            settings.format.print(&run, words::run(&run))
        }
    }
}
