//! Stores a run's findings in one transaction, so that a run that fails or is killed changes nothing.

use std::time::Duration;

use evenkeel_compare::{Kind, Summary};
use evenkeel_ops::AlertKind;
use evenkeel_store::{Lease, Result, Row, Value, sql};
use jiff::Timestamp;

use super::{Order, Report, Run, RunStatus, is_settled, merge::Merge, read::Reading};
use crate::{
    Discrepancy, DiscrepancyStatus,
    book::{Book, shelves::bay},
    case::Look,
    job::Drift,
    proof::{
        Proof,
        keys::{self, ReadPeriod},
    },
    worker::Worker,
};

const SHEAF_BYTES: usize = 2 << 20;
/// The keys in one statement.
const KEYS: usize = 10_000;
const REDEFINED: &str = "the job's key, sides or fields changed after these records were first compared";

impl Worker {
    /// For a run of one key, gives its discrepancy.
    pub(super) async fn store(
        &self,
        order: &Order,
        run: &mut Run,
        reading: Reading,
        lease: Option<&Lease>,
    ) -> Result<Option<Discrepancy>> {
        let Reading { mut spool, summary, layout, files, keys } = reading;
        if let Some(period) =
            order.period.as_ref().filter(|_| !order.dry_run && self.may_need_proof(&summary))
        {
            self.survey_around(period, &self.job.with_neighbours(period.clone())?[1..], &layout).await?;
        }
        let mut session = self.database.session().await?;
        let mut book = Book::open(&mut session, &self.name).await?;
        let period = order.period.as_ref().map(|period| period.name.as_str());
        book.occasion = period.unwrap_or_default();
        let other = sql(
            "SELECT 1 FROM evenkeel_runs WHERE job = $1 AND period <> $2 AND status = 'succeeded' LIMIT 1",
        );
        let whole = [(&self.job.left, Kind::OnlyLeft), (&self.job.right, Kind::OnlyRight)]
            .into_iter()
            .find(|(feed, _)| !feed.is_periodic());
        let mut expected = whole.map(|(_, kind)| kind).filter(|_| period.is_some());
        if expected.is_some() && other.bind(&self.name).bind(period).optional(&mut book.tx).await?.is_none() {
            expected = None;
        }
        let any_stored = sql("SELECT 1 FROM evenkeel_shelves WHERE job = $1 LIMIT 1").bind(&self.name);
        let redefined = self.ran_under_another_definition(order.period.as_ref(), &mut book.tx).await?;
        let doubt = summary.doubts.first().cloned();
        let mut merge = Merge {
            job: &self.job,
            look: Look { at: run.started_at, job: &self.job, layout: &layout, run: Some((run.id, period)) },
            neighbours: self.neighbours(order, &mut book).await?,
            trusts_absence: !self.job.breaker.distrusts_absence(&summary),
            expected,
            any_stored: any_stored.optional(&mut book.tx).await?.is_some(),
            dry_run: order.dry_run,
            one_key: order.key.is_some(),
            is_whole: order.period.as_ref().is_some_and(|period| period.end.timestamp() <= run.started_at),
            lasting_doubt: redefined.then_some(REDEFINED),
            doubt: doubt.as_deref(),
            proof: Proof::default(),
            hold: self.known_doubt(order, &summary, &mut book).await?,
            drift: Drift::default(),
            automatic: Vec::new(),
            unproven: Vec::new(),
            preview: Vec::new(),
            last: None,
            unsaved: Vec::new(),
        };
        while let Some(sheaf) = spool.take(SHEAF_BYTES)? {
            let entries = sheaf.entries()?;
            let mut rest = &entries[..];
            while let Some((last, _)) = rest.get(KEYS - 1).or(rest.last()) {
                let some;
                (some, rest) = rest.split_at(rest.partition_point(|(hash, _)| hash <= last));
                merge.take(&mut book, some).await?;
            }
        }
        book.save(&mut std::mem::take(&mut merge.unsaved)).await?;

        let verdict = self.job.breaker.judge(&merge.drift, &summary).filter(|_| order.key.is_none());
        let breaker = verdict.or(merge.hold.take()).filter(|_| merge.drift.count > 0);
        if let Some(reason) = &breaker {
            self.trip(reason, order, &mut merge, &mut book).await?;
        }
        let Summary { left, right, counts, totals, mut notes, .. } = summary;
        if order.key.is_some() && left.rows + right.rows == 0 {
            notes.push(format!(
                "neither side has this key{}",
                period.map(|period| format!(" in {period}")).unwrap_or_default()
            ));
        }
        if expected.is_some() && counts.differences() > 0 {
            notes.push("one side is read whole, so its rows of other periods differ too; a `query` with `period.start` and `period.end` leaves them out".into());
        }
        if let Some(doubt) =
            merge.doubt.or(merge.lasting_doubt).filter(|_| !self.job.compensations.is_empty())
        {
            notes.push(format!("nothing that this run finds is repaired without approval, since {doubt}"));
        }
        let (changes, preview) = (book.changes, std::mem::take(&mut merge.preview));
        run.status = RunStatus::Succeeded;
        run.report = Report {
            left_rows: left.rows,
            right_rows: right.rows,
            counts,
            totals,
            changes,
            breaker,
            doubt: doubt.clone(),
            files,
            notes,
            preview,
        };
        if order.dry_run {
            return book.tx.rollback().await.map(|()| None);
        }

        let mut checked = None;
        if let Some((hash, key)) = merge.last.clone().filter(|_| order.key.is_some()) {
            checked = merge
                .load(&mut book, vec![hash])
                .await?
                .into_iter()
                .map(|case| case.discrepancy)
                .find(|it| it.key == key);
        }
        if let Some(period) = order.period.as_ref().filter(|_| order.key.is_none()) {
            let read = ReadPeriod {
                whole: run.has_settled(period),
                read_at: run.started_at,
                files: run.report.files.clone(),
            };
            keys::remember(&self.name, &period.name, &read, keys, &mut book.tx).await?;
            if read.whole {
                self.release(&period.name, &mut book).await?;
            }
        }
        run.finish(Some(&layout), &mut book.tx).await?;
        if let Some(lease) = lease {
            lease.check(&mut book.tx).await?;
        }
        book.commit().await?;
        Ok(checked)
    }

