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
    let prepare =
        async { Ok(each_driver!(connection, Connection(typed) => prepare(typed, statement, values).await)?) };
    let counted = guarded(unfinished, DEADLINE, prepare).await?;
    let taken = match dialect {
        // It counts every value that it was told the type of.
        Dialect::Postgres => {
            (1..=counted).rfind(|number| statement.contains(&format!("${number}"))).unwrap_or(0)
        }
        Dialect::MySql => counted,
        Dialect::Sqlite => taken_on_sqlite(statement),
    };
    if taken != values {
        let noun = if taken == 1 { "value" } else { "values" };
        return Err(Error::Invalid(format!("the SQL takes {taken} {noun}, and is given {values}")));
    }
    Ok(())
}

/// Gives the driver's count of its placeholders.
async fn prepare<'c, DB>(
    connection: impl sqlx::Executor<'c, Database = DB>,
    statement: &str,
    values: usize,
) -> sqlx::Result<usize>
where
    DB: sqlx::Database,
    str: sqlx::Type<DB>,
{
    let types = vec![<str as sqlx::Type<DB>>::type_info(); values];
    let prepared = connection.prepare_with(AssertSqlSafe(statement).into_sql_str(), &types).await?;
    Ok(prepared.parameters().map_or(0, |known| Either::either(known, <[_]>::len, |count| count)))
}

/// sqlx's own count differs from what it binds: it takes `$2` for one value, and adds up several statements.
fn taken_on_sqlite(mut rest: &str) -> usize {
    const SKIPPED: [(&str, &str); 6] =
        [("'", "'"), ("\"", "\""), ("`", "`"), ("[", "]"), ("--", "\n"), ("/*", "*/")];
    let (mut highest, mut unnumbered) = (0, 0);
    while let Some(at) = rest.find(['\'', '"', '`', '[', '-', '/', '?', '$']) {
        let (before, token) = rest.split_at(at);
        if let Some((inside, end)) =
            SKIPPED.iter().find_map(|(start, end)| Some((token.strip_prefix(start)?, end)))
        {
            rest = inside.split_once(end).map_or("", |(_, after)| after);
            continue;
        }
        rest = &token[1..];
        match (&token[..1], rest[..rest.bytes().take_while(u8::is_ascii_digit).count()].parse()) {
            ("$", _) if before.ends_with(|last: char| last.is_alphanumeric() || last == '_') => {}
            ("?" | "$", Ok(number)) => highest = highest.max(number),
            ("?", Err(_)) => unnumbered += 1,
            _ => {}
        }
    }
    highest.max(unnumbered)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sqlite_takes_a_value_for_each_placeholder_that_is_not_text() {
        for (statement, values) in [
            ("SELECT ?, -?/2", 2),
            ("SELECT $3, ?1", 3),
            ("UPDATE a SET n = $1 WHERE id = $2; INSERT INTO b VALUES ($1, $2)", 2),
            ("DELETE FROM a WHERE id = ?; DELETE FROM b WHERE id = ?", 2),
            ("SELECT 'it''s $4?', \"fee $5\", [a?], `b?`, c$6, ? /* ? */ -- why?", 1),
        ] {
            assert_eq!(taken_on_sqlite(statement), values, "{statement}");
        }
    }
}
