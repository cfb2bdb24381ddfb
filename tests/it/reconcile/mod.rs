//! Reconciliation: a merchant's table of payments against its provider's daily bills.

mod alerts;
mod amounts;
mod approvals;
pub(crate) mod commands;
mod compensations;
mod discrepancies;
mod doubts;
mod endpoint;
mod manual;
mod model;
mod once;
mod periods;
mod proof;
mod sources;
mod split_keys;
mod three_days;
mod upheaval;
mod write_offs;

use std::{fs, path::PathBuf};

pub(crate) use endpoint::Endpoint;
use evenkeel_ops::{Role, User};
use evenkeel_reconciler::{
    Compensation, CompensationFilter, Desk, Discrepancy, DiscrepancyFilter, Outcome, Reconciler, Scope,
};
use evenkeel_store::sql;
use evenkeel_tests::{Db, Server};

pub(crate) const DAYS: [&str; 3] = ["2026-03-01", "2026-03-02", "2026-03-03"];
const DUMPED: [&str; 11] = [
    "jobs",
    "definitions",
    "runs",
    "read_periods",
    "read_keys",
    "discrepancies",
    "shelves",
    "events",
    "compensations",
    "tallies",
    "due",
];

pub(crate) struct Merchant {
    pub db: Db,
    pub desk: Desk,
}

pub(crate) fn person(name: &str, role: Role) -> User {
    User::new(name, role).unwrap()
}

fn approver(name: &str) -> User {
    person(name, Role::Approver)
}

impl Merchant {
    pub(crate) async fn on(server: Server) -> Self {
        Self::new(Db::new(server).await).await
    }

    /// Each day starts with 20 payments, from 101, 201 and 301 up, on which the table and the bill agree.
    pub(crate) async fn new(db: Db) -> Self {
        let (money, time) = db.dialect().pick(
            ("NUMERIC(12,2)", "TIMESTAMP"),
            ("DECIMAL(12,2)", "DATETIME"),
            ("TEXT", "DATETIME"),
        );
        let columns = format!(
            "id BIGINT PRIMARY KEY, amount {money}, currency VARCHAR(3), paid_at {time}, repairs BIGINT DEFAULT 0"
        );
        db.create_table("payments", &columns).await;
        let rows = (0..3).flat_map(|day| {
            usual(day).map(move |id| format!("({id}, '10.00', 'EUR', '{} 12:00:00')", DAYS[day]))
        });
        db.run(&format!(
            "INSERT INTO payments (id, amount, currency, paid_at) VALUES {}",
            rows.collect::<Vec<_>>().join(", ")
        ))
        .await;
        let merchant = Self { desk: Desk::new(&db.app), db };
        (0..3).for_each(|day| merchant.bill(day, &[]));
        merchant
    }

    /// Books a payment, given as `id amount currency time`.
    pub(crate) async fn pay(&self, day: usize, payment: &str) {
        let [id, amount, currency, time] = fields(payment);
        let values = format!("{id}, '{amount}', '{currency}', '{} {time}:00'", DAYS[day]);
        self.db.run(&format!("INSERT INTO payments (id, amount, currency, paid_at) VALUES ({values})")).await;
    }

    pub(crate) async fn set_amount(&self, id: i64, amount: &str) {
        self.db.run(&format!("UPDATE payments SET amount = '{amount}' WHERE id = {id}")).await;
    }

    pub(crate) async fn has_amount(&self, id: i64, amount: &str) -> bool {
        self.db.count(&format!("payments WHERE id = {id} AND amount = '{amount}'")).await == 1
    }

    pub(crate) fn path(&self, day: usize) -> PathBuf {
        self.db.folder.path().join(format!("{}.csv", DAYS[day]))
    }

    /// Writes a day's bill: its usual payments, and these.
    pub(crate) fn bill(&self, day: usize, more: &[&str]) {
        let usual = usual(day).map(|id| format!("{id} 10.00 EUR 12:00")).collect::<Vec<_>>();
        self.bill_of_only(
            day,
            &usual.iter().map(String::as_str).chain(more.iter().copied()).collect::<Vec<_>>(),
        );
    }

    pub(crate) fn bill_of_only(&self, day: usize, payments: &[&str]) {
        let line = |payment: &&str| {
            let [id, amount, currency, time] = fields(payment);
            format!("{id},{amount},{currency},{} {time}:00\n", DAYS[day])
        };
        fs::write(
            self.path(day),
            format!("id,amount,currency,paid_at\n{}", payments.iter().map(line).collect::<String>()),
        )
        .unwrap();
    }

    pub(crate) fn edit_bill(&self, day: usize, change: impl FnOnce(&str) -> String) {
        fs::write(self.path(day), change(&fs::read_to_string(self.path(day)).unwrap())).unwrap();
    }