    /// Whether a rule may act on something that this run has found, and needs the neighbouring periods for that.
    fn may_need_proof(&self, Summary { counts, .. }: &Summary) -> bool {
        let found = [counts.only_left, counts.only_right, counts.mismatch, counts.duplicate];
        Kind::ALL.into_iter().zip(found).any(|(kind, count)| count > 0 && self.job.may_need_proof(kind))
    }

    /// Leaves only the grace period to the discrepancies that have waited for this period.
    async fn release(&self, period: &str, book: &mut Book<'_>) -> Result<()> {
        let waiting = sql("SELECT id FROM evenkeel_discrepancies WHERE bay = $1 AND awaits = $2");
        let mut ids = Vec::new();
        let note = |row: Row| row.get::<i64>(0).map(|id| ids.push(id));
        waiting
            .bind(bay(&self.name, DiscrepancyStatus::Waiting))
            .bind(period)
            .patient()
            .for_each(&mut book.tx, note)
            .await?;
        for ids in ids.chunks(KEYS) {
            let mut cases = book.cases(ids).await?;
            cases.iter_mut().for_each(|case| case.stop_awaiting(self.job.grace));
            book.save(&mut cases).await?;
        }
        Ok(())
    }

    async fn neighbours(&self, order: &Order, book: &mut Book<'_>) -> Result<[Option<String>; 2]> {
        let (Some(period), calendar) = (&order.period, self.job.calendar()) else { return Ok([None, None]) };
        let (before, after) = (calendar.before(period)?, calendar.after(period)?);
        // A job's first period has none before it to wait for, unless its settings say that the cut-off matters.
        let tried =
            sql("SELECT 1 FROM evenkeel_runs WHERE job = $1 AND period <= $2 AND period <> '' LIMIT 1")
                .bind(&self.name)
                .bind(&before.name);
        let expected = self.job.cutoff.is_some() || tried.optional(&mut book.tx).await?.is_some();
        let before =
            (expected && !is_settled(&self.name, &before, &mut book.tx).await?).then_some(before.name);
        Ok([before, (!is_settled(&self.name, &after, &mut book.tx).await?).then_some(after.name)])
    }

