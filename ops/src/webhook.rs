//! Sending alerts, without floods: a subject is repeated only after a while, and what is due together goes together.

use std::{collections::BTreeMap, time::Duration};

use evenkeel_http::{self as http, Address, Headers};
use evenkeel_store::{Database, Item, Length, Result, RetryPolicy, Value, now, sql};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use crate::{Alert, AlertKind, RaisedAlert, alert::COLUMNS, template};

const BATCH: usize = 500;
/// The alerts that one message spells out.
const LINES: usize = 10;
const DEADLINE: Duration = Duration::from_secs(10);

/// Where alerts go, as under `[alerts]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Webhook {
    /// It is called with POST.
    #[serde(rename = "webhook")]
    pub url: Address,
    /// The body, as JSON in whose strings `{text}`, `{kind}` and `{job}` are filled in. By default it is Slack's.
    #[serde(default, deserialize_with = "template::read")]
    pub template: Option<Json>,
    /// Headers for each call.
    #[serde(default)]
    pub headers: Headers,
    /// The least time between two messages about one subject.
    #[serde(default = "an_hour", deserialize_with = "Length::duration")]
    pub repeat: Duration,
}

fn an_hour() -> Duration {
    Duration::from_secs(3600)
}

impl Webhook {
    /// One that takes Slack's shape.
    pub fn new(url: &str) -> Result<Self> {
        Ok(Self { url: url.parse()?, template: None, headers: Headers::default(), repeat: an_hour() })
    }

    /// Sends what is due, and counts the messages. What the webhook does not take stays stored, and is tried again.
    pub async fn deliver(&self, database: &Database) -> Result<usize> {
        self.deliver_as(database, |alert| alert.message.clone()).await
    }

    /// Like [`deliver`](Self::deliver), with the text that `wording` gives for each alert.
    pub async fn deliver_as(
        &self,
        database: &Database,
        wording: impl Fn(&RaisedAlert) -> String,
    ) -> Result<usize> {
        let (queue, mut sent) = (Alert::queue(), 0);
        loop {
            let items = queue.claim(database, BATCH).await?;
            if items.is_empty() {
                return Ok(sent);
            }
            sent += queue.holding(database, &items, self.send_all(database, &items, &wording)).await?;
        }
    }

    async fn send_all(
        &self,
        database: &Database,
        items: &[Item],
        wording: impl Fn(&RaisedAlert) -> String,
    ) -> Result<usize> {
        let mut session = database.session().await?;
        let stored = sql(format!("SELECT {COLUMNS} FROM evenkeel_alerts WHERE subject = ANY($1)"));
        let rows =
            stored.bind(Value::list(items.iter().map(|item| &item.subject))).rows(&mut session).await?;
        let alerts = rows.iter().map(RaisedAlert::read).collect::<Result<Vec<_>>>()?;
        let (now, mut groups) = (now(&mut session).await?, BTreeMap::<_, Vec<_>>::new());
        for item in items {
            let Some(alert) = alerts.iter().find(|alert| alert.subject == item.subject) else {
                item.finish(&mut session).await?;
                continue;
            };
            let quiet_for =
                alert.sent_at.map_or(Duration::MAX, |sent| now.duration_since(sent).unsigned_abs());
            match self.repeat.checked_sub(quiet_for).filter(|wait| !wait.is_zero()) {
                Some(wait) => item.put_off(&mut session, wait).await?,
                None => groups.entry((alert.kind, &alert.job)).or_default().push((item, alert)),
            }
        }
        drop(session);

        let (count, mut outcome) = (groups.len(), Ok(()));
        for ((kind, job), group) in groups {
            if outcome.is_ok() {
                let messages: Vec<_> = group.iter().map(|(_, alert)| wording(alert)).collect();
                outcome = self.send(kind, job, &messages).await;
            }
            let mut session = database.session().await?;
            let mut tx = session.begin().await?;
            for (item, alert) in group {
                if outcome.is_ok() {
                    let mark = sql("UPDATE evenkeel_alerts SET sent_at = {now} WHERE subject = $1");
                    mark.bind(&alert.subject).execute(&mut tx).await?;
                    item.finish(&mut tx).await?;
                } else {
                    item.put_off(&mut tx, RetryPolicy::default().wait(item.attempts)).await?;
                }
            }
            tx.commit().await?;
        }
        outcome.map(|()| count)
    }

    async fn send(&self, kind: AlertKind, job: &str, messages: &[String]) -> Result<()> {
        let more = messages
            .len()
            .checked_sub(LINES)
            .filter(|more| *more > 0)
            .map(|more| format!("\n… and {more} more"));
        let text = messages[..messages.len().min(LINES)].join("\n") + &more.unwrap_or_default();
        let body = match &self.template {
            // The text comes last, so that nothing in it is taken for a placeholder.
            Some(template) => template::fill(template, &mut |string| {
                Ok(string
                    .replace("{kind}", kind.name())
                    .replace("{job}", job)
                    .replace("{text}", &text)
                    .into())
            })?,
            // Slack would obey `<!channel>` and links in a key or an error.
            None => json!({ "text": text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;") }),
        };
        let request = http::client()?.post(self.url.expose().clone()).headers(self.headers.expose().clone());
        let outcome = http::send(http::with_json(request, &body), DEADLINE).await;
        let label = if outcome.is_ok() { "sent" } else { "failed" };
        metrics::counter!("evenkeel_alerts_total", "outcome" => label).increment(1);
        outcome.map_err(|error| {
            evenkeel_store::Error::Unavailable(format!("the webhook did not take an alert: {error}"))
        })
    }
}
