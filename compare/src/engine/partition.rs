//! Records sorted into partitions by their key's hash, in memory up to a budget and on disk past it.

use std::{
    fs::File,
    hash::{BuildHasher, Hasher},
    io::{self, Read, Seek, SeekFrom, Write},
    path::PathBuf,
};

use foldhash::quality::FixedState;
use parking_lot::Mutex;

use super::record::{self, Cursor, Record};
use crate::error::{Error, Result};

const LATEST: usize = 512;
const BLOCK: usize = 32 << 10;

/// The memory that a comparison may fill with rows, and the folder for the rest.
#[derive(Clone, Debug)]
pub(crate) struct Space {
    pub memory: usize,
    pub folder: PathBuf,
}

/// One side's records. Two of these with the same count and seed put a key in the same partition.
pub(crate) struct Partitions {
    hasher: FixedState,
    /// Each partition's latest records. These are small enough to stay in the processor's cache, which writing
    /// straight to hundreds of blocks would miss for every row.
    latest: Vec<u8>,
    latest_lengths: Vec<usize>,
    latest_size: usize,
    /// Each partition's block that is being filled.
    open: Vec<Vec<u8>>,
    full: Vec<Vec<Block>>,
    block_size: usize,
    /// How many more bytes of full blocks may stay in memory.
    room: usize,
    folder: PathBuf,
    /// It has no name, so nobody else can open it and it is gone however the process ends.
    file: Mutex<Option<File>>,
    spilled: u64,
}

enum Block {
    Memory(Vec<u8>),
    Disk { start: u64, length: usize },
}

impl Partitions {
    /// `count` is a power of two.
    pub(crate) fn new(count: usize, seed: u64, space: &Space) -> Self {
        let block_size = (space.memory / count / 4).clamp(128, BLOCK);
        let latest_size = block_size.min(LATEST);
        Self {
            hasher: FixedState::with_seed(seed),
            latest: vec![0; count * latest_size],
            latest_lengths: vec![0; count],
            latest_size,
            open: vec![Vec::new(); count],
            full: (0..count).map(|_| Vec::new()).collect(),
            block_size,
            room: space.memory.saturating_sub(count * block_size),
            folder: space.folder.clone(),
            file: Mutex::new(None),
            spilled: 0,
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.open.len()
    }

    pub(crate) fn spilled(&self) -> u64 {
        self.spilled
    }

    /// The bytes in a partition.
    pub(crate) fn size(&self, partition: usize) -> u64 {
        let sizes = self.full[partition].iter().map(|block| match block {
            Block::Memory(bytes) => bytes.len() as u64,
            Block::Disk { length, .. } => *length as u64,
        });
        sizes.sum::<u64>() + (self.open[partition].len() + self.latest_lengths[partition]) as u64
    }

    /// Adds a record of these values, of which the first `key_length` bytes are the key.
    #[inline(always)]
    pub(crate) fn add(&mut self, body: &[u8], key_length: usize, place: u64) -> Result<()> {
        let length = body.len() + record::OVERHEAD;
        let mut hasher = self.hasher.build_hasher();
        hasher.write(&body[..key_length]);
        let partition = hasher.finish() as usize & (self.open.len() - 1);
        if self.latest_lengths[partition] + length > self.latest_size {
            self.settle(partition, length)?;
        }
        if length > self.latest_size {
            return self.add_long(partition, body, key_length, place);
        }
        let bytes = &mut self.latest[partition * self.latest_size..][..self.latest_size];
        let mut cursor = Cursor { bytes, at: self.latest_lengths[partition] };
        cursor.record(body, key_length, place);
        self.latest_lengths[partition] = cursor.at;
        Ok(())
    }

    /// Calls `visit` with each record of a partition, in the order they came. `buffer` is for those on disk.
    #[inline(always)]
    pub(crate) fn visit(
        &self,
        partition: usize,
        buffer: &mut Vec<u8>,
        mut visit: impl FnMut(Record<'_>) -> Result<()>,
    ) -> Result<()> {
        let (mut full, mut newer) =
            (self.full[partition].iter(), [&self.open[partition], self.latest(partition)].into_iter());
        loop {
            let bytes = match full.next() {
                Some(Block::Memory(bytes)) => bytes,
                Some(Block::Disk { start, length }) => {
                    buffer.resize(*length, 0);
                    self.read(*start, buffer).map_err(|error| self.disk_error(&error))?;
                    &*buffer
                }
                None => match newer.next() {
                    Some(bytes) => bytes,
                    None => return Ok(()),
                },
            };
            for record in record::records(bytes) {
                visit(record)?;
            }
        }
    }

    fn latest(&self, partition: usize) -> &[u8] {
        &self.latest[partition * self.latest_size..][..self.latest_lengths[partition]]
    }

    /// Moves a partition's latest records to its open block, and leaves room there for the next of that length.
    #[inline(never)]
    fn settle(&mut self, partition: usize, length: usize) -> Result<()> {
        let mut open = std::mem::take(&mut self.open[partition]);
        open.reserve_exact(self.block_size - open.len());
        open.extend_from_slice(self.latest(partition));
        (self.open[partition], self.latest_lengths[partition]) = (open, 0);
        self.make_room(partition, length.max(self.latest_size))
    }

    #[inline(never)]
    fn add_long(&mut self, partition: usize, body: &[u8], key_length: usize, place: u64) -> Result<()> {
        let open = &mut self.open[partition];
        let at = open.len();
        open.resize(at + body.len() + record::OVERHEAD, 0);
        let mut cursor = Cursor { bytes: open, at };
        cursor.record(body, key_length, place);
        let end = cursor.at;
        open.truncate(end);
        self.make_room(partition, self.latest_size)
    }

    /// Puts a partition's open block away, unless it can take that many more bytes.
    fn make_room(&mut self, partition: usize, length: usize) -> Result<()> {
        if self.open[partition].is_empty() || self.open[partition].len() + length <= self.block_size {
            return Ok(());
        }
        let mut bytes = std::mem::take(&mut self.open[partition]);
        let block = if let Some(room) = self.room.checked_sub(bytes.capacity()) {
            self.room = room;
            Block::Memory(bytes)
        } else {
            let block = self.spill(&bytes).map_err(|error| self.disk_error(&error))?;
            bytes.clear();
            bytes.shrink_to(self.block_size);
            self.open[partition] = bytes;
            block
        };
        self.full[partition].push(block);
        Ok(())
    }

    fn spill(&mut self, block: &[u8]) -> io::Result<Block> {
        let file = match self.file.get_mut() {
            Some(file) => file,
            none => none.insert(tempfile::tempfile_in(&self.folder)?),
        };
        file.write_all(block)?;
        let start = self.spilled;
        self.spilled += block.len() as u64;
        Ok(Block::Disk { start, length: block.len() })
    }

    fn read(&self, start: u64, buffer: &mut [u8]) -> io::Result<()> {
        let mut file = self.file.lock();
        let file = file.as_mut().ok_or(io::ErrorKind::NotFound)?;
        file.seek(SeekFrom::Start(start))?;
        file.read_exact(buffer)
    }

    fn disk_error(&self, error: &io::Error) -> Error {
        Error::unavailable(format!(
            "the rows past the memory budget cannot be kept in {}: {error}; free some space there, choose \
             another folder for them, or raise the budget",
            self.folder.display()
        ))
    }
}
