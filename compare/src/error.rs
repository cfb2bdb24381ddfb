//! The one error type: what failed, where, and the setting that settles it.

use std::fmt;

use crate::Hand;

/// The result of reading or comparing.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a source could not be read whole, or two could not be compared. It holds no password or token.
///
/// Whatever it repeats of the input stands in quotation marks, which is how a mask finds it.
#[derive(Debug)]
pub struct Error(Box<Details>);

#[derive(Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    setting: Option<&'static str>,
    hand: Option<Hand>,
}

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The settings or the data are at fault. Trying again will not help.
    Invalid,
    /// A file is not there, or not yet.
    Missing,
    /// A server or the disk failed. A later run may succeed.
    Unavailable,
    /// Nobody waits for the result any more.
    Cancelled,
}

impl Error {
    /// An error for a [`Source`](crate::Source) to return.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, message: message.into(), setting: None, hand: None }))
    }

    /// Whether trying again can help.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The source's setting that the message asks for, if any.
    pub fn setting(&self) -> Option<&'static str> {
        self.0.setting
    }

    /// The side to which that setting belongs.
    pub fn hand(&self) -> Option<Hand> {
        self.0.hand
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub(crate) fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "the comparison was cancelled")
    }

    /// Adds the remedy: "; set `setting` {how}".
    #[cold]
    pub(crate) fn set(mut self, setting: &'static str, how: &str) -> Self {
        self.0.message = format!("{}; set `{setting}` {how}", self.0.message);
        self.0.setting = Some(setting);
        self
    }

    /// Puts the place of the fault in front.
    #[cold]
    pub(crate) fn at(mut self, place: impl fmt::Display) -> Self {
        self.0.message = format!("{place}: {}", self.0.message);
        self
    }

    /// A table's rows have the line 0, which is not shown.
    #[cold]
    pub(crate) fn on_line(self, file: &str, line: u64) -> Self {
        if line == 0 { self.at(file) } else { self.at(format_args!("{file}, line {line}")) }
    }

    #[cold]
    pub(crate) fn in_column(self, column: &str) -> Self {
        self.at(format_args!("column {}", quoted(column)))
    }

    pub(crate) fn on(mut self, hand: Hand) -> Self {
        self.0.hand.get_or_insert(hand);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}

/// Makes an [`ErrorKind::Invalid`] error from a format string.
macro_rules! invalid {
    ($($message:tt)*) => { $crate::Error::invalid(format!($($message)*)) };
}
pub(crate) use evenkeel_store::quoted;
pub(crate) use invalid;

/// Some names, quoted, for a message.
pub(crate) fn listed<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    let mut names = names.into_iter();
    let mut shown: Vec<_> = names.by_ref().take(40).map(|name| quoted(name.as_ref())).collect();
    if let more @ 1.. = names.count() {
        shown.push(format!("and {more} more"));
    }
    shown.join(", ")
}

impl From<Error> for evenkeel_store::Error {
    fn from(error: Error) -> Self {
        let message =
            error.hand().map_or_else(|| error.to_string(), |hand| format!("on the {hand}: {error}"));
        match error.kind() {
            ErrorKind::Invalid => Self::Invalid(message),
            ErrorKind::Missing => Self::Missing(message),
            ErrorKind::Unavailable | ErrorKind::Cancelled => Self::Unavailable(message),
        }
    }
}
