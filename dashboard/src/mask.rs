//! Hides masked values in a reply.
//!
//! Records are stored whole, so the reply is the last place where one is at hand. Its masked values are hidden under
//! their names, and then in all other text of the reply. A reply that has text but not the record that it was made
//! from brings that along as its [`CONTEXT`].

use std::{collections::HashMap, sync::Arc};

use evenkeel_reconciler::{Reconciler, Run};
use evenkeel_store::{
    Result,
    mask::{self, HIDDEN, Secrets, without_long_numbers},
};
use jiff::Timestamp;
use serde_json::{Map, Value, json};

/// A member that a reply has only so that its masked values are known. It is always removed.
pub(crate) const CONTEXT: &str = "mask_context";
/// Within a [`CONTEXT`], values that are known to be masked.
const KNOWN: &str = "masked_values";
/// The members under which a reply has users' own names.
const DATA: [&str; 6] = ["values", "key", "headers", "payload", "body", "args"];
/// The members whose text is not made from a record. Links and forms depend on them, so they stay even if a masked
/// value happens to read the same.
const STRUCTURE: [&str; 18] = [
    "id", "job", "kind", "status", "type", "rule", "rules", "what", "action", "subject", "period", "topic",
    "consumer", "owner", "amount", "mode", "phase", "fields",
];
/// The filters of an audit entry that repeat a part of a message. The entry outlasts the message, so they count as
/// masked.
const FILTERS: [&str; 2] = ["key", "error"];
/// The members with people's words or a run's notes, which may be about any record.
const REMARKS: [&str; 3] = ["reason", "note", "notes"];

#[derive(Clone, Debug)]
pub(crate) struct Mask {
    names: mask::Mask,
    reconciler: Arc<Reconciler>,
}

impl Mask {
    pub(crate) fn new(reconciler: &Reconciler) -> Self {
        Self { names: reconciler.masked(), reconciler: reconciler.clone().into() }
    }

    pub(crate) fn is_on(&self) -> bool {
        self.names.is_on()
    }

    pub(crate) fn apply(&self, reply: &mut Value) {
        if !self.is_on() {
            return;
        }
        // Each item of a list is a record of its own.
        let mut items = reply.get_mut("items").map(Value::take);
        match (&mut *reply, &mut items) {
            (Value::Array(records), _) | (_, Some(Value::Array(records))) => {
                records.iter_mut().for_each(|record| self.apply(record));
            }
            _ => {}
        }
        if reply.is_object() {
            let secrets = self.values(reply).into_iter().collect();
            self.hide("", reply, &secrets);
        }
        if let Some(items) = items {
            reply["items"] = items;
        }
    }

    /// The masked values of all the records in a reply.
    pub(crate) fn values(&self, reply: &Value) -> Vec<String> {
        let of_member = |(name, member): (&String, &Value)| match (name.as_str(), member) {
            (KNOWN, _) => serde_json::from_value(member.clone()).unwrap_or_default(),
            ("payload", Value::String(text)) => self.names.values_in(text),
            ("matching", _) => {
                FILTERS.iter().filter_map(|name| member[name].as_str()).map(Into::into).collect()
            }
            (name, _) if DATA.contains(&name) => self.names.values_in(&member.to_string()),
            _ => self.values(member),
        };
        match reply {
            Value::Object(members) => members.iter().flat_map(of_member).collect(),
            Value::Array(items) => items.iter().flat_map(|item| self.values(item)).collect(),
            _ => Vec::new(),
        }
    }

    /// A message's masked values, for its [`CONTEXT`]. They are far smaller than its payload may be.
    pub(crate) fn context(&self, headers: Value, payload: Option<&[u8]>) -> Value {
        let contents = json!({ "headers": headers, "payload": payload.map(String::from_utf8_lossy) });
        json!({ KNOWN: self.values(&contents) })
    }

    /// Gives the records in a reply the context that their own members lack.
    pub(crate) async fn add_contexts(&self, reply: &mut Value) -> Result<()> {
        self.add_earlier_evidence(reply).await?;
        self.trace_repairs(reply).await
    }

