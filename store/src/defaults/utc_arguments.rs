//! The times that evenkeel gives to a user's statement on MySQL, which are text in UTC.
//!
//! A `DATETIME` column takes such text as it is. A `TIMESTAMP` column reads it in the session's zone, so for that it
//! must be converted. No spelling suits both, and the server does not tell which column a placeholder meets, so we look
//! for the usual forms in the statement. If that leaves a doubt, the statement runs in UTC, where both kinds agree.

use std::collections::HashMap;

use crate::{Dialect, Executor, Result, Value, sql};

/// The assignment that undoes a change to UTC.
pub(crate) const RESTORE_ZONE: &str = "time_zone = COALESCE(@zone_before_utc, @@time_zone)";
const CHANGE_TO_UTC: &str = "SET @zone_before_utc = @@time_zone, time_zone = '+00:00'";

/// Makes the times in UTC among a statement's arguments mean the same in this session's zone. Each comes with the
/// index of its placeholder. On MySQL it may put the session in UTC, until the next [`UserTransaction`] begins.
///
/// [`UserTransaction`]: crate::UserTransaction
pub async fn localize_arguments(
    on: &mut impl Executor,
    statement: &str,
    times: Vec<(usize, &mut String)>,
) -> Result<()> {
    if on.dialect() != Dialect::MySql {
        return Ok(());
    }
    let mut shifted = Vec::new();
    for (index, time) in times {
        let local = in_session_zone(on, time).await?;
        if !matches!(local, Local::Same) {
            shifted.push((index, time, local));
        }
    }
    if shifted.is_empty() {
        return Ok(());
    }
    let tokens = tokens(statement);
    let columns = time_columns(on, &tokens).await?;
    let mut conversions = Vec::new();
    for (index, time, local) in shifted {
        match (meets_timestamp(&tokens, index, &columns), local) {
            (Some(false), _) => {}
            (Some(true), Local::Other(local)) => conversions.push((time, local)),
            _ => return sql(CHANGE_TO_UTC).script(on).await,
        }
    }
    for (time, local) in conversions {
        *time = local;
    }
    Ok(())
}

/// A time in the session's zone.
enum Local {
    Same,
    Other(String),
    /// It is so near a clock change that its local spelling may name two moments.
    Ambiguous,
}

async fn in_session_zone(on: &mut impl Executor, utc: &str) -> Result<Local> {
    let row = sql("SELECT CAST(CONVERT_TZ(utc, '+00:00', @@time_zone) AS CHAR),
                          CONVERT_TZ(utc, '+00:00', @@time_zone) = utc,
                          TIMESTAMPDIFF(MINUTE, CONVERT_TZ(utc - INTERVAL 1 HOUR, '+00:00', @@time_zone),
                                                CONVERT_TZ(utc + INTERVAL 1 HOUR, '+00:00', @@time_zone)) = 120
                   FROM (SELECT CAST($1 AS DATETIME(6)) AS utc) AS given");
    let row = row.bind(utc).row(on).await?;
    Ok(match (row.get(0)?, row.get(1)?, row.get(2)?) {
        // What is no time, or lies beyond the range of `TIMESTAMP`, has no other spelling either.
        (None, ..) | (_, Some(true), Some(true) | None) => Local::Same,
        (Some(local), _, Some(true)) => Local::Other(local),
        _ => Local::Ambiguous,
    })
}

/// For each name of a time column in the tables that the statement names, whether it is a `TIMESTAMP`, or `None` if the
/// tables differ in that.
async fn time_columns(on: &mut impl Executor, tokens: &[Token]) -> Result<HashMap<String, Option<bool>>> {
    let names = || Value::list(tokens.iter().filter_map(Token::name).chain([""]));
    let rows = sql("SELECT LOWER(column_name), data_type = 'timestamp' FROM information_schema.columns
                    WHERE table_name = ANY($1) AND (table_schema = DATABASE() OR table_schema = ANY($1))
                      AND data_type IN ('timestamp', 'datetime', 'date')");
    let mut columns = HashMap::new();
    for row in rows.bind(names()).rows(on).await? {
        let is_timestamp = Some(row.get(1)?);
        let known = columns.entry(row.get(0)?).or_insert(is_timestamp);
        if *known != is_timestamp {
            *known = None;
        }
    }
    Ok(columns)
}

fn meets_timestamp(tokens: &[Token], index: usize, columns: &HashMap<String, Option<bool>>) -> Option<bool> {
    let (at, _) = tokens.iter().enumerate().filter(|(_, token)| **token == Token::Mark('?')).nth(index)?;
    let (before, after) = (&tokens[..at], &tokens[at + 1..]);
    // The statement says itself which zone the time is in.
    if matches!(before, [.., function, Token::Mark('(')] if function.is("CONVERT_TZ")) {
        return Some(false);
    }
    let column = compared_column(before).or_else(|| inserted_column(before, after))?;
    *columns.get(&column.to_lowercase())?
}

/// The column in `column >= ?`, `column = ?` or `column BETWEEN ? AND ?`.
fn compared_column(before: &[Token]) -> Option<&str> {
    match before {
        [.., column, between] if between.is("BETWEEN") => column.name(),
        [.., column, between, _, and] if between.is("BETWEEN") && and.is("AND") => column.name(),
        [.., last] if last.compares() => before.iter().rfind(|token| !token.compares())?.name(),
        _ => None,
    }
}

/// The column in `(…, column, …) VALUES (…, ?, …)`.
fn inserted_column<'t>(before: &'t [Token], after: &[Token]) -> Option<&'t str> {
    if !matches!((before.last()?, after.first()?), (Token::Mark('(' | ','), Token::Mark(')' | ','))) {
        return None;
    }
    let mut depth = 0;
    let mut position = 0;
    let opening = before.iter().rposition(|token| {
        match token {
            Token::Mark(')') => depth += 1,
            Token::Mark('(') => depth -= 1,
            Token::Mark(',') if depth == 0 => position += 1,
            _ => {}
        }
        depth < 0
    })?;
    let [head @ .., Token::Mark(')'), values] = &before[..opening] else { return None };
    let list = head.rsplit(|token| *token == Token::Mark('(')).next().filter(|_| values.is("VALUES"))?;
    list.split(|token| *token == Token::Mark(',')).nth(position)?.last()?.name()
}

