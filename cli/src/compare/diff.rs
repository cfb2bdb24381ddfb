//! `evenkeel diff`: compares two sources once, and stores nothing.

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Context, Result, bail, ensure};
use evenkeel_compare::{Bytes, Comparison, Difference, Differences, Hand, Matching};
use futures_util::{StreamExt, stream};
use toml::{Table, Value};

use super::{
    arguments::{self, SourceArgs, with_flag},
    progress::Bar,
    report::Report,
    rows,
};
use crate::{Global, output::Format, terminal};

#[derive(clap::Args)]
pub(crate) struct DiffArgs {
    /// A file or a glob pattern, a database URL with #table, or an API's URL
    #[arg(value_name = "LEFT", required_unless_present = "settings", requires = "right_source")]
    left_source: Option<String>,
    /// The same for the other side
    #[arg(value_name = "RIGHT")]
    right_source: Option<String>,
    /// The fields that identify a row
    #[arg(long, value_name = "A[,B]", value_delimiter = ',', required_unless_present = "settings")]
    key: Vec<String>,
    /// A field to compare, as text, integer, decimal, boolean, date, timestamp, json or uuid. By default, all
    /// shared columns
    #[arg(long, value_name = "NAME:TYPE")]
    field: Vec<String>,
    /// The largest gap in a field that counts as equal, such as amount=0.01 or booked=5s
    #[arg(long, value_name = "NAME=GAP")]
    tolerance: Vec<String>,
    /// Text fields to compare in any case
    #[arg(long, value_name = "A[,B]", value_delimiter = ',')]
    ignore_case: Vec<String>,
    /// Shared columns to leave out
    #[arg(long, value_name = "A[,B]", value_delimiter = ',')]
    ignore: Vec<String>,
    /// The field to add up [default: amount]
    #[arg(long, value_name = "NAME")]
    amount: Option<String>,
    /// The field to add it up by [default: currency]
    #[arg(long, value_name = "NAME")]
    currency: Option<String>,
    /// Counts padding in a file's text, and tells its empty cells from NULL
    #[arg(long)]
    exact_text: bool,
    /// Compares only the row with this key; repeat it for each field of the key
    #[arg(long, value_name = "VALUE", allow_hyphen_values = true)]
    only: Vec<String>,
    /// A setting for the left, such as columns.id='Order No', scale.amount=minor or where="status = 'paid'"
    #[arg(long, value_name = "SETTING=VALUE")]
    left: Vec<String>,
    /// A setting for the right
    #[arg(long, value_name = "SETTING=VALUE")]
    right: Vec<String>,
    #[command(flatten)]
    sources: SourceArgs,
    /// How many differences the summary shows
    #[arg(long, value_name = "N", default_value_t = 10)]
    show: usize,
    /// The memory that rows may fill before they go to disk [default: 256MB]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Bytes>,
    /// Where they go [default: the system's temporary folder]
    #[arg(long, value_name = "FOLDER")]
    spill_to: Option<PathBuf>,
}

pub(crate) async fn diff(args: DiffArgs, global: &Global) -> Result<ExitCode> {
    let comparison = args.comparison().await?;
    let bar = Bar::new();
    let mut differences =
        bar.while_reading(comparison.progress(), comparison.run()).await.map_err(with_flag)?;

    let mut report = Report::new(args.show);
    let listed = match global.format {
        Format::Text => {
            while let Some(batch) = differences.next().await? {
                batch.iter().for_each(|difference| report.consider(difference));
                bar.matching(differences.share());
            }
            Ok(())
        }
        Format::Json => {
            list(&mut differences, &bar, String::new(), |difference, out| {
                difference.write_json(out);
                out.push('\n');
            })
            .await?
        }
        Format::Csv => {
            let (header, width) = (rows::difference_header(&differences), differences.fields().count());
            list(&mut differences, &bar, header, move |difference, out| {
                rows::difference(difference, width, out)
            })
            .await?
        }
    };
    let summary = differences.summary().await?;
    drop(bar);

    for note in &summary.notes {
        eprintln!("note: {}", terminal::printable(note));
    }
    let text = if matches!(global.format, Format::Text) { report.render(&summary) } else { String::new() };
    rows::delivered(listed.and_then(|()| io::stdout().write_all(text.as_bytes())))?;
    Ok(ExitCode::from(u8::from(summary.counts.differences() > 0)))
}

