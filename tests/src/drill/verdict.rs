//! Judges a fault from what it left: the writers' journals, the ledger, the topic, the effects and the probe's commits.

use std::{
    collections::{BTreeSet, HashSet},
    fmt, fs,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use evenkeel_store::sql;
use jiff::{SignedDuration, Timestamp};

use super::{
    Fault,
    cluster::{awaited_by, salvage_ledger},
    node::Node,
    probe::Timeline,
    services::Services,
    writer::{Entry, written_at},
};
use crate::{
    Db, Topic,
    chaos::checker::{self, Violations},
};

const RESUMES_WITHIN: SignedDuration = SignedDuration::from_secs(5);
/// How far a healthy asynchronous standby may be behind.
const ORDINARY_LAG: Duration = Duration::from_secs(1);

type Messages = HashSet<(String, i64)>;

pub(super) struct Evidence<'a> {
    pub(super) fault: &'a Fault,
    pub(super) db: &'a Db,
    pub(super) topic: &'a Topic,
    pub(super) services: &'a [Services],
    pub(super) timeline: Timeline,
    pub(super) primary: Node,
    /// When the first link was cut.
    pub(super) struck: Timestamp,
    /// When the promotion by hand began.
    pub(super) helped: Option<Timestamp>,
    /// When the writers were told to stop.
    pub(super) ended: Timestamp,
}

/// What was measured, and which expectations were not met.
#[derive(Default)]
pub struct Verdict {
    primary: String,
    outage: SignedDuration,
    by_hand: bool,
    writers_waited: SignedDuration,
    messages_waited: SignedDuration,
    acknowledged: usize,
    lost: usize,
    /// Messages that took effect, though their transactions are lost.
    orphans: usize,
    pub failures: Vec<String>,
}

impl Verdict {
    pub const HEADING: &str = "| | Fault | Primary (synchronous standbys) | Outage | Writers wait | Messages wait | \
                               Acknowledged | Lost |\n|---|---|---|---:|---:|---:|---:|---:|";

    pub(super) async fn on(evidence: &Evidence<'_>) -> Result<Self> {
        let mut verdict = Self::default();
        verdict.judge_the_database(evidence)?;
        let acknowledged = verdict.judge_the_writers(evidence)?;
        verdict.judge_the_delay(evidence).await?;
        verdict.judge_the_messages(evidence, &acknowledged).await?;
        Ok(verdict)
    }

    fn expect(&mut self, met: bool, otherwise: impl fmt::Display) {
        if !met {
            self.failures.push(otherwise.to_string());
        }
    }

    fn judge_the_database(
        &mut self,
        Evidence { fault, timeline, primary, struck, helped, ended, .. }: &Evidence<'_>,
    ) -> Result<()> {
        self.primary = format!("{} ({})", primary.name, awaited_by(*primary)?);
        let primaries = timeline.primaries();
        let moves = usize::from(fault.primary != Node::FIRST_PRIMARY.site);
        self.expect(
            primary.site == fault.primary && primaries.len() == 1 + moves,
            format!("the primaries were {primaries:?}"),
        );
        let from = helped.unwrap_or(*struck);
        (self.outage, self.by_hand) =
            (ended.duration_since(from) - timeline.uptime(from, *ended), helped.is_some());
        if let Some(helped) = helped {
            let went_on = timeline.uptime(*struck, *helped).as_secs_f64();
            // The remote node's tail is written in the meantime.
            let allowed = 1.0 + if fault.may_lose_commits() { super::TAIL.as_secs_f64() } else { 0.0 };
            self.expect(went_on < allowed, format!("commits went on for {went_on:.1} s with no majority"));
        }
        Ok(())
    }

    /// Returns what they were told had committed.
    fn judge_the_writers(
        &mut self,
        Evidence { fault, services, timeline, struck, ended, .. }: &Evidence<'_>,
    ) -> Result<Messages> {
        let (mut acknowledged, mut ids, mut repeated) = (Messages::new(), HashSet::new(), 0);
        for site in *services {
            let mut times = vec![*struck, *ended];
            for entry in site.journal()? {
                match entry {
                    Entry::Issued(kind, id) => repeated += usize::from(!ids.insert((kind, id))),
                    Entry::Acknowledged { at, messages } => {
                        acknowledged.extend(messages);
                        times.extend((*struck..*ended).contains(&at).then_some(at));
                    }
                    Entry::Failed { .. } => {}
                }
            }
            if fault.leaves_working(site.site) {
                times.sort();
                let waits = times.windows(2).map(|pair| timeline.uptime(pair[0], pair[1]));
                self.writers_waited = waits.fold(self.writers_waited, Ord::max);
            }
        }
        self.acknowledged = acknowledged.len();
        self.expect(repeated == 0, format!("{repeated} ids were issued twice"));
        self.expect(self.writers_waited <= RESUMES_WITHIN, "a site's writers were slow to resume");
        Ok(acknowledged)
    }

