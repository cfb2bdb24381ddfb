//! Comparing a copy with its original, by the comparison that reconciles everything else.

use evenkeel_compare::{Comparison, Matching, Side, Type};
use evenkeel_store::{Bucket, Dialect, Error, Result};

use super::{catalog::Column, rows::printed, table::Layout};
use crate::Shard;

/// A comparison reads in each server's own time zone, and two shards may not have the same.
fn comparable(dialect: Dialect, column: &Column) -> String {
    let name = dialect.quote(&column.name);
    match dialect {
        Dialect::Postgres if column.ty.starts_with("timestamp") && column.ty.ends_with("with time zone") => {
            format!("({name} AT TIME ZONE 'UTC')::text")
        }
        Dialect::MySql if column.ty == "timestamp" => format!("CAST(UNIX_TIMESTAMP({name}) AS CHAR)"),
        _ => printed(dialect, column),
    }
}

/// Fails unless both shards have the same `count` rows of these buckets.
pub(super) async fn same(
    from: &Shard,
    to: &Shard,
    layout: &Layout,
    buckets: &[Bucket],
    count: u64,
) -> Result<()> {
    // As text, so that nothing is rounded or tolerated, and under names that cannot clash.
    let alias = |index: usize| format!("c{index}");
    let columns = || layout.columns.iter().enumerate();
    let values = columns().map(|(index, column)| {
        let value = comparable(layout.dialect, column);
        let as_bytes =
            layout.dialect == Dialect::Sqlite || (layout.dialect == Dialect::MySql && column.binary);
        format!("{} AS {}", if as_bytes { format!("hex({value})") } else { value }, alias(index))
    });
    let values = values.collect::<Vec<_>>().join(", ");
    let query = format!("SELECT {values} FROM {} WHERE {}", layout.quoted, layout.within(buckets));
    let key = columns().filter(|(_, column)| column.primary).map(|(index, _)| alias(index));
    let matching =
        columns().fold(Matching::on(key), |matching, (index, _)| matching.field(alias(index), Type::Text));
    let side = |shard: &Shard| Side::query(shard.node.url.clone(), &query);
    let comparison = Comparison::new(side(from)?, side(to)?, Matching { exact_text: true, ..matching });

    let mut differences = comparison.memory(64 << 20).run().await?;
    let mut differing = Vec::new();
    if let Some(batch) = differences.next().await? {
        let fields: Vec<_> =
            batch.pairs().take(1).flat_map(|pair| Vec::from_iter(pair.fields().map(String::from))).collect();
        differing.extend(
            columns().filter(|(index, _)| fields.contains(&alias(*index))).map(|(_, it)| it.name.as_str()),
        );
    }
    let counts = differences.summary().await?.counts;
    if counts.differences() == 0 && counts.matched == count {
        return Ok(());
    }
    let example =
        if differing.is_empty() { String::new() } else { format!(", such as in {}", differing.join(", ")) };
    Err(Error::Conflict(format!(
        "its copy is not the same: of {count} rows, {} are equal, {} are missing, {} are extra and {} differ{example}",
        counts.matched, counts.only_left, counts.only_right, counts.mismatch
    )))
}
