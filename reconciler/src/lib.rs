//! Turns comparisons into a daily operation: runs on a schedule, discrepancies that persist from run to run, and
//! compensations that repair them once people have approved.
//!
//! ```no_run
//! # async fn example(pool: evenkeel_store::Database, url: evenkeel_store::DatabaseUrl) -> evenkeel_store::Result<()> {
//! use evenkeel_reconciler::{Feed, Hand, Job, Kind, Matching, Reconciler, Remedy, Rule, Type};
//!
//! let paid = "SELECT id, amount FROM payments WHERE paid_at >= $1::timestamptz AND paid_at < $2::timestamptz";
//! let correct = "UPDATE payments SET amount = $1::numeric WHERE id = $2::bigint";
//! let job = Job::new(
//!     Feed::query(url, paid, ["period.start", "period.end"]),
//!     Feed::file("bills/{date}.csv"),
//!     Matching::on(["id"]).field("amount", Type::Decimal),
//! )
//! .scheduled("30 10 * * *", "Asia/Shanghai")?
//! .rule(Rule::new("correct-amount", Kind::Mismatch, Remedy::sql(Hand::Left, correct, ["right.amount", "key.id"])));
//! let reconciler = Reconciler::new(pool).job("payments", job)?;
//!
//! if let Some(discrepancy) = reconciler.check("payments", ["1042"]).await? {
//!     println!("payment 1042 is {}", discrepancy.kind);
//! }
//! reconciler.serve(std::future::pending()).await
//! # }
//! ```
//!
//! A [`Job`] also deserialises from `[jobs.NAME]`. People read and decide through a [`Desk`], which needs no jobs.

mod book;
mod case;
mod compensation;
mod definition;
mod desk;
mod discrepancy;
mod evidence;
mod execute;
mod grace;
mod history;
mod idempotency;
mod job;
mod look;
mod masking;
mod proof;
mod reconciler;
mod rehearsal;
mod reread;
mod retention;
mod rule;
mod run;
mod service;
mod timetable;
mod worker;

pub use book::tally::Tally;
pub use compensation::{Action, Compensation, CompensationStatus};
pub use desk::{CompensationFilter, Desk, DiscrepancyFilter, Dossier, Ignored};
pub use discrepancy::{Discrepancy, DiscrepancyStatus, Event, Happened, Json, Key};
pub use evenkeel_compare::{Decimal, Hand, Kind, Matching, Type};
pub use evidence::{Evidence, Row, Stake};
pub use history::EarlierRepair;
pub use job::{BillDue, Breaker, Cutoff, Feed, Job, Period, Schedule, Unit};
pub use reconciler::{Outcome, Reconciler, Scope};
pub use rule::{Approvals, Call, Limit, Publication, Remedy, Repair, Rule, Tier};
pub use run::{Change, Changes, Report, Run, RunStatus, Stamp};
