//! Reads as much of a range as the device still can, for a scan that must get past a bad sector.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::Mapping;

/// The least that Linux reads from a file, and so the least that can be unreadable.
const PAGE_BYTES: usize = 4096;

pub(crate) struct Salvaged {
    /// The whole range. Unreadable pages are zeros, which no checksum accepts.
    pub(crate) bytes: Bytes,
    /// Those pages, by their positions in the file.
    pub(crate) unreadable: Vec<Range<usize>>,
}

pub(crate) fn salvage(mapping: &Arc<dyn Mapping>, range: Range<usize>) -> Salvaged {
    let mut unreadable = Vec::new();
    if let Ok(bytes) = mapping.clone().slice(range.clone()) {
        return Salvaged { bytes, unreadable };
    }
    let mut bytes = Vec::with_capacity(range.len());
    while bytes.len() < range.len() {
        let start = range.start + bytes.len();
        let page = start..range.end.min((start + 1).next_multiple_of(PAGE_BYTES));
        match mapping.clone().slice(page.clone()) {
            Ok(content) => bytes.extend_from_slice(&content),
            Err(error) => {
                tracing::debug!(?page, %error, "skipping an unreadable page");
                bytes.resize(bytes.len() + page.len(), 0);
                unreadable.push(page);
            }
        }
    }
    Salvaged { bytes: bytes.into(), unreadable }
}
