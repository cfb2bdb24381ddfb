//! Runs, discrepancies and compensations, for people.

use std::collections::BTreeSet;

use anyhow::Result;
use evenkeel_reconciler::{
    Action, Changes, Compensation, DiscrepancyStatus, Dossier, EarlierRepair, Evidence, Hand, Outcome, Run,
    RunStatus, Stake,
};

use crate::{
    compare::verdict,
    output::count,
    terminal::{aligned, printable},
};

/// The changes of a dry run that are spelled out.
const PREVIEW: usize = 20;

fn lines(lines: impl IntoIterator<Item = String>) -> String {
    lines
        .into_iter()
        .filter(|line| !line.is_empty())
        .map(|line| line.trim_end().to_owned())
        .collect::<Vec<_>>()
        .join("\n")
}

fn labelled<const N: usize>(facts: [(&str, Option<String>); N]) -> String {
    aligned(
        &facts.into_iter().filter_map(|(label, text)| Some(vec![label.into(), text?])).collect::<Vec<_>>(),
        |_| false,
    )
}

fn money(Stake { amount, currency }: &Stake) -> Option<String> {
    amount.as_ref().map(|amount| format!("{amount} {currency}").trim_end().into())
}

pub(super) fn changes(changes: &Changes) -> String {
    let Changes {
        found,
        opened,
        changed,
        resolved,
        proposed,
        automatic,
        done,
        obsolete,
        retrying,
        parked,
        ..
    } = *changes;
    let list = |noun: &str, counts: &[(u64, &str)]| {
        let counts: Vec<_> = counts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!("{count} {what}"))
            .collect();
        (!counts.is_empty()).then(|| format!("{noun}: {}", counts.join(", ")))
    };
    let discrepancies = list(
        "discrepancies",
        &[(found, "found"), (opened, "opened"), (changed, "changed"), (resolved, "resolved")],
    );
    let compensations = list(
        "compensations",
        &[
            (proposed, "for people"),
            (automatic, "automatic"),
            (done, "done"),
            (obsolete, "obsolete"),
            (retrying, "to be tried again"),
            (parked, "failed"),
        ],
    );
    discrepancies
        .into_iter()
        .chain(compensations)
        .reduce(|a, b| format!("{a}; {b}"))
        .unwrap_or_else(|| "nothing changed".into())
}

pub(super) fn run(run: &Run) -> String {
    let report = &run.report;
    let subject =
        [Some(run.job.clone()), run.period.clone(), run.key.as_ref().map(|key| format!("key {key}"))];
    let subject = printable(&subject.into_iter().flatten().collect::<Vec<_>>().join(" ")).into_owned();
    let name = if run.id == 0 { "dry run".into() } else { format!("run {}", run.id) };
    let took =
        run.duration_ms.map(|millis| format!(" in {:.1} s", millis as f64 / 1000.0)).unwrap_or_default();
    let heading = format!("{subject}: {name} {}{took}", run.status);
    if run.status != RunStatus::Succeeded {
        return lines([heading, printable(run.error.as_deref().unwrap_or_default()).into()]);
    }
    let preview = report.preview.iter().take(PREVIEW).map(|change| {
        let how = change.needed.map(|needed| {
            if needed == 0 { "no approval".into() } else { count(needed.cast_unsigned(), "approval") }
        });
        let cells = [
            Some(change.key.to_string()),
            Some(change.kind.to_string()),
            Some(change.status.to_string()),
            money(&change.stake),
            change.rule.clone(),
            how,
        ];
        cells.map(Option::unwrap_or_default).into()
    });
    lines([
        heading,
        format!(
            "{} on the left, {} on the right: {}",
            count(report.left_rows, "row"),
            report.right_rows,
            verdict(report.counts, &report.totals)
        ),
        lines(report.notes.iter().map(|note| format!("note: {}", printable(note)))),
        report
            .breaker
            .as_ref()
            .map(|reason| {
                format!(
                    "The breaker tripped, since {}: nothing is repaired without approval.",
                    printable(reason)
                )
            })
            .unwrap_or_default(),
        format!("{}{}", if run.id == 0 { "If it ran: " } else { "" }, changes(&report.changes)),
        aligned(&preview.collect::<Vec<_>>(), |_| false),
    ])
}

pub(super) fn outcome(Outcome { run: ran, afterwards, open, waiting, .. }: &Outcome) -> String {
    let afterwards =
        (*afterwards != Changes::default()).then(|| format!("Afterwards: {}", changes(afterwards)));
    let hint = if open + waiting > 0 {
        format!("; see `evenkeel discrepancies list --job {}`", ran.job)
    } else {
        String::new()
    };
    let left = (ran.id != 0).then(|| format!("{open} open, {waiting} waiting{hint}"));
    let would_wait = ran.report.preview.iter().any(|change| change.status == DiscrepancyStatus::Waiting);
    let why = (*waiting > 0 || would_wait).then(|| {
        "A waiting one may still close by itself. Its rule applies once it opens: after the job's `grace`, or, if \
         its row may be in a neighbouring period, after that period's run."
            .into()
    });
    lines([run(ran)].into_iter().chain(afterwards).chain(left).chain(why))
}

