//! Compares two systems exactly: tables, queries, statement files, HTTP APIs, or a [`Source`] of your own.
//!
//! A comparison reports every key on which the sides disagree, and no other. It reads each side once, in any
//! order, keeps money out of floats, and spills to disk past a memory budget. Input that cannot be read whole
//! is an error before the first difference is given. Nothing is stored.
//!
//! ```
//! use evenkeel_compare::{Comparison, Hand, Kind, Matching, Side, Type};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let (ours, theirs) = (folder.path().join("orders.csv"), folder.path().join("invoices.csv"));
//! # std::fs::write(&ours, "id,amount\n1,10.50\n2,7.00\n")?;
//! # std::fs::write(&theirs, "ID;Amount\n2;7,01\n1;10,5\n")?;
//! # let (ours, theirs) = (ours.to_string_lossy(), theirs.to_string_lossy());
//! // Or `Side::table(url, "orders")`, `Side::query(url, "SELECT …")`, `Side::new(settings, &variables)`.
//! let (orders, invoices) = (Side::file(ours)?, Side::file(theirs)?);
//! let matching = Matching::on(["id"]).field("amount", Type::Decimal);
//!
//! let mut differences = Comparison::new(orders, invoices, matching).run().await?;
//! while let Some(batch) = differences.next().await? {
//!     for difference in batch.iter() {
//!         assert_eq!(difference.kind(), Kind::Mismatch);
//!         let invoice = difference.row(Hand::Right).expect("a mismatch has both rows");
//!         println!("{:?} at {:?}", invoice.get("amount"), invoice.place());
//!     }
//! }
//!
//! let summary = differences.summary().await?;
//! assert_eq!((summary.counts.matched, summary.counts.differences()), (1, 1));
//! assert_eq!(summary.totals[0].gap().to_string(), "-0.01");
//! # Ok(()) }
//! ```
//!
//! [`Settings`] describes one side and [`Matching`] the key and the fields; both deserialise from
//! configuration. [`Comparison::only`] checks one key. The cargo features `postgres`, `mysql` and `sqlite`
//! each add their database; one is needed, and the default is `sqlite`.

mod comparison;
mod difference;
mod differences;
mod engine;
mod error;
mod layout;
mod limits;
mod notation;
mod preview;
mod progress;
mod settings;
mod source;
mod spreadsheet;
mod summary;
mod totals;
mod value;

pub use comparison::Comparison;
pub use difference::{Batch, Difference, Found, Hand, Kind, Pair};
pub use differences::Differences;
pub use engine::filter::Condition;
pub use error::{Error, ErrorKind, Result};
pub use layout::{Layout, Slot};
pub use preview::Seen;
pub use progress::Progress;
#[doc(hidden)]
pub use settings::scalar;
pub use settings::{
    Bytes, ClockChange, DateOrder, DecimalMark, Derivation, Field, Format, Matching, Origin, Paging, Preset,
    Scale, Secret, Settings, Tolerance, Variables, Zone,
};
pub use source::{Column, Part, Precision, Request, Row, Side, Sink, Source, Wanted};
pub use spreadsheet::write_csv;
pub use summary::{Counts, SideSummary, Summary};
pub use totals::Total;
pub use value::{Decimal, Type, Value};
