//! What each job compares, now and in the past. It tells when a job has changed, and which jobs see the same records.

use std::collections::BTreeMap;

use evenkeel_compare::{Field, Hand, Layout};
use evenkeel_ops::{Act, User};
use evenkeel_store::{Executor, Result, Value, now, sql};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Job, Period, book::Book, proof::keys, rule::Policy, worker::Worker};

/// Settings by name, in words. It is stored, and holds no secret.
pub(crate) type Described = BTreeMap<String, String>;

/// The settings that decide which records a job sees, and which of them differ.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Definition {
    /// The key's fields, in lower case.
    pub key: Vec<String>,
    pub keys_recur: bool,
    fields: Described,
    settings: Described,
    /// `None` if only the job's runs are left to tell what it was.
    sides: Option<[Described; 2]>,
}

impl Definition {
    fn of(job: &Job) -> Self {
        let matching = &job.matching;
        let field = |Field { ty, tolerance, ignore_case, sum }: &Field| {
            let traits = [
                ty.map(|ty| ty.to_string()),
                tolerance.as_ref().map(|tolerance| format!("tolerance {tolerance:?}")),
                ignore_case.then(|| "ignore_case".into()),
                sum.map(|sum| format!("sum {sum}")),
            ];
            traits.into_iter().flatten().collect::<Vec<_>>().join(", ")
        };
        let settings = [
            ("amount", matching.amount.clone()),
            ("currency", matching.currency.clone()),
            ("all_shared", matching.all_shared.then(|| "true".into())),
            ("exact_text", matching.exact_text.then(|| "true".into())),
            ("ignore", Some(matching.ignore.join(", ")).filter(|names| !names.is_empty())),
            ("period", job.is_periodic().then(|| job.calendar().to_string())),
        ];
        Self {
            key: matching.key.iter().map(|name| name.to_lowercase()).collect(),
            keys_recur: job.keys_recur,
            fields: matching.fields.iter().map(|(name, it)| (name.to_lowercase(), field(it))).collect(),
            settings: settings.into_iter().filter_map(|(name, text)| Some((name.into(), text?))).collect(),
            sides: Some(Hand::BOTH.map(|hand| job.feed(hand).describe())),
        }
    }

    /// Whether both read the same rows on at least one side. A source of a service's own describes nothing.
    fn shares_a_side(&self, other: &Self) -> bool {
        match (&self.sides, &other.sides) {
            (Some(ours), Some(theirs)) => ours.iter().any(|side| !side.is_empty() && theirs.contains(side)),
            _ => false,
        }
    }
}

#[derive(Debug)]
struct Version {
    defined_at: Timestamp,
    definition: Definition,
}

/// Every job's definitions, oldest first. A job has none until it runs for the first time since they are stored.
#[derive(Debug)]
pub(crate) struct Definitions(BTreeMap<String, Vec<Version>>);

