//! Running counts and sums of what is unsettled, so that no overview has to read a million rows.

use std::collections::BTreeMap;

use evenkeel_compare::Decimal;
use evenkeel_store::{Executor, Insert, Result, Row, Sql, Tx, Value, sql};
use serde::Serialize;

use crate::{Compensation, Discrepancy, DiscrepancyStatus, Stake};

/// How many of a job's discrepancies or compensations have one status and currency.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Tally {
    /// The job.
    pub job: String,
    /// `waiting` or `open` for discrepancies, or an active status of compensations.
    pub status: String,
    /// The currency.
    pub currency: String,
    /// For open discrepancies, the day in UTC on which they opened, counted from 1970. Otherwise 0.
    pub day: i64,
    /// How many.
    pub count: i64,
    /// The sum at stake.
    pub amount: Decimal,
}

impl Tally {
    pub(crate) fn select<'a>() -> Sql<'a> {
        sql("SELECT job, status, currency, day, items, amount FROM evenkeel_tallies WHERE TRUE")
    }

    pub(crate) async fn read(select: Sql<'_>, on: &mut impl Executor) -> Result<Vec<Self>> {
        let read = |row: &Row| {
            let amount = row.get::<String>(5)?.parse()?;
            Ok(Self {
                job: row.get(0)?,
                status: row.get(1)?,
                currency: row.get(2)?,
                day: row.get(3)?,
                count: row.get(4)?,
                amount,
            })
        };
        select.rows(on).await?.iter().map(read).collect()
    }

    /// The sum of those with this status, as in `3 (12.50 EUR, 4 USD)`.
    pub(super) fn in_words(tallies: &[Self], status: &str) -> String {
        let (mut count, mut amounts) = (0, BTreeMap::<&str, Decimal>::new());
        for tally in tallies.iter().filter(|tally| tally.status == status) {
            count += tally.count;
            *amounts.entry(&tally.currency).or_default() += &tally.amount;
        }
        let amounts = amounts.iter().filter(|(_, sum)| !sum.is_zero()).take(8);
        match amounts
            .map(|(currency, sum)| format!("{sum} {currency}").trim_end().to_owned())
            .collect::<Vec<_>>()
        {
            amounts if amounts.is_empty() => count.to_string(),
            amounts => format!("{count} ({})", amounts.join(", ")),
        }
    }
}

/// What one transaction has added to a job's tallies, by day and status, then by currency.
#[derive(Default)]
pub(super) struct Shifts(BTreeMap<(i64, &'static str), ByCurrency>);

type ByCurrency = BTreeMap<String, (i64, Decimal)>;

impl Shifts {
    pub(super) fn discrepancy(&mut self, it: &Discrepancy, sign: i64) {
        match it.status {
            DiscrepancyStatus::Waiting => self.add(0, it.status.name(), &it.stake, sign),
            DiscrepancyStatus::Open => {
                self.add(it.opens_at.as_second() / 86_400, it.status.name(), &it.stake, sign)
            }
            DiscrepancyStatus::Resolved | DiscrepancyStatus::Ignored => {}
        }
    }

    pub(super) fn compensation(&mut self, it: &Compensation, sign: i64) {
        if it.status.is_active() {
            self.add(0, it.status.name(), &it.stake, sign);
        }
    }

    fn add(&mut self, day: i64, status: &'static str, Stake { amount, currency }: &Stake, sign: i64) {
        let currencies = self.0.entry((day, status)).or_default();
        let (count, sum) = match currencies.get_mut(currency) {
            Some(shift) => shift,
            None => currencies.entry(currency.clone()).or_default(),
        };
        *count += sign;
        amount.iter().for_each(|amount| *sum += &if sign < 0 { -amount } else { amount.clone() });
    }

    pub(super) async fn write(mut self, job: &str, tx: &mut Tx<'_>) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let days = Value::list(self.0.keys().map(|(day, _)| *day));
        for tally in
            Tally::read(Tally::select().and("job = ?", Some(job)).and("day = ANY(?)", Some(days)), tx).await?
        {
            let shifts =
                self.0.iter_mut().find(|((day, status), _)| *day == tally.day && *status == tally.status);
            if let Some((count, sum)) = shifts.and_then(|(_, currencies)| currencies.get_mut(&tally.currency))
            {
                *count += tally.count;
                *sum += &tally.amount;
            }
        }
        let rows: Vec<_> = self
            .0
            .iter()
            .flat_map(|(key, currencies)| currencies.iter().map(move |row| (key, row)))
            .collect();
        let write = Insert::into("evenkeel_tallies")
            .constant("job", job)
            .column("day", rows.iter().map(|((day, _), _)| *day))
            .column("status", rows.iter().map(|((_, status), _)| *status))
            .column("currency", rows.iter().map(|(_, (currency, _))| *currency))
            .column("items", rows.iter().map(|(_, (_, (count, _)))| *count))
            .column("amount", rows.iter().map(|(_, (_, (_, sum)))| sum.to_string()));
        write.or_replace("job, day, status, currency").execute(tx).await?;
        sql("DELETE FROM evenkeel_tallies WHERE job = $1 AND items = 0").bind(job).execute(tx).await.map(drop)
    }
}
