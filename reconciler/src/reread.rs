//! Reads some keys' rows again from a table or an API.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use evenkeel_compare::{Hand, Layout, Type};
use evenkeel_store::Result;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::{
    Evidence, Job, Json, Key, Row,
    job::Reach,
    look::{KEYS, Subject, collect},
};

/// The `lookup`s, of one key each, that are under way at once.
const LOOKUPS: usize = 4;

/// Replaces one side's rows by those that it has now, unless it is a file.
pub(crate) async fn reread(job: &Job, layout: &Layout, hand: Hand, subjects: &mut [Subject]) -> Result<()> {
    let feed = job.feed(hand);
    if feed.is_file() {
        return Ok(());
    }
    let is_split = |subject: &&Subject| subject.evidence.spans_periods(hand);
    let split = subjects.iter().filter(is_split).map(|it| (&it.key, it.evidence.rows(hand))).collect();
    let mut in_their_periods = in_their_periods(job, layout, hand, split).await?;

    let mut by_period = BTreeMap::<Option<String>, Vec<&mut Subject>>::new();
    for subject in subjects {
        if let Some(rows) = in_their_periods.remove(&subject.key) {
            *subject.evidence.rows_mut(hand) = rows;
            continue;
        }
        let period = subject.period_on(hand).filter(|_| feed.is_periodic()).map(Into::into);
        by_period.entry(period).or_default().push(subject);
    }
    for (period, subjects) in by_period {
        let reader = Reader { job, layout, hand, period: period.as_deref() };
        let had = |subject: &Subject| !subject.evidence.rows(hand).is_empty();
        let keys = |wanted: &dyn Fn(&Subject) -> bool| {
            subjects.iter().filter(|it| wanted(it)).map(|it| it.key.clone()).collect()
        };

        // The period comes first where it can: with wider bounds, a query that adds rows up gives other sums.
        let may_widen = feed.reaches_everywhere() && !job.keys_recur;
        // Asking a table whether a row is still in its period costs little. An API would have to list the period.
        let trusts_period = feed.has_lookup() && feed.databases().next().is_none();
        let (mut inside, mut anywhere);
        if period.is_none() || (may_widen && feed.has_lookup()) {
            anywhere = reader.read(Reach::Everywhere, keys(&|_| true), true).await?;
            let unplaced =
                keys(&|it| period.is_some() && !(had(it) && trusts_period) && anywhere.contains_key(&it.key));
            inside = reader.read(Reach::Period, unplaced, true).await?;
        } else {
            inside = reader.read(Reach::Period, keys(&|_| true), true).await?;
            anywhere = reader
                .read(Reach::Everywhere, keys(&|it| may_widen && !inside.contains_key(&it.key)), true)
                .await?;
        }
        // A row is gone only if it is gone where the run saw it. A `lookup` may be wrong, and a search misses padding.
        let padded = layout.tidy_text
            && feed.databases().next().is_some()
            && layout.key.iter().any(|slot| slot.types[0] == Type::Text);
        if padded || (feed.has_lookup() && (period.is_some() || !feed.is_periodic())) {
            let gone =
                keys(&|it| had(it) && !inside.contains_key(&it.key) && !anywhere.contains_key(&it.key));
            inside.extend(
                reader
                    .read(if period.is_some() { Reach::Period } else { Reach::Everywhere }, gone, false)
                    .await?,
            );
        }

        for subject in subjects {
            let (known, outside) = (had(subject) || period.is_none(), anywhere.remove(&subject.key));
            let (mut rows, period) = match (inside.remove(&subject.key), outside) {
                (Some(rows), _) => (rows, period.clone()),
                (None, Some(rows)) if known => (rows, period.clone().filter(|_| trusts_period)),
                (None, Some(rows)) if subject.repaired => (rows, None),
                (None, outside) => {
                    subject.evidence.elsewhere |= outside.is_some();
                    (Vec::new(), None)
                }
            };
            rows.iter_mut().for_each(|row| row.period.clone_from(&period));
            *subject.evidence.rows_mut(hand) = rows;
        }
    }
    Ok(())
}

