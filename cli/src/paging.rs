//! Printing a list page by page.

use std::{error::Error, fmt::Display, str::FromStr};

use anyhow::Result;
use serde::Serialize;

use crate::{output::Format, terminal::printable};

/// The most that every list gives at once.
const PAGE: usize = evenkeel_coordinator::Transactions::PAGE;
const TEXT_LIMIT: usize = 50;

#[derive(clap::Args)]
pub(crate) struct Paging<C: Cursor = i64> {
    /// The most to print [default: 50 as text, all as JSON]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Continues a list, from the cursor that it ended with
    #[arg(long, value_name = "CURSOR")]
    before: Option<C>,
}

/// A place in a list.
pub(crate) trait Cursor:
    FromStr<Err: Error + Send + Sync> + Display + Clone + PartialEq + Send + Sync + 'static
{
}

impl Cursor for i64 {}
impl Cursor for String {}

impl<C: Cursor> Paging<C> {
    /// Prints page after page. `list` takes a cursor and a size.
    pub(crate) async fn print<T: Serialize>(
        &self,
        format: Format,
        columns: &[&str],
        cursor: fn(&T) -> C,
        list: impl AsyncFn(Option<C>, usize) -> evenkeel_store::Result<Vec<T>>,
    ) -> Result<()> {
        let mut left = self.limit.unwrap_or(if format == Format::Text { TEXT_LIMIT } else { usize::MAX });
        let mut before = self.before.clone();
        while left > 0 {
            let size = left.min(PAGE);
            let page = list(before.clone(), size).await?;
            format.print_list(&page, columns)?;
            if page.len() < size {
                if page.is_empty() && before == self.before && format == Format::Text {
                    eprintln!("Nothing matches.");
                }
                return Ok(());
            }
            (before, left) = (page.last().map(cursor), left - size);
        }
        if let Some(before) = before {
            eprintln!("For older ones, add --before {}", printable(&before.to_string()));
        }
        Ok(())
    }
}