/// The sides in columns, with a star on each field that differs.
pub(super) fn evidence(evidence: &Evidence) -> String {
    let rows: Vec<_> = Hand::BOTH
        .into_iter()
        .flat_map(|hand| evidence.rows(hand).iter().map(move |row| (hand, row)))
        .collect();
    let heading = rows.iter().map(|(hand, row)| {
        let place = row
            .file
            .as_ref()
            .zip(row.line)
            .map(|(file, line)| format!("{file}:{line}"))
            .or(row.period.clone());
        format!("{hand} {}", place.unwrap_or_default())
    });
    let mut table = vec![[String::new()].into_iter().chain(heading).collect::<Vec<_>>()];
    for name in rows.iter().flat_map(|(_, row)| row.values.keys()).collect::<BTreeSet<_>>() {
        let values = rows
            .iter()
            .map(|(_, row)| row.values.get(name).cloned().flatten().unwrap_or_else(|| "NULL".into()));
        table.push(
            [format!("{} {name}", if evidence.fields.contains(name) { '*' } else { ' ' })]
                .into_iter()
                .chain(values)
                .collect(),
        );
    }
    let elsewhere = "The side that lacks it has it in another period: it was booked late there, or twice here.\nRun that period again to tell which.\n";
    aligned(&table, |_| false) + if evidence.elsewhere { elsewhere } else { "" }
}

pub(super) fn dossier(
    Dossier { discrepancy: it, compensations, timeline, seen, .. }: &Dossier,
) -> Result<String> {
    let facts = labelled([
        ("discrepancy", Some(it.id.to_string())),
        ("job", Some(format!("{} {}", it.job, it.period.as_deref().unwrap_or_default()))),
        ("key", Some(it.key.to_string())),
        ("kind", Some(it.kind.to_string())),
        (
            "status",
            Some(match (it.status, &it.awaits) {
                (status, Some(period)) => format!(
                    "{status} for a run of {period} that reads it whole and does not trip the breaker"
                ),
                (DiscrepancyStatus::Waiting, None) => format!("waiting until {:.0}", it.opens_at),
                (status, None) => status.to_string(),
            }),
        ),
        ("at stake", money(&it.stake)),
        ("assignee", it.assignee.clone()),
        ("seen", Some(seen.to_string())),
        (
            "compensation",
            compensations.last().map(|last| format!("{} {} ({})", last.id, last.status, last.rule)),
        ),
    ]);
    let events = timeline.iter().map(|event| {
        let (actor, note) = (event.actor.clone().unwrap_or_default(), event.note.clone().unwrap_or_default());
        vec![format!("{:.0}", event.at), event.what.to_string(), actor, note]
    });
    Ok([facts, evidence(&it.evidence.get()?), aligned(&events.collect::<Vec<_>>(), |_| false)]
        .join("\n")
        .trim_end()
        .into())
}

fn earlier(it: &EarlierRepair) -> String {
    let what = [Some(it.rule.clone()), money(&it.stake)].into_iter().flatten().collect::<Vec<_>>().join(", ");
    let key = if it.same_idempotency_key { ", under the same idempotency key" } else { "" };
    format!("{} of {} ({what}) is {} since {:.0}{key}", it.id, it.job, it.status, it.updated_at)
}

pub(super) fn compensation(it: &Compensation) -> Result<String> {
    let (action, details) = match it.action.get()? {
        Action::Sql { on, statement, args, .. } => {
            let args =
                args.iter().map(|(name, value)| format!("{name} = {}", value.as_deref().unwrap_or("NULL")));
            (
                format!("on the {on}: {}", statement.split_whitespace().collect::<Vec<_>>().join(" ")),
                Some(args.collect::<Vec<_>>().join(", ")),
            )
        }
        Action::Publish { topic, key, payload, .. } => {
            (format!("publish to {topic}, with the key {key}"), Some(payload.to_string()))
        }
        Action::Http { method, url, body } => (format!("{method} {url}"), body.map(|body| body.to_string())),
        Action::Manual { instructions } => (format!("by hand: {instructions}"), None),
        Action::WriteOff => ("write it off".into(), None),
        _ => ("call the service's function".into(), None),
    };
    Ok(labelled([
        ("compensation", Some(it.id.to_string())),
        ("status", Some(it.status.to_string())),
        ("discrepancy", Some(format!("{} ({} {})", it.discrepancy, it.job, it.key))),
        ("at stake", money(&it.stake)),
        ("rule", Some(it.rule.clone())),
        ("action", Some(action)),
        ("with", details),
        ("approvals", Some(format!("{} of {} {}", it.approvers.len(), it.needed, it.approvers.join(", ")))),
        ("proposed by", it.proposer.clone()),
        ("note", it.note.clone()),
        ("earlier repairs", it.earlier.iter().map(earlier).reduce(|all, next| format!("{all}; {next}"))),
        ("error", it.error.clone()),
    ])
    .trim_end()
    .into())
}
