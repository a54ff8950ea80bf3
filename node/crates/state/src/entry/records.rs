//! A batch's records in the one form that all readers work on, whatever form they are stored in.
//!
//! That form is a series of protobuf fields. Field 2 is a record, as in an `AppendRequest`. Field 1, if it is a
//! number, counts offsets that have no record. Any other field is passed over.

use raftlog_core::Offset;

use crate::entry::record_writer::{put_number, put_record};
use crate::entry::request::{Fields, Value};

const GAP: u64 = 1;
const RECORD: u64 = 2;

/// A batch's records, still encoded, with their offsets.
pub struct Records<'a> {
    next: Offset,
    fields: Fields<'a>,
}

impl<'a> Records<'a> {
    /// `first` is the batch's first offset.
    pub fn of(first: Offset, fields: &'a [u8]) -> Self {
        Self { next: first, fields: Fields::of(fields) }
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = (Offset, &'a [u8]);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        loop {
            match self.fields.next()?? {
                (RECORD, Value::Bytes(record)) => {
                    let offset = self.next;
                    self.next = offset.plus(1);
                    return Some((offset, record));
                }
                (GAP, Value::Number(count)) => self.next = self.next.plus(count as u32),
                _ => {}
            }
        }
    }
}

/// Writes what [`Records`] reads.
pub(crate) struct RecordsWriter<'a> {
    next: Offset,
    out: &'a mut Vec<u8>,
}

impl<'a> RecordsWriter<'a> {
    pub(crate) fn new(first: Offset, out: &'a mut Vec<u8>) -> Self {
        Self { next: first, out }
    }

    /// Offsets must rise.
    pub(crate) fn add(&mut self, offset: Offset, record: &[u8]) {
        if offset > self.next {
            put_number(self.out, GAP as u32, offset.0 - self.next.0);
        }
        put_record(self.out, record);
        self.next = offset.plus(1);
    }
}
