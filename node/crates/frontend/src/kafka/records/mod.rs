//! Kafka's record batches, of format 2, to our records and back.
//!
//! What a Kafka record has and ours lacks goes in system headers:
//!
//! | In Kafka | In the log |
//! | --- | --- |
//! | Its time | `raftlog:time` |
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

const MAGIC: i8 = 2;
pub const HEADER_BYTES: usize = 61;
/// A batch's length counts from the first of these places, and its checksum from the second.
const AFTER_LENGTH: usize = 12;
const AFTER_CHECKSUM: usize = 21;
const NO_ATTRIBUTES: i16 = 0;
const CODEC_BITS: i16 = 0x07;
/// All the batch's records have its latest time, which is that of their append.
const APPEND_TIME_BIT: i16 = 0x08;
/// The batch's one record is a marker, which clients do not hand to their applications.
const CONTROL_BIT: i16 = 0x20;
/// The bits for a transaction's records, and for its end.
const TRANSACTION_BITS: i16 = 0x30;
/// The most that a record grows by, in either direction, other than by its own headers.
const RECORD_GROWTH_BYTES: usize = 40;
const NO_TIME: i64 = -1;
