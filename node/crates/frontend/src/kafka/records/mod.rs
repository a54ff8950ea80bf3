//! Converts Kafka's record batches, of format 2, to the log's records and back.
//!
//! The log does not keep a batch as it was sent. It keeps each record in its own form, which every protocol can
//! read. A Kafka consumer must still get exactly the record that was produced, so what a Kafka record has and
//! the log's record lacks goes in system headers:
//!
//! | In Kafka | In the log |
//! | --- | --- |
//! | The event time | `raftlog:time` |
//! | A null value | `raftlog:tombstone` |
//! | A key that is empty and not null | `raftlog:empty-key` |
//! | A header NAME with a null value | `raftlog:null:NAME` |
//! | A header NAME that begins with `raftlog:` | `raftlog:user:NAME` |
//!
//! A record's tag reaches Kafka readers as the header `raftlog:tag`.

mod incoming;
mod outgoing;

pub use incoming::Incoming;
pub use outgoing::{AppendTimeBatches, Batches};

const EMPTY_KEY_HEADER: &str = "raftlog:empty-key";
const NULL_PREFIX: &str = "raftlog:null:";
const TAG_HEADER: &str = "raftlog:tag";

/// The number of the format. Every format has it in the same place.
const MAGIC: i8 = 2;
const MAGIC_POSITION: usize = 16;
pub const HEADER_BYTES: usize = 61;
/// A batch's length counts the bytes from here on.
const AFTER_LENGTH: usize = 12;
/// A batch's checksum covers the bytes from here on.
const AFTER_CHECKSUM: usize = 21;
const NO_ATTRIBUTES: i16 = 0;
const CODEC_BITS: i16 = 0x07;
/// All the batch's records have its latest time, which is the time of their append.
const APPEND_TIME_BIT: i16 = 0x08;
/// The batch's one record is a marker, which clients do not pass to their applications.
const CONTROL_BIT: i16 = 0x20;
/// The bits for a transaction's records, and for its end.
const TRANSACTION_BITS: i16 = 0x30;
/// The most that a record grows by, in either direction, other than by its own headers.
const RECORD_GROWTH_BYTES: usize = 40;
const NO_TIME: i64 = -1;

fn checksum_of(batch: &[u8]) -> u32 {
    let of_no_bytes = 0;
    raftlog_core::extend_crc32c(of_no_bytes, &batch[AFTER_CHECKSUM..])
}
