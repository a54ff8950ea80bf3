//! The transactions in which the leader appends copies of records, such as dead letters.

use bytes::Bytes;
use prost::Message;
use raftlog_core::Offset;
use raftlog_proto::Failure;
use raftlog_proto::v1::{AppendRequest, Record};
use raftlog_state::entry::batch::Payload;
use raftlog_state::entry::batches::{BatchesWriter, Purpose};
use raftlog_state::entry::records::Records;
use raftlog_state::entry::transaction::Transaction;
use raftlog_state::stored::{BatchAppend, Codec, Effects};
use raftlog_state::version::Version;

use crate::Store;

/// For a batch that no producer sent, and so none will retry.
pub(crate) const NO_FINGERPRINT: u64 = 0;

impl Store {
    /// The entry that appends the records to a topic, if there are any, together with the effects.
    pub(crate) fn copies_entry(
        &self,
        topic: String,
        records: Vec<Record>,
        effects: Effects,
    ) -> Result<Bytes, Failure> {
        let state = self.state();
        let version = state.version();
        let codec = state.partition(&topic).and_then(|target| target.topic.settings.fixed_codec());
        drop(state);
        let now_ms = self.storage.env.unix_ms();
        let has_copies = !records.is_empty();
        let request = AppendRequest { topic, records, ..AppendRequest::default() };
        let encoded = request.encode_to_vec();
        if version < Version::THIRD {
            let batch = has_copies.then_some((NO_FINGERPRINT, &encoded[..]));
            return Ok(Transaction::body(now_ms, batch.as_slice(), &effects));
        }
        let mut writer = BatchesWriter::new(&Purpose::Transact(effects), now_ms);
        if has_copies {
            let records = Vec::from_iter(Records::of(Offset(0), &encoded));
            let has_system_headers = true;
            let payload = Payload::of_records(Offset(0), &records, has_system_headers)?;
            let append = BatchAppend { partition: request.topic, ..BatchAppend::default() };
            writer.add(append, payload.packed(codec.unwrap_or(Codec::None)));
        }
        Ok(writer.finish())
    }
}
