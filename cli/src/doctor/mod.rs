//! `evenkeel doctor`: checks of the set-up, each with its remedy. It writes only heartbeats.

mod coordination;
mod database;
mod delivery;
mod reconciliation;
mod shards;

use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use crate::{settings::Settings, terminal::printable};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// It works, with a risk.
    Warning,
    /// Something does not work.
    Error,
}

#[derive(Serialize)]
struct Finding {
    check: String,
    status: Verdict,
    detail: String,
    remedy: Option<String>,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn add(&mut self, status: Verdict, check: &str, detail: impl ToString, remedy: Option<&str>) {
        self.0.push(Finding {
            check: check.into(),
            status,
            detail: detail.to_string(),
            remedy: remedy.map(Into::into),
        });
    }

    fn ok(&mut self, check: &str, detail: impl ToString) {
        self.add(Verdict::Ok, check, detail, None);
    }

    fn warning(&mut self, check: &str, detail: impl ToString, remedy: &str) {
        self.add(Verdict::Warning, check, detail, Some(remedy));
    }

    fn error(&mut self, check: &str, detail: impl ToString, remedy: &str) {
        self.add(Verdict::Error, check, detail, Some(remedy));
    }

    /// A check that could not be made is a finding too, and the others go on.
    fn unless_failed(&mut self, check: &str, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.error(check, evenkeel_store::explain(&*error), "mend that, and run `evenkeel doctor` again");
        }
    }
}

pub(crate) async fn run(settings: Settings) -> Result<ExitCode> {
    let (mut findings, database) = (Findings::default(), settings.database()?);
    let usable = database::reach(&database, &mut findings).await;
    let outcome = delivery::brokers(&settings, &mut findings).await;
    findings.unless_failed("kafka", outcome);
    if usable {
        let outcome = database::server(&database, &mut findings).await;
        findings.unless_failed("server", outcome);
        let outcome = delivery::consumers(&settings, &database, &mut findings).await;
        findings.unless_failed("consumers", outcome);
        let outcome = delivery::backlogs(&settings, &database, &mut findings).await;
        findings.unless_failed("delivery", outcome);
        let outcome = reconciliation::jobs(&settings, &database, &mut findings).await;
        findings.unless_failed("jobs", outcome);
        let outcome = coordination::transactions(&settings, &database, &mut findings).await;
        findings.unless_failed("coordinator", outcome);
    }
    let outcome = shards::shards(&settings, &mut findings).await;
    findings.unless_failed("shards", outcome);
    for finding in &findings.0 {
        let label = ["ok", "WARNING", "ERROR"][finding.status as usize];
        let remedy =
            finding.remedy.as_ref().map(|remedy| format!("\n{:8}remedy: {remedy}", "")).unwrap_or_default();
        settings
            .format
            .print(finding, format!("{label:8}{}: {}{remedy}", finding.check, printable(&finding.detail)))?;
    }
    Ok(ExitCode::from(if findings.0.iter().any(|finding| finding.status == Verdict::Error) { 2 } else { 0 }))
}