    /// A discrepancy's key may have a masked value in it that only a row which is gone can tell.
    async fn add_earlier_evidence(&self, reply: &mut Value) -> Result<()> {
        let mut discrepancies = Vec::new();
        find(reply, "opens_at", &mut discrepancies);
        let ids: Vec<_> = discrepancies.iter().filter_map(|it| it["id"].as_i64()).collect();
        if ids.is_empty() {
            return Ok(());
        }
        let mut known = HashMap::<i64, Vec<String>>::new();
        for (id, evidence) in self.reconciler.desk().earlier_evidence(&ids).await? {
            known.entry(id).or_default().extend(self.values(&json!(evidence)));
        }
        for discrepancy in discrepancies {
            if let Some(values) = discrepancy["id"].as_i64().and_then(|id| known.get(&id)) {
                add_known(discrepancy, values);
            }
        }
        Ok(())
    }

    /// The rule that published a message may have put a masked value into its key or under another name, which only its
    /// discrepancy can tell.
    async fn trace_repairs(&self, reply: &mut Value) -> Result<()> {
        let mut messages = Vec::new();
        find(reply, "topic", &mut messages);
        let ids: Vec<_> =
            messages.iter().filter_map(|message| Some(message["id"].as_str()?.into())).collect();
        for (id, discrepancy) in self.reconciler.origins_of_messages(&ids).await? {
            let values =
                self.values(&json!(self.reconciler.desk().as_stored().discrepancy(discrepancy).await?));
            for message in messages.iter_mut().filter(|message| message["id"] == id) {
                add_known(message, &values);
            }
        }
        Ok(())
    }

    /// A run has no record, and may have been stored without this mask.
    pub(crate) fn run(&self, mut run: Run) -> Run {
        if self.is_on() {
            let key = Secrets::from_iter(run.key.iter().flat_map(|key| key.split(',')));
            run.error = run.error.map(|error| self.reconciler.conceal(&run.job, &key.hide(&error)));
            run.report.notes.iter_mut().for_each(|note| *note = key.hide(note));
            run.key = run.key.map(|_| HIDDEN.into());
        }
        run
    }

    fn hide(&self, name: &str, value: &mut Value, secrets: &Secrets) {
        match value {
            Value::String(text) if name == "payload" => *text = self.names.hide(text, secrets),
            _ if DATA.contains(&name) => {
                *value =
                    serde_json::from_str(&self.names.hide(&value.to_string(), secrets)).unwrap_or_default();
            }
            Value::String(text) if STRUCTURE.contains(&name) || text.parse::<Timestamp>().is_ok() => {}
            Value::String(text) if REMARKS.contains(&name) => {
                *text = without_long_numbers(&secrets.hide(text), |_| false);
            }
            Value::String(text) => *text = secrets.hide(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.hide(name, item, secrets)),
            Value::Object(filters) if name == "matching" => {
                for filter in FILTERS {
                    if let Some(Value::String(given)) = filters.get_mut(filter) {
                        *given = HIDDEN.into();
                    }
                }
            }
            Value::Object(members) => {
                members.remove(CONTEXT);
                members.iter_mut().for_each(|(name, member)| self.hide(name, member, secrets));
                // A compensation fails also on a bill that cannot be read, in any of its records.
                if let (true, Some(Value::String(error))) =
                    (members.contains_key("rule"), members.get_mut("error"))
                {
                    *error = without_long_numbers(error, |_| false);
                }
            }
            _ => {}
        }
    }
}

fn add_known(record: &mut Map<String, Value>, values: &[String]) {
    let context = record.remove(CONTEXT);
    record.insert(CONTEXT.into(), json!([context, { KNOWN: values }]));
}

/// Finds the records that have an id and this member.
fn find<'a>(reply: &'a mut Value, member: &str, found: &mut Vec<&'a mut Map<String, Value>>) {
    match reply {
        Value::Object(members) => match members.contains_key("id") && members.contains_key(member) {
            true => found.push(members),
            false => {
                let ours = members.iter_mut().filter(|(name, _)| !DATA.contains(&name.as_str()));
                ours.for_each(|(_, value)| find(value, member, found));
            }
        },
        Value::Array(items) => items.iter_mut().for_each(|item| find(item, member, found)),
        _ => {}
    }
}
