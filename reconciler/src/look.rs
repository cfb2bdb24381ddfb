//! Looking at some keys again, outside a run. Tables and APIs are read; a file's rows are the stored ones.

use std::collections::{BTreeMap, HashMap};

use evenkeel_compare::{Comparison, Hand, Layout, Pair};
use evenkeel_store::{Error, Result, now};
use jiff::Timestamp;

use crate::{
    Evidence, Job, Json, Key, Row, Stake,
    book::{Book, rows},
    case::{Case, Finding, Grounds, Look},
    history::History,
    proof::Proof,
    reread::reread,
    run::{self, Basis},
    worker::Worker,
};

/// The keys in one search. SQLite allows a condition of 1,000 terms.
pub(crate) const KEYS: usize = 200;

/// A key and its rows, while they are brought up to date.
pub(crate) struct Subject {
    pub key: Key,
    pub period: Option<String>,
    /// Whether a compensation may have put a row into another period.
    pub repaired: bool,
    pub evidence: Evidence,
}

impl Subject {
    pub(crate) fn of(case: &Case) -> Result<Self> {
        let (discrepancy, repaired) = (&case.discrepancy, case.was_repaired());
        let (key, period) = (discrepancy.key.clone(), discrepancy.period.clone());
        Ok(Self { key, period, repaired, evidence: discrepancy.evidence.get()? })
    }

    /// The period in which a side has the row, or should have it.
    pub(crate) fn period_on(&self, hand: Hand) -> Option<&str> {
        self.evidence.rows(hand).first().map_or(&self.period, |row| &row.period).as_deref()
    }
}

/// What a look at some cases gave, until a book takes it in.
pub(crate) struct Looked {
    at: Timestamp,
    /// By discrepancy: the evidence that the look started from, and what it found.
    findings: HashMap<i64, (Json<Evidence>, Finding)>,
    /// By run.
    pub bases: HashMap<i64, Basis>,
    proof: Proof,
    /// By discrepancy.
    pub histories: HashMap<i64, History>,
}

impl Looked {
    /// Brings a case up to date, and says whether it could: a run may have changed it meanwhile.
    pub(crate) async fn apply(&mut self, job: &Job, book: &mut Book<'_>, case: &mut Case) -> Result<bool> {
        let found = self.findings.remove(&case.discrepancy.id);
        let current = |(from, _): &(Json<Evidence>, _)| {
            *from == case.discrepancy.evidence && case.discrepancy.checked_at <= self.at
        };
        let Some((_, mut finding)) = found.filter(current) else { return Ok(false) };
        if let Some(period) = &finding.awaits
            && run::is_settled(book.job, &job.calendar().named(period)?, &mut book.tx).await?
        {
            finding.awaits = None;
        }
        let Some(Basis { layout, .. }) = self.bases.get(&case.discrepancy.run) else { return Ok(false) };
        case.observe(finding, Look { at: self.at, job, layout, run: None })?;
        self.follow_rules(job, case)?;
        Ok(true)
    }

    pub(crate) fn follow_rules(&self, job: &Job, case: &mut Case) -> Result<()> {
        let Some(basis) = self.bases.get(&case.discrepancy.run) else { return Ok(()) };
        // No breaker has seen this change, and an emptied table would bring one to every key.
        let changed = case.stored.as_ref().is_some_and(|stored| stored.0.version != case.discrepancy.version);
        // Runs under the new key do not match their rows with it, and their periods prove nothing about it.
        let has_old_key = !job.has_key_of(&basis.layout);
        let doubt = (basis.doubt())
            .or(has_old_key.then_some("the job has another key now"))
            .or(changed.then_some("the record changed after the run"));
        let none = History::default();
        let history = self.histories.get(&case.discrepancy.id).unwrap_or(&none);
        let (layout, proof) = (&basis.layout, &self.proof);
        case.follow_rules(Grounds { job, layout, proof, history, doubt, looks_ahead: false })
    }
}

impl Worker {
    /// Looks at these discrepancies again, and stores what it finds. Without `read`, the stored rows stand.
    pub(crate) async fn review(&self, ids: &[i64], read: bool) -> Result<crate::Changes> {
        let mut looked = self.look(ids, read).await?;
        let mut session = self.database.session().await?;
        let mut book = Book::open(&mut session, &self.name).await?;
        let mut cases = book.cases(ids).await?;
        for case in &mut cases {
            looked.apply(&self.job, &mut book, case).await?;
        }
        book.save(&mut cases).await?;
        book.commit().await
    }

