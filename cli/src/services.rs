//! The commands that keep running: `relay`, `consume` and `serve`.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use axum::Router;
use evenkeel_consumer::{Consumer, Local};
use evenkeel_ops::{Instance, Users};
use evenkeel_outbox::{Publisher, Sharing};
use evenkeel_shard::{Keeper, Shards};
use evenkeel_store::{Database, Error, Health, Supervisor};
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, select},
    stream::FuturesUnordered,
};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::{monitoring::Monitoring, settings::Settings};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Answers /healthz, /readyz and /metrics here, and for serve the dashboard [default for serve: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// Lets the relay change between Kafka and local delivery; what is pending goes to the new one
    #[arg(long)]
    switch_publisher: bool,
}

#[derive(PartialEq, Eq)]
pub(crate) enum Parts {
    Relay,
    /// All, or the one of this name.
    Consumers(Option<String>),
    All,
}

pub(crate) async fn run(parts: Parts, args: Args, settings: Settings) -> Result<()> {
    let (stop, settings) = (stop_on_signal()?, Arc::new(settings));
    let (database, kafka) = (settings.database()?, settings.kafka()?);
    let relays =
        Relays { settings: &settings, database: &database, switch: args.switch_publisher, stop: &stop };
    let (mut consumers, reconciler) = (settings.consumers(&database)?, settings.reconciler(&database)?);
    if let Parts::Consumers(name) = &parts {
        choose(&mut consumers, name.as_deref(), kafka.is_some())?;
    }
    // Installed before the services start, since they look up their counters once.
    let listen = args.listen.or_else(|| (parts == Parts::All).then(|| settings.listen()));
    let monitoring = match listen {
        Some(address) => Some(Monitoring::bind(&address).await?),
        None => None,
    };

    let coordinator = settings.coordinator(&database)?;
    let dashboard = settings.dashboard(reconciler.clone())?.coordinator(coordinator.clone());
    let shutdown = || stop.clone().cancelled_owned();
    let mut services: Vec<Service> = Vec::new();
    if let Some(kafka) = kafka {
        if matches!(parts, Parts::Relay | Parts::All) {
            let kafka = kafka.clone();
            services.extend(relays.start(move || Ok(kafka.clone().publisher()))?);
        }
        for consumer in consumers.into_iter().filter(|_| parts != Parts::Relay) {
            let name = format!("consumer {}", consumer.group());
            let shard = (consumer.group() != consumer.name()).then(|| consumer.database().clone());
            let service = (name, consumer.health(), consumer.run(kafka.clone(), shutdown()).boxed());
            services.push(match shard {
                Some(shard) => once_usable(shard, &stop, service),
                None => service,
            });
        }
    } else if consumers.is_empty() && parts == Parts::All {
        tracing::info!("no brokers and no consumers are configured, so messages stay in the outbox");
    } else if consumers.is_empty() {
        let mut supervisor = Supervisor::new("the relay".into(), &database, &Health::default());
        let Some(()) = stop.run_until_cancelled(supervisor.start()).await.transpose()? else { return Ok(()) };
        bail!(
            "there is nowhere to publish to: name Kafka's brokers (--brokers, EVENKEEL_BROKERS or [kafka]), \
             or configure [consumers.NAME] for local delivery"
        );
    } else {
        // With no broker in between, the relay and the consumers are one.
        let (settings, database) = (settings.clone(), database.clone());
        services.extend(relays.start(move || {
            let consumers =
                settings.consumers(&database).map_err(|error| Error::Invalid(error.to_string()))?;
            let local = if settings.shards.is_some() { Local::new().across_shards() } else { Local::new() };
            consumers.into_iter().try_fold(local, Local::consumer)
        })?);
    }

    if parts == Parts::All {
        services.push(("reconciler".into(), reconciler.health(), reconciler.serve(shutdown()).boxed()));
        services.push(("coordinator".into(), coordinator.health(), coordinator.serve(shutdown()).boxed()));
    }

    let healths: Vec<_> = services.iter().map(|(name, health, _)| (name.clone(), health.clone())).collect();
    let mut keeper = Keeper::new(&database);
    if !matches!(parts, Parts::Consumers(_)) {
        keeper = settings.shards.iter().fold(keeper, |keeper, shards| keeper.shards(settings.mover(shards)));
        keeper =
            settings.own_node().into_iter().fold(keeper, |keeper, node| keeper.replicas("database", node));
    }
    let report = tokio::spawn(Instance::report(database.clone(), healths.clone(), shutdown()));
    if let Some(monitoring) = monitoring {
        let mut pages = Router::new();
        if parts == Parts::All {
            pages = dashboard.router();
            tokio::spawn(dashboard.clone().keep_history(shutdown()));
            let address = monitoring.address()?;
            tokio::spawn(invite_first_admin(
                database,
                settings.public_url().unwrap_or_else(|| format!("http://{address}")),
            ));
        }
        tokio::spawn(monitoring.serve(dashboard, healths, pages));
    }
    let mut running: FuturesUnordered<_> =
        services.into_iter().map(|(_, _, service)| tokio::spawn(service)).collect();
    running.push(tokio::spawn(keeper.run(shutdown())));
    let mut outcome = Ok(());
    while let Some(ended) = running.next().await {
        // One that is set up wrongly ends them all, each in good order.
        stop.cancel();
        outcome = outcome.and(ended?);
    }
    report.await?;
    Ok(outcome?)
}

