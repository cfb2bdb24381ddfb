//! `evenkeel diff` and `evenkeel preview`.

mod arguments;
mod diff;
mod preview;
mod progress;
mod report;
mod rows;

pub(crate) use diff::{DiffArgs, diff};
pub(crate) use preview::{PreviewArgs, preview};
pub(crate) use report::verdict;
