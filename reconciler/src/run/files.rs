//! Hashes of the files that a run reads. They tie stored rows to a bill, and show when it has been replaced.

use std::{
    fs::{File, Metadata},
    io::{self, BufRead, BufReader},
    path::Path,
};

use evenkeel_compare::{Hand, Side};
use evenkeel_store::{Error, Result};
use sha2::{Digest, Sha256};

use super::Stamp;

/// A side's files as they are now, not yet hashed. A pipe is left out, since it can be read only once.
pub(crate) fn list(hand: Hand, side: &Side) -> Result<Vec<Stamp>> {
    let mut stamps = Vec::new();
    for path in side.paths()? {
        let metadata = path.metadata().map_err(|error| unreadable(&path, &error))?;
        stamps.extend(stamp(hand, &path, &metadata));
    }
    Ok(stamps)
}

fn stamp(side: Hand, path: &Path, metadata: &Metadata) -> Option<Stamp> {
    let modified = metadata.modified().ok().and_then(|time| time.try_into().ok());
    let path = path.to_string_lossy().into();
    metadata.is_file().then(|| Stamp { side, path, size: metadata.len(), modified, sha256: String::new() })
}

/// The same file as it is now, not yet hashed, if it is still there.
pub(crate) fn look_again(earlier: &Stamp) -> Option<Stamp> {
    let path = Path::new(&earlier.path);
    stamp(earlier.side, path, &path.metadata().ok()?)
}

pub(super) async fn hashed(mut stamps: Vec<Stamp>) -> Result<Vec<Stamp>> {
    let work = move || {
        for stamp in &mut stamps {
            stamp.sha256 = hash(&stamp.path).map_err(|error| unreadable(stamp.path.as_ref(), &error))?;
        }
        Ok(stamps)
    };
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::Unavailable(error.to_string()))?
}

/// Whether these files say what those of an earlier run did.
pub(crate) async fn are_unchanged(now: Vec<Stamp>, then: &[Stamp]) -> Result<bool> {
    let then: Vec<_> = then.iter().filter(|stamp| now.iter().any(|it| it.side == stamp.side)).collect();
    let untouched = |it: &Stamp| {
        then.iter().any(|old| (&old.path, old.size, old.modified) == (&it.path, it.size, it.modified))
    };
    // A file that has been archived since changes nothing, so only those that are there count.
    let touched = now.iter().filter(|it| !untouched(it)).cloned().collect();
    Ok(hashed(touched).await?.iter().all(|it| then.iter().any(|old| old.sha256 == it.sha256)))
}

fn hash(path: &str) -> io::Result<String> {
    let (mut file, mut hasher) = (BufReader::with_capacity(256 << 10, File::open(path)?), Sha256::new());
    while let bytes @ [_, ..] = file.fill_buf()? {
        hasher.update(bytes);
        let count = bytes.len();
        file.consume(count);
    }
    Ok(hex::encode(hasher.finalize()))
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    Error::Unavailable(format!("cannot read {}: {error}", path.display()))
}
