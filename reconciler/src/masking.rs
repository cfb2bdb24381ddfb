//! Keeps masked values out of the text that the reconciler makes. Evidence and actions stay whole, since repairs need
//! them; whoever shows those hides the values there.

use evenkeel_compare::Origin;
use evenkeel_ops::{AlertKind, RaisedAlert};
use evenkeel_store::{
    Error, Result, Value,
    mask::{HIDDEN, Mask, Secrets, without_long_numbers, without_quotations},
    sql,
};
use serde_json::json;

use crate::{Change, Job, Json, Reconciler, Remedy, Run, case::Case, worker::Worker};

/// An error of a job, without anything that it repeats of the job's input. Which field a cell belongs to does not
/// count: in a row that cannot be read, a masked value may stand in any column.
fn without_input(error: &str, job: Option<&Job>) -> String {
    let statements = job.iter().flat_map(|job| &job.compensations).filter_map(|rule| match &rule.remedy {
        Remedy::Sql { statement, .. } => Some(statement),
        _ => None,
    });
    let sides = job.map(|job| (&job.matching, job.left.settings(), job.right.settings()));
    let settings = format!("{sides:?} {:?}", statements.collect::<Vec<_>>()).to_lowercase();
    let is_setting = |text: &str| settings.contains(&text.to_lowercase());
    let error = without_quotations(error, |name| name.contains(char::is_alphabetic) && is_setting(name));
    without_long_numbers(&error, is_setting)
}

impl Job {
    /// A mask that also has the fields which this job reads from masked columns.
    pub(crate) fn widen(&self, mask: &Mask) -> Mask {
        let sides = [&self.left, &self.right].into_iter().filter_map(|feed| feed.settings());
        let renamed = sides.flat_map(|settings| &settings.columns);
        let masked =
            renamed.filter(|(_, origin)| matches!(origin, Origin::Column(column) if mask.covers(column)));
        mask.and(masked.map(|(field, _)| field))
    }
}

impl Reconciler {
    /// The names that were given to [`mask`](Self::mask), and the fields that jobs read from columns of those names.
    pub fn masked(&self) -> Mask {
        self.jobs().fold(self.mask.clone(), |mask, (_, job)| job.widen(&mask))
    }

    /// A job's error as the mask allows it to be read. It may have been stored without that mask.
    pub fn conceal(&self, job: &str, text: &str) -> String {
        match self.mask.is_on() {
            true => without_input(text, self.workers.get(job).map(|worker| &worker.job)),
            false => text.into(),
        }
    }

    /// An alert's message, likewise.
    pub fn conceal_alert(&self, RaisedAlert { kind, job, message, .. }: &RaisedAlert) -> String {
        // The others have only counts, sums and ids.
        let has_error = matches!(kind, AlertKind::RunFailed | AlertKind::RunLate);
        if has_error { self.conceal(job, message) } else { message.clone() }
    }

    /// Which of these messages compensations have published, each with the number of its discrepancy.
    pub async fn origins_of_messages(&self, ids: &[String]) -> Result<Vec<(String, i64)>> {
        let ids: Vec<_> = ids.iter().filter(|id| id.bytes().all(|byte| byte.is_ascii_graphic())).collect();
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let published = sql(
            "SELECT idempotency_key, discrepancy FROM evenkeel_compensations WHERE idempotency_key = ANY($1)",
        );
        let rows = published.bind(Value::list(ids)).rows(&mut self.database.session().await?).await?;
        rows.iter().map(|row| Ok((row.get(0)?, row.get(1)?))).collect()
    }
}

impl Worker {
    /// An error that may come from reading a side.
    pub(crate) fn conceal(&self, error: Error) -> Error {
        match error {
            // A side's database fails with another variant. This one is about evenkeel's own tables.
            Error::Database(_) => error,
            _ if self.mask.is_on() => error.reworded(|text| without_input(text, Some(&self.job))),
            _ => error,
        }
    }

    /// Why a compensation failed.
    pub(crate) fn conceal_failure(&self, error: &Error, case: &Case) -> Error {
        let secrets = self.secrets(&json!(case.discrepancy));
        let without_record = error.reworded(|text| secrets.hide(text));
        // The statement's own refusal is about this record alone, and the names that it quotes tell the cause.
        if matches!(error, Error::Database(_)) { without_record } else { self.conceal(without_record) }
    }

    /// What a run that succeeded tells its caller.
    pub(crate) fn conceal_report(&self, run: &mut Run) {
        if !self.mask.is_on() {
            return;
        }
        let mask = self.job.widen(&self.mask);
        run.report.notes.iter_mut().for_each(|note| *note = without_long_numbers(note, |_| false));
        for change in &mut run.report.preview {
            let Change { key, evidence, .. } = &*change;
            let secrets = self.secrets(&json!([key, evidence]));
            change.key = Json::written(mask.hide(&change.key.text, &secrets));
            change.action =
                change.action.take().map(|action| Json::written(mask.hide(&action.text, &secrets)));
        }
    }

    /// The key of a run that checks one record, as it is stored.
    pub(crate) fn shown_key(&self, values: &[String]) -> String {
        let mask = self.job.widen(&self.mask);
        let is_masked = self.job.matching.key.iter().any(|field| mask.covers(field));
        if is_masked { HIDDEN.into() } else { values.join(",") }
    }

    fn secrets(&self, record: &serde_json::Value) -> Secrets {
        self.job.widen(&self.mask).values_in(&record.to_string()).into_iter().collect()
    }
}
