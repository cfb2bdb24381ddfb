//! The overview: is all well, and what needs me?

use evenkeel_store::Result;
use serde_json::{Value, json};

use crate::{
    api::system,
    history::Point,
    operation::{Call, Operation},
    param::integer,
};

/// A chart's own units. The page stretches it.
const WIDTH: f64 = 240.0;
const HEIGHT: f64 = 48.0;

pub(super) fn pages() -> Vec<Operation> {
    vec![
        Operation::get("/", "Overview", overview)
            .takes([integer("hours", "The charts' span")])
            .shows("overview.html"),
    ]
}

async fn overview(call: Call) -> Result<Value> {
    let (measures, hours) = (call.dashboard.measures().await?, call.get::<Option<_>>("hours")?.unwrap_or(24));
    let (now, mut points) = (Point::of(&measures), call.dashboard.history(hours).await?);
    points.last_mut().into_iter().for_each(|(_, last)| *last = Some(now.clone()));
    let chart = |measure: fn(&Point) -> i64| {
        chart(&points.iter().map(|(_, point)| point.as_ref().map(measure)).collect::<Vec<_>>())
    };
    let charts = json!({
        "age": chart(|it| it.oldest_pending_seconds), "pending": chart(|it| it.pending), "lag": chart(|it| it.lag),
        "failed": chart(|it| it.failed), "open": chart(|it| it.open), "proposed": chart(|it| it.proposed),
    });
    let (alerts, instances) = (system::alerts(call.clone()).await?, system::instances(call).await?);
    Ok(
        json!({ "status": measures, "now": now, "hours": hours, "charts": charts, "alerts": alerts, "instances": instances }),
    )
}

/// SVG paths in steps, with a gap wherever nothing was recorded.
fn chart(values: &[Option<i64>]) -> Value {
    let (peak, step) = (values.iter().flatten().copied().max().unwrap_or(0), WIDTH / values.len() as f64);
    let (mut line, mut area, mut at) = (String::new(), String::new(), 0);
    for run in values.chunk_by(|a, b| a.is_some() == b.is_some()) {
        let y = |value: i64| HEIGHT - 1.0 - (HEIGHT - 4.0) * value as f64 / peak.max(1) as f64;
        let steps: String =
            run.iter().flatten().map(|value| format!("V{:.1}h{step:.2}", y(*value))).collect();
        if let Some(first) = run[0] {
            let x = at as f64 * step;
            line += &format!("M{x:.2} {:.1}{steps}", y(first));
            area += &format!("M{x:.2} {HEIGHT}{steps}V{HEIGHT}Z");
        }
        at += run.len();
    }
    json!({ "line": line, "area": area, "peak": peak })
}
