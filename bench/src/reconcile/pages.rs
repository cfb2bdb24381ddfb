//! How long each page of the dashboard, each list of the API and each command takes over a large database.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use evenkeel_ops::{Role, User, Users};
use evenkeel_outbox::{Fault, Next, Publisher, Record, Rejection, Relay, Subscription};
use evenkeel_servers::{Daemon, Port, Scratch};
use evenkeel_store::RetryPolicy;

use super::{CORRECT, Site, data, job};
use crate::{
    compare::{Place, Stage, Version},
    report::rounded,
    store::Store,
};

const PAGES: &str = "/ /?hours=168 /approvals /approvals?show=all /approvals?show=failed /approvals?before=5000 \
    /approvals/review?ids=1&ids=2 /compensations/1 /discrepancies /discrepancies?status=open /discrepancies?status=resolved \
    /discrepancies?kind=only_left /discrepancies?job=payments&before=5000 /discrepancies?key=777 /discrepancies?assignee=ada \
    /discrepancies?status=open&until=2020-01-01 /discrepancies?job=payments&period=2020-01-01 /discrepancies/1 \
    /discrepancies?currency=XXX /discrepancies?currency=EUR&since=2020-01-01 \
    /jobs /jobs/payments /runs/1 /messages /messages?before=5000 /messages?q=key-777 /messages?q=id-777 \
    /messages?status=pending /messages?status=published /messages?status=scheduled /messages?status=failed /message?id=id-777 \
    /failures /failures/group?error=refused /instances /audit /users /transactions /api/v1/status /api/v1/messages/statuses?id=id-1&id=id-2 \
    /api/v1/messages?limit=500 /api/v1/discrepancies?limit=500 /api/v1/compensations?limit=500 /metrics";
const COMMANDS: &str = "status; messages list; messages list --status=pending; messages list --status=failed; \
    messages list --topic=orders --key=key-777; messages show id-777; dead-letters list; discrepancies list; \
    discrepancies list --key=777; discrepancies show 1; compensations list; compensations show 1; runs list; \
    transactions list; audit list; id snowflake; id segment --counter=receipts; \
    messages list --format=json --limit=100000; discrepancies list --format=json --limit=100000";
const REQUESTS: usize = 7;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The database
    #[arg(long, value_enum, default_value = "postgres")]
    store: Store,
    /// Messages, in millions
    #[arg(long, default_value_t = 5)]
    millions: u64,
    /// Discrepancies, each with a compensation that waits
    #[arg(long, default_value_t = 1_000_000)]
    discrepancies: u64,
}

#[tokio::main]
pub(crate) async fn run(Options { store, millions, discrepancies }: Options) -> Result<()> {
    let mut stage = Stage::new(None)?;
    let server = store.start()?;
    let site = Site::new(&server, &stage.folder).await?;
    let left = (data(discrepancies, Version::Left), Place::Postgres);
    let config = job(&mut stage, left, data(discrepancies, Version::Raised)).await?.0 + CORRECT;
    site.measure("reconcile payments", &config)?;
    enqueue(&site, millions).await?;

    let (users, shell) = (Users::new(&site.database), User::shell());
    users.add(&shell, "ada", Role::Admin, None).await?;
    let session =
        users.sign_in_by_link(&users.new_link(&shell, "ada").await?, Duration::from_secs(3600)).await?;
    let (token, port) = (users.new_token(&shell, "ada").await?, Port::claim()?);
    let mut serve = site.command(&format!("serve --listen=127.0.0.1:{port} --config"), &config)?;
    serve.arg(stage.folder.join("evenkeel.toml"));
    let mut dashboard = Daemon::new(Scratch::new("serve")?, serve).ready_when("listening on");
    dashboard.start()?;
    let time = |page: &str| {
        let began = Instant::now();
        if !page.starts_with('/') {
            return Ok(site.measure(page, &config)?.0[0].1 * 1000.0);
        }
        let request = ureq::get(format!("http://127.0.0.1:{port}{page}"))
            .header("cookie", format!("evenkeel_session={session}"));
        let body = request
            .header("authorization", format!("Bearer {token}"))
            .call()
            .with_context(|| page.to_owned())?
            .into_body()
            .read_to_string()?;
        ensure!(!body.contains("Sign in"), "{page} asked to sign in");
        Ok(began.elapsed().as_secs_f64() * 1000.0)
    };
    let all = || PAGES.split_whitespace().chain(COMMANDS.split("; "));
    let time_all = || {
        let times = |page| {
            let mut times = (0..REQUESTS).map(|_| time(page)).collect::<Result<Vec<_>>>()?;
            times.sort_by(f64::total_cmp);
            Ok(format!("{} | {}", rounded(times[REQUESTS / 2]), rounded(times[REQUESTS - 1])))
        };
        all().map(times).collect::<Result<Vec<_>>>()
    };
    let pending = time_all()?;
    Relay::new(&site.database)
        .retry(RetryPolicy { max_attempts: 1, ..RetryPolicy::default() })
        .drain(&mut Fussy)
        .await?;
    let published = time_all()?;

    println!(
        "{millions},000,000 messages and {discrepancies} discrepancies on {store:?}. Milliseconds, of {REQUESTS} requests.\n"
    );
    println!(
        "| Page | All pending: median | slowest | All published: median | slowest |\n|---|--:|--:|--:|--:|"
    );
    all().zip(pending.iter().zip(published)).for_each(|(page, (a, b))| println!("| `{page}` | {a} | {b} |"));
    Ok(())
}

/// Messages of 256 bytes over 100,000 keys, of which one in a thousand has a topic of its own.
async fn enqueue(site: &Site, millions: u64) -> Result<()> {
    let dialect = site.database.dialect();
    let values = (0..1000).map(|number| format!("({number})")).collect::<Vec<_>>().join(",");
    site.run(&format!("CREATE TABLE thousand (n BIGINT); INSERT INTO thousand VALUES {values}")).await?;
    let join = |text: &str, number: &str| {
        dialect.pick(
            format!("'{text}' || ({number})"),
            format!("CONCAT('{text}', {number})"),
            format!("'{text}' || ({number})"),
        )
    };
    for million in 0..millions {
        let number = format!("{million} * 1000000 + a.n * 1000 + b.n");
        let (id, key, payload) =
            (join("id-", &number), join("key-", &format!("({number}) % 100000")), "x".repeat(256));
        site.run(&format!(
            "INSERT INTO evenkeel_outbox (id, topic, message_key, payload)
             SELECT {id}, CASE WHEN b.n = 0 THEN 'refused' ELSE 'orders' END, CASE WHEN b.n > 0 THEN {key} END, '{payload}'
             FROM thousand a, thousand b"
        ))
        .await?;
    }
    site.run(dialect.pick("ANALYZE", "ANALYZE TABLE evenkeel_outbox", "SELECT 1")).await
}

/// Takes all messages but those of the topic `refused`. Only their status is of interest here.
struct Fussy;

impl Publisher for Fussy {
    fn kind(&self) -> &'static str {
        "benchmark"
    }

    async fn open(&mut self, _: &Subscription) -> evenkeel_store::Result<()> {
        Ok(())
    }

    async fn close(&mut self) {}

    async fn publish(&mut self, records: &[Record<'_>]) -> evenkeel_store::Result<Vec<Rejection>> {
        let refused = records.iter().enumerate().filter(|(_, record)| record.topic == "refused");
        Ok(refused
            .map(|(index, _)| Rejection { index, fault: Fault { error: "refused".into(), next: Next::Park } })
            .collect())
    }
}
