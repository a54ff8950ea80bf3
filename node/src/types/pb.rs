//! Code generated from `node/proto`.

use raftlog_core::{EntryId, LogIndex};
use raftlog_proto::{message, v1};

use super::version::Version;

pub mod stored {
    tonic::include_proto!("raftlog.stored");
}

pub mod peer {
    tonic::include_proto!("raftlog.peer");
}

impl From<EntryId> for stored::EntryId {
    fn from(EntryId { term, leader, index }: EntryId) -> Self {
        Self { term, leader, index: index.0 }
    }
}

impl From<stored::EntryId> for EntryId {
    fn from(stored::EntryId { term, leader, index }: stored::EntryId) -> Self {
        Self { term, leader, index: LogIndex(index) }
    }
}

impl From<stored::TopicSettings> for v1::TopicSettings {
    fn from(settings: stored::TopicSettings) -> Self {
        let limit = |inherits: bool, limit: Option<u64>| {
            (settings.has_own_retention && !inherits).then_some(limit.unwrap_or(0))
        };
        message(|it: &mut Self| {
            it.partitions = Some(settings.partitions);
            it.max_age_ms = limit(settings.inherits_max_age, settings.max_age_ms);
            it.max_bytes = limit(settings.inherits_max_size, settings.max_bytes);
            it.compact = Some(settings.keep_tombstones_ms.is_some());
            it.keep_tombstones_ms = settings.keep_tombstones_ms;
            it.node_retention = !settings.has_own_retention;
        })
    }
}

impl peer::Versions {
    pub fn of_this_build(active: Version, marker: Version) -> Self {
        Self { active: active.to_field(), marker: marker.to_field(), max: Version::MAX.to_field() }
    }
}
