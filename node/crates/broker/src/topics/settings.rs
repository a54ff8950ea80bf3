//! Checks what an operator asks of a topic's settings.

use raftlog_proto::v1::Compression;
use raftlog_proto::{Failure, limits, partition_name};
use raftlog_state::limits::MIN_RETAINED_BYTES;
use raftlog_state::stored::{Codec, TopicSettings};

pub const DEFAULT_KEEP_TOMBSTONES_MS: u64 = 24 * 3600 * 1000;

/// A setting that is `None` stays as it is.
#[derive(Clone, Copy, Default)]
pub struct SettingsChange {
    pub partitions: Option<u32>,
    /// Zero means no limit.
    pub max_age_ms: Option<u64>,
    /// Zero means no limit.
    pub max_bytes: Option<u64>,
    pub compact: Option<bool>,
    pub keep_tombstones_ms: Option<u64>,
    /// The topic drops its own retention, and follows that of the nodes.
    pub node_retention: bool,
    /// `Unspecified` stays as it is too.
    pub compression: Compression,
}

impl SettingsChange {
    /// The settings that a topic has after the change. For a topic that is being created, `before`
    /// has no partition.
    pub(super) fn applied_to(
        self,
        topic: &str,
        before: TopicSettings,
    ) -> Result<TopicSettings, Failure> {
        let Self { max_age_ms, max_bytes, compact, keep_tombstones_ms, node_retention, .. } = self;
        let sets_retention = max_age_ms.is_some() || max_bytes.is_some() || compact == Some(true);
        if node_retention && sets_retention {
            let problem = "cannot go with max_age_ms, max_bytes or compact";
            return Err(Failure::invalid("node_retention", problem));
        }
        if max_bytes.is_some_and(|bytes| (1..MIN_RETAINED_BYTES).contains(&bytes)) {
            let problem = format!("must be at least {MIN_RETAINED_BYTES}, or 0 for no limit");
            return Err(Failure::invalid("max_bytes", problem));
        }
        let kept = if node_retention { TopicSettings::default() } else { before };
        let is_compacted = compact.unwrap_or(kept.keep_tombstones_ms.is_some());
        if keep_tombstones_ms.is_some() && !is_compacted {
            return Err(Failure::invalid("keep_tombstones_ms", "is only for a compacted topic"));
        }
        let partitions = self.partitions.unwrap_or(before.partitions.max(1));
        check_partition_count(topic, before.partitions, partitions, is_compacted)?;

        let limit =
            |asked: Option<u64>, kept| asked.map_or(kept, |asked| (asked > 0).then_some(asked));
        let keeps_retention = !sets_retention && compact.is_none() && keep_tombstones_ms.is_none();
        let keep_tombstones_ms = keep_tombstones_ms.or(kept.keep_tombstones_ms);
        Ok(TopicSettings {
            partitions,
            // Kafka's values for the retention no longer describe one that has been changed here.
            kafka: kept.kafka.filter(|_| keeps_retention),
            has_own_retention: kept.has_own_retention || sets_retention,
            max_age_ms: limit(max_age_ms, kept.max_age_ms),
            max_bytes: limit(max_bytes, kept.max_bytes),
            keep_tombstones_ms: is_compacted
                .then(|| keep_tombstones_ms.unwrap_or(DEFAULT_KEEP_TOMBSTONES_MS)),
            inherits_max_age: kept.inherits_max_age && max_age_ms.is_none(),
            inherits_max_size: kept.inherits_max_size && max_bytes.is_none(),
            codec: match self.compression {
                Compression::Unspecified => before.codec,
                setting => Codec::of_setting(setting).map(Into::into),
            },
            ..before
        })
    }
}

