//! The messages of `proto/stored.proto`: all that a node keeps on its disk, other than records.

use raftlog_core::LogIndex;
use raftlog_proto::v1;

include!(concat!(env!("OUT_DIR"), "/raftlog.stored.rs"));

impl From<raftlog_core::EntryId> for EntryId {
    fn from(raftlog_core::EntryId { term, leader, index }: raftlog_core::EntryId) -> Self {
        Self { term, leader, index: index.0 }
    }
}

impl From<EntryId> for raftlog_core::EntryId {
    fn from(EntryId { term, leader, index }: EntryId) -> Self {
        Self { term, leader, index: LogIndex(index) }
    }
}

impl From<TopicSettings> for v1::TopicSettings {
    fn from(settings: TopicSettings) -> Self {
        let limit = |inherits: bool, limit: Option<u64>| {
            (settings.has_own_retention && !inherits).then_some(limit.unwrap_or(0))
        };
        Self {
            partitions: Some(settings.partitions),
            max_age_ms: limit(settings.inherits_max_age, settings.max_age_ms),
            max_bytes: limit(settings.inherits_max_size, settings.max_bytes),
            compact: Some(settings.keep_tombstones_ms.is_some()),
            keep_tombstones_ms: settings.keep_tombstones_ms,
            node_retention: !settings.has_own_retention,
            compression: compression_of(settings.fixed_codec()).into(),
            compact_within_ms: settings.compact_within_ms,
            local_age_ms: settings.local_age_ms,
        }
    }
}

fn compression_of(codec: Option<Codec>) -> v1::Compression {
    match codec {
        None => v1::Compression::Producer,
        Some(Codec::None) => v1::Compression::None,
        Some(Codec::Gzip) => v1::Compression::Gzip,
        Some(Codec::Snappy) => v1::Compression::Snappy,
        Some(Codec::Lz4) => v1::Compression::Lz4,
        Some(Codec::Zstd) => v1::Compression::Zstd,
    }
}

impl Codec {
    /// `None` leaves the codec to each producer.
    pub fn of_setting(setting: v1::Compression) -> Option<Self> {
        Self::ALL.into_iter().find(|&codec| compression_of(Some(codec)) == setting)
    }
}
