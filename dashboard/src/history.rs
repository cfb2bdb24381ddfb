//! A week of measures, one row a minute, for the charts.

use std::{collections::BTreeMap, time::Duration};

use evenkeel_store::{Executor, Insert, Result, now, sql};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Dashboard, Measures};

const EVERY: Duration = Duration::from_secs(10);
const KEPT_MINUTES: i64 = 7 * 24 * 60;
/// The points of a chart.
const POINTS: i64 = 120;

/// The highest values of a stretch of time.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Point {
    pub oldest_pending_seconds: i64,
    pub pending: i64,
    pub lag: i64,
    pub failed: i64,
    pub open: i64,
    pub proposed: i64,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Sample {
    highest: Point,
    last_lag: BTreeMap<String, i64>,
}

impl Point {
    pub(crate) fn of(measures: &Measures) -> Self {
        Self {
            oldest_pending_seconds: measures.oldest_pending_seconds,
            pending: measures.outbox.pending,
            lag: measures.lag.values().sum(),
            failed: measures.failed_messages(),
            open: measures.open.iter().map(|sum| sum.count).sum(),
            proposed: measures.proposed.iter().map(|sum| sum.count).sum(),
        }
    }

    fn raise(&mut self, other: &Self) {
        self.oldest_pending_seconds = self.oldest_pending_seconds.max(other.oldest_pending_seconds);
        self.pending = self.pending.max(other.pending);
        self.lag = self.lag.max(other.lag);
        self.failed = self.failed.max(other.failed);
        self.open = self.open.max(other.open);
        self.proposed = self.proposed.max(other.proposed);
    }
}

fn minute(time: Timestamp) -> i64 {
    time.as_second() / 60
}

async fn since(first: i64, on: &mut impl Executor) -> Result<Vec<(i64, Sample)>> {
    let rows = sql("SELECT minute, measures FROM evenkeel_samples WHERE minute >= $1 ORDER BY minute")
        .bind(first)
        .rows(on)
        .await?;
    rows.iter().map(|row| Ok((row.get(0)?, row.json(1)?))).collect()
}

/// Empty unless it is recent.
pub(crate) async fn last_lag(on: &mut impl Executor) -> Result<BTreeMap<String, i64>> {
    let recent = since(minute(now(on).await?) - 1, on).await?.pop();
    Ok(recent.map(|(_, sample)| sample.last_lag).unwrap_or_default())
}

impl Dashboard {
    /// Records what the charts show and the consumers' lag, until `shutdown` completes. Any number of instances may.
    pub async fn keep_history(self, shutdown: impl Future<Output = ()>) {
        let keep = async {
            loop {
                if let Err(error) = self.sample().await {
                    tracing::debug!("the charts will have a gap: {error}");
                }
                tokio::time::sleep(EVERY).await;
            }
        };
        tokio::select! { () = shutdown => {}, () = keep => {} }
    }

    async fn sample(&self) -> Result<()> {
        let lag = self.lag().await.unwrap_or_default();
        let measures = Measures { lag, ..self.measures().await? };
        let (minute, mut session) = (minute(measures.at), self.database.session().await?);
        let mut sample =
            since(minute, &mut session).await?.pop().map(|(_, sample)| sample).unwrap_or_default();
        sample.highest.raise(&Point::of(&measures));
        sample.last_lag = measures.lag;
        let write = Insert::into("evenkeel_samples")
            .column("minute", [minute])
            .constant("measures", serde_json::to_string(&sample)?);
        write.or_replace("minute").execute(&mut session).await?;
        sql("DELETE FROM evenkeel_samples WHERE minute < $1")
            .bind(minute - KEPT_MINUTES)
            .execute(&mut session)
            .await
            .map(drop)
    }

    /// The last hours, in even steps that end now. A step in which nothing recorded is `None`.
    pub(crate) async fn history(&self, hours: i64) -> Result<Vec<(Timestamp, Option<Point>)>> {
        let (mut session, minutes) = (self.database.session().await?, hours.clamp(1, KEPT_MINUTES / 60) * 60);
        let step = (minutes + POINTS - 1) / POINTS;
        let first = minute(now(&mut session).await?) + 1 - minutes / step * step;
        let start = |at| Timestamp::from_second((first + at * step) * 60).unwrap_or_default();
        let mut points: Vec<_> = (0..minutes / step).map(|at| (start(at), None::<Point>)).collect();
        for (minute, sample) in since(first, &mut session).await? {
            if let Some((_, point)) = points.get_mut(((minute - first) / step) as usize) {
                point.get_or_insert_default().raise(&sample.highest);
            }
        }
        Ok(points)
    }
}