impl Definitions {
    pub(crate) async fn read(on: &mut impl Executor) -> Result<Self> {
        let select = sql("SELECT j.name, d.defined_at, d.definition
                          FROM evenkeel_jobs j LEFT JOIN evenkeel_definitions d ON d.job = j.name
                          ORDER BY d.version");
        let mut jobs = BTreeMap::<String, Vec<Version>>::new();
        for row in select.rows(on).await? {
            let versions = jobs.entry(row.get(0)?).or_default();
            if let Some(defined_at) = row.get(1)? {
                versions.push(Version { defined_at, definition: row.json(2)? });
            }
        }
        Ok(Self(jobs))
    }

    pub(crate) fn jobs(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// A job's definitions, newest first.
    pub(crate) fn of(&self, job: &str) -> impl Iterator<Item = &Definition> {
        self.0.get(job).into_iter().flatten().rev().map(|version| &version.definition)
    }

    /// Whether equal keys in these jobs may stand for one record, as they do after a job is renamed.
    pub(crate) fn may_share_records(&self, job: &str, other: &str) -> bool {
        let is_unknown = |job| self.of(job).next().is_none();
        job == other
            || is_unknown(job)
            || is_unknown(other)
            || self.of(job).any(|ours| self.of(other).any(|theirs| ours.shares_a_side(theirs)))
    }

    /// Adds the worker's definition if it is a new one, and gives the number of versions that were there before.
    async fn add(&mut self, worker: &Worker, on: &mut impl Executor) -> Result<usize> {
        let definition = Definition::of(&worker.job);
        let versions = self.0.entry(worker.name.clone()).or_default();
        let known = versions.len();
        if versions.last().is_some_and(|latest| latest.definition == definition) {
            return Ok(known);
        }
        let defined_at = now(on).await?;
        if known == 0
            && let Some(key) = last_key(&worker.name, on).await?.filter(|key| *key != definition.key)
        {
            versions.push(Version { defined_at, definition: Definition { key, ..Definition::default() } });
        }
        versions.push(Version { defined_at, definition });
        Ok(known)
    }
}

/// The key's fields in a job's latest run.
async fn last_key(job: &str, on: &mut impl Executor) -> Result<Option<Vec<String>>> {
    let latest = sql(
        "SELECT layout FROM evenkeel_runs WHERE job = $1 AND status = 'succeeded' ORDER BY id DESC LIMIT 1",
    );
    let layout = latest.bind(job).optional(on).await?.map(|row| row.json::<Layout>(0)).transpose()?;
    Ok(layout.map(|layout| layout.key.iter().map(|slot| slot.name.to_lowercase()).collect()))
}

impl Worker {
    /// Stores the job's present policy and definition. A change to the definition is audited.
    pub(crate) async fn register(&self) -> Result<()> {
        self.store_policy().await?;
        let mut session = self.database.session().await?;
        if Definitions::read(&mut session).await?.of(&self.name).next() == Some(&Definition::of(&self.job)) {
            return Ok(());
        }
        let mut book = Book::open(&mut session, &self.name).await?;
        let mut all = Definitions::read(&mut book.tx).await?;
        let known = all.add(self, &mut book.tx).await?;
        let versions = &all.0[&self.name];
        for (number, version) in versions.iter().enumerate().skip(known) {
            sql("INSERT INTO evenkeel_definitions (job, version, defined_at, definition) VALUES ($1, $2, $3, $4)")
                .bind(&self.name)
                .bind(number + 1)
                .bind(version.defined_at)
                .bind(serde_json::to_string(&version.definition)?)
                .execute(&mut book.tx)
                .await?;
        }
        if let [.., before, after] = &versions[..]
            && versions.len() > known
        {
            if before.definition.key != after.definition.key {
                keys::forget_all(&self.name, &mut book.tx).await?;
            }
            Act::new(&User::shell(), "job.change", format!("job {}", self.name))
                .before(json!(before.definition))
                .after(json!(after.definition))
                .record(&mut book.tx)
                .await?;
        }
        book.commit().await.map(drop)
    }

    /// Gives the job the row that is its lock, with its present policy.
    pub(crate) async fn store_policy(&self) -> Result<()> {
        let mut session = self.database.session().await?;
        let policy = serde_json::to_string(&Policy::of(&self.job))?;
        let stored = sql("SELECT policy FROM evenkeel_jobs WHERE name = $1").bind(&self.name);
        let write = match stored.column::<String>(&mut session).await?.pop() {
            None => "INSERT {ignore} INTO evenkeel_jobs (name, policy) VALUES ($1, $2) {if absent}",
            Some(stored) if stored != policy => "UPDATE evenkeel_jobs SET policy = $2 WHERE name = $1",
            Some(_) => return Ok(()),
        };
        sql(write).bind(&self.name).bind(policy).patient().execute(&mut session).await.map(drop)
    }

    /// The latest periods of these sides that were compared before the job's present definition, while their keys
    /// would still be remembered had it been in force.
    pub(crate) async fn inherited_periods(&self, on: &mut impl Executor) -> Result<Vec<String>> {
        let all = Definitions::read(on).await?;
        let Some(Version { defined_at, definition }) =
            all.0.get(&self.name).and_then(|versions| versions.last())
        else {
            return Ok(Vec::new());
        };
        let term = keys::term(&self.job);
        if *defined_at + term < Timestamp::now() {
            return Ok(Vec::new());
        }
        let had_these_sides = |job: &&str| {
            *job == self.name
                || all.of(job).next().is_none()
                || all.of(job).any(|it| it.sides == definition.sides)
        };
        let periods = sql("SELECT DISTINCT period FROM evenkeel_runs
                           WHERE job = ANY($1) AND period <> '' AND status = 'succeeded' AND record_key IS NULL
                             AND started_at < $2 AND started_at > {now + $3}
                           ORDER BY period DESC LIMIT 40");
        let jobs = Value::list(all.jobs().filter(had_these_sides));
        periods.bind(jobs).bind(*defined_at).bind(Value::ago(term)).column(on).await
    }

    /// Whether this period was compared before the job's definition changed. What was repaired then may look like
    /// another record now. Without a period, only the first run after the change is in that position.
    pub(crate) async fn ran_under_another_definition(
        &self,
        period: Option<&Period>,
        on: &mut impl Executor,
    ) -> Result<bool> {
        let mut all = Definitions::read(on).await?;
        all.add(self, on).await?;
        let Some(Version { defined_at, definition }) = all.0[&self.name].last() else { return Ok(false) };
        // Another job with these sides and another key may be this one, renamed and changed at once.
        let was_different = |job: &&str| match *job == self.name {
            true => all.of(job).count() > 1,
            false => all.of(job).any(|it| it.sides == definition.sides && it.key != definition.key),
        };
        let jobs: Vec<_> = all.jobs().filter(was_different).collect();
        if jobs.is_empty() {
            return Ok(false);
        }
        let runs = |condition: &str| {
            sql(format!(
                "SELECT 1 FROM evenkeel_runs WHERE job = ANY($1) AND status = 'succeeded' AND {condition} LIMIT 1"
            ))
            .bind(Value::list(jobs.iter().copied()))
            .bind(*defined_at)
        };
        let Some(period) = period else {
            let since = runs("started_at >= $2 AND job = $3 AND record_key IS NULL").bind(&self.name);
            return Ok(
                since.optional(on).await?.is_none() && runs("started_at < $2").optional(on).await?.is_some()
            );
        };
        // The periods may have had another length. An hour's name begins with its day's, and that with its month's.
        let mut around = vec![period.date.to_string(), period.date.strftime("%Y-%m").to_string()];
        around.extend((period.start.timestamp() < *defined_at).then(String::new));
        let before = runs(
            "started_at < $2 AND (period BETWEEN $3 AND $4 OR period = ANY($5)) AND (period <> '' OR record_key IS NULL)",
        );
        let before = before.bind(&period.name).bind(format!("{}~", period.name)).bind(Value::list(around));
        Ok(before.optional(on).await?.is_some())
    }
}
