//! Memory mappings: the only `unsafe` code in raftlog.
//!
//! A segment is written while it is mapped, so no reference to a whole mapping ever exists. Slices
//! are made of just the ranges that were asked for, and these rules keep them sound:
//!
//! 1. A slice covers only bytes whose write has finished, and those are never written again.
//! 2. A file is shrunk only above the highest byte that a slice can cover.
//! 3. A file is replaced by unlinking or renaming, which leaves a mapping of it intact.
//! 4. The directory's lock keeps other raftlog processes out.
//!
//! Touching a mapped page that the device cannot read, or that a foreign program has cut off the
//! file, raises SIGBUS. So the kernel is asked to bring a slice's pages in before the slice is handed
//! out, and a bad sector is then an ordinary error. Slices are short-lived for that reason. A page
//! that is evicted *and* turns unreadable while one lives is still a crash, but only one: the next
//! read of it is an error.
#![allow(unsafe_code)]

use std::io::{self, IoSlice};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::io::Errno;

use super::Mapping;

pub(super) struct ReadMapping(MmapRaw);

impl ReadMapping {
    pub(super) fn new(file: &std::fs::File) -> io::Result<Self> {
        MmapOptions::new().map_raw_read_only(file).map(Self)
    }

    /// Faults the pages of `range` in, and fails where touching one would have raised SIGBUS.
    fn populate(&self, range: &Range<usize>) -> io::Result<()> {
        let Err(error) = self.0.advise_range(Advice::PopulateRead, range.start, range.len()) else {
            return Ok(());
        };
        match Errno::from_io_error(&error) {
            Some(Errno::FAULT | Errno::HWPOISON) => Err(Errno::IO.into()),
            // Linux before 5.14 lacks this advice, and must still be able to read.
            Some(Errno::INVAL) => Ok(()),
            _ => Err(error),
        }
    }
}

impl Mapping for ReadMapping {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn slice(self: Arc<Self>, range: Range<usize>) -> io::Result<Bytes> {
        assert!(range.start <= range.end && range.end <= self.len(), "slice outside the mapping");
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        self.populate(&range)?;
        Ok(Bytes::from_owner(Slice { mapping: self, range }))
    }
}

struct Slice {
    mapping: Arc<ReadMapping>,
    range: Range<usize>,
}

impl AsRef<[u8]> for Slice {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: `slice` checked that the range is inside the mapping, which `self` keeps alive.
        // By the rules above, nothing changes or unmaps these bytes.
        unsafe {
            let start = self.mapping.0.as_ptr().add(self.range.start);
            std::slice::from_raw_parts(start, self.range.len())
        }
    }
}

/// The mapping behind [`super::WritePath::Mmap`].
pub(super) struct WriteMapping(MmapRaw);

impl WriteMapping {
    pub(super) fn new(file: &std::fs::File) -> io::Result<Self> {
        let mapping = MmapRaw::map_raw(file)?;
        // Without this, a fault brings in a large folio, and one small store dirties all of it.
        // Readers have a mapping of their own, and keep their read-ahead.
        mapping.advise(Advice::Random)?;
        Ok(Self(mapping))
    }

    pub(super) fn write_at(&self, mut position: usize, parts: &[IoSlice<'_>]) -> io::Result<()> {
        for part in parts {
            if position.checked_add(part.len()).is_none_or(|end| end > self.0.len()) {
                return Err(io::Error::other("write past the end of the mapping"));
            }
            // SAFETY: the range is inside the mapping, as just checked. By rule 1 no slice covers
            // it, so neither does `part`, and a file has one writer.
            unsafe {
                let target = self.0.as_mut_ptr().add(position);
                std::ptr::copy_nonoverlapping(part.as_ptr(), target, part.len());
            }
            position += part.len();
        }
        Ok(())
    }

    pub(super) fn sync(&self, range: Range<usize>) -> io::Result<()> {
        self.0.flush_range(range.start, range.len())
    }
}