type Service = (String, Health, BoxFuture<'static, evenkeel_store::Result<()>>);

struct Relays<'a> {
    settings: &'a Settings,
    database: &'a Database,
    switch: bool,
    stop: &'a CancellationToken,
}

impl Relays<'_> {
    /// One for each shard, and one for the database unless it is among them.
    fn start<P: Publisher + 'static>(
        &self,
        publisher: impl Fn() -> evenkeel_store::Result<P> + Clone + Send + Sync + 'static,
    ) -> Result<Vec<Service>> {
        let relay = |database| self.settings.relay(database).switch_publisher(self.switch);
        let (shutdown, sharing, mut services) =
            (|| self.stop.clone().cancelled_owned(), Sharing::default(), Vec::new());
        if !self.settings.is_shard() {
            let relay = relay(self.database);
            services.push(("relay".into(), relay.health(), relay.run(publisher()?, shutdown()).boxed()));
        }
        for shard in self.settings.shards.iter().flat_map(Shards::iter) {
            let (name, relay) = (shard.name(), relay(shard.database()));
            let health = relay.health();
            let run = sharing.clone().run(name.into(), relay, publisher.clone(), shutdown());
            let service = (format!("relay of shard {name}"), health, run.boxed());
            services.push(once_usable(shard.database().clone(), self.stop, service));
        }
        Ok(services)
    }
}

/// A shard that missed a migration while it was down must not end the services of the others.
fn once_usable(shard: Database, stop: &CancellationToken, (name, health, run): Service) -> Service {
    let (mut supervisor, stop) = (Supervisor::new(format!("the {name}"), &shard, &health), stop.clone());
    let patiently = async move {
        let usable = async {
            while let Err(error) = shard.check().await {
                supervisor.wait(&error).await;
            }
        };
        if stop.run_until_cancelled(usable).await.is_some() { run.await } else { Ok(()) }
    };
    (name, health, patiently.boxed())
}

async fn invite_first_admin(database: Database, url: String) {
    loop {
        match Users::new(&database).setup_link().await {
            // Not in the log, which a level may silence.
            Ok(Some(link)) => {
                return eprintln!(
                    "There is no user yet. Within an hour, create the first admin at {url}/setup?link={link}"
                );
            }
            Ok(None) => return,
            Err(_) => tokio::time::sleep(std::time::Duration::from_secs(1)).await,
        }
    }
}

fn choose(consumers: &mut Vec<Consumer>, name: Option<&str>, has_broker: bool) -> Result<()> {
    ensure!(
        !consumers.is_empty(),
        "no consumer is configured: add [consumers.NAME] to evenkeel.toml, or pass --config"
    );
    let Some(name) = name else { return Ok(()) };
    let mut names: Vec<_> = consumers.iter().map(Consumer::name).collect();
    names.dedup();
    ensure!(names.contains(&name), "no consumer is named {name:?}; there are {}", names.join(", "));
    ensure!(
        has_broker || names.len() == 1,
        "with local delivery all consumers run together, or the others would miss messages: leave out the name, \
         or pass --brokers"
    );
    consumers.retain(|consumer| consumer.name() == name);
    Ok(())
}

pub(crate) fn stop_on_signal() -> Result<CancellationToken> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = CancellationToken::new();
    let stopper = stop.clone();
    tokio::spawn(async move {
        select(terminate.recv().boxed(), interrupt.recv().boxed()).await;
        tracing::info!("stopping");
        stopper.cancel();
    });
    Ok(stop)
}
