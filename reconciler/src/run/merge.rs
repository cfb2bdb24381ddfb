//! The second half of a run: what it found meets what is stored.
//!
//! A run speaks only for its own period. So a stored row of another period stays, and is compared with what this
//! one has on the other side. That is how a row booked on the 1st here and on the 2nd there is matched, whichever
//! day is run first and however often.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use evenkeel_compare::{Hand, Kind, Layout};
use evenkeel_store::{Result, Value, sql};
use futures_util::future::try_join;
use jiff::Timestamp;

use super::{Change, spool::Entry};
use crate::{
    Compensation, Discrepancy, DiscrepancyStatus as D, Evidence, Job, Json, Key, Row, Stake,
    book::{Book, rows},
    case::{Case, Finding, Grounds, Look},
    history::History,
    job::Drift,
    look::{self, Subject},
    proof::Proof,
    reread::drop_moved_rows,
};

const PREVIEW: usize = 1000;
/// How long the run's transaction, which has an idle limit, waits for a side.
const CHECK_LIMIT: Duration = Duration::from_secs(3);

pub(super) struct Merge<'a> {
    pub job: &'a Job,
    pub look: Look<'a>,
    /// The periods before and after, if a row near the cut-off is to wait for them.
    pub neighbours: [Option<String>; 2],
    /// Whether a stored row that the run did not see is taken to be gone.
    pub trusts_absence: bool,
    /// The kind that a whole side gives for every row of the other side's earlier periods.
    pub expected: Option<Kind>,
    /// Whether the job has any discrepancy stored.
    pub any_stored: bool,
    pub dry_run: bool,
    pub one_key: bool,
    /// Whether the run's own period has ended, and nothing speaks against it so far.
    pub is_whole: bool,
    /// Why none of the discrepancies that it finds is ever repaired without people.
    pub lasting_doubt: Option<&'a str>,
    /// Why its input may not be whole.
    pub doubt: Option<&'a str>,
    /// Why the breaker has tripped, once that is known.
    pub hold: Option<String>,
    /// For the keys of the latest entries.
    pub proof: Proof,
    pub drift: Drift,
    /// The hashes of the keys that got an automatic compensation before it was.
    pub automatic: Vec<i64>,
    /// The same for those whose automatic compensation was made to wait for its proof.
    pub unproven: Vec<i64>,
    pub preview: Vec<Change>,
    /// The last discrepancy that was looked at, for a run of one key.
    pub last: Option<(i64, Key)>,
    /// The cases of the last entries, which are written while the next are worked out.
    pub unsaved: Vec<Case>,
}

