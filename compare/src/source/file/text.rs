//! A file's text, a piece at a time.

use std::io::BufRead;

use encoding_rs::{Decoder, DecoderResult, Encoding};

use super::Reading;
use crate::{
    Preset, Settings,
    error::{Result, invalid, quoted},
    limits,
};

/// The part of a file that has been decoded and not yet consumed.
pub(crate) struct Text<'a> {
    reading: Reading<'a>,
    bytes: &'a mut dyn BufRead,
    decoder: Decoder,
    pending: String,
    /// The line on which `pending` starts.
    line: u64,
    ended: bool,
}

pub(super) fn encoding(settings: &Settings) -> Result<&'static Encoding> {
    match (&settings.encoding, settings.preset) {
        (Some(label), _) => Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
            invalid!("{} is not an encoding such as utf-8, windows-1252 or gbk", quoted(label))
        }),
        (None, Some(Preset::Alipay)) => Ok(encoding_rs::GBK),
        (None, _) => Ok(encoding_rs::UTF_8),
    }
}

impl<'a> Text<'a> {
    /// A byte order mark overrides the encoding.
    pub(super) fn new(reading: Reading<'a>, bytes: &'a mut dyn BufRead) -> Result<Self> {
        let decoder = encoding(reading.settings)?.new_decoder();
        Ok(Self { reading, bytes, decoder, pending: String::new(), line: 1, ended: false })
    }

    pub(super) fn pending(&self) -> &str {
        &self.pending
    }

    pub(super) fn line(&self) -> u64 {
        self.line
    }

    /// Whether the pending text is all that is left.
    pub(super) fn ended(&self) -> bool {
        self.ended
    }

    /// Drops the first `length` bytes, after which the text is on `line`.
    pub(super) fn consume(&mut self, length: usize, line: u64) {
        self.pending.drain(..length);
        self.line = line;
    }

    /// Decodes more. What is pending is an unfinished record, so it is doubled: a long one is then scanned only
    /// a few times.
    pub(super) fn fill(&mut self) -> Result<()> {
        if self.pending.len() > limits::RECORD_BYTES {
            return Err(limits::record_too_long().on_line(self.reading.name, self.line));
        }
        self.reading.request.check()?;
        let goal = (2 * self.pending.len()).clamp(64 << 10, limits::RECORD_BYTES + 1);
        while self.pending.len() < goal && !self.ended {
            let bytes = self.bytes.fill_buf().map_err(|error| self.reading.failed(error))?;
            self.ended = bytes.is_empty();
            self.pending.reserve(bytes.len() + 16);
            let (result, read) =
                self.decoder.decode_to_string_without_replacement(bytes, &mut self.pending, self.ended);
            self.bytes.consume(read);
            if let DecoderResult::Malformed(..) = result {
                let last_line = self.pending.rsplit(['\n', '\r']).next().unwrap_or_default();
                let (character, encoding) = (last_line.chars().count() + 1, self.decoder.encoding().name());
                return Err(invalid!("the bytes at column {character} are not {encoding}")
                    .set("encoding", "to the file's, such as \"windows-1252\", \"gbk\" or \"utf-8\"")
                    .on_line(self.reading.name, self.line + line_ends(&self.pending)));
            }
        }
        Ok(())
    }

    /// Calls `each` with every line and its number, whichever way the lines end.
    pub(crate) fn lines(mut self, mut each: impl FnMut(u64, &str) -> Result<()>) -> Result<()> {
        while !self.ended {
            self.fill()?;
            let (mut rest, mut line) = (self.pending.as_str(), self.line);
            while let Some(end) = memchr::memchr2(b'\n', b'\r', rest.as_bytes()) {
                let ending = match rest.as_bytes()[end..] {
                    [b'\r'] if !self.ended => break,
                    [b'\r', b'\n', ..] => 2,
                    _ => 1,
                };
                each(line, &rest[..end])?;
                (rest, line) = (&rest[end + ending..], line + 1);
            }
            self.consume(self.pending.len() - rest.len(), line);
        }
        if self.pending.is_empty() { Ok(()) } else { each(self.line, &self.pending) }
    }
}

/// How many lines end in the text, by LF, CRLF or CR.
pub(super) fn line_ends(text: &str) -> u64 {
    let bytes = text.as_bytes();
    memchr::memchr2_iter(b'\n', b'\r', bytes).filter(|at| !bytes[*at..].starts_with(b"\r\n")).count() as u64
}