    async fn judge_the_delay(&mut self, Evidence { db, timeline, struck, .. }: &Evidence<'_>) -> Result<()> {
        let effects = sql("SELECT n, at FROM effects WHERE at > $1").bind(*struck);
        let mut slowest = (SignedDuration::ZERO, *struck, *struck);
        for row in effects.rows(&mut db.admin.session().await?).await? {
            let (written, effected) = (written_at(row.get(0)?), row.get(1)?);
            slowest = slowest.max((timeline.uptime(written.max(*struck), effected), written, effected));
        }
        let (waited, written, effected) = slowest;
        self.messages_waited = waited;
        self.expect(
            waited <= RESUMES_WITHIN,
            format!("a message of {written} took effect only at {effected}"),
        );
        Ok(())
    }

    async fn judge_the_messages(&mut self, evidence: &Evidence<'_>, acknowledged: &Messages) -> Result<()> {
        let Evidence { fault, db, topic, struck, .. } = evidence;
        let kept = checker::ledger(db).await;
        let mut tail = Messages::new();
        if fault.may_lose_commits() {
            tail = &salvage_ledger(Node::FIRST_PRIMARY, &db.name)? - &kept;
            self.expect(!tail.is_disjoint(acknowledged), "no commit was lost, so the recovery was not tried");
            let old = tail.iter().filter(|(_, n)| written_at(*n) < *struck - ORDINARY_LAG).count();
            self.expect(old == 0, format!("{old} lost messages are older than the remote node's lag"));
        }
        self.lost = (acknowledged - &kept).len();
        let unexplained = (&(acknowledged - &kept) - &tail).len();
        self.expect(unexplained == 0, format!("{unexplained} acknowledged messages are not in the ledger"));

        // A message of the tail may or may not have gone out. If it did, it is held to the rest of the promises.
        let mut violations = Violations::default();
        let mut judge = |sequence: &[(String, i64)]| {
            let out: Messages = sequence.iter().filter(|entry| tail.contains(entry)).cloned().collect();
            (violations.judge(&(&kept | &out), sequence), out)
        };
        judge(&topic.records().iter().map(|record| record.numbered()).collect::<Vec<_>>());
        let (doubled, orphans) = judge(&db.effects().await);
        (violations.doubled, self.orphans) = (doubled, orphans.len());
        self.expect(violations == Violations::default(), format!("{violations:?}"));

        let statement = db.folder.path().join("statement.csv");
        fs::write(
            &statement,
            acknowledged.iter().fold("k,n\n".to_owned(), |csv, (k, n)| csv + &format!("{k},{n}\n")),
        )?;
        // A commit whose answer never arrived is in the ledger alone.
        let (lost, in_doubt) = (&tail & acknowledged, &kept - acknowledged);
        let jobs = [
            ("statement", format!("file = {statement:?}"), [in_doubt, lost]),
            ("effects", format!("database = '{}'\ntable = 'effects'", db.url), [Messages::new(), orphans]),
        ];
        for (job, right, sides) in jobs {
            let kinds = ["only_left", "only_right"].into_iter().zip(sides);
            let expected: BTreeSet<_> = kinds
                .flat_map(|(kind, messages)| messages.into_iter().map(move |(_, n)| (kind.to_owned(), n)))
                .collect();
            let found = reconcile(db, job, &right).await?;
            let wrong = found.symmetric_difference(&expected).count();
            self.expect(wrong == 0, format!("the reconciler is wrong about {wrong} rows of the {job}"));
        }
        Ok(())
    }
}

/// The kind and key of each discrepancy that a job finds between the ledger and another source.
async fn reconcile(db: &Db, job: &str, right: &str) -> Result<BTreeSet<(String, i64)>> {
    let config = format!(
        "[jobs.{job}]\nkey = ['n']\nfields = {{ n = 'integer', k = 'text' }}\ngrace = '0s'\n\
         [jobs.{job}.left]\ndatabase = '{}'\ntable = 'ledger'\n[jobs.{job}.right]\n{right}\n",
        db.url
    );
    let run = db.command(&format!("reconcile {job}"), &config).output().await?;
    ensure!(run.status.success(), "the job `{job}` failed: {}", String::from_utf8_lossy(&run.stderr));
    let found = |listed: &serde_json::Value| {
        Some((listed["kind"].as_str()?.to_owned(), listed["key"]["n"].as_str()?.parse().ok()?))
    };
    let listed = db.json(&format!("discrepancies list --job {job}")).await;
    listed.iter().map(|listed| found(listed).with_context(|| format!("cannot read {listed}"))).collect()
}

/// The cells of its row under [`Verdict::HEADING`], from the primary on.
impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { primary, acknowledged, lost, orphans, .. } = self;
        let [outage, writers, messages] =
            [self.outage, self.writers_waited, self.messages_waited].map(|length| length.as_secs_f64());
        let by_hand = if self.by_hand { "By hand, " } else { "" };
        let orphans = if *orphans > 0 { format!(", with {orphans} effects") } else { String::new() };
        write!(
            f,
            "{primary} | {by_hand}{outage:.1} s | {writers:.1} s | {messages:.1} s | {acknowledged} | {lost}{orphans}"
        )
    }
}
