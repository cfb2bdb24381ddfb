//! Compensations that leave our databases: messages, HTTP calls and functions.

use std::panic::AssertUnwindSafe;

use evenkeel_http::{self as http, Address};
use evenkeel_outbox::{Message, Outbox};
use evenkeel_store::{Error, Item, Result, Tx};
use futures_util::FutureExt;

use super::{Attempted, Task};
use crate::{Action, Remedy, Repair, case::Case, worker::Worker};

impl Worker {
    pub(super) async fn publish(
        &self,
        tx: &mut Tx<'_>,
        Task { action, key: id, .. }: &Task<'_>,
    ) -> Result<()> {
        let Action::Publish { topic, key, event_type, payload } = action else { return Ok(()) };
        let message =
            event_type.iter().fold(Message::json(topic, payload)?.key(key).id(id), Message::event_type);
        let outbox = Outbox::of(&self.database);
        outbox.enqueue(&mut tx.connection(), message).await.map(drop)
    }

    pub(super) async fn call(&self, item: &Item, case: &Case, task: &Task<'_>) -> Attempted {
        let call = async {
            // After a pause, a successor may have found that the evidence no longer holds.
            if !item.is_ours(&mut self.database.session().await?).await? {
                return Ok(Attempted::Overtaken);
            }
            match (&task.rule.remedy, &task.action) {
                (Remedy::Http(call), Action::Http { method, body, .. }) => {
                    let method =
                        method.parse().map_err(|_| Error::Invalid(format!("{method} is not a method")))?;
                    let request =
                        http::client()?.request(method, task.place.parse::<Address>()?.expose().clone());
                    let request =
                        request.headers(call.headers.expose().clone()).header("Idempotency-Key", &task.key);
                    http::send(body.iter().fold(request, http::with_json), task.rule.timeout).await?;
                }
                (Remedy::Function(function), _) => {
                    let (discrepancy, evidence) =
                        (case.discrepancy.clone(), case.discrepancy.evidence.get()?);
                    let repair = Repair { idempotency_key: task.key.clone(), discrepancy, evidence };
                    let outcome = AssertUnwindSafe(async { function(repair).await }).catch_unwind().await;
                    outcome
                        .unwrap_or_else(|_| Err("the function panicked".into()))
                        .map_err(|error| Error::Later(error.to_string()))?;
                }
                _ => return Err(Error::Invalid("it is not a call".into())),
            }
            Ok(Attempted::Done)
        };
        call.await.unwrap_or_else(Attempted::Unknown)
    }
}
