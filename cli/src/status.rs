//! `evenkeel status`.

use std::fmt::Write;

use anyhow::Result;
use evenkeel_dashboard::{Held, JobMeasures, Leader, Measures, ShardMeasures};
use evenkeel_outbox::Backlog;

use crate::{
    consumers::{self, PlacedLoss},
    settings::Settings,
    shards,
    terminal::printable,
};

#[derive(serde::Serialize)]
struct Status<'a> {
    #[serde(flatten)]
    measures: &'a Measures,
    losses: &'a [PlacedLoss],
}

pub(crate) async fn run(settings: Settings) -> Result<()> {
    let database = settings.checked_database().await?;
    let dashboard = settings.dashboard(settings.reconciler(&database)?)?;
    let mut measures = dashboard.measures().await?;
    match dashboard.lag().await {
        Ok(lag) if lag.is_empty() => {}
        Ok(lag) => measures.lag = lag,
        Err(error) => tracing::warn!("the consumers' lag is not known: {error}"),
    }

    let Backlog { pending, scheduled, held, failed, .. } = measures.outbox;
    let mut lines =
        vec![format!("outbox: {pending} pending, {scheduled} scheduled, {held} held, {failed} failed")];
    if pending > 0 {
        write!(lines[0], "; the oldest has waited {} s", measures.oldest_pending_seconds)?;
    }
    if !measures.leaders.iter().any(|leader| leader.lease.starts_with("relay:")) {
        lines.push("no relay is running".into());
    }
    lines.extend(
        measures.leaders.iter().map(|Leader { lease, holder, .. }| format!("{lease}: led by {holder}")),
    );
    lines.extend(
        measures
            .paused
            .iter()
            .map(|pause| format!("{}: paused by {} at {:.0}", pause.service, pause.by, pause.since)),
    );
    lines.extend(measures.lag.iter().map(|(consumer, lag)| format!("consumer {consumer}: {lag} behind")));
    lines.extend(measures.consumers.iter().map(|Held { consumer, status, count, .. }| {
        format!("consumer {consumer}: {count} {}", status.name())
    }));
    let losses = consumers::losses(&settings, &database).await?;
    lines.extend(losses.iter().map(|placed| format!("{}: {}", placed.subject(), placed.loss)));
    if losses.iter().any(|placed| placed.loss.is_stopped()) {
        lines.push("`evenkeel doctor` names the steps that let a stopped partition go on".into());
    }
    lines.extend(measures.shards.iter().flat_map(shard));
    lines.extend(measures.jobs.iter().map(job));
    let (running, stuck) = (measures.transactions.running, measures.transactions.stuck);
    lines.extend((running + stuck > 0).then(|| format!("transactions: {running} running, {stuck} stuck")));
    let text = lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n");
    settings.format.print(&Status { measures: &measures, losses: &losses }, text)?;
    shards::ensure_reached(measures.shards.iter().map(|shard| &shard.status))
}

fn shard(ShardMeasures { status, outbox, leader, .. }: &ShardMeasures) -> Vec<String> {
    let Backlog { pending, scheduled, held, failed, .. } = outbox.clone().unwrap_or_default();
    let idle = if leader.is_none() { "; no relay is running" } else { "" };
    shards::describe(
        status,
        &format!("; {pending} pending, {scheduled} scheduled, {held} held, {failed} failed{idle}"),
    )
}

fn job(JobMeasures { name, counts, open, last_run, next_run, .. }: &JobMeasures) -> String {
    let mut facts = vec![last_run.as_ref().map_or_else(
        || "never run".into(),
        |run| {
            let period = run.period.as_ref().map(|period| format!(" (period {period})")).unwrap_or_default();
            format!("last run {} at {:.0}{period}", run.status, run.started_at)
        },
    )];
    facts.extend(next_run.map(|next| format!("next at {next:.0}")));
    facts.extend(
        counts.iter().filter(|(_, count)| **count > 0).map(|(status, count)| format!("{count} {status}")),
    );
    facts.extend(
        open.iter()
            .filter(|sum| !sum.amount.is_zero())
            .map(|sum| format!("{} {} at stake", sum.amount, sum.currency)),
    );
    format!("job {name}: {}", facts.join(", "))
}
