//! Kafka, the relay and the consumers.

use std::time::Duration;

use anyhow::Result;
use evenkeel_outbox::{Messages, kafka::Context};
use evenkeel_reconciler::Reconciler;
use evenkeel_store::{Database, rehearse};
use rdkafka::consumer::{BaseConsumer, Consumer};

use super::Findings;
use crate::{output::count, settings::Settings};

pub(super) async fn consumers(
    settings: &Settings,
    database: &Database,
    findings: &mut Findings,
) -> Result<()> {
    for consumer in settings.consumers(database)? {
        let (check, name) = (format!("consumer {}", consumer.group()), consumer.name());
        let (statement, args) = settings.consumer_sql(name);
        match async { rehearse(&mut consumer.database().session().await?, statement, args.len()).await }.await
        {
            Ok(()) => findings.ok(&check, "its SQL is sound"),
            Err(error) => {
                findings.error(&check, error, &format!("check `sql` and `args` under [consumers.{name}]"))
            }
        }
    }
    Ok(())
}

pub(super) async fn brokers(settings: &Settings, findings: &mut Findings) -> Result<()> {
    let Some(kafka) = settings.kafka()? else {
        findings.ok("kafka", "no brokers are named, so delivery is local");
        return Ok(());
    };
    let client: BaseConsumer<Context<()>> = kafka.client(&[], &[], ())?;
    let metadata = tokio::task::block_in_place(|| client.fetch_metadata(None, Duration::from_secs(5)));
    let metadata = match metadata {
        Ok(metadata) => metadata,
        Err(error) => {
            findings.error(
                "kafka",
                client.context().outage(error),
                "start the brokers, or correct `brokers` and `properties` under [kafka]",
            );
            return Ok(());
        }
    };
    findings.ok("kafka", format!("{} in reach", count(metadata.brokers().len() as u64, "broker")));
    for (consumer, topic) in settings.consumed_topics() {
        match metadata.topics().iter().find(|known| known.name() == topic) {
            None => findings.error(
                &format!("consumer {consumer}"),
                format!("the topic {topic} does not exist"),
                "create it, or grant the right to describe it",
            ),
            Some(known)
                if metadata.brokers().len() > 1
                    && known.partitions().iter().any(|it| it.replicas().len() < 2) =>
            {
                findings.warning(
                    "kafka",
                    format!("{topic} has one replica, so a broker's loss loses messages"),
                    "raise its replication factor",
                );
            }
            Some(_) => {}
        }
    }
    Ok(())
}

pub(super) async fn backlogs(
    settings: &Settings,
    database: &Database,
    findings: &mut Findings,
) -> Result<()> {
    let (measures, before) =
        (settings.dashboard(Reconciler::new(database))?.measures().await?, findings.0.len());
    let ours = if settings.kafka()?.is_some() { "kafka" } else { "local" };
    for (name, publisher) in Messages::new(database).subscriptions().await? {
        if name == "default" && publisher != ours {
            let detail = format!("the outbox is published to {publisher}, and these settings say {ours}");
            findings.warning(
                "relay",
                detail,
                "pass the brokers that the relay has, or start it with --switch-publisher",
            );
        }
    }
    let leads = measures.leaders.iter().any(|leader| leader.lease.starts_with("relay:"));
    if measures.outbox.pending > 0 && (!leads || measures.oldest_pending_seconds > 60) {
        let detail = format!(
            "{} pending, the oldest for {} s",
            count(measures.outbox.pending.cast_unsigned(), "message"),
            measures.oldest_pending_seconds
        );
        findings.warning(
            "relay",
            detail,
            if leads { "read the relay's log" } else { "start `evenkeel relay` or `evenkeel serve`" },
        );
    }
    if let failed @ 1.. = measures.failed_messages() {
        let remedy = "see `evenkeel messages list --status failed` and `evenkeel dead-letters list`";
        findings.warning("failures", format!("{} failed", count(failed.cast_unsigned(), "message")), remedy);
    }
    for placed in crate::consumers::losses(settings, database).await? {
        if placed.loss.is_stopped() {
            findings.error(&placed.subject(), &placed.loss, &placed.loss.remedy());
        } else {
            findings.warning(&placed.subject(), &placed.loss, "keep the consumer running");
        }
    }
    for pause in &measures.paused {
        findings.warning(
            &pause.service,
            format!("{} has paused it", pause.by),
            "resume it on the dashboard's Instances page",
        );
    }
    if findings.0.len() == before {
        findings.ok("delivery", "nothing is overdue, failed or paused");
    }
    Ok(())
}
