//! Consuming from Kafka.
//!
//! Two clients share the work. The [`member`] only belongs to the group, and so keeps polling whatever the handlers
//! or the database do. The [`fetch`]er reads the member's partitions from the database's offsets, as fast as the
//! lanes take messages.

mod debezium;
mod fetch;
mod lag;
mod member;
mod orphans;
mod outage;

use std::{sync::Arc, time::Duration};

use evenkeel_outbox::Kafka;
use evenkeel_store::{Error, Pause, Result, Supervisor};
use fetch::Fetcher;
use member::{Assignment, Member};
use tokio::{sync::mpsc, time::sleep};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{Consumer, consumer::Setup, lanes::Lanes, sharded};

/// How long letting go of the partitions may take.
const LET_GO_WITHIN: Duration = Duration::from_secs(6);
const PROBE_GAP: Duration = Duration::from_secs(3);

impl<DB> Consumer<DB> {
    /// Consumes from Kafka until `shutdown` completes, and then stops within 10 s.
    /// It waits out every outage, and fails only if it is set up wrongly.
    pub async fn run(self, kafka: Kafka, shutdown: impl Future<Output = ()>) -> Result<()> {
        let setup = self.setup.finish()?;
        let stop = CancellationToken::new();
        let stopping = async {
            shutdown.await;
            stop.cancel();
            std::future::pending().await
        };
        let service = format!("consumer:{}", setup.name);
        let serve_unless_paused = async {
            while let Some(stint) = Pause::wait(&setup.database, &service, &setup.health, &stop).await {
                Pause::watch(&setup.database, &service, &stint, serve(&setup, &kafka, &stint)).await?;
            }
            Ok(())
        };
        tokio::select! {
            ended = serve_unless_paused => ended,
            never = stopping => never,
        }
    }
}

async fn serve(setup: &Arc<Setup>, kafka: &Kafka, stop: &CancellationToken) -> Result<()> {
    let mut supervisor =
        Supervisor::new(format!("the consumer `{}`", setup.group()), &setup.database, &setup.health);
    let Some(()) = stop.run_until_cancelled(supervisor.start()).await.transpose()? else { return Ok(()) };
    let member = Member::join(kafka, setup, stop)?;
    let mut out_of_range = false;
    while !stop.is_cancelled() {
        let assignment = member.assignment().await;
        let ended = &assignment.ended;
        let overdue = async {
            ended.cancelled().await;
            sleep(LET_GO_WITHIN).await;
        };
        let consumed = tokio::select! {
            consumed = consume(setup, kafka, &member, &assignment, &mut out_of_range) => consumed,
            () = overdue => Ok(()),
        };
        match consumed {
            Err(error @ Error::Invalid(_)) => return Err(error),
            Err(Error::Fenced(_))
                if setup.shard.is_some()
                    && sharded::was_rewound(setup, &names(&assignment)).await.unwrap_or(false) => {}
            Err(error) => {
                // The group has probably moved on, and this instance is about to hear of it.
                if matches!(error, Error::Fenced(_)) {
                    ended.run_until_cancelled(sleep(Duration::from_secs(1))).await;
                }
                ended.run_until_cancelled(supervisor.wait(&error)).await;
                drop(assignment);
                stop.run_until_cancelled(outage::sit_out(setup, &member, &mut supervisor))
                    .await
                    .transpose()?;
            }
            Ok(()) => {}
        }
    }
    member.leave().await;
    Ok(())
}

fn names(assignment: &Assignment) -> Vec<String> {
    assignment.partitions.iter().map(|(topic, partition)| format!("{topic}/{partition}")).collect()
}

/// Consumes one assignment until it ends or something fails.
async fn consume(
    setup: &Arc<Setup>,
    kafka: &Kafka,
    member: &Member,
    assignment: &Assignment,
    out_of_range: &mut bool,
) -> Result<()> {
    let ended = &assignment.ended;
    let watch_broker = async {
        loop {
            member.probe().await?;
            if assignment.partitions.is_empty() {
                setup.health.beat();
            }
            sleep(PROBE_GAP).await;
        }
    };
    if assignment.partitions.is_empty() {
        return ended.run_until_cancelled(watch_broker).await.unwrap_or(Ok(()));
    }
    let Some(()) = ended.run_until_cancelled(member.probe()).await.transpose()? else { return Ok(()) };
    orphans::adopt(setup, kafka, &assignment.partitions).await?;
    let lanes = Lanes::take_over(setup, names(assignment), false).await?;
    let start = async {
        let mut starts: Vec<_> =
            (0..assignment.partitions.len()).map(|part| lanes.partitions.saved(part)).collect();
        member
            .rewind_if_renumbered(&assignment.partitions, &mut starts, |part| {
                lanes.partitions.latest_stamp(part)
            })
            .await?;
        if *out_of_range {
            member.bring_into_range(&assignment.partitions, &mut starts).await?;
        }
        Fetcher::start(kafka, &setup.group(), &assignment.partitions, &starts)
    };
    let Some(fetcher) = ended.run_until_cancelled(start).await.transpose()? else {
        // Partitions that are not let go would count as a crash.
        return lanes.partitions.save(setup, true).await;
    };
    *out_of_range = false;
    tracing::info!("the consumer `{}` reads {} partitions", setup.group(), assignment.partitions.len());

    let report = || member.report(&assignment.partitions, |part| lanes.partitions.saved(part));
    let keep_reporting = async {
        loop {
            sleep(Duration::from_secs(1)).await;
            report();
        }
    };
    let (feed, fed) = mpsc::channel(2);
    let fetching = AbortOnDropHandle::new(tokio::spawn(fetcher.feed(lanes.clone(), feed)));
    let consumed = tokio::select! {
        consumed = lanes.clone().run(fed, ended.clone()) => consumed,
        fetched = fetching => {
            let stopped = fetched.unwrap_or_else(|panic| fetch::Stopped::Failed(Error::Unavailable(panic.to_string())));
            *out_of_range = matches!(stopped, fetch::Stopped::OutOfRange);
            Err(stopped.into())
        }
        failed = watch_broker => failed,
        never = keep_reporting => never,
    };
    report();
    consumed
}
