//! A file that is read with system calls, behind the interface of a mapping.
//!
//! It is for checking what the disk has. What cannot be read is logged and comes back as zeros,
//! which no checksum accepts. It leaves nothing in the page cache.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::{File, Mapping};

const BLOCK_BYTES: usize = 1 << 20;

pub(crate) struct Unmapped {
    file: Option<(Arc<dyn File>, PathBuf)>,
    length: usize,
    /// The last read, and where it began.
    block: Mutex<(usize, Bytes)>,
}

impl Unmapped {
    pub(crate) fn new(file: Arc<dyn File>, path: &Path) -> io::Result<Self> {
        let length = file.map()?.len();
        Ok(Self { file: Some((file, path.to_owned())), length, block: Mutex::default() })
    }

    /// Stands in for a file that is not there.
    pub(crate) fn missing() -> Self {
        Self { file: None, length: 0, block: Mutex::default() }
    }
}

impl Mapping for Unmapped {
    fn len(&self) -> usize {
        self.length
    }

    fn slice(self: Arc<Self>, range: Range<usize>) -> Bytes {
        assert!(range.end <= self.length, "slice outside the file");
        let Some((file, path)) = &self.file else { return Bytes::new() };
        let mut block = self.block.lock();
        if range.start < block.0 || range.end > block.0 + block.1.len() {
            let mut bytes = vec![0; range.len().max(BLOCK_BYTES).min(self.length - range.start)];
            let span = range.start as u64..(range.start + bytes.len()) as u64;
            let read =
                file.drop_cache(span.clone()).and_then(|()| file.read_at(span.start, &mut bytes));
            if let Err(error) = read.and_then(|()| file.drop_cache(span.clone())) {
                tracing::error!(file = %path.display(), ?span, %error, "cannot read");
            }
            *block = (range.start, bytes.into());
        }
        block.1.slice(range.start - block.0..range.end - block.0)
    }
}
