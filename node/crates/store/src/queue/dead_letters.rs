//! Dead letters: the copies of records that a subscription has given up.
//!
//! A dead letter is its record with six more headers at the end, which say where it came from. One
//! transaction appends the copies and settles the originals, so no crash loses a record or copies it
//! twice. A redrive takes the headers off again.

use bytes::Bytes;
use prost::Message;
use raftlog_core::{LogIndex, Offset};
use raftlog_proto::dead_letter::{ATTEMPTS, OFFSET, PARTITION, REASON, SUBSCRIPTION, TOPIC};
use raftlog_proto::v1::{Header, Record};
use raftlog_state::stored::Effects;
use raftlog_state::subscriptions::Subscription;

use crate::Store;
use crate::queue::records::{Found, RecordReader, SCAN_BYTES, is_redrive};
use crate::read::locate::malformed_record;
use crate::read::page::StoredRecord;
use crate::unreadable::Unreadable;

const HEADERS: [&str; 6] = [TOPIC, PARTITION, OFFSET, SUBSCRIPTION, ATTEMPTS, REASON];
const MAX_RECORDS: usize = 1000;
const ENOUGH_BYTES: usize = 1 << 20;

/// The entry that copies a subscription's exhausted records and settles them, if any are due.
pub fn dead_letter_entry(store: &Store, subscription: u32) -> Result<Option<Bytes>, Unreadable> {
    let (state, clock_ms) = store.state_with_clock_ms();
    let Some(subscription) = state.subscriptions.get(subscription) else { return Ok(None) };
    let mut reader = RecordReader::new(store, &state);
    let mut effects = Effects { clock_ms: Some(clock_ms), gives_up: true, ..Effects::default() };
    let mut records = Vec::new();
    let mut bytes = 0;
    let mut last_entry = LogIndex(0);
    for id in subscription.exhausted(clock_ms).take(MAX_RECORDS) {
        let unsettled = &subscription.unsettled()[&id];
        effects.acks.push(id.lease(subscription.id, subscription.epoch, unsettled.leases));
        if let Some(found) = reader.record(id)? {
            last_entry = found.entry;
            let (partition, original) = restore_original(subscription, found)?;
            let ran_out = if unsettled.is_with_worker() { "the lease ran out" } else { "" };
            let values = [
                subscription.topic.to_string(),
                partition.to_string(),
                original.offset.to_string(),
                subscription.name.to_string(),
                unsettled.attempts().to_string(),
                unsettled.reason.as_deref().unwrap_or(ran_out).to_owned(),
            ];
            let mut record = Record::decode(original.encoded)
                .map_err(|problem| malformed_record(last_entry, &problem))?;
            let header =
                |(name, value): (&str, String)| Header { name: name.into(), value: value.into() };
            record.headers.extend(HEADERS.into_iter().zip(values).map(header));
            bytes += record.encoded_len();
            records.push(record);
        }
        if bytes >= ENOUGH_BYTES || reader.read_bytes >= SCAN_BYTES.get() {
            break;
        }
    }
    if effects.acks.is_empty() {
        return Ok(None);
    }
    let topic = subscription.settings.dead_letter_topic.clone();
    let body = store.copies_entry(topic, records, effects);
    body.map(Some).map_err(|problem| malformed_record(last_entry, &problem))
}

/// A record as its worker gets it, with its partition's number. A redriven record is as it was before
/// it became a dead letter.
pub(super) fn restore_original(
    subscription: &Subscription,
    found: Found<'_>,
) -> Result<(u32, StoredRecord), Unreadable> {
    let Found { partition, entry, record } = found;
    if !is_redrive(subscription, partition.id) {
        return Ok((partition.number, record));
    }
    let mut decoded = Record::decode(record.encoded.clone())
        .map_err(|problem| malformed_record(entry, &problem))?;
    let added = decoded.headers.split_off(decoded.headers.len().saturating_sub(HEADERS.len()));
    let number = |name| {
        let header = added.iter().find(|header| header.name == name)?;
        str::from_utf8(&header.value).ok()?.parse::<u64>().ok()
    };
    // Anyone who may append to the topic can have written the record.
    let has_all_headers = added.iter().map(|header| &header.name).eq(HEADERS);
    Ok(match (number(PARTITION), number(OFFSET)) {
        (Some(original_partition), Some(offset)) if has_all_headers => {
            let encoded = decoded.encode_to_vec().into();
            (original_partition as u32, StoredRecord { offset: Offset(offset), encoded, ..record })
        }
        _ => (partition.number, record),
    })
}
