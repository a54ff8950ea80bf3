//! Parses the fields and the metadata that several calls have, whether they are generated or served by hand.

use http::HeaderMap;
use raftlog_broker::types::Consistency;
use raftlog_broker::{PartitionCounts, Start, TopicPin};
use raftlog_core::PartitionId;
use raftlog_proto::{PARTITION_COUNTS_KEY, TOPIC_ID_KEY, v1};
use raftlog_runtime::error::Error;

/// What the API calls "latest": after every record that is there.
pub const AT_THE_END: Start = Start::Last(0);

pub fn consistency(field: i32) -> Result<Consistency, Error> {
    match v1::Consistency::try_from(field) {
        Ok(v1::Consistency::Unspecified | v1::Consistency::Linearizable) => {
            Ok(Consistency::Linearizable)
        }
        Ok(v1::Consistency::Local) => Ok(Consistency::Local),
        Err(_) => Err(Error::unsupported("consistency")),
    }
}

/// A topic can be deleted and made again under its name. The pin says which of those topics a call is for.
pub fn topic_pin(headers: &HeaderMap) -> Result<TopicPin, Error> {
    match headers.get(TOPIC_ID_KEY).map(|value| value.to_str().unwrap_or_default()) {
        None => Ok(TopicPin::Any),
        Some("?") => Ok(TopicPin::Present),
        Some(id) => {
            let id = id.parse().map_err(|_| Error::unsupported(TOPIC_ID_KEY))?;
            Ok(TopicPin::Id(PartitionId(id)))
        }
    }
}

/// The counts of partitions by which the client has shared its keys out.
pub fn partition_counts(headers: &HeaderMap) -> Result<PartitionCounts, Error> {
    match headers.get(PARTITION_COUNTS_KEY) {
        None => Ok(PartitionCounts::default()),
        Some(value) => value.to_str().unwrap_or_default().parse(),
    }
}
