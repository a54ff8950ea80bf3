//! Code generated from `node/proto`.

use raftlog_core::{EntryId, LogIndex};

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

impl peer::Versions {
    pub fn of_this_build(active: Version, marker: Version) -> Self {
        Self { active: active.to_field(), marker: marker.to_field(), max: Version::MAX.to_field() }
    }
}