/// What each key has now in the periods of these rows of it. A key that has nothing there any more is left out.
async fn in_their_periods(
    job: &Job,
    layout: &Layout,
    hand: Hand,
    keys: Vec<(&Key, &[Row])>,
) -> Result<HashMap<Key, Vec<Row>>> {
    let mut by_period = BTreeMap::<&str, Vec<Key>>::new();
    for (key, rows) in keys {
        for period in rows.iter().filter_map(|row| row.period.as_deref()).collect::<BTreeSet<_>>() {
            by_period.entry(period).or_default().push(key.clone());
        }
    }
    let mut found = HashMap::<Key, Vec<Row>>::new();
    for (period, keys) in by_period {
        for (key, rows) in
            (Reader { job, layout, hand, period: Some(period) }).read(Reach::Period, keys, true).await?
        {
            found
                .entry(key)
                .or_default()
                .extend(rows.into_iter().map(|row| Row { period: Some(period.into()), ..row }));
        }
    }
    Ok(found)
}

/// A run has found each subject's key in its own period, and earlier runs found it in others. Keeps the rows of those
/// only if they are further rows, and not this one before it moved, or seen through periods that overlap.
pub(crate) async fn drop_moved_rows(
    job: &Job,
    layout: &Layout,
    hand: Hand,
    period: &str,
    subjects: &mut [Subject],
) -> Result<()> {
    let is_own = |row: &Row| row.period.as_deref() == Some(period);
    let mut split: Vec<_> = subjects.iter_mut().filter(|it| it.evidence.spans_periods(hand)).collect();
    split.retain(|it| it.evidence.rows(hand).iter().any(is_own));
    let other_rows =
        |it: &Subject| it.evidence.rows(hand).iter().filter(|row| !is_own(row)).cloned().collect();
    let others: Vec<Vec<_>> = split.iter().map(|it| other_rows(it)).collect();
    let keys = split.iter().zip(&others).map(|(it, rows)| (&it.key, &rows[..])).collect();
    let mut still_there = in_their_periods(job, layout, hand, keys).await?;
    let countable = still_there.keys().filter(|_| job.feed(hand).counts_everywhere()).cloned().collect();
    let everywhere =
        Reader { job, layout, hand, period: None }.read(Reach::Everywhere, countable, true).await?;

    // Of many rows only the first are kept, each with the number of all.
    let count = |rows: &[Row]| rows.first().and_then(|row| row.count).unwrap_or(rows.len() as u64);
    for subject in split {
        let rows = subject.evidence.rows_mut(hand);
        rows.retain(is_own);
        if everywhere.get(&subject.key).is_none_or(|all| count(all) > count(rows)) {
            rows.extend(still_there.remove(&subject.key).unwrap_or_default());
            rows.sort_by(|a, b| a.period.cmp(&b.period));
        }
    }
    Ok(())
}

struct Reader<'a> {
    job: &'a Job,
    layout: &'a Layout,
    hand: Hand,
    period: Option<&'a str>,
}

impl Reader<'_> {
    async fn read(&self, reach: Reach, keys: Vec<Key>, search: bool) -> Result<HashMap<Key, Vec<Row>>> {
        let (feed, mut found) = (self.job.feed(self.hand), HashMap::new());
        if keys.is_empty() {
            return Ok(found);
        }
        let side = feed.side(&self.job.period_or_any(self.period)?, reach)?;
        let comparison = self.layout.read(&self.job.matching, self.hand, side)?;
        let one_by_one = search && feed.has_lookup() && reach == Reach::Everywhere;
        let mut reads = Vec::new();
        for keys in keys.chunks(if one_by_one { 1 } else { KEYS }) {
            let values = keys.iter().map(|key| key.values(self.layout)).collect::<Result<_>>()?;
            reads.push(collect(comparison.clone().among(values, search), |pair| {
                let mut evidence = String::new();
                Evidence::write(pair, [None; 2], &mut evidence);
                Json::<Evidence>::written(evidence)
            }));
        }
        let mut reads = stream::iter(reads).buffer_unordered(LOOKUPS);
        while let Some(pairs) = reads.try_next().await? {
            for (key, evidence) in pairs {
                found.insert(key, std::mem::take(evidence.get()?.rows_mut(self.hand)));
            }
        }
        Ok(found)
    }
}
