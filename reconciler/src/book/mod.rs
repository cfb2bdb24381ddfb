//! The one way in which cases change: in a transaction that holds their job's lock.
//!
//! Runs, workers and people all write through a [`Book`]. So none of them can act on a state that another has
//! changed meanwhile, and what follows from a change (tallies, due work, alerts) commits together with it.

pub(crate) mod rows;
pub(crate) mod shelves;
pub(crate) mod tally;

use std::{collections::HashMap, time::Duration};

use evenkeel_ops::{Alert, AlertKind};
use evenkeel_store::{Queue, Result, Session, Tx, Value, now, sql};
use jiff::Timestamp;
use shelves::Shelves;
use tally::{Shifts, Tally};

use crate::{
    Changes, Compensation, CompensationStatus as C, DiscrepancyStatus as D, Happened, case::Case,
    rule::Policy,
};

/// A job's due work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Chore {
    /// A period to compare.
    Run,
    /// Grace periods that end. Its one subject is empty.
    Grace,
    /// A discrepancy, by its id, whose compensation is to be made or confirmed.
    Repair,
}

impl Chore {
    pub(crate) const ALL: [Self; 3] = [Self::Run, Self::Grace, Self::Repair];

    pub(crate) fn queue(self, job: &str) -> Queue {
        Queue::named(format!("{} {job}", ["run", "grace", "repair"][self as usize]))
    }
}

pub(crate) struct Book<'s> {
    pub tx: Tx<'s>,
    pub job: &'s str,
    pub now: Timestamp,
    /// `None` if the job has never run.
    pub policy: Option<Policy>,
    pub changes: Changes,
    /// What tells this book's alerts apart from those about other periods.
    pub occasion: &'s str,
    shifts: Shifts,
    shelves: Shelves,
    first_to_open: Option<Timestamp>,
    parked: Option<i64>,
    needless: Vec<i64>,
}

impl<'s> Book<'s> {
    pub(crate) async fn open(session: &'s mut Session, job: &'s str) -> Result<Self> {
        let mut tx = session.begin().await?;
        // A run that stores a million discrepancies holds it for a while.
        let lock = sql("SELECT policy FROM evenkeel_jobs WHERE name = $1 {for update}").bind(job).patient();
        let policy = lock.optional(&mut tx).await?.map(|row| row.json(0)).transpose()?;
        let (now, changes, shifts) = (now(&mut tx).await?, Changes::default(), Shifts::default());
        Ok(Self {
            tx,
            job,
            now,
            policy,
            changes,
            occasion: "",
            shifts,
            shelves: Shelves::default(),
            first_to_open: None,
            parked: None,
            needless: Vec::new(),
        })
    }

    pub(crate) async fn cases(&mut self, ids: &[i64]) -> Result<Vec<Case>> {
        let mut cases = rows::cases_by_id(ids, self.now, &mut self.tx).await?;
        cases.retain(|case| case.discrepancy.job == self.job);
        Ok(cases)
    }

    /// Writes what has changed in these cases. They must be loaded again before they change further.
    pub(crate) async fn save(&mut self, cases: &mut [Case]) -> Result<()> {
        let changed = |case: &&Case| case.stored.as_ref().is_none_or(|stored| stored.0 != case.discrepancy);
        let (new, old): (Vec<_>, Vec<_>) =
            cases.iter().filter(changed).map(|case| &case.discrepancy).partition(|it| it.id == 0);
        if !new.is_empty() {
            self.shelves.expect_new_rows(&mut self.tx).await?;
        }
        rows::write_discrepancies(&new).execute(&mut self.tx).await?;
        rows::write_discrepancies(&old).execute(&mut self.tx).await?;
        self.learn_ids(cases).await?;

        let (mut compensations, mut events, mut due) = (Vec::new(), Vec::new(), Vec::new());
        for case in cases.iter() {
            self.count(case);
            let stored = case.stored.as_ref().map_or(&[][..], |stored| &stored.1);
            for (at, compensation) in
                case.compensations.iter().enumerate().filter(|(at, it)| stored.get(*at) != Some(it))
            {
                compensations.push(compensation);
                if needs_a_worker(stored.get(at), compensation) {
                    due.push(case.discrepancy.id.to_string());
                }
            }
            // The rules have their say on a discrepancy that a person has reopened.
            if case.events.iter().any(|event| event.what == Happened::Reopened && event.actor.is_some()) {
                due.push(case.discrepancy.id.to_string());
            }
            events.extend(case.events.iter().map(|event| (case.discrepancy.id, event)));
        }
        let (new, old): (Vec<_>, Vec<_>) = compensations.into_iter().partition(|it| it.id == 0);
        rows::write_compensations(&new, self.now).execute(&mut self.tx).await?;
        rows::write_compensations(&old, self.now).execute(&mut self.tx).await?;
        rows::write_events(&events).execute(&mut self.tx).await?;
        Chore::Repair.queue(self.job).add(&mut self.tx, &due, Duration::ZERO).await
    }

