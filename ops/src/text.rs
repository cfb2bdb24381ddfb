//! Free text on its way into a table.

use evenkeel_store::{Error, Result};

const MAX_CHARACTERS: usize = 2000;

/// What a person wrote as a reason or a comment, trimmed. It is refused if it is empty or too long.
pub fn remark<'a>(what: &str, text: &'a str) -> Result<&'a str> {
    match text.trim() {
        "" => Err(Error::Invalid(format!("the {what} is empty"))),
        text if text.chars().count() > MAX_CHARACTERS => {
            Err(Error::Invalid(format!("the {what} is longer than {MAX_CHARACTERS} characters")))
        }
        text if text.contains('\0') => Err(Error::Invalid(format!("the {what} has a NUL character"))),
        text => Ok(text),
    }
}

/// A program's message, cut short and without the NUL that PostgreSQL refuses.
pub fn clipped(text: impl ToString) -> String {
    format!("{:.MAX_CHARACTERS$}", text.to_string().replace('\0', "\u{fffd}"))
}
