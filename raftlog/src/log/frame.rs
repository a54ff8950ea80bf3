//! The frame: a 48-byte header and a body, padded to eight bytes. `docs/format.md` has the layout.
//!
//! The header's checksum is seeded with the segment's salt and the frame's position. So bytes
//! that merely look like a frame (inside a payload, or left by a misdirected write) never pass
//! for one, and a scan can find the next true frame after a damaged one.

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};

use crate::checksum::extend_crc32c;
use crate::{EntryId, LogIndex};

pub(super) const HEADER_BYTES: usize = 48;
pub(super) const ALIGNMENT: usize = 8;

const WINDOW_BYTES: usize = 64 << 10;

const ENTRY: u8 = 1;
const MARKER: u8 = 2;

/// A byte's place in a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Position(pub(super) u32);

impl Position {
    pub(super) fn get(self) -> usize {
        self.0 as usize
    }

    pub(super) fn plus(self, bytes: usize) -> Self {
        Self(self.0.saturating_add(bytes as u32))
    }
}

impl From<Position> for u64 {
    fn from(position: Position) -> Self {
        position.0.into()
    }
}

/// A random number that binds a segment's checksums to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Salt(pub(super) u32);

impl Salt {
    fn header_checksum(self, position: Position, fields: &[u8]) -> u32 {
        crc32c::crc32c_append(self.0 ^ position.0, fields)
    }

    fn body_checksum(self, body: &[u8]) -> u32 {
        extend_crc32c(self.0, body)
    }
}

/// What the writer knew when it wrote a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Marks {
    /// The segment had been synced up to here. Damage below is corruption, not a torn tail.
    pub(super) synced: Position,
    pub(super) committed: Option<LogIndex>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    /// In a marker, the id of the entry before it, in case that entry's header is damaged.
    pub(super) id: EntryId,
    /// A frame that is written only for its marks.
    pub(super) is_marker: bool,
    pub(super) marks: Marks,
    pub(super) body_bytes: usize,
    body_checksum: u32,
}

pub(super) fn frame_bytes(body_bytes: usize) -> usize {
    HEADER_BYTES + body_bytes.next_multiple_of(ALIGNMENT)
}

impl Header {
    pub(super) fn entry(id: EntryId, body: &[u8], marks: Marks, salt: Salt) -> Self {
        let body_checksum = salt.body_checksum(body);
        Self { id, is_marker: false, marks, body_bytes: body.len(), body_checksum }
    }

    pub(super) fn marker(last: EntryId, marks: Marks, salt: Salt) -> Self {
        Self { is_marker: true, ..Self::entry(last, &[], marks, salt) }
    }

    pub(super) fn encode(&self, salt: Salt, position: Position) -> [u8; HEADER_BYTES] {
        let mut bytes = [0; HEADER_BYTES];
        let (checksum, fields) = bytes.split_at_mut(4);
        let mut out = &mut *fields;
        out.put_u8(if self.is_marker { MARKER } else { ENTRY });
        out.put_uint_le(self.body_bytes as u64, 3);
        out.put_u32_le(self.body_checksum);
        out.put_u32_le(self.marks.synced.0);
        out.put_u64_le(LogIndex::to_count(self.marks.committed));
        self.id.put(&mut out);
        checksum.copy_from_slice(&salt.header_checksum(position, fields).to_le_bytes());
        bytes
    }

    /// The header that `bytes` begins with, if it is one that was written at `position`.
    pub(super) fn decode(bytes: &[u8], salt: Salt, position: Position) -> Option<Self> {
        let mut fields = bytes.get(..HEADER_BYTES)?;
        let kind = fields[4];
        if !matches!(kind, ENTRY | MARKER)
            || fields.get_u32_le() != salt.header_checksum(position, fields)
        {
            return None;
        }
        fields.advance(1);
        let body_bytes = fields.get_uint_le(3) as usize;
        let body_checksum = fields.get_u32_le();
        let synced = Position(fields.get_u32_le());
        let committed = LogIndex::from_count(fields.get_u64_le());
        let id = EntryId::take(&mut fields).ok()?;
        let is_marker = kind == MARKER;
        Some(Self { id, is_marker, marks: Marks { synced, committed }, body_bytes, body_checksum })
    }

    pub(super) fn matches(&self, body: &[u8], salt: Salt) -> bool {
        self.body_checksum == salt.body_checksum(body)
    }
}

/// Every intact header from `start` up to `end`, stepping over whatever lies between them.
/// `slice` is asked for a window at a time.
pub(super) fn headers(
    slice: impl Fn(Range<usize>) -> Bytes,
    end: usize,
    salt: Salt,
    start: Position,
) -> impl Iterator<Item = (Position, Header)> {
    let mut next = start;
    let mut window_start = 0;
    let mut window = Bytes::new();
    std::iter::from_fn(move || {
        while next.get() + HEADER_BYTES <= end {
            let position = next;
            if position.get() + HEADER_BYTES > window_start + window.len() {
                window_start = position.get();
                window = slice(window_start..end.min(window_start + WINDOW_BYTES));
            }
            let rest = &window[position.get() - window_start..];
            if let Some(header) = Header::decode(rest, salt, position) {
                next = position.plus(frame_bytes(header.body_bytes));
                return Some((position, header));
            }
            next = position.plus(ALIGNMENT);
        }
        None
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header() -> Header {
        let id = EntryId { term: 3, leader: u64::MAX, index: LogIndex(9) };
        let marks = Marks { synced: Position(32), committed: Some(LogIndex(0)) };
        Header::entry(id, b"body", marks, Salt(7))
    }

    #[test]
    fn a_header_is_valid_only_in_its_own_segment_and_place() {
        let bytes = header().encode(Salt(7), Position(64));
        assert_eq!(Header::decode(&bytes, Salt(7), Position(64)), Some(header()));
        assert_eq!(Header::decode(&bytes, Salt(8), Position(64)), None);
        assert_eq!(Header::decode(&bytes, Salt(7), Position(72)), None);
    }

    #[test]
    fn any_flipped_bit_spoils_a_header() {
        for bit in 0..HEADER_BYTES * 8 {
            let mut bytes = header().encode(Salt(7), Position(64));
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(Header::decode(&bytes, Salt(7), Position(64)), None);
        }
    }
}