#[derive(Debug, PartialEq)]
enum Token {
    /// A keyword, a number or a name, without its quotes.
    Word(String),
    Text,
    Mark(char),
}

impl Token {
    fn name(&self) -> Option<&str> {
        if let Self::Word(word) = self { Some(word) } else { None }
    }

    fn is(&self, keyword: &str) -> bool {
        self.name().is_some_and(|word| word.eq_ignore_ascii_case(keyword))
    }

    fn compares(&self) -> bool {
        matches!(self, Self::Mark('<' | '>' | '=' | '!'))
    }
}

fn tokens(mut rest: &str) -> Vec<Token> {
    let in_word = |it: char| it.is_alphanumeric() || it == '_' || it == '$';
    let mut tokens = Vec::new();
    while let Some(first) = rest.chars().next() {
        let tail = &rest[first.len_utf8()..];
        let until = |end: &str| tail.split_once(end).unwrap_or((tail, ""));
        rest = match first {
            '#' => until("\n").1,
            '-' if tail.strip_prefix('-').is_some_and(|it| it.starts_with(char::is_whitespace)) => {
                until("\n").1
            }
            '/' if tail.starts_with('*') => until("*/").1,
            '`' => {
                tokens.push(Token::Word(until("`").0.into()));
                until("`").1
            }
            '\'' | '"' => {
                tokens.push(Token::Text);
                let mut escaped = false;
                let closes = |it: char| {
                    let closes = it == first && !escaped;
                    escaped = it == '\\' && !escaped;
                    closes
                };
                tail.split_once(closes).map_or("", |(_, after)| after)
            }
            _ if in_word(first) => {
                let (word, after) = rest.split_at(rest.find(|it| !in_word(it)).unwrap_or(rest.len()));
                tokens.push(Token::Word(word.into()));
                after
            }
            _ if first.is_whitespace() => tail,
            _ => {
                tokens.push(Token::Mark(first));
                tail
            }
        };
    }
    tokens
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_placeholder_is_matched_to_its_column_or_to_none() {
        let columns = HashMap::from([("stamp".into(), Some(true)), ("plain".into(), Some(false))]);
        let (stamp, plain) = (Some(true), Some(false));
        for (statement, expected) in [
            ("WHERE t.`Stamp` >= ? AND plain<? -- or stamp = ?\n", &[stamp, plain][..]),
            ("WHERE note = 'it\\'s ?' /* ? */ AND stamp BETWEEN ? AND ? # ?", &[stamp, stamp]),
            ("INSERT INTO t (a, plain, stamp) VALUES (CONCAT(?, ','), ?, ?)", &[None, plain, stamp]),
            ("UPDATE t SET plain = NOW(), stamp = ? WHERE other = ?", &[stamp, None]),
            ("WHERE DATE(stamp) = ? OR ? < stamp OR stamp = COALESCE(?, plain)", &[None, None, None]),
            ("CALL book(?, CONVERT_TZ(?, '+00:00', @@time_zone))", &[None, plain]),
            ("INSERT INTO t VALUES (?)", &[None]),
        ] {
            let tokens = tokens(statement);
            let count = tokens.iter().filter(|token| **token == Token::Mark('?')).count();
            let found: Vec<_> = (0..count).map(|index| meets_timestamp(&tokens, index, &columns)).collect();
            assert_eq!(found, expected, "{statement}");
        }
    }
}
