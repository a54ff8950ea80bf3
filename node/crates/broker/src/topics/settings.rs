//! Checks what an operator asks of a topic's settings.

use raftlog_proto::v1::Compression;
use raftlog_proto::{Failure, limits, partition_name};
use raftlog_state::limits::MIN_RETAINED_BYTES;
use raftlog_state::stored::{Codec, TopicSettings};

pub const DEFAULT_KEEP_TOMBSTONES_MS: u64 = 24 * 3600 * 1000;
/// A compaction takes several entries and a copy of a file, so a shorter deadline would not hold.
pub(super) const MIN_COMPACT_WITHIN_MS: u64 = 1000;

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
    /// Zero means the nodes' `cleaner.erase_within`.
    pub compact_within_ms: Option<u64>,
    /// Zero means the nodes' `bucket.local_age`.
    pub local_age_ms: Option<u64>,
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
        if let Some(within_ms) = self.compact_within_ms.filter(|&within_ms| within_ms > 0) {
            check_compaction_deadline(within_ms, is_compacted, &before)?;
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
            compact_within_ms: limit(self.compact_within_ms, before.compact_within_ms)
                .filter(|&within_ms| is_compacted && within_ms < limits::FOR_EVER_MS),
            local_age_ms: limit(self.local_age_ms, before.local_age_ms)
                .map(|age_ms| age_ms.min(limits::FOR_EVER_MS)),
            ..before
        })
    }
}

fn check_compaction_deadline(
    within_ms: u64,
    is_compacted: bool,
    settings: &TopicSettings,
) -> Result<(), Failure> {
    let min_lag_ms = settings.min_compaction_lag_ms.unwrap_or_default();
    let problem = if !is_compacted {
        "is only for a compacted topic, which --compact makes".to_owned()
    } else if within_ms < min_lag_ms {
        format!("cannot be below the topic's min.compaction.lag.ms, which is {min_lag_ms}")
    } else if within_ms < MIN_COMPACT_WITHIN_MS {
        format!("must be at least {MIN_COMPACT_WITHIN_MS}, which is a second")
    } else {
        return Ok(());
    };
    Err(Failure::invalid("compact_within_ms", problem))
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
        compact_within_ms: None,
        local_age_ms: None,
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

    const WITH_TIMES: TopicSettings =
        TopicSettings { compact_within_ms: Some(5000), local_age_ms: Some(9), ..COMPACTED };

    /// The compaction deadline and the local age that a change leaves of [`WITH_TIMES`].
    fn times_after(change: SettingsChange) -> (Option<u64>, Option<u64>) {
        let after = change.applied_to("t", WITH_TIMES).unwrap();
        (after.compact_within_ms, after.local_age_ms)
    }

    #[test]
    fn zero_gives_a_time_back_to_the_nodes() {
        let deadline = SettingsChange { compact_within_ms: Some(0), ..NOTHING };
        assert_eq!(times_after(deadline), (None, Some(9)));
        let local_age = SettingsChange { local_age_ms: Some(0), ..NOTHING };
        assert_eq!(times_after(local_age), (Some(5000), None));
    }

    #[test]
    fn the_end_of_compaction_drops_its_deadline_and_keeps_the_local_age() {
        for change in [
            SettingsChange { compact: Some(false), ..NOTHING },
            SettingsChange { node_retention: true, ..NOTHING },
        ] {
            assert_eq!(times_after(change), (None, Some(9)));
        }
    }

    #[test]
    fn a_compaction_deadline_may_equal_the_minimum_lag_but_not_be_below_it() {
        let lagging = TopicSettings { min_compaction_lag_ms: Some(5000), ..COMPACTED };
        let within = |within_ms| SettingsChange { compact_within_ms: Some(within_ms), ..NOTHING };
        assert!(within(5000).applied_to("t", lagging).is_ok());
        let refusal = within(4999).applied_to("t", lagging).unwrap_err();
        assert_eq!(refusal.get("field"), Some("compact_within_ms"));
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
            (SettingsChange { compact_within_ms: Some(999), ..NOTHING }, "compact_within_ms"),
            (
                SettingsChange { compact: Some(false), compact_within_ms: Some(1000), ..NOTHING },
                "compact_within_ms",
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