    /// Saves the reconciler's tables, as a nightly dump does.
    pub(crate) async fn dump(&self) {
        let copy = |table| {
            format!(
                "DROP TABLE IF EXISTS dump_{table}; CREATE TABLE dump_{table} AS SELECT * FROM evenkeel_{table};"
            )
        };
        self.db.run(&DUMPED.map(copy).concat()).await;
    }

    pub(crate) async fn restore(&self) {
        let load = |table| {
            format!("DELETE FROM evenkeel_{table}; INSERT INTO evenkeel_{table} SELECT * FROM dump_{table};")
        };
        self.db.run(&DUMPED.map(load).concat()).await;
    }

    /// SQL with `$1::type` in this database's spelling.
    pub(crate) fn sql(&self, postgres: &str) -> String {
        let mut pieces = postgres.split('$');
        let first = pieces.next().unwrap().to_owned();
        let plain = pieces.fold(first, |text, piece| {
            text + "?" + piece.trim_start_matches(|it: char| it.is_alphanumeric() || it == ':')
        });
        self.db.dialect().pick(postgres.into(), plain.clone(), plain)
    }

    /// The job `payments`, with these settings and rules. `grace` is zero unless it is among them.
    pub(crate) fn config(&self, settings: &str, rules: &str) -> String {
        let query = self.sql("SELECT id, amount, currency, paid_at FROM payments WHERE paid_at >= $1::timestamp AND paid_at < $2::timestamp");
        let grace = if settings.contains("grace") { "" } else { "grace = '0s'" };
        let (url, folder) = (&self.db.url, self.db.folder.path().display());
        format!(
            "[jobs.payments]\nkey = ['id']\nfields = {{ amount = 'decimal', currency = 'text' }}\n{grace}\n{settings}\n\
             [jobs.payments.left]\ndatabase = '{url}'\nquery = '{query}'\nargs = ['period.start', 'period.end']\n\
             [jobs.payments.right]\nfile = '{folder}/{{date}}.csv'\n{}",
            self.sql(rules).replace("[[rule]]", "[[jobs.payments.compensations]]")
        )
    }

    pub(crate) fn reconciler(&self, settings: &str, rules: &str) -> Reconciler {
        self.reconciler_from(&self.config(settings, rules)).unwrap()
    }

    pub(crate) fn reconciler_from(&self, config: &str) -> anyhow::Result<Reconciler> {
        let mut config: toml::Table = config.parse()?;
        let mut reconciler = Reconciler::new(&self.db.app);
        for (name, job) in config["jobs"].as_table().unwrap() {
            reconciler = reconciler.job(name, job.clone().try_into()?)?;
        }
        Ok(match config.remove("alerts") {
            Some(alerts) => reconciler.alerts(alerts.try_into()?),
            None => reconciler,
        })
    }

    /// Every discrepancy as `key kind status`, by key.
    pub(crate) async fn discrepancies(&self) -> Vec<String> {
        let all = self.desk.discrepancies(&DiscrepancyFilter::default(), None, 10_000).await.unwrap();
        let mut all: Vec<_> =
            all.iter().map(|it| format!("{} {} {}", &it.key.to_string()[3..], it.kind, it.status)).collect();
        all.sort();
        all
    }

    pub(crate) async fn discrepancy(&self, key: i64) -> Discrepancy {
        let filter = DiscrepancyFilter { key: Some(key.to_string()), ..DiscrepancyFilter::default() };
        self.desk.discrepancies(&filter, None, 10).await.unwrap().pop().expect("the key has no discrepancy")
    }

    /// Every compensation as `key rule status`, by key and then by age.
    pub(crate) async fn compensations(&self) -> Vec<String> {
        let mut all = self.desk.compensations(&CompensationFilter::default(), None, 10_000).await.unwrap();
        all.sort_by_key(|it| (it.key.to_string(), it.id));
        all.iter().map(|it| format!("{} {} {}", &it.key.to_string()[3..], it.rule, it.status)).collect()
    }

    /// A key's latest compensation.
    pub(crate) async fn compensation(&self, key: i64) -> Compensation {
        self.desk
            .discrepancy(self.discrepancy(key).await.id)
            .await
            .unwrap()
            .compensations
            .pop()
            .expect("the key has no compensation")
    }

    pub(crate) async fn timeline(&self, key: i64) -> String {
        let timeline = self.desk.discrepancy(self.discrepancy(key).await.id).await.unwrap().timeline;
        timeline.iter().map(|event| event.what.name()).collect::<Vec<_>>().join(" ")
    }

    /// Ends every wait, claim and lease, as if time had passed.
    pub(crate) async fn let_time_pass(&self) {
        let past = "'2020-01-01 00:00:00'";
        self.db.run(&format!("UPDATE evenkeel_due SET due_at = {past}, claimed_until = NULL")).await;
        self.db.run(&format!("UPDATE evenkeel_leases SET expires_at = {past}")).await;
        self.db
            .run(&format!("UPDATE evenkeel_discrepancies SET opens_at = {past} WHERE status = 'waiting' AND awaits IS NULL"))
            .await;
    }

