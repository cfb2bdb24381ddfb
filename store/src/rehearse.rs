//! Checking a user's statement without running it.

use sqlx::{AssertSqlSafe, Either, SqlSafeStr, Statement};

use crate::{
    Connection, Dialect, Error, Executor, Link, Result,
    session::{DEADLINE, guarded},
};

/// Has the database prepare a user's statement, and fails unless it takes exactly this many text values.
///
/// Left to the drivers, a value too few is a NULL on SQLite, and looks like a broken connection on MySQL.
pub async fn rehearse(on: &mut impl Executor, statement: &str, values: usize) -> Result<()> {
    let Link { connection, unfinished, .. } = on.link();
    let dialect = connection.dialect();
    let text = if dialect == Dialect::Sqlite { numbered(statement) } else { statement.into() };
    let prepare =
        async { Ok(each_driver!(connection, Connection(typed) => placeholders(typed, text, values).await)?) };
    let mut taken = guarded(unfinished, DEADLINE, prepare).await?;
    // PostgreSQL counts every value that it was told the type of.
    while dialect == Dialect::Postgres && taken > 0 && !statement.contains(&format!("${taken}")) {
        taken -= 1;
    }
    if taken != values {
        let noun = if taken == 1 { "value" } else { "values" };
        return Err(Error::Invalid(format!("the SQL takes {taken} {noun}, and is given {values}")));
    }
    Ok(())
}

async fn placeholders<'c, DB>(
    connection: impl sqlx::Executor<'c, Database = DB>,
    text: String,
    values: usize,
) -> sqlx::Result<usize>
where
    DB: sqlx::Database,
    str: sqlx::Type<DB>,
{
    let types = vec![<str as sqlx::Type<DB>>::type_info(); values];
    let prepared = connection.prepare_with(AssertSqlSafe(text).into_sql_str(), &types).await?;
    Ok(prepared.parameters().map_or(0, |known| Either::either(known, <[_]>::len, |count| count)))
}

/// Spells `$2` as `?2`. To SQLite the first is a name, which counts as one value, though sqlx binds the second to it.
fn numbered(statement: &str) -> String {
    let in_name = |character: char| character.is_alphanumeric() || character == '_';
    let spell = |(at, character)| match character {
        '$' if statement[at + 1..].starts_with(char::is_numeric) && !statement[..at].ends_with(in_name) => {
            '?'
        }
        other => other,
    };
    statement.char_indices().map(spell).collect()
}