/// Checks that a topic may go from `before` partitions to `after`. A new topic had none before.
fn check_partition_count(
    topic: &str,
    before: u32,
    after: u32,
    is_compacted: bool,
) -> Result<(), Failure> {
    limits::check_size("partitions", after as usize, limits::PARTITIONS, "partitions")?;
    if after < before.max(1) {
        let problem = match before {
            0 => "must be at least 1".to_owned(),
            count => format!("cannot be removed, and topic {topic:?} has {count}"),
        };
        return Err(Failure::invalid("partitions", problem));
    }
    if is_compacted && (1..after).contains(&before) {
        let problem = "cannot be added to a compacted topic, since its keys would move";
        return Err(Failure::invalid("partitions", problem));
    }
    let longest_name = partition_name(topic, after - 1).len();
    limits::check_size(
        "topic",
        longest_name,
        limits::NAME_BYTES,
        "bytes with its partition's number",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOTHING: SettingsChange = SettingsChange {
        partitions: None,
        max_age_ms: None,
        max_bytes: None,
        compact: None,
        keep_tombstones_ms: None,
        node_retention: false,
        compression: Compression::Unspecified,
    };
    const COMPACTED: TopicSettings = TopicSettings {
        compact_within_ms: None,
        local_age_ms: None,
        partitions: 2,
        has_own_retention: true,
        max_age_ms: Some(5),
        max_bytes: None,
        keep_tombstones_ms: Some(7),
        inherits_max_age: false,
        inherits_max_size: false,
        min_compaction_lag_ms: None,
        max_batch_bytes: None,
        kafka: None,
        codec: None,
    };
    const INHERITING: TopicSettings = TopicSettings {
        max_age_ms: None,
        inherits_max_age: true,
        inherits_max_size: true,
        max_batch_bytes: Some(9),
        ..COMPACTED
    };

    #[test]
    fn an_update_changes_only_what_it_names() {
        let updated = |change: SettingsChange| change.applied_to("t", COMPACTED).unwrap();
        assert_eq!(updated(NOTHING), COMPACTED);
        assert_eq!(
            updated(SettingsChange { max_age_ms: Some(0), ..NOTHING }),
            TopicSettings { max_age_ms: None, ..COMPACTED }
        );
        assert_eq!(
            updated(SettingsChange { compact: Some(false), ..NOTHING }),
            TopicSettings { keep_tombstones_ms: None, ..COMPACTED }
        );
    }

    #[test]
    fn an_update_replaces_only_the_inherited_limit_that_it_names() {
        assert_eq!(
            SettingsChange { max_age_ms: Some(0), ..NOTHING }.applied_to("t", INHERITING).unwrap(),
            TopicSettings { inherits_max_age: false, ..INHERITING }
        );
    }

    #[test]
    fn following_the_nodes_drops_only_the_retention_settings() {
        let updated = |before| {
            SettingsChange { node_retention: true, ..NOTHING }.applied_to("t", before).unwrap()
        };
        assert_eq!(updated(COMPACTED), TopicSettings { partitions: 2, ..TopicSettings::default() });
        assert_eq!(
            updated(INHERITING),
            TopicSettings { partitions: 2, max_batch_bytes: Some(9), ..TopicSettings::default() }
        );
    }

    #[test]
    fn a_bad_or_contradictory_setting_is_refused_by_its_field() {
        for (change, field) in [
            (SettingsChange { partitions: Some(1), ..NOTHING }, "partitions"),
            (SettingsChange { partitions: Some(3), ..NOTHING }, "partitions"),
            (
                SettingsChange { partitions: Some(1001), compact: Some(false), ..NOTHING },
                "partitions",
            ),
            (SettingsChange { max_bytes: Some(100), ..NOTHING }, "max_bytes"),
            (
                SettingsChange { node_retention: true, max_age_ms: Some(1), ..NOTHING },
                "node_retention",
            ),
            (
                SettingsChange { compact: Some(false), keep_tombstones_ms: Some(1), ..NOTHING },
                "keep_tombstones_ms",
            ),
        ] {
            assert_eq!(change.applied_to("t", COMPACTED).unwrap_err().get("field"), Some(field));
        }
    }

    #[test]
    fn a_name_with_no_room_for_a_partitions_number_is_refused() {
        let long_name = NOTHING.applied_to(&"t".repeat(255), COMPACTED).unwrap_err();
        assert_eq!(long_name.get("field"), Some("topic"));
    }
}
