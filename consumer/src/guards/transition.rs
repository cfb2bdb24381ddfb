//! State transitions that only go forward.

use evenkeel_store::{Dialect, Error, InTransaction, Link, Result, Value, sql};

/// The states of a column, in order, so that a late or repeated event cannot move a row back.
///
/// ```no_run
/// # use evenkeel_consumer::{Transition, Transitions};
/// # async fn example(tx: &mut sqlx::PgConnection) -> evenkeel_consumer::Result<()> {
/// let orders = Transitions::new("orders", "id", "status").stage(["placed"]).stage(["paid", "cancelled"]);
/// if let Transition::Applied { .. } = orders.advance(tx, 7_i64, "paid").await? {
///     // Only the first payment gets here.
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Transitions {
    table: String,
    key_column: String,
    state_column: String,
    key_type: Option<String>,
    stages: Vec<Vec<String>>,
}

/// What came of a transition.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub enum Transition {
    /// The row moved forward.
    Applied {
        /// The state that it had.
        from: String,
    },
    /// It was in that state already.
    AlreadyThere,
    /// It is past that state, or in another of the same stage.
    Stale {
        /// The state that it keeps.
        current: String,
    },
}

impl Transitions {
    /// For a table, which may be `schema.table`, the unique column that finds a row, and its state column.
    pub fn new(table: &str, key_column: &str, state_column: &str) -> Self {
        let (table, key_column, state_column) = (table.into(), key_column.into(), state_column.into());
        Self { table, key_column, state_column, key_type: None, stages: Vec::new() }
    }

    /// Adds the next stage. Its states exclude each other.
    pub fn stage<S: Into<String>>(mut self, states: impl IntoIterator<Item = S>) -> Self {
        self.stages.push(states.into_iter().map(Into::into).collect());
        self
    }

    /// On PostgreSQL, the type that a key given as text is cast to, such as `uuid`.
    pub fn key_type(self, name: &str) -> Self {
        Self { key_type: Some(name.into()), ..self }
    }

    /// Moves a row to a state of a later stage. The row stays locked until the transaction ends.
    pub async fn advance<'k>(
        &self,
        tx: &mut impl InTransaction,
        key: impl Into<Value<'k>>,
        to: &str,
    ) -> Result<Transition> {
        let (key, target) = (key.into(), self.stage_of(to)?);
        let connection = tx.in_transaction()?;
        let dialect = connection.dialect();
        let mut link = Link::borrowed(connection, None);
        let path = |name: &str| name.split('.').map(|part| dialect.quote(part)).collect::<Vec<_>>().join(".");
        let (table, state) = (path(&self.table), dialect.quote(&self.state_column));
        let cast = self
            .key_type
            .as_ref()
            .filter(|_| dialect == Dialect::Postgres)
            .map(|name| format!("::{}", path(name)));
        let row = format!(
            "WHERE {} = {}{}",
            dialect.quote(&self.key_column),
            dialect.pick("$1", "?", "?"),
            cast.unwrap_or_default()
        );

        let (text, lock) = dialect.pick(("::text", "FOR NO KEY UPDATE"), ("", "FOR UPDATE"), ("", ""));
        let select =
            sql(format!("SELECT {state}{text} FROM {table} {row} {lock}")).verbatim().bind(key.clone());
        let current = match <[Option<String>; 1]>::try_from(select.column(&mut link).await?) {
            Ok([current]) => current.unwrap_or_else(|| "NULL".into()),
            Err(rows) => {
                let found = rows.len();
                return Err(Error::Missing(format!(
                    "{table} has {found} rows with that {}, not one",
                    self.key_column
                )));
            }
        };
        if current == to {
            return Ok(Transition::AlreadyThere);
        }
        if self.stage_of(&current)? >= target {
            return Ok(Transition::Stale { current });
        }
        let update = match dialect {
            // A literal takes the column's type, which may be an enum; a parameter would be text.
            Dialect::Postgres => {
                let literal = to.replace('\\', "\\\\").replace('\'', "''");
                sql(format!("UPDATE {table} SET {state} = E'{literal}' {row}"))
            }
            _ => sql(format!("UPDATE {table} SET {state} = ? {row}")).bind(to),
        };
        update.verbatim().bind(key).execute(&mut link).await?;
        Ok(Transition::Applied { from: current })
    }

    fn stage_of(&self, state: &str) -> Result<usize> {
        self.stages.iter().position(|stage| stage.iter().any(|known| known == state)).ok_or_else(|| {
            Error::Invalid(format!(
                "{state:?} is not a state of {}, which has {:?}",
                self.table,
                self.stages.concat()
            ))
        })
    }
}