impl Merge<'_> {
    fn period(&self) -> Option<&str> {
        self.look.run.and_then(|(_, period)| period)
    }

    pub(super) async fn load(&self, book: &mut Book<'_>, hashes: Vec<i64>) -> Result<Vec<Case>> {
        let select = rows::select_discrepancies()
            .and("key_hash = ANY(?)", Some(Value::list(hashes)))
            .and("period = ?", self.period().filter(|_| self.job.keys_recur));
        let mut cases = rows::cases(select, book.now, &mut book.tx).await?;
        cases.retain(|case| case.discrepancy.job == book.job);
        Ok(cases)
    }

    /// Takes in entries and marks. All those of one hash must be among them.
    pub(super) async fn take(
        &mut self,
        book: &mut Book<'_>,
        entries: &[(i64, Option<Entry<'_>>)],
    ) -> Result<()> {
        let mut hashes: Vec<_> = entries.iter().map(|(hash, _)| *hash).collect();
        hashes.dedup();
        let stored = if self.any_stored { self.load(book, hashes).await? } else { Vec::new() };
        let old_runs = self.runs_with_another_key(book, &stored).await?;
        self.proof = self.read_proof(book, entries, &stored).await?;
        let (mut earlier, job, now) = (std::mem::take(&mut self.unsaved), book.job, book.now);
        let ((), cases) =
            try_join(book.save(&mut earlier), self.decide(stored, &old_runs, entries, job, now)).await?;
        if self.dry_run {
            cases.into_iter().try_for_each(|case| self.foresee(book, case))?;
        } else {
            self.unsaved = cases;
        }
        Ok(())
    }

    /// Those of these cases' runs whose key had other fields or types.
    async fn runs_with_another_key(&self, book: &mut Book<'_>, stored: &[Case]) -> Result<HashSet<i64>> {
        let mut runs: HashSet<_> = stored.iter().map(|case| case.discrepancy.run).collect();
        if runs.is_empty() {
            return Ok(runs);
        }
        let key = |layout: &Layout| {
            layout.key.iter().map(|slot| (slot.name.clone(), slot.types)).collect::<Vec<_>>()
        };
        let layouts = sql("SELECT id, layout FROM evenkeel_runs WHERE id = ANY($1) AND layout IS NOT NULL");
        let mut others = HashSet::new();
        for row in layouts.bind(Value::list(runs.drain())).rows(&mut book.tx).await? {
            if key(&row.json(1)?) != key(self.look.layout) {
                others.insert(row.get(0)?);
            }
        }
        Ok(others)
    }

    async fn read_proof(
        &self,
        book: &mut Book<'_>,
        entries: &[(i64, Option<Entry<'_>>)],
        stored: &[Case],
    ) -> Result<Proof> {
        let needs_proof = Kind::ALL.map(|kind| self.job.may_need_proof(kind));
        if self.hold.is_some() || self.doubt.is_some() || !needs_proof.contains(&true) {
            return Ok(Proof::default());
        }
        let found = entries
            .iter()
            .filter(|(_, entry)| entry.and_then(|it| it.kind).is_some_and(|it| needs_proof[it as usize]));
        let hashes: Vec<_> =
            found.map(|(hash, _)| *hash).chain(stored.iter().map(|case| case.discrepancy.hash)).collect();
        let proof = Proof::read(book.job, &hashes, &mut book.tx).await?;
        Ok(match self.period().filter(|_| !self.one_key) {
            Some(period) => proof.with_run(period, self.is_whole),
            None => proof,
        })
    }

    /// A run does not look into other discrepancies. The worker that is given an automatic compensation does.
    pub(super) fn follow_rules(&self, case: &mut Case, looks_ahead: bool) -> Result<()> {
        let (doubt, history) = (self.hold.as_deref().or(self.doubt), &History::default());
        case.follow_rules(Grounds {
            job: self.job,
            layout: self.look.layout,
            proof: &self.proof,
            history,
            doubt,
            looks_ahead,
        })
    }

    async fn decide(
        &mut self,
        stored: Vec<Case>,
        old_runs: &HashSet<i64>,
        entries: &[(i64, Option<Entry<'_>>)],
        job: &str,
        now: Timestamp,
    ) -> Result<Vec<Case>> {
        let mut stored: HashMap<_, _> =
            stored.into_iter().map(|case| (case.discrepancy.key.clone(), case)).collect();

        let (mut cases, mut known) = (Vec::with_capacity(entries.len()), Vec::new());
        let found = entries.iter().filter_map(|(hash, entry)| Some((*hash, (*entry)?)));
        for (at, (hash, entry)) in found.enumerate() {
            // The write of the earlier cases shares this task, and takes several turns to be sent.
            if at % 256 == 0 {
                tokio::task::yield_now().await;
            }
            let (key, finding) = (Key::written(entry.key.into()), self.finding(entry)?);
            self.last = (entries.len() == 1).then(|| (hash, key.clone()));
            match stored.remove(&key) {
                Some(case) => known.push((case, finding)),
                None => cases.extend(Case::found(job, key, hash, finding, self.look, now)),
            }
        }
        for (_, mut case) in stored.extract_if(|_, case| old_runs.contains(&case.discrepancy.run)) {
            let is_unsettled = matches!(case.discrepancy.status, D::Waiting | D::Open);
            let is_covered = self.period().is_none() || case.discrepancy.period.as_deref() == self.period();
            if is_unsettled && is_covered && !self.one_key {
                case.retire()?;
                cases.push(case);
            }
        }
        if self.trusts_absence && entries.iter().any(|(_, entry)| entry.is_none()) {
            let nothing = Finding {
                kind: None,
                evidence: Json::of(&Evidence::default())?,
                stake: Stake::default(),
                awaits: None,
            };
            known.extend(stored.into_values().map(|case| (case, nothing.clone())));
        }
        for (mut case, finding) in self.complete(known).await? {
            case.observe(finding, self.look)?;
            cases.push(case);
        }

        for case in cases
            .iter()
            .filter(|case| matches!(case.discrepancy.status, D::Waiting | D::Open) && !case.was_repaired())
        {
            self.drift.add(&case.discrepancy.stake);
        }
        self.hold = self.hold.take().or_else(|| self.job.breaker.judge_size(&self.drift));
        for case in &mut cases {
            if Some(case.discrepancy.kind) == self.expected && case.discrepancy.checked_at == self.look.at {
                case.discrepancy
                    .doubt
                    .get_or_insert_with(|| "one side is whole, and the other only a period".into());
            }
            if case.discrepancy.checked_at == self.look.at && case.discrepancy.doubt.is_none() {
                case.discrepancy.doubt = self.lasting_doubt.map(Into::into);
            }
            let was_open = case.discrepancy.status == D::Open;
            self.follow_rules(case, false)?;
            if was_open && case.discrepancy.status == D::Waiting {
                self.unproven.push(case.discrepancy.hash);
            }
            if case.active().is_some_and(Compensation::is_automatic) {
                self.automatic.push(case.discrepancy.hash);
            }
        }
        Ok(cases)
    }

    fn finding(&self, entry: Entry<'_>) -> Result<Finding> {
        let amount = Some(entry.amount).filter(|text| !text.is_empty()).map(str::parse).transpose()?;
        Ok(Finding {
            kind: entry.kind,
            evidence: Json::written(entry.evidence.into()),
            stake: Stake { amount, currency: entry.currency.into() },
            awaits: self
                .neighbours
                .iter()
                .zip(entry.near)
                .rev()
                .find_map(|(period, near)| period.as_ref().filter(|_| near))
                .cloned(),
        })
    }

    /// Adds other periods' rows to the findings, and leaves out the cases about which this run says nothing.
    async fn complete(&self, known: Vec<(Case, Finding)>) -> Result<Vec<(Case, Finding)>> {
        let Some(period) = self.period() else { return Ok(known) };
        let (mut complete, mut mixed, mut subjects) = (Vec::new(), Vec::new(), Vec::new());
        for (case, mut finding) in known {
            if case.discrepancy.evidence == finding.evidence {
                complete.push((case, finding));
                continue;
            }
            let (stored, mut evidence) = (case.discrepancy.evidence.get()?, finding.evidence.get()?);
            let (saw_nothing, mut kept) = (evidence.is_empty(), 0);
            // Against a whole side a period may be a snapshot, so there only an unsettled difference keeps old rows.
            let unsettled = case.discrepancy.status != D::Resolved;
            for hand in Hand::BOTH
                .into_iter()
                .filter(|_| self.job.is_sliced() || ((saw_nothing || unsettled) && !self.job.keys_recur))
            {
                let (feed, rows) = (self.job.feed(hand), evidence.rows_mut(hand));
                if feed.is_periodic() && (rows.is_empty() || self.job.is_sliced()) {
                    // A row whose period is not known is the one that this run has found, if it has found any.
                    let is_other =
                        |row: &&Row| row.period.as_ref().map_or(rows.is_empty(), |other| other != period);
                    let others: Vec<_> = stored.rows(hand).iter().filter(is_other).cloned().collect();
                    kept += others.len();
                    rows.extend(others);
                    rows.sort_by(|a, b| a.period.cmp(&b.period));
                }
            }
            evidence.elsewhere = stored.elsewhere && evidence.has_rows_of(&stored);
            if kept == 0 {
                if evidence.elsewhere {
                    finding.evidence = Json::of(&evidence)?;
                }
                complete.push((case, finding));
            } else if !saw_nothing || kept < stored.left.len() + stored.right.len() {
                subjects.push(Subject {
                    key: case.discrepancy.key.clone(),
                    period: None,
                    repaired: false,
                    evidence,
                });
                mixed.push(case);
            }
        }
        for hand in Hand::BOTH.into_iter().filter(|hand| !self.job.feed(*hand).is_file()) {
            // A side that does not answer in time leaves duplicates, which the look before any repair puts right.
            let check = drop_moved_rows(self.job, self.look.layout, hand, period, &mut subjects);
            _ = tokio::time::timeout(CHECK_LIMIT, check).await;
        }
        if !subjects.is_empty() {
            complete.extend(mixed.into_iter().zip(look::judge(self.job, self.look.layout, subjects).await?));
        }
        Ok(complete)
    }

    fn foresee(&mut self, book: &mut Book<'_>, mut case: Case) -> Result<()> {
        book.count(&case);
        let Discrepancy { status, version, .. } = case.discrepancy;
        let is_new = |it: &&Compensation| it.id == 0;
        let same = case
            .stored
            .as_ref()
            .is_some_and(|stored| (stored.0.status, stored.0.version) == (status, version));
        if self.preview.len() >= PREVIEW {
            return Ok(());
        }
        // With a grace period, no dry run would show a rule otherwise.
        if status == D::Waiting {
            case.discrepancy.status = D::Open;
            self.follow_rules(&mut case, true)?;
        }
        let (Discrepancy { key, kind, stake, .. }, new) = (&case.discrepancy, case.active().filter(is_new));
        if same && new.is_none() {
            return Ok(());
        }
        self.preview.push(Change {
            key: key.clone(),
            kind: *kind,
            status,
            stake: stake.clone(),
            rule: new.map(|it| it.rule.clone()),
            action: new.map(|it| it.action.clone()),
            needed: new.map(|it| it.needed),
            evidence: case.discrepancy.evidence.clone(),
        });
        Ok(())
    }
}
