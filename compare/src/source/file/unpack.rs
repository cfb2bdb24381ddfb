//! Opens gzip and ZIP, which are known by their first bytes, within a limit on what they unpack to.

use std::{
    cell::Cell,
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek},
    path::Path,
    sync::atomic::Ordering::Relaxed,
};

use flate2::bufread::MultiGzDecoder;
use zip::{ZipArchive, result::ZipError};

use super::{Reading, xlsx};
use crate::{
    Preset, Sink,
    error::{Error, Result, invalid, quoted},
    limits,
};

const BUFFER: usize = 128 << 10;

pub(super) fn open(path: &Path, reading: Reading<'_>, sink: &mut dyn Sink) -> Result<()> {
    let file = File::open(path).map_err(|error| reading.failed(error))?;
    let metadata = file.metadata().map_err(|error| reading.failed(error))?;
    let allowance = Allowance { packed: 0.into(), unpacked: 0.into(), reading };
    let counted = Watched(&file, |count| {
        reading.request.gauge.done.fetch_add(count, Relaxed);
        allowance.packed.update(|packed| packed + count);
        Ok(())
    });
    stream(reading, counted, metadata.is_file().then_some(&file), &allowance, 0, sink)
}

/// How much one file on disk may unpack to, through all its layers.
struct Allowance<'a> {
    /// The bytes read so far, so that a stream is refused as soon as it swells, or all of a ZIP archive's.
    packed: Cell<u64>,
    unpacked: Cell<u64>,
    reading: Reading<'a>,
}

impl Allowance<'_> {
    fn check(&self, more: u64) -> Result<()> {
        let by_ratio = self.packed.get().saturating_mul(limits::UNPACK_RATIO).max(limits::UNPACK_FLOOR);
        let most = self.reading.settings.max_unpacked.map_or(by_ratio, |bytes| bytes.0);
        if self.unpacked.get().saturating_add(more) > most {
            return Err(invalid!("it unpacks to more than the limit of {most} bytes")
                .set("max_unpacked", "higher if you trust it"));
        }
        self.reading.request.check()
    }

    fn limit<R: Read>(&self, unpacking: R) -> impl Read {
        Watched(unpacking, |count| {
            self.unpacked.update(|unpacked| unpacked + count);
            self.check(0).map_err(io::Error::other)
        })
    }
}

/// A reader that reports each count of bytes.
struct Watched<R, F>(R, F);

impl<R: Read, F: FnMut(u64) -> io::Result<()>> Read for Watched<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        (self.1)(count as u64).map(|()| count)
    }
}

/// Reads bytes of any kind. `file` is given if they are a file on disk, in which a ZIP reader can seek.
fn stream(
    reading: Reading<'_>,
    bytes: impl Read,
    file: Option<&File>,
    allowance: &Allowance<'_>,
    depth: usize,
    sink: &mut dyn Sink,
) -> Result<()> {
    let mut bytes = BufReader::with_capacity(BUFFER, bytes);
    match bytes.fill_buf().map_err(|error| reading.failed(error))? {
        [0x1f, 0x8b, ..] | [b'P', b'K', 3, 4, ..] if depth == limits::ARCHIVE_DEPTH => Err(invalid!(
            "{} is packed more than {} times over; unpack it first",
            reading.name,
            limits::ARCHIVE_DEPTH
        )),
        [0x1f, 0x8b, ..] => {
            let unpacked: &mut dyn Read = &mut allowance.limit(MultiGzDecoder::new(bytes));
            stream(reading, unpacked, None, allowance, depth + 1, sink)
        }
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => match file {
            Some(file) => {
                allowance.packed.set(file.metadata().map_err(|error| reading.failed(error))?.len());
                zip(reading, file, allowance, depth, sink)
            }
            None => {
                let copy =
                    tempfile::tempfile().and_then(|mut copy| io::copy(&mut bytes, &mut copy).map(|_| copy));
                zip(reading, &copy.map_err(|error| reading.failed(error))?, allowance, depth, sink)
            }
        },
        [0xd0, 0xcf, 0x11, 0xe0, ..] => Err(invalid!(
            "{} is an old or encrypted Excel file; save it as xlsx or CSV with no password",
            reading.name
        )),
        _ => reading.plain(&mut bytes, sink),
    }
}

fn zip(
    reading: Reading<'_>,
    mut file: &File,
    allowance: &Allowance<'_>,
    depth: usize,
    sink: &mut dyn Sink,
) -> Result<()> {
    let failed = |error| match error {
        ZipError::Io(error) => reading.failed(error),
        other => {
            invalid!("{} is a ZIP archive that is damaged, cut off or encrypted ({other})", reading.name)
        }
    };
    let mut archive = ZipArchive::new(file).map_err(failed)?;
    if archive.index_for_name("xl/workbook.xml").is_some() {
        // The workbook's reader has no limits of its own, so everything is measured before it starts.
        for at in 0..archive.len() {
            let entry = archive.by_index(at).map_err(failed)?;
            allowance.check(entry.size()).map_err(|error| error.at(reading.name))?;
            io::copy(&mut allowance.limit(entry), &mut io::sink()).map_err(|error| reading.failed(error))?;
        }
        file.rewind().map_err(|error| reading.failed(error))?;
        return xlsx::read(reading, file, sink);
    }

    let pattern = reading.settings.entry.as_deref().map(glob::Pattern::new).transpose();
    let pattern = pattern.map_err(|error| invalid!("`entry` is not a glob pattern: {error}"))?;
    let mut read_any = false;
    for at in 0..archive.len() {
        let entry = archive.by_index(at).map_err(failed)?;
        let inner = entry_name(reading, entry.name_raw());
        let base = inner.rsplit('/').next().unwrap_or_default();
        if entry.is_dir() || base.starts_with('.') || inner.starts_with("__MACOSX/") {
            continue;
        }
        let wanted = match &pattern {
            Some(pattern) => pattern.matches(&inner) || pattern.matches(base),
            // Alipay's second file only sums up the first.
            None => reading.settings.preset != Some(Preset::Alipay) || !base.contains("汇总"),
        };
        if wanted {
            let name = format!("{}/{}", reading.name, inner.replace(char::is_control, "?"));
            allowance.check(entry.size()).map_err(|error| error.at(&name))?;
            let packed = entry.compressed_size();
            let unpacked: &mut dyn Read = &mut allowance.limit(entry);
            stream(Reading { name: &name, ..reading }, unpacked, None, allowance, depth + 1, sink)?;
            reading.request.gauge.done.fetch_add(packed, Relaxed);
            read_any = true;
        }
    }
    if read_any { Ok(()) } else { Err(nothing_to_read(reading)) }
}

fn entry_name(reading: Reading<'_>, raw: &[u8]) -> String {
    match (str::from_utf8(raw), super::text::encoding(reading.settings)) {
        (Err(_), Ok(encoding)) => encoding.decode(raw).0.into_owned(),
        _ => String::from_utf8_lossy(raw).into_owned(),
    }
}

fn nothing_to_read(reading: Reading<'_>) -> Error {
    match &reading.settings.entry {
        Some(pattern) => invalid!("{} has no entry that matches {}", reading.name, quoted(pattern)),
        None => invalid!("{} holds no file to read", reading.name),
    }
}
