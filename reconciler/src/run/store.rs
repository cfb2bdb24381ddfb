//! Stores a run's findings in one transaction, so that a run that fails or is killed changes nothing.

use std::time::Duration;

use evenkeel_compare::Summary;
use evenkeel_ops::AlertKind;
use evenkeel_store::{Lease, Result, Value, sql};
use jiff::Timestamp;

use super::{Order, Report, Run, RunStatus, latest, merge::Merge, read::Reading};
use crate::{
    Discrepancy,
    book::{Book, Chore},
    case::Look,
    job::Drift,
    worker::Worker,
};

const SHEAF_BYTES: usize = 2 << 20;
/// The keys in one statement.
const KEYS: usize = 10_000;

impl Worker {
    /// For a run of one key, gives its discrepancy.
    pub(super) async fn store(
        &self,
        order: &Order,
        run: &mut Run,
        reading: Reading,
        lease: Option<&Lease>,
    ) -> Result<Option<Discrepancy>> {
        let Reading { mut spool, summary, layout, files } = reading;
        let mut session = self.database.session().await?;
        let mut book = Book::open(&mut session, &self.name).await?;
        let period = order.period.as_ref().map(|period| period.name.as_str());
        book.occasion = period.unwrap_or_default();
        let mut next = order
            .period
            .as_ref()
            .map(|period| self.job.calendar().after(period))
            .transpose()?
            .map(|it| it.name);
        if latest(&self.name, next.as_deref().unwrap_or_default(), &mut book.tx).await?.is_some() {
            next = None;
        }
        let any_stored = sql("SELECT 1 FROM evenkeel_discrepancies WHERE job = $1 LIMIT 1").bind(&self.name);
        let mut merge = Merge {
            job: &self.job,
            layout: &layout,
            look: Look { at: run.started_at, grace: self.job.grace, run: Some((run.id, period)) },
            next,
            any_stored: any_stored.optional(&mut book.tx).await?.is_some(),
            dry_run: order.dry_run,
            hold: self.known_doubt(order, &summary, &mut book).await?,
            drift: Drift::default(),
            automatic: Vec::new(),
            preview: Vec::new(),
            last: None,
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

        let verdict = self.job.breaker.judge(&merge.drift, &summary).filter(|_| order.key.is_none());
        let breaker = verdict.or(merge.hold.take()).filter(|_| merge.drift.count > 0);
        if let Some(reason) = &breaker {
            self.trip(reason, order, &mut merge, &mut book).await?;
        }
        let Summary { left, right, counts, totals, notes, .. } = summary;
        let (changes, preview) = (book.changes, std::mem::take(&mut merge.preview));
        run.status = RunStatus::Succeeded;
        run.report = Report {
            left_rows: left.rows,
            right_rows: right.rows,
            counts,
            totals,
            changes,
            breaker,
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
        } else if let Some(period) = period {
            let release = sql(
                "UPDATE evenkeel_discrepancies SET awaits = NULL WHERE job = $1 AND status = 'waiting' AND awaits = $2",
            );
            if release.bind(&self.name).bind(period).patient().execute(&mut book.tx).await? > 0 {
                Chore::Grace.queue(&self.name).add(&mut book.tx, &[String::new()], Duration::ZERO).await?;
            }
        }
        run.finish(Some(&layout), &mut book.tx).await?;
        if let Some(lease) = lease {
            lease.check(&mut book.tx).await?;
        }
        book.commit().await?;
        Ok(checked)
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
        let files = [(&self.job.left, &summary.left), (&self.job.right, &summary.right)];
        if files.iter().any(|(feed, side)| feed.is_file() && side.rows + side.filtered == 0) {
            return Ok(Some("the file is empty".into()));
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
        Ok(latest(&self.name, book.occasion, &mut book.tx).await?.and_then(|run| run.report.breaker))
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
            let is_manual = |change: &super::Change| {
                matches!(change.action.as_ref().map(crate::Json::get), Some(Ok(crate::Action::Manual { .. })))
            };
            merge
                .preview
                .iter_mut()
                .filter(|it| it.needed == Some(0) && !is_manual(it))
                .for_each(|it| it.needed = Some(1));
            book.changes.proposed += std::mem::take(&mut book.changes.automatic);
            return Ok(());
        }
        for hashes in merge.automatic.chunks(KEYS) {
            let mut cases = merge.load(book, hashes.to_vec()).await?;
            cases.iter_mut().for_each(|case| case.hold(reason));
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