    /// Removes settled cases, with their timelines, and gives their compensations.
    pub(crate) async fn remove(&mut self, ids: &[i64]) -> Result<Vec<Compensation>> {
        let mut compensations = Vec::new();
        for case in self.cases(ids).await? {
            self.shelves.shift(&case.discrepancy, -1);
            compensations.extend(case.compensations);
        }
        for (table, column) in
            [("events", "discrepancy"), ("compensations", "discrepancy"), ("discrepancies", "id")]
        {
            let remove = sql(format!("DELETE FROM evenkeel_{table} WHERE {column} = ANY($1)"));
            remove.bind(Value::list(ids.iter().copied())).execute(&mut self.tx).await?;
        }
        Ok(compensations)
    }

    /// Only the new cases that have a compensation need to know theirs.
    async fn learn_ids(&mut self, cases: &mut [Case]) -> Result<()> {
        let mut unknown: Vec<_> =
            cases.iter_mut().filter(|case| case.stored.is_none() && !case.compensations.is_empty()).collect();
        let Some(run) = unknown.first().map(|case| case.discrepancy.run) else { return Ok(()) };
        let select =
            sql("SELECT record_key, id FROM evenkeel_discrepancies WHERE key_hash = ANY($1) AND run = $2");
        let select = select.bind(Value::list(unknown.iter().map(|case| case.discrepancy.hash))).bind(run);
        let rows = select.rows(&mut self.tx).await?;
        let ids =
            rows.iter().map(|row| Ok((row.get(0)?, row.get(1)?))).collect::<Result<HashMap<&[u8], i64>>>()?;
        for case in &mut unknown {
            case.discrepancy.id = ids[case.discrepancy.key.text.as_bytes()];
            case.compensations.iter_mut().for_each(|it| it.discrepancy = case.discrepancy.id);
        }
        Ok(())
    }

    /// Notes what a case's changes add up to.
    pub(crate) fn count(&mut self, case: &Case) {
        let (before, after) = (case.stored.as_deref(), &case.discrepancy);
        if before.is_none_or(|(before, _)| before != after) {
            for (it, sign) in before.map(|(before, _)| (before, -1)).into_iter().chain([(after, 1)]) {
                self.shifts.discrepancy(it, sign);
                self.shelves.shift(it, sign);
            }
            self.changes.discrepancy(before.map(|(before, _)| before), after);
        }
        if case.needless {
            self.needless.push(after.id);
        }
        if after.status == D::Waiting {
            self.first_to_open =
                Some(self.first_to_open.map_or(after.opens_at, |first| first.min(after.opens_at)));
        }
        for (at, after) in case.compensations.iter().enumerate() {
            let before = before.and_then(|(_, compensations)| compensations.get(at));
            if before.is_none_or(|before| before.status != after.status) {
                before.into_iter().for_each(|before| self.shifts.compensation(before, -1));
                self.shifts.compensation(after, 1);
                self.changes.compensation(before, after);
                self.parked = Some(after.id).filter(|_| after.status == C::Failed).or(self.parked);
            }
        }
    }

    pub(crate) async fn alert(&mut self, kind: AlertKind, message: &str) -> Result<()> {
        let message = format!("{}: {message}", format!("{} {}", self.job, self.occasion).trim_end());
        Alert { kind, job: self.job, occasion: self.occasion, message }.raise(&mut self.tx).await
    }

    pub(crate) async fn commit(mut self) -> Result<Changes> {
        std::mem::take(&mut self.shifts).write(self.job, &mut self.tx).await?;
        std::mem::take(&mut self.shelves).write(self.job, &mut self.tx).await?;
        if let Some(first) = self.first_to_open {
            let delay = first.duration_since(self.now).try_into().unwrap_or_default();
            Chore::Grace.queue(self.job).add(&mut self.tx, &[String::new()], delay).await?;
        }
        let Changes { opened, proposed, .. } = self.changes;
        if opened > 0 || proposed > 0 || self.parked.is_some() {
            let tallies = Tally::read(Tally::select().and("job = ?", Some(self.job)), &mut self.tx).await?;
            let all = |status: &str| Tally::in_words(&tallies, status);
            if opened > 0 {
                self.alert(
                    AlertKind::Discrepancies,
                    &format!("new discrepancies: {opened}. Open in all: {}.", all("open")),
                )
                .await?;
            }
            if proposed > 0 {
                let message = format!(
                    "compensations waiting for approval: {}. To be done by hand: {}.",
                    all("proposed"),
                    all("manual")
                );
                self.alert(AlertKind::Approvals, &message).await?;
            }
            // Its error may quote a record, which is not for a chat.
            if let Some(latest) = self.parked {
                let message = format!(
                    "compensations that failed and are parked: {}. See compensation {latest}.",
                    all("failed")
                );
                self.alert(AlertKind::Parked, &message).await?;
            }
        }
        if let [first, ..] = self.needless[..] {
            let message = format!(
                "compensations that proved needless, and may have to be undone: {}. See discrepancy {first}.",
                self.needless.len()
            );
            self.alert(AlertKind::Unconfirmed, &message).await?;
        }
        self.tx.commit().await?;
        Ok(self.changes)
    }
}

/// It is to be made, or the sides are to be looked at because a person is to make it or has made it.
fn needs_a_worker(before: Option<&Compensation>, after: &Compensation) -> bool {
    matches!(
        (before.map(|it| it.status), after.status),
        (None | Some(C::Proposed | C::Failed), C::Approved | C::Manual)
            | (Some(C::Manual | C::Failed), C::Done)
    )
}
