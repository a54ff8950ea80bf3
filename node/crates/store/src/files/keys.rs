//! The keys of a file: each record's key hashes, sorted, in pages that have a checksum each.
//!
//! A key is its CRC32C (4), and how far its record is past the file's first offset (4). As with the log's index, what
//! a look-up finds are candidates.

use std::collections::BTreeSet;
use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};
use raftlog_core::{KeyHash, extend_crc32c};
use raftlog_state::stored::FileId;

const KEY_BYTES: usize = 8;
const KEYS_PER_PAGE: usize = 511;
const CHECKSUM_BYTES: usize = 4;
const PAGE_BYTES: u32 = (KEYS_PER_PAGE * KEY_BYTES + CHECKSUM_BYTES) as u32;
/// Bisecting for one hash costs about as much as reading so many pages in order.
const PAGES_PER_BISECTION: usize = 16;

pub(super) type Key = (KeyHash, u32);

/// Binds a page to its file and its place there.
fn checksum(file: FileId, page: u32, keys: &[u8]) -> u32 {
    extend_crc32c(file.random as u32 ^ page, keys)
}

pub(super) fn put(out: &mut Vec<u8>, file: FileId, mut keys: Vec<Key>) {
    keys.sort_unstable();
    for (number, page) in (0..).zip(keys.chunks(KEYS_PER_PAGE)) {
        let start = out.len();
        for (hash, offset) in page {
            out.put_u32_le(hash.0);
            out.put_u32_le(*offset);
        }
        out.put_u32_le(checksum(file, number, &out[start..]));
    }
}

/// Where a file's keys are read from. Positions count from the first page.
pub(super) trait KeySource {
    type Error;

    fn read(&self, range: Range<u32>) -> Result<Bytes, Self::Error>;

    fn damaged_at(&self, position: u32) -> Self::Error;
}

pub(super) struct KeyPages<S> {
    pub file: FileId,
    pub bytes: u32,
    pub source: S,
}

impl<S: KeySource> KeyPages<S> {
    /// Shows `visit` each record that has a key with one of the hashes.
    pub fn visit(
        &self,
        hashes: &BTreeSet<KeyHash>,
        mut visit: impl FnMut(u32),
    ) -> Result<(), S::Error> {
        let count = self.bytes.div_ceil(PAGE_BYTES);
        if count as usize <= hashes.len() * PAGES_PER_BISECTION {
            let keys = self.read(0..count)?.into_iter().filter(|(hash, _)| hashes.contains(hash));
            keys.for_each(|(_, offset)| visit(offset));
            return Ok(());
        }
        for &wanted in hashes {
            for page in self.first_page_with(wanted, count)?..count {
                let keys = self.read(page..page + 1)?;
                let found = keys.iter().filter(|(hash, _)| *hash == wanted);
                found.for_each(|&(_, offset)| visit(offset));
                if keys.last().is_some_and(|(last, _)| *last > wanted) {
                    break;
                }
            }
        }
        Ok(())
    }

    /// The first page that does not end below the hash.
    fn first_page_with(&self, wanted: KeyHash, count: u32) -> Result<u32, S::Error> {
        let mut pages = 0..count;
        while !pages.is_empty() {
            let middle = pages.start.midpoint(pages.end);
            match self.read(middle..middle + 1)?.last() {
                Some((last, _)) if *last < wanted => pages.start = middle + 1,
                _ => pages.end = middle,
            }
        }
        Ok(pages.start)
    }

    fn read(&self, pages: Range<u32>) -> Result<Vec<Key>, S::Error> {
        let bytes =
            self.source.read(pages.start * PAGE_BYTES..self.bytes.min(pages.end * PAGE_BYTES))?;
        let mut keys = Vec::with_capacity(bytes.len() / KEY_BYTES);
        for (number, page) in pages.zip(bytes.chunks(PAGE_BYTES as usize)) {
            let (fields, mut stored) = page.split_at(page.len() - CHECKSUM_BYTES);
            if stored.get_u32_le() != checksum(self.file, number, fields) {
                return Err(self.source.damaged_at(number * PAGE_BYTES));
            }
            let parse = |mut key: &[u8]| (KeyHash(key.get_u32_le()), key.get_u32_le());
            keys.extend(fields.chunks_exact(KEY_BYTES).map(parse));
        }
        Ok(keys)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl KeySource for Bytes {
        type Error = u32;

        fn read(&self, range: Range<u32>) -> Result<Bytes, u32> {
            Ok(self.slice(range.start as usize..range.end as usize))
        }

        fn damaged_at(&self, position: u32) -> u32 {
            position
        }
    }

    const FILE: FileId = FileId { built_at: 1, random: 2 };

    /// Forty pages, in which each hash has a thousand records.
    fn encoded() -> Vec<u8> {
        let mut encoded = Vec::new();
        put(
            &mut encoded,
            FILE,
            (0..20_000).map(|offset| (KeyHash(offset % 20 * 2), offset)).collect(),
        );
        encoded
    }

    fn offsets_of(encoded: Vec<u8>, hash: u32) -> Result<Vec<u32>, u32> {
        let pages =
            KeyPages { file: FILE, bytes: encoded.len() as u32, source: Bytes::from(encoded) };
        let mut offsets = Vec::new();
        pages.visit(&[KeyHash(hash)].into(), |offset| offsets.push(offset)).map(|()| offsets)
    }

    #[test]
    fn a_hash_is_found_across_pages() {
        for hash in 0..42 {
            let expected = Vec::from_iter((0..20_000).filter(|offset| offset % 20 * 2 == hash));
            assert_eq!(offsets_of(encoded(), hash), Ok(expected));
        }
    }

    #[test]
    fn a_damaged_page_is_an_error_and_not_a_miss() {
        let mut encoded = encoded();
        encoded[PAGE_BYTES as usize + 1] ^= 1;
        assert_eq!(offsets_of(encoded, 0), Err(PAGE_BYTES));
    }
}
