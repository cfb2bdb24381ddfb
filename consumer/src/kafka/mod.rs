//! Consuming from Kafka.
//!
//! Two clients share the work. The [`member`] only belongs to the group, and so keeps polling whatever the handlers
//! or the database do. The [`fetch`]er reads the member's partitions from the database's offsets, as fast as the
//! lanes take messages. Before it starts, a [`survey`] checks that Kafka still has what those offsets point to.

mod cluster;
mod debezium;
mod fetch;
mod group;
mod lag;
mod member;
mod orphans;
mod outage;
mod record;
mod survey;

use std::{sync::Arc, time::Duration};

use evenkeel_outbox::Kafka;
use evenkeel_store::{Error, Pause, Result, Supervisor};
use fetch::Fetcher;
use futures_util::FutureExt;
use member::{Assignment, Member};
use tokio::{sync::mpsc, time::sleep};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{Consumer, consumer::Setup, lanes::Lanes, sharded};

/// How long letting go of the partitions may take.
const LET_GO_WITHIN: Duration = Duration::from_secs(6);
/// How much of that the fetcher may take.
const LAST_CHECK_WITHIN: Duration = Duration::from_millis(500);
const PROBE_GAP: Duration = Duration::from_secs(3);

impl<DB> Consumer<DB> {
    /// Consumes from Kafka until `shutdown` completes, and then stops within 10 s.
    /// It waits out every outage, and fails only if it is set up wrongly.
    pub async fn run(self, kafka: Kafka, shutdown: impl Future<Output = ()>) -> Result<()> {
        let setup = self.setup.finish()?;
        let stop = CancellationToken::new();
        let service = format!("consumer:{}", setup.name);
        let serve_unless_paused = async {
            while let Some(stint) = Pause::wait(&setup.database, &service, &setup.health, &stop).await {
                Pause::watch(&setup.database, &service, &stint, serve(&setup, &kafka, &stint)).await?;
            }
            Ok(())
        };
        tokio::select! {
            ended = serve_unless_paused => ended,
            never = cancel_after(shutdown, &stop) => never,
        }
    }
}

async fn serve(setup: &Arc<Setup>, kafka: &Kafka, stop: &CancellationToken) -> Result<()> {
    let mut supervisor =
        Supervisor::new(format!("the consumer `{}`", setup.group()), &setup.database, &setup.health);
    let Some(()) = stop.run_until_cancelled(supervisor.start()).await.transpose()? else { return Ok(()) };
    while let Some(entered) =
        stop.run_until_cancelled(group::enter(setup)).await.filter(|_| !stop.is_cancelled())
    {
        let name = match entered {
            Ok(name) => name,
            Err(error @ Error::Invalid(_)) => return Err(error),
            Err(error) => {
                stop.run_until_cancelled(supervisor.wait(&error)).await;
                continue;
            }
        };
        let membership = stop.child_token();
        let member = Member::join(kafka, setup, name, &membership)?;
        tokio::select! {
            served = take_part(setup, kafka, &member, &mut supervisor, &membership) => served?,
            never = cancel_after(group::until_left(setup, &member), &membership) => never,
        }
        member.leave().await;
    }
    Ok(())
}

/// Tells other work to end in good order, and leaves it the time for that.
async fn cancel_after<T>(event: impl Future<Output = ()>, token: &CancellationToken) -> T {
    event.await;
    token.cancel();
    std::future::pending().await
}

/// Consumes one assignment after another.
async fn take_part(
    setup: &Arc<Setup>,
    kafka: &Kafka,
    member: &Member,
    supervisor: &mut Supervisor,
    stop: &CancellationToken,
) -> Result<()> {
    while !stop.is_cancelled() {
        let assignment = member.assignment().await;
        let ended = &assignment.ended;
        let overdue = async {
            ended.cancelled().await;
            sleep(LET_GO_WITHIN).await;
        };
        let consumed = tokio::select! {
            consumed = consume(setup, kafka, member, &assignment) => consumed,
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
                stop.run_until_cancelled(outage::sit_out(setup, member, supervisor)).await.transpose()?;
            }
            Ok(()) => {}
        }
    }
    Ok(())
}

fn names(assignment: &Assignment) -> Vec<String> {
    assignment.partitions.iter().map(|(topic, partition)| format!("{topic}/{partition}")).collect()
}

/// Consumes one assignment until it ends, something fails, or its partitions need another survey.
async fn consume(setup: &Arc<Setup>, kafka: &Kafka, member: &Member, assignment: &Assignment) -> Result<()> {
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
    let cluster = member.cluster();
    let surveyed = async {
        member.probe().await?;
        survey::survey(setup, kafka, &cluster, &assignment.partitions).await
    };
    let Some(starts) = ended.run_until_cancelled(surveyed).await.transpose()? else { return Ok(()) };
    orphans::adopt(setup, kafka, &assignment.partitions).await?;
    let lanes = Lanes::take_over(setup, names(assignment), false).await?;
    survey::confirm(setup, &starts, &lanes.partitions).await?;
    let fetcher = Fetcher::start(kafka, setup, &member.group, &starts, &lanes)?;
    tracing::info!("the consumer `{}` reads {} partitions", member.group, assignment.partitions.len());

    let report = || member.report(&assignment.partitions, |part| lanes.partitions.saved(part));
    let keep_reporting = async {
        loop {
            sleep(Duration::from_secs(1)).await;
            report();
        }
    };
    let (feed, fed) = mpsc::channel(2);
    let run = CancellationToken::new();
    let fetching = AbortOnDropHandle::new(tokio::spawn(fetcher.feed(cluster.clone(), feed, ended.clone())))
        .map(|fetched| fetched.unwrap_or_else(|panic| Err(Error::Unavailable(panic.to_string()))));
    let until_stale = async {
        tokio::select! {
            fetched = fetching => fetched?,
            changed = survey::until_stops_change(setup, &cluster, &starts) => changed?,
            () = ended.cancelled().then(|()| sleep(LAST_CHECK_WITHIN)) => {}
        }
        cancel_after(async {}, &run).await
    };
    let consumed = tokio::select! {
        consumed = lanes.clone().run(fed, run.clone()) => consumed,
        failed = until_stale => failed,
        failed = watch_broker => failed,
        never = keep_reporting => never,
    };
    report();
    consumed
}
