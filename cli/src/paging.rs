//! Printing a list page by page.

use anyhow::Result;
use serde::Serialize;

use crate::output::Format;

const PAGE: usize = 2000;
const TEXT_LIMIT: usize = 50;

#[derive(clap::Args)]
pub(crate) struct Paging {
    /// The most to print [default: 50 as text, all as JSON]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Continues a list, from the cursor that it ended with
    #[arg(long, value_name = "CURSOR")]
    before: Option<i64>,
}

impl Paging {
    /// Prints page after page. `list` takes a cursor and a size.
    pub(crate) async fn print<T: Serialize>(
        &self,
        format: Format,
        columns: &[&str],
        cursor: fn(&T) -> i64,
        list: impl AsyncFn(Option<i64>, usize) -> evenkeel_store::Result<Vec<T>>,
    ) -> Result<()> {
        let mut left = self.limit.unwrap_or(if format == Format::Text { TEXT_LIMIT } else { usize::MAX });
        let mut before = self.before;
        while left > 0 {
            let size = left.min(PAGE);
            let page = list(before, size).await?;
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
            eprintln!("For older ones, add --before {before}");
        }
        Ok(())
    }
}