    pub(crate) async fn look(&self, ids: &[i64], read: bool) -> Result<Looked> {
        let mut session = self.database.session().await?;
        let at = now(&mut session).await?;
        let cases = rows::cases_by_id(ids, at, &mut session).await?;
        drop(session);
        let mut by_run = BTreeMap::<i64, Vec<&Case>>::new();
        cases.iter().for_each(|case| by_run.entry(case.discrepancy.run).or_default().push(case));

        let (mut findings, mut bases, mut unproven) = (HashMap::new(), HashMap::new(), Vec::new());
        for (run, cases) in by_run {
            let basis = Basis::of(run, &mut self.database.session().await?).await?;
            let mut subjects = cases.iter().map(|case| Subject::of(case)).collect::<Result<Vec<_>>>()?;
            if read {
                subjects.iter_mut().for_each(|subject| subject.evidence.elsewhere = false);
                reread(&self.job, &basis.layout, Hand::Left, &mut subjects).await?;
                reread(&self.job, &basis.layout, Hand::Right, &mut subjects).await?;
            }
            let mut around = BTreeMap::new();
            for (case, finding) in cases.iter().zip(judge(&self.job, &basis.layout, subjects).await?) {
                let discrepancy = &case.discrepancy;
                if finding.kind.is_some_and(|kind| self.job.may_need_proof(kind)) && basis.doubt().is_none() {
                    unproven.push(discrepancy.hash);
                    let periods =
                        self.job.periods_around(discrepancy, &finding.evidence.get()?).unwrap_or_default();
                    around.extend(periods.into_iter().map(|periods| (periods[0].name.clone(), periods)));
                }
                findings.insert(discrepancy.id, (discrepancy.evidence.clone(), finding));
            }
            for periods in around.values().filter(|_| read) {
                self.survey_around(&periods[0], periods, &basis.layout).await?;
            }
            bases.insert(run, basis);
        }
        let mut session = self.database.session().await?;
        let proof = Proof::read(&self.name, &unproven, &mut session).await?;
        let has_rules = !self.job.compensations.is_empty();
        let histories = if has_rules { History::of(&cases, &mut session).await? } else { HashMap::new() };
        Ok(Looked { at, findings, bases, proof, histories })
    }
}

pub(crate) async fn collect<T>(
    comparison: Comparison,
    each: impl Fn(Pair<'_>) -> T,
) -> Result<HashMap<Key, T>> {
    let (mut differences, mut found) = (comparison.with_equal().run().await?, HashMap::new());
    while let Some(batch) = differences.next().await? {
        for pair in batch.pairs() {
            let mut key = String::new();
            pair.write_key(&mut key);
            found.insert(Key::written(key), each(pair));
        }
    }
    Ok(found)
}

/// Compares each subject's rows as its run would have. Their keys must be distinct.
pub(crate) async fn judge(job: &Job, layout: &Layout, subjects: Vec<Subject>) -> Result<Vec<Finding>> {
    let mut sides = [Vec::new(), Vec::new()];
    for Subject { key, evidence, .. } in &subjects {
        let key = key.values(layout)?;
        for hand in Hand::BOTH {
            let row = |row: &Row| {
                // A row from before a field was added says nothing about it, and so does not differ in it.
                let value = |name| {
                    row.values.get(name).or_else(|| evidence.rows(hand.other()).first()?.values.get(name))
                };
                let values = layout
                    .fields
                    .iter()
                    .chain(&layout.carried)
                    .map(|slot| value(&slot.name).cloned().flatten());
                key.iter().cloned().chain(values).collect()
            };
            sides[hand as usize].extend(evidence.rows(hand).iter().map(row));
        }
    }
    let mut verdicts = collect(layout.judge(&job.matching, sides)?, |pair| {
        (
            pair.difference().map(|it| it.kind()),
            pair.fields().map(String::from).collect(),
            Stake::of(pair, layout),
        )
    })
    .await?;

    let finding = |Subject { key, period, mut evidence, .. }| {
        let verdict = verdicts.remove(&key).or_else(|| evidence.is_empty().then(Default::default));
        let (kind, fields, mut stake) =
            verdict.ok_or_else(|| Error::Invalid(format!("the key \"{key}\" cannot be looked up")))?;
        if evidence.is_partial() {
            stake.amount = None;
        }
        evidence.fields = fields;
        let awaits = match period.filter(|_| evidence.elsewhere) {
            Some(period) => Some(job.calendar().after(&job.calendar().named(&period)?)?.name),
            None => None,
        };
        Ok(Finding { kind, evidence: Json::of(&evidence)?, stake, awaits })
    };
    subjects.into_iter().map(finding).collect()
}
