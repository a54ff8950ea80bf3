//! A file that is read with system calls, behind the interface of a mapping.
//!
//! It is for checking what the disk has, so it neither trusts the page cache nor leaves anything
//! in it.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::{File, Mapping};
use crate::threads::IoMutex;

const BLOCK_BYTES: usize = 1 << 20;

pub(crate) struct Unmapped {
    file: Option<Arc<dyn File>>,
    length: usize,
    block: IoMutex<Block>,
}

/// What was read last.
#[derive(Default)]
struct Block {
    start: usize,
    bytes: Bytes,
}

impl Unmapped {
    pub(crate) fn new(file: Arc<dyn File>) -> io::Result<Self> {
        let length = file.map()?.len();
        Ok(Self { file: Some(file), length, block: IoMutex::default() })
    }

    /// Stands in for a file that is not there.
    pub(crate) fn missing() -> Self {
        Self { file: None, length: 0, block: IoMutex::default() }
    }
}

impl Mapping for Unmapped {
    fn len(&self) -> usize {
        self.length
    }

    fn slice(self: Arc<Self>, range: Range<usize>) -> io::Result<Bytes> {
        assert!(range.end <= self.length, "slice outside the file");
        let Some(file) = &self.file else { return Ok(Bytes::new()) };
        let mut block = self.block.lock();
        if range.start < block.start || range.end > block.start + block.bytes.len() {
            let block_end = range.end.max(range.start + BLOCK_BYTES).min(self.length);
            // A bad sector further on in the block must not fail the bytes that were asked for.
            let bytes = read_uncached(&**file, range.start..block_end)
                .or_else(|_| read_uncached(&**file, range.clone()))?;
            *block = Block { start: range.start, bytes };
        }
        Ok(block.bytes.slice(range.start - block.start..range.end - block.start))
    }
}

fn read_uncached(file: &dyn File, range: Range<usize>) -> io::Result<Bytes> {
    let mut bytes = vec![0; range.len()];
    let span = range.start as u64..range.end as u64;
    file.drop_cache(span.clone())?;
    file.read_at(span.start, &mut bytes)?;
    file.drop_cache(span)?;
    Ok(bytes.into())
}
