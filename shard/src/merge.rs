//! One query on all shards at once, merged in order.

use std::{cmp::Reverse, collections::BinaryHeap, fmt};

use evenkeel_store::{Backend, Error, Holding, Result, Settling};
use futures_util::{
    Stream, TryStreamExt,
    future::{join_all, try_join_all},
};
use sqlx::{
    Arguments, AssertSqlSafe, Encode, Executor, FromRow, IntoArguments, Transaction, Type, error::BoxDynError,
};

use crate::{Read, Router};

type Binding<DB> = dyn Fn(&mut <DB as sqlx::Database>::Arguments) -> Result<(), BoxDynError> + Send + Sync;

/// A query for [`Router::merge`].
#[must_use]
pub struct Merge<DB: Backend> {
    sql: String,
    bindings: Vec<Box<Binding<DB>>>,
    offset: usize,
    limit: Option<usize>,
    read: Read,
}

impl<DB: Backend> Merge<DB> {
    /// A `SELECT` that ends with its `ORDER BY`, in the database's own placeholder style. Put no input in its text.
    pub fn new(sql: impl Into<String>) -> Self {
        Self { sql: sql.into(), bindings: Vec::new(), offset: 0, limit: None, read: Read::Primary }
    }

    /// Gives the next parameter.
    pub fn bind<T>(mut self, value: T) -> Self
    where
        T: for<'q> Encode<'q, DB> + Type<DB> + Clone + Send + Sync + 'static,
    {
        self.bindings.push(Box::new(move |arguments| arguments.add(value.clone())));
        self
    }

    /// Skips this many of the merged rows. Every shard may have to send as many, so page deep lists by a `WHERE`.
    pub fn offset(self, offset: usize) -> Self {
        Self { offset, ..self }
    }

    /// Returns this many rows at most. Memory holds no others.
    pub fn limit(self, limit: usize) -> Self {
        Self { limit: Some(limit), ..self }
    }

    /// Where it runs on each shard. The default is the primary.
    pub fn read(self, read: Read) -> Self {
        Self { read, ..self }
    }

    fn text(&self) -> String {
        let sql = self.sql.trim().trim_end_matches(';');
        // The line break ends a comment that the query may end in.
        let most = self.limit.map(|limit| limit.saturating_add(self.offset).min(i64::MAX as usize));
        most.map_or_else(|| sql.to_owned(), |most| format!("{sql}\nLIMIT {most}"))
    }

    fn arguments(&self) -> Result<DB::Arguments> {
        let mut arguments = DB::Arguments::default();
        self.bindings.iter().try_for_each(|bind| bind(&mut arguments)).map_err(sqlx::Error::Encode)?;
        Ok(arguments)
    }
}

impl<DB: Backend> Router<DB>
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
    DB::Arguments: IntoArguments<DB>,
{
    /// Runs a query on all shards at once, and merges their rows by `order`, which must agree with its `ORDER BY`.
    /// For a descending column, give [`Reverse`].
    ///
    /// No row is missed or doubled while buckets move. It fails if a shard is down, or if rows come in another order.
    pub async fn merge<T, K: Ord>(&self, query: Merge<DB>, order: impl Fn(&T) -> K) -> Result<Vec<T>>
    where
        T: for<'r> FromRow<'r, DB::Row> + Send + Unpin,
    {
        let (mut snapshots, mut streams) = (self.snapshots(query.read).await?, Vec::new());
        for (shard, tx) in self.shards().iter().zip(&mut snapshots) {
            let rows = sqlx::query_as_with::<DB, T, _>(AssertSqlSafe(query.text()), query.arguments()?);
            streams.push(rows.fetch(&mut **tx).map_err(|error| shard.blame(error.into())));
        }
        merged(streams, order, query.offset, query.limit.unwrap_or(usize::MAX)).await
    }

    /// One of each shard, which together have every bucket once.
    async fn snapshots(&self, read: Read) -> Result<Vec<Transaction<'static, DB>>> {
        let mut settling = Settling::default();
        loop {
            // In turn, or two queries could each hold the last connection that the other needs.
            let mut connections = Vec::new();
            for (shard, (_, pools)) in self.shards().iter().zip(self.pools()) {
                connections.push((shard, pools.acquire(read).await.map_err(|error| shard.blame(error))?));
            }
            let begun = join_all(connections.into_iter().map(|(shard, connection)| async move {
                let begun = async {
                    let mut tx = self.snapshot(connection).await?;
                    let holdings = Holding::read(&mut self.link(&mut tx), None).await?;
                    Ok((tx, holdings))
                };
                begun.await.map_err(|error| shard.blame(error))
            }));
            let (snapshots, holdings): (Vec<_>, Vec<_>) = begun.await.into_iter().collect::<Result<_>>()?;
            let holdings = holdings.concat();
            if Holding::are_whole(&holdings, &mut settling).await? {
                return Ok(snapshots);
            }
        }
    }
}

/// Equal rows come in the order of their streams, so that pages fit together.
async fn merged<T, K: Ord>(
    mut streams: Vec<impl Stream<Item = Result<T>> + Unpin>,
    order: impl Fn(&T) -> K,
    mut offset: usize,
    limit: usize,
) -> Result<Vec<T>> {
    let mut heads = try_join_all(streams.iter_mut().map(TryStreamExt::try_next)).await?;
    let keys =
        heads.iter().enumerate().filter_map(|(index, head)| Some(Reverse((order(head.as_ref()?), index))));
    let (mut queue, mut rows) = (keys.collect::<BinaryHeap<_>>(), Vec::new());
    while let Some(Reverse((key, index))) = queue.pop().filter(|_| rows.len() < limit) {
        let next = streams[index].try_next().await?;
        if let Some(next) = next.as_ref().map(&order) {
            if next < key {
                return Err(Error::Invalid(
                    "a shard's rows came in another order than that of the merge: make the ORDER BY agree with it, \
                     for text with a binary collation"
                        .into(),
                ));
            }
            queue.push(Reverse((next, index)));
        }
        let row = std::mem::replace(&mut heads[index], next);
        match offset.checked_sub(1) {
            Some(rest) => offset = rest,
            None => rows.extend(row),
        }
    }
    Ok(rows)
}

impl<DB: Backend> fmt::Debug for Merge<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Merge").field("sql", &self.text()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::stream;

    use super::*;

    #[tokio::test]
    async fn a_merged_page_is_that_page_of_all_rows_sorted() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut shards: Vec<Vec<(u8, usize)>> = (0..random.usize(1..6))
                .map(|shard| (0..random.usize(..20)).map(|_| (random.u8(..30), shard)).collect())
                .collect();
            shards.iter_mut().for_each(|rows| rows.sort_unstable());
            let (offset, limit) = (random.usize(..40), random.usize(..40));
            let mut all = shards.concat();
            all.sort_unstable();
            let streams =
                shards.into_iter().map(|rows| stream::iter(rows.into_iter().take(offset + limit).map(Ok)));
            let page = merged(streams.collect(), |row| row.0, offset, limit).await.unwrap();
            assert_eq!(page, all.into_iter().skip(offset).take(limit).collect::<Vec<_>>());
        }
    }
}