    /// Every filter, paged, must give what a look at each row gives.
    pub(crate) async fn check_filters(&self, random: &mut fastrand::Rng) {
        let all = self.desk.discrepancies(&DiscrepancyFilter::default(), None, 10_000).await.unwrap();
        let shelved = sql("SELECT items FROM evenkeel_shelves");
        let shelved: Vec<i64> = shelved.column(&mut self.db.app.session().await.unwrap()).await.unwrap();
        assert_eq!(shelved.iter().sum::<i64>(), all.len() as i64);
        for _ in 0..20 {
            let mut some = || Some(&all[random.usize(..all.len())]).filter(|_| random.u8(..3) == 0);
            let filter = DiscrepancyFilter {
                job: some().map(|it| it.job.clone()),
                status: some().map(|it| it.status),
                kind: some().map(|it| it.kind),
                period: some().and_then(|it| it.period.clone()),
                currency: some().map(|it| it.stake.currency.clone()),
                since: some().map(|it| it.opens_at),
                until: some().map(|it| it.opens_at),
                ..DiscrepancyFilter::default()
            };
            let matches = |it: &&Discrepancy| {
                filter.status.is_none_or(|status| status == it.status)
                    && filter.kind.is_none_or(|kind| kind == it.kind)
                    && (filter.period.is_none() || filter.period == it.period)
                    && filter.currency.as_ref().is_none_or(|currency| *currency == it.stake.currency)
                    && filter.since.is_none_or(|since| since <= it.opens_at)
                    && filter.until.is_none_or(|until| it.opens_at < until)
            };
            let mut paged = Vec::new();
            while let page @ [_, ..] =
                &self.desk.discrepancies(&filter, paged.last().copied(), 7).await.unwrap()[..]
            {
                paged.extend(page.iter().map(|it| it.id));
            }
            assert_eq!(paged, all.iter().filter(matches).map(|it| it.id).collect::<Vec<_>>(), "{filter:?}");
        }
    }

    /// The running counts must be those of the rows themselves.
    pub(crate) async fn check_tallies(&self) {
        let tallies = self.desk.tallies(None).await.unwrap();
        for status in ["waiting", "open", "proposed", "approved", "running", "manual", "failed"] {
            let table = if matches!(status, "waiting" | "open") {
                "evenkeel_discrepancies"
            } else {
                "evenkeel_compensations"
            };
            let tallied: i64 = tallies.iter().filter(|it| it.status == status).map(|it| it.count).sum();
            assert_eq!(
                tallied,
                self.db.count(&format!("{table} WHERE status = '{status}'")).await,
                "{status}"
            );
        }
    }
}

fn usual(day: usize) -> impl Iterator<Item = usize> {
    (1..=20).map(move |number| 100 * (day + 1) + number)
}

fn fields(payment: &str) -> [&str; 4] {
    payment.split(' ').collect::<Vec<_>>().try_into().unwrap()
}

/// Runs a day of the reconciler's first job.
pub(crate) async fn reconcile(reconciler: &Reconciler, day: usize) -> Outcome {
    let (job, _) = reconciler.jobs().next().unwrap();
    reconciler.reconcile(job, Scope::date(DAYS[day])).await.unwrap()
}

async fn reconcile_all(reconciler: &Reconciler) {
    for day in 0..DAYS.len() {
        reconcile(reconciler, day).await;
    }
}

/// Rules, to which `approvals` can be added.
pub(crate) const CORRECT: &str = "[[rule]]\nname = 'correct'\nwhen = 'mismatch'\nfields = ['amount']\non = 'left'\n\
    sql = 'UPDATE payments SET amount = $1::numeric, repairs = repairs + 1 WHERE id = $2::bigint'\nargs = ['right.amount', 'key.id']\n";
const BOOK: &str = "[[rule]]\nname = 'book'\nwhen = 'only_right'\n\
    sql = 'INSERT INTO payments VALUES ($1::bigint, $2::numeric, $3, $4::timestamp, 1)'\n\
    args = ['key.id', 'right.amount', 'right.currency', 'right.paid_at']\n";
/// It changes nothing that is compared, so only its guard keeps it from running twice.
const REFUND: &str = "[[rule]]\nname = 'refund'\nwhen = ['only_left', 'duplicate']\n\
    sql = 'INSERT INTO effects (k, n) VALUES ($1, $2::bigint)'\nargs = ['idempotency_key', 'key.id']\n";

pub(crate) fn automatic(rule: &str) -> String {
    format!("{rule}approvals = 0\n")
}

/// An automatic refund of what the provider never billed, through its API.
fn refund_by_call(provider: &Endpoint) -> String {
    format!(
        "[[rule]]\nname = 'refund'\nwhen = 'only_left'\napprovals = 0\nsettles = true\nhttp = '{}/refunds'\n",
        provider.url
    )
}
