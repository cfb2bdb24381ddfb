//! Streams an XML document as the paths and texts of its elements.

use std::io::{self, BufRead, Read};

use quick_xml::{Reader, encoding::DecodingReader, escape::resolve_xml_entity, events::Event};

use crate::{
    error::{Error, Result, invalid, quoted},
    limits,
    source::file::Reading,
};

/// An element that has just ended.
pub(super) struct Element<'a> {
    /// Its name and its ancestors', without namespaces: `/Document/BkToCstmrStmt`.
    pub path: &'a str,
    pub text: &'a str,
    /// Its attribute of the name that was asked for.
    pub attribute: &'a str,
    /// The line on which it began.
    pub line: u64,
}

/// Calls `each` for every element. Entities that a document defines itself are refused, never expanded.
pub(super) fn walk(
    reading: Reading<'_>,
    bytes: &mut dyn BufRead,
    attribute_name: &str,
    mut each: impl FnMut(Element<'_>) -> Result<()>,
) -> Result<()> {
    let mut reader =
        Reader::from_reader(Measured { text: DecodingReader::new(bytes), line: 1, since_element: 0 });
    reader.config_mut().expand_empty_elements = true;
    let (mut buffer, mut path, mut text, mut attribute) =
        (Vec::new(), String::new(), String::new(), String::new());
    // For each open element, the length of its parent's path and its own line.
    let mut open = Vec::new();
    loop {
        buffer.clear();
        let event = reader.read_event_into(&mut buffer);
        let line = reader.get_ref().line;
        let fault = |error: Error| error.on_line(reading.name, line);
        match event
            .map_err(|error| fault(invalid!("the XML is malformed or cut off: {:?}", error.to_string())))?
        {
            Event::Decl(declaration) => {
                // A byte order mark has already settled UTF-16, whatever the declaration says.
                let decoder = &mut reader.get_mut().text;
                let declared = declaration.encoder().filter(|declared| declared.is_ascii_compatible());
                if let Some(encoding) = declared.filter(|_| decoder.encoding() == encoding_rs::UTF_8) {
                    decoder.set_encoding(encoding);
                }
            }
            Event::Start(_) if open.len() == limits::NESTING => {
                return Err(fault(invalid!(
                    "the XML is nested past the limit of {} levels",
                    limits::NESTING
                )));
            }
            Event::Start(start) => {
                open.push((path.len(), line));
                path.extend(["/", start.local_name().as_ref()]);
                attribute.clear();
                attribute
                    .extend(start.try_get_attribute(attribute_name).ok().flatten().map(|found| found.value));
                text.clear();
                reader.get_mut().since_element = 0;
            }
            Event::Text(piece) => text.push_str(&piece.xml10_content()),
            Event::CData(piece) => text.push_str(&piece.xml10_content()),
            Event::GeneralRef(entity) => match (entity.resolve_char_ref(), resolve_xml_entity(&entity)) {
                (Ok(Some(character)), _) => text.push(character),
                (_, Some(replacement)) => text.push_str(replacement),
                _ => return Err(fault(invalid!("the entity {} is not one of XML's own", quoted(&entity)))),
            },
            Event::End(_) => {
                let (parent, line) = open.pop().unwrap_or_default();
                each(Element { path: &path, text: text.trim(), attribute: &attribute, line })?;
                path.truncate(parent);
                text.clear();
            }
            Event::Eof if open.is_empty() => return Ok(()),
            Event::Eof => return Err(fault(super::cut_off("closing its elements"))),
            _ => {}
        }
    }
}

/// Counts lines, and stops a text that has no end before it fills the memory.
struct Measured<R> {
    text: DecodingReader<R>,
    line: u64,
    since_element: usize,
}

impl<R: BufRead> BufRead for Measured<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.since_element > limits::RECORD_BYTES {
            return Err(io::Error::other(limits::record_too_long()));
        }
        self.text.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        if let (1.., Ok(buffered)) = (count, self.text.fill_buf()) {
            self.line += memchr::memchr_iter(b'\n', &buffered[..count]).count() as u64;
        }
        self.since_element += count;
        self.text.consume(count);
    }
}

impl<R: BufRead> Read for Measured<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}