    /// What speaks against automatic compensations, whatever this run finds.
    async fn known_doubt(
        &self,
        order: &Order,
        summary: &Summary,
        book: &mut Book<'_>,
    ) -> Result<Option<String>> {
        let forgotten = sql("SELECT forgotten_until FROM evenkeel_jobs WHERE name = $1").bind(&self.name);
        let forgotten = forgotten.column::<Option<Timestamp>>(&mut book.tx).await?.pop().flatten();
        if order
            .period
            .as_ref()
            .zip(forgotten)
            .is_some_and(|(period, until)| period.start.timestamp() < until)
        {
            return Ok(Some("this period's earlier compensations may have been forgotten".into()));
        }
        if order.key.is_none() || !self.job.breaker.on {
            return Ok(None);
        }
        // Checking key after key must not get round the breaker.
        let lacking =
            [(&self.job.left, summary.counts.only_right), (&self.job.right, summary.counts.only_left)];
        if lacking.iter().any(|(feed, missing)| feed.is_file() && *missing > 0) {
            return Ok(Some("one record cannot show that the file is the right one, and whole".into()));
        }
        if summary.counts.differences() == 0 {
            return Ok(None);
        }
        let limit = self.job.breaker.count.min(u32::MAX.into());
        let recent = sql(format!(
            "SELECT count(*) FROM (SELECT created_at, needed FROM evenkeel_compensations WHERE job = $1 AND status = 'done'
                                   ORDER BY id DESC LIMIT {limit}) latest
             WHERE needed = 0 AND created_at > {{now + $2}}"
        ));
        let recent =
            recent.bind(&self.name).bind(Value::ago(Duration::from_secs(3600))).row(&mut book.tx).await?;
        if recent.get::<i64>(0)?.cast_unsigned() >= limit {
            return Ok(Some(format!("{limit} have run within the hour")));
        }
        let whole = Run::select()
            .and("job = ?", Some(&self.name))
            .and("period = ?", order.period.as_ref().map(|period| &period.name));
        let whole = whole.push("AND status = 'succeeded' AND record_key IS NULL ORDER BY id DESC LIMIT 1");
        Ok(Run::read(whole, &mut book.tx).await?.pop().and_then(|run| run.report.breaker))
    }

    /// Takes back the automatic compensations that the run gave before it knew better.
    async fn trip(
        &self,
        reason: &str,
        order: &Order,
        merge: &mut Merge<'_>,
        book: &mut Book<'_>,
    ) -> Result<()> {
        if order.dry_run {
            merge.preview.iter_mut().filter(|it| it.needed == Some(0)).for_each(|it| it.needed = Some(1));
            book.changes.proposed += std::mem::take(&mut book.changes.automatic);
            return Ok(());
        }
        for hashes in merge.automatic.chunks(KEYS) {
            let mut cases = merge.load(book, hashes.to_vec()).await?;
            cases.iter_mut().for_each(|case| case.hold(reason));
            book.save(&mut cases).await?;
        }
        // No proof would make these automatic now, so people need not wait for it.
        merge.hold = Some(reason.into());
        for hashes in merge.unproven.chunks(KEYS) {
            let mut cases = merge.load(book, hashes.to_vec()).await?;
            for case in cases.iter_mut().filter(|case| case.discrepancy.status == DiscrepancyStatus::Waiting)
            {
                case.stop_awaiting(Duration::ZERO);
                case.discrepancy.status = DiscrepancyStatus::Open;
                merge.follow_rules(case, false)?;
            }
            book.save(&mut cases).await?;
        }
        if book.changes.found + book.changes.changed > 0 && order.key.is_none() {
            let message = format!(
                "the breaker tripped, since {reason}. Nothing from this run is repaired without approval. Check the sources."
            );
            book.alert(AlertKind::Breaker, &message).await?;
        }
        Ok(())
    }
}