/// Prints every difference. Spelling them out costs more than finding them, so it is spread over threads.
async fn list(
    differences: &mut Differences,
    bar: &Bar,
    header: String,
    write: impl Fn(Difference<'_>, &mut String) + Copy + Send + 'static,
) -> Result<io::Result<()>> {
    let batches = stream::unfold(differences, async |differences| {
        bar.matching(differences.share());
        Some((differences.next().await.transpose()?, differences))
    });
    let texts = batches.map(|batch| {
        tokio::task::spawn_blocking(move || {
            let batch = batch?;
            let mut text = String::with_capacity(512 * batch.pairs().len());
            batch.iter().for_each(|difference| write(difference, &mut text));
            anyhow::Ok(text)
        })
    });
    let mut texts = std::pin::pin!(stream::iter([Ok(Ok(header))]).chain(texts.buffered(4)));
    while let Some(text) = texts.next().await {
        if let Err(error) = bar.print(&text??) {
            return Ok(Err(error));
        }
    }
    Ok(Ok(()))
}

impl DiffArgs {
    async fn comparison(&self) -> Result<Comparison> {
        let mut file = self.sources.file()?;
        let mut side = |hand: Hand, source: &Option<String>, own| {
            let table = match file.remove(hand.name()) {
                Some(Value::Table(table)) => table,
                Some(_) => bail!("`{hand}` must be a table"),
                None => Table::new(),
            };
            self.sources.side(table, source.as_deref(), own)
        };
        let left = side(Hand::Left, &self.left_source, &self.left).context("on the left")?;
        let right = side(Hand::Right, &self.right_source, &self.right).context("on the right")?;

        left.fetch().await?;
        right.fetch().await?;
        let mut comparison = Comparison::new(left, right, self.matching(file)?);
        if let Some(Bytes(bytes)) = self.memory {
            comparison = comparison.memory(bytes.try_into()?);
        }
        if let Some(folder) = &self.spill_to {
            ensure!(
                folder.is_dir(),
                "--spill-to needs a folder that exists, and {} is not one",
                folder.display()
            );
            comparison = comparison.spill_to(folder);
        }
        Ok(if self.only.is_empty() { comparison } else { comparison.only(&self.only) })
    }

    fn matching(&self, file: Table) -> Result<Matching> {
        let mut matching: Matching = arguments::parse(file)?;
        if !self.key.is_empty() {
            matching.key = self.key.iter().map(|name| name.trim().to_owned()).collect();
        }
        for field in &self.field {
            let (name, ty) =
                field.rsplit_once(':').map_or((field.as_str(), None), |(name, ty)| (name, Some(ty)));
            field_named(&mut matching, name).ty = ty.map(str::parse).transpose()?;
        }
        // Tuning a field does not choose it: without --field, all shared columns are still compared.
        matching.all_shared |= matching.fields.is_empty();
        for tolerance in &self.tolerance {
            let (name, gap) = tolerance.rsplit_once('=').context("--tolerance takes NAME=GAP")?;
            field_named(&mut matching, name).tolerance = Some(gap.parse()?);
        }
        for name in &self.ignore_case {
            field_named(&mut matching, name).ignore_case = true;
        }
        matching.ignore.extend(self.ignore.iter().cloned());
        matching.amount = self.amount.clone().or(matching.amount);
        matching.currency = self.currency.clone().or(matching.currency);
        matching.exact_text |= self.exact_text;
        Ok(matching)
    }
}

/// Flags may spell one field in different letter case.
fn field_named<'a>(matching: &'a mut Matching, name: &str) -> &'a mut evenkeel_compare::Field {
    let known = matching.fields.keys().find(|known| known.to_lowercase() == name.to_lowercase());
    matching.fields.entry(known.map_or(name, String::as_str).to_owned()).or_default()
}
