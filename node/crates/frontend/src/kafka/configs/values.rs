//! The values that a Kafka client has given a topic, and the topic's settings that follow from them.
//!
//! In Kafka, `retention.*` has an effect only if `cleanup.policy` has `delete`, and `delete.retention.ms`
//! only if it has `compact`. The settings alone would lose a value that has no effect for now, so a topic keeps
//! the values too. When another protocol changes the topic's retention, those four values follow from the
//! settings instead. The same goes for the codec, the compaction deadline and the local age.

use std::collections::BTreeMap;
use std::str::FromStr;

use raftlog_broker::types::{
    Codec, KafkaSettings, MIN_RETAINED_BYTES, TopicConfigs, TopicSettings,
};
use raftlog_broker::{DEFAULT_KEEP_TOMBSTONES_MS, kafka_times};
use raftlog_proto::limits::FOR_EVER_MS;

use crate::kafka::codes::{Code, KafkaError};
use crate::kafka::configs::table::{
    CLEANUP_POLICY, CODECS, COMPRESSION_TYPE, DELETE_RETENTION_MS, LOCAL_RETENTION_BYTES,
    LOCAL_RETENTION_MS, MAX_COMPACTION_LAG_MS, MAX_MESSAGE_BYTES, MIN_COMPACTION_LAG_MS,
    REMOTE_STORAGE_ENABLE, RETENTION_BYTES, RETENTION_MS, Setting, items,
};

pub const NO_LIMIT: i64 = -1;
pub const OF_RETENTION: [&str; 4] =
    [CLEANUP_POLICY, RETENTION_MS, RETENTION_BYTES, DELETE_RETENTION_MS];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Set,
    Delete,
    Append,
    Subtract,
}

/// A change to one setting.
#[derive(Clone)]
pub struct Edit {
    pub name: String,
    pub operation: Operation,
    pub value: Option<String>,
}

pub fn invalid(name: &str, problem: &str) -> KafkaError {
    KafkaError::new(Code::InvalidConfig, format!("{name} {problem}"))
}

/// By Kafka's names. Each value has been checked.
#[derive(Clone, Default)]
pub struct Values(BTreeMap<String, String>);

impl Values {
    pub fn of(settings: &TopicSettings, configs: Option<&TopicConfigs>) -> Self {
        let stored = configs.into_iter().flat_map(|configs| configs.values.clone());
        let mut values = BTreeMap::from_iter(stored);
        if configs.is_none() || settings.kafka.is_none() {
            let retention = retention_of(settings);
            let policy = match (retention.compacts, retention.deletes) {
                (true, true) => Some("compact,delete"),
                (true, false) => Some("compact"),
                (false, true) => None,
                (false, false) => Some(""),
            };
            let text = |number: Option<i64>| number.map(|number| number.to_string());
            let derived = [
                (CLEANUP_POLICY, policy.map(str::to_owned)),
                (RETENTION_MS, text(retention.retention_ms)),
                (RETENTION_BYTES, text(retention.retention_bytes)),
                (DELETE_RETENTION_MS, text(retention.delete_retention_ms)),
            ];
            for (name, value) in derived {
                values.remove(name);
                values.extend(value.map(|value| (name.to_owned(), value)));
            }
        }
        let mut values = Self(values);
        if values.codec() != settings.fixed_codec() {
            values.0.remove(COMPRESSION_TYPE);
            let name_of = |codec| CODECS[codec as usize].to_owned();
            values.0.extend(
                settings.fixed_codec().map(|codec| (COMPRESSION_TYPE.to_owned(), name_of(codec))),
            );
        }
        values.add_times_of(settings);
        values
    }

    /// Adds the times that another protocol has set. A value that the settings lack stays, so that the next change
    /// puts it into effect.
    fn add_times_of(&mut self, settings: &TopicSettings) {
        let configs = self.to_configs();
        if let Some(within_ms) = settings.compact_within_ms
            && kafka_times::compact_within_ms(&configs) != Some(within_ms)
        {
            self.0.insert(MAX_COMPACTION_LAG_MS.to_owned(), within_ms.to_string());
        }
        if let Some(age_ms) = settings.local_age_ms
            && kafka_times::local_age_ms(&configs) != Some(age_ms)
        {
            let age_ms = if age_ms < FOR_EVER_MS { age_ms as i64 } else { NO_LIMIT };
            self.0.insert(LOCAL_RETENTION_MS.to_owned(), age_ms.to_string());
        }
    }

    fn codec(&self) -> Option<Codec> {
        Codec::ALL
            .into_iter()
            .find(|&codec| self.get(COMPRESSION_TYPE) == Some(CODECS[codec as usize]))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.get(name)?.parse().ok()
    }

    pub fn edited(mut self, edits: &[Edit]) -> Result<Self, KafkaError> {
        edits.iter().try_for_each(|edit| self.edit(edit))?;
        let max_lag_ms = self.number(MAX_COMPACTION_LAG_MS).unwrap_or(i64::MAX);
        if self.number(MIN_COMPACTION_LAG_MS) > Some(max_lag_ms) {
            return Err(invalid(MIN_COMPACTION_LAG_MS, "cannot be above max.compaction.lag.ms"));
        }
        Ok(self)
    }

    /// Refuses what `edits` ask of remote storage and the cluster cannot do. Values from earlier are not judged,
    /// so that a topic can still be altered after a bucket has been added or taken away.
    pub fn check_remote_storage(&self, edits: &[Edit], has_bucket: bool) -> Result<(), KafkaError> {
        let edited = |name| self.get(name).filter(|_| edits.iter().any(|edit| edit.name == name));
        let wants_bucket =
            edited(REMOTE_STORAGE_ENABLE).is_some_and(|value| value.eq_ignore_ascii_case("true"));
        let limits_local_size = edited(LOCAL_RETENTION_BYTES).is_some()
            && self.number::<i64>(LOCAL_RETENTION_BYTES) >= Some(0);
        if wants_bucket && !has_bucket {
            Err(invalid(REMOTE_STORAGE_ENABLE, "needs a bucket: set bucket.url on every node"))
        } else if limits_local_size && has_bucket && !kafka_times::opts_out(&self.to_configs()) {
            let problem = "must be -2 or -1: records go to the bucket by local.retention.ms, and \
                           sooner when a disk runs short";
            Err(invalid(LOCAL_RETENTION_BYTES, problem))
        } else {
            Ok(())
        }
    }

    fn edit(&mut self, Edit { name, operation, value }: &Edit) -> Result<(), KafkaError> {
        let setting =
            Setting::named(name).ok_or_else(|| invalid(name, "is not a setting of a topic"))?;
        let value = match (operation, value) {
            (Operation::Delete, _) => {
                self.0.remove(name);
                return Ok(());
            }
            (_, None) => return Err(invalid(name, "cannot be null")),
            (Operation::Set, Some(value)) => value.trim().to_owned(),
            _ if !setting.is_list() => return Err(invalid(name, "is not a list")),
            (_, Some(value)) => {
                let before = self.get(name).or(setting.default).unwrap_or_default();
                let lacks = |list: &str, item: &str| items(list).all(|other| other != item);
                let after: Vec<_> = if *operation == Operation::Append {
                    items(before).chain(items(value).filter(|item| lacks(before, item))).collect()
                } else {
                    items(before).filter(|item| lacks(value, item)).collect()
                };
                after.join(",")
            }
        };
        if value.len() > i16::MAX as usize {
            return Err(invalid(name, "would be too long to read back"));
        }
        setting.check(&value).map_err(|expected| invalid(name, &format!("must be {expected}")))?;
        self.0.insert(name.clone(), value);
        Ok(())
    }

    /// The new settings of a topic that had the settings `before`, once `edits` have led to these values.
    ///
    /// A limit with no value is the nodes'. But cluster version 2 and the other protocols leave such a
    /// limit off. It then stays off until a client deletes its value, or the topic's last own limit.
    pub fn to_settings(&self, before: &TopicSettings, edits: &[Edit]) -> TopicSettings {
        let has_policy =
            |policy| items(self.get(CLEANUP_POLICY).unwrap_or("delete")).any(|item| item == policy);
        let new = KafkaSettings {
            deletes: has_policy("delete"),
            compacts: has_policy("compact"),
            retention_ms: self.number(RETENTION_MS),
            retention_bytes: self.number(RETENTION_BYTES),
            delete_retention_ms: self.number(DELETE_RETENTION_MS),
        };
        let old = retention_of(before);
        let loses_last_limit = asks_for_nothing(&new) && !asks_for_nothing(&old);
        let inherits = |name: &str, was_off: bool| {
            let stays_off =
                was_off && !loses_last_limit && edits.iter().all(|edit| edit.name != name);
            new.deletes && self.get(name).is_none() && !stays_off
        };
        let inherits_max_age = inherits(RETENTION_MS, is_age_left_off(before));
        let inherits_max_size = inherits(RETENTION_BYTES, is_size_left_off(before));
        let has_own_retention = new.compacts || !(inherits_max_age && inherits_max_size);

        // Kafka too keeps more than a tiny limit says, since it deletes whole segments.
        let limit = |limit: Option<i64>, lowest: u64| {
            let limit = u64::try_from(limit.filter(|_| new.deletes)?).ok()?;
            Some(limit.max(lowest))
        };
        let keep_tombstones_ms =
            new.delete_retention_ms.map_or(DEFAULT_KEEP_TOMBSTONES_MS, |ms| ms.max(1) as u64);
        let configs = self.to_configs();
        TopicSettings {
            has_own_retention,
            max_age_ms: limit(new.retention_ms, 1),
            max_bytes: limit(new.retention_bytes, MIN_RETAINED_BYTES),
            keep_tombstones_ms: new.compacts.then_some(keep_tombstones_ms),
            kafka: Some(new),
            inherits_max_age: has_own_retention && inherits_max_age,
            inherits_max_size: has_own_retention && inherits_max_size,
            min_compaction_lag_ms: self.number(MIN_COMPACTION_LAG_MS).filter(|&lag_ms| lag_ms > 0),
            max_batch_bytes: self.number(MAX_MESSAGE_BYTES),
            codec: self.codec().map(Into::into),
            compact_within_ms: kafka_times::compact_within_ms(&configs).filter(|_| new.compacts),
            local_age_ms: kafka_times::local_age_ms(&configs),
            ..*before
        }
    }

    pub fn to_configs(&self) -> TopicConfigs {
        TopicConfigs { values: self.0.clone().into_iter().collect() }
    }
}

/// A topic's retention in Kafka's terms, whoever set it.
pub fn retention_of(settings: &TopicSettings) -> KafkaSettings {
    let limit = |limit: Option<u64>| limit.map(|limit| limit.try_into().unwrap_or(i64::MAX));
    let compacts = settings.keep_tombstones_ms.is_some();
    let has_limit = settings.max_age_ms.or(settings.max_bytes).is_some()
        || settings.inherits_max_age
        || settings.inherits_max_size;
    let deletes = !compacts || has_limit;
    let has_own_age = settings.has_own_retention && deletes && !settings.inherits_max_age;
    settings.kafka.unwrap_or(KafkaSettings {
        deletes,
        compacts,
        retention_ms: limit(settings.max_age_ms).or(has_own_age.then_some(NO_LIMIT)),
        retention_bytes: limit(settings.max_bytes),
        delete_retention_ms: limit(settings.keep_tombstones_ms),
    })
}

/// Whether the retention is Kafka's default: deletion, with no limit of the topic's own.
fn asks_for_nothing(retention: &KafkaSettings) -> bool {
    let has_limit = retention.retention_ms.or(retention.retention_bytes).is_some();
    retention.deletes && !retention.compacts && !has_limit
}

/// Whether the topic has no `retention.ms`, and still does not take the nodes' limit.
pub fn is_age_left_off(settings: &TopicSettings) -> bool {
    let retention = retention_of(settings);
    let is_own = settings.has_own_retention && !settings.inherits_max_age;
    is_own && retention.deletes && retention.retention_ms.is_none()
}

/// The same for `retention.bytes`.
pub fn is_size_left_off(settings: &TopicSettings) -> bool {
    let retention = retention_of(settings);
    let is_own = settings.has_own_retention && !settings.inherits_max_size;
    is_own && retention.deletes && retention.retention_bytes.is_none()
}

#[cfg(test)]
mod tests {
    use super::super::table::SETTINGS;
    use super::super::v2;
    use super::*;

    /// From words such as `retention.ms=5`. A bare name deletes the value.
    fn edits(words: &str) -> Vec<Edit> {
        let edit = |word: &str| match word.split_once('=') {
            Some((name, value)) => {
                Edit { name: name.into(), operation: Operation::Set, value: Some(value.into()) }
            }
            None => Edit { name: word.into(), operation: Operation::Delete, value: None },
        };
        words.split_whitespace().map(edit).collect()
    }

    fn changed(before: TopicSettings, words: &str) -> TopicSettings {
        let edits = edits(words);
        Values::of(&before, None).edited(&edits).unwrap().to_settings(&before, &edits)
    }

    /// Whether the nodes' age limit applies, and whether their size limit does.
    fn inherited(settings: TopicSettings) -> [bool; 2] {
        [settings.inherits_max_age, settings.inherits_max_size]
            .map(|inherits| inherits || !settings.has_own_retention)
    }

    #[test]
    fn each_limit_falls_back_to_the_nodes_by_itself() {
        for (words, expected) in [
            ("", [true, true]),
            ("retention.bytes=-1", [true, false]),
            ("retention.ms=5", [false, true]),
            ("retention.ms=-1 retention.bytes=1", [false, false]),
            ("cleanup.policy=compact,delete", [true, true]),
            ("cleanup.policy=compact", [false, false]),
            ("cleanup.policy=", [false, false]),
        ] {
            assert_eq!(inherited(changed(TopicSettings::default(), words)), expected, "{words}");
        }
    }

    /// Version 2 leaves such a topic's age limit off.
    fn with_a_size_limit_from_version_2() -> TopicSettings {
        v2::settings(changed(TopicSettings::default(), "retention.bytes=100000"))
    }

    #[test]
    fn a_limit_that_version_2_left_off_stays_off_until_a_client_asks_for_it() {
        let old = with_a_size_limit_from_version_2();
        for (words, expected) in [
            ("segment.ms=5", [false, false]),
            ("retention.bytes=200000 cleanup.policy=compact,delete", [false, false]),
            ("retention.ms", [true, false]),
            ("retention.bytes", [true, true]),
        ] {
            assert_eq!(inherited(changed(old, words)), expected, "{words}");
        }
    }

    #[test]
    fn giving_a_topic_of_version_2_its_values_again_changes_no_setting() {
        let old = with_a_size_limit_from_version_2();
        let replacement = edits("retention.bytes=100000 segment.ms=5");
        let values = Values::default().edited(&replacement).unwrap();
        assert_eq!(values.to_settings(&old, &replacement), old);
    }

    #[test]
    fn the_codec_is_described_as_it_was_last_set_by_any_protocol() {
        let values = Values::default().edited(&edits("compression.type=gzip")).unwrap();
        let settings = values.to_settings(&TopicSettings::default(), &[]);
        assert_eq!(settings.fixed_codec(), Some(Codec::Gzip));
        let configs = values.to_configs();
        for (codec, expected) in
            [(Some(Codec::Gzip), Some("gzip")), (Some(Codec::Zstd), Some("zstd")), (None, None)]
        {
            let settings = TopicSettings { codec: codec.map(Into::into), ..settings };
            assert_eq!(Values::of(&settings, Some(&configs)).get(COMPRESSION_TYPE), expected);
        }
    }

    #[test]
    fn the_maximum_lag_is_a_deadline_only_while_the_topic_is_compacted() {
        let deadline = |words| changed(TopicSettings::default(), words).compact_within_ms;
        assert_eq!(deadline("cleanup.policy=compact max.compaction.lag.ms=5000"), Some(5000));
        assert_eq!(deadline("max.compaction.lag.ms=5000"), None);
    }

    #[test]
    fn a_lag_that_was_only_stored_takes_effect_with_the_next_change() {
        let words = "cleanup.policy=compact max.compaction.lag.ms=5000";
        let configs = Values::default().edited(&edits(words)).unwrap().to_configs();
        let old =
            TopicSettings { compact_within_ms: None, ..changed(TopicSettings::default(), words) };
        let new = Values::of(&old, Some(&configs)).to_settings(&old, &[]);
        assert_eq!(new.compact_within_ms, Some(5000));
    }

    #[test]
    fn times_from_another_protocol_outlast_a_change_of_something_else() {
        let compacted = changed(TopicSettings::default(), "cleanup.policy=compact");
        for local_age_ms in [Some(7), Some(FOR_EVER_MS), None] {
            let before = TopicSettings { compact_within_ms: Some(5000), local_age_ms, ..compacted };
            assert_eq!(changed(before, "segment.ms=5"), before);
        }
    }

    #[test]
    fn what_the_cluster_cannot_do_with_remote_storage_is_refused() {
        for (words, has_bucket, is_taken) in [
            ("remote.storage.enable=True", false, false),
            ("remote.storage.enable=true", true, true),
            ("local.retention.bytes=0", true, false),
            ("local.retention.bytes=-1", true, true),
            ("local.retention.bytes=5", false, true),
            ("local.retention.bytes=5 remote.storage.enable=false", true, true),
        ] {
            let edits = edits(words);
            let values = Values::default().edited(&edits).unwrap();
            assert_eq!(
                values.check_remote_storage(&edits, has_bucket).is_ok(),
                is_taken,
                "{words}"
            );
            assert!(values.check_remote_storage(&[], has_bucket).is_ok(), "{words}");
        }
    }

    #[test]
    fn every_default_is_a_valid_value() {
        for setting in SETTINGS {
            assert_eq!(setting.default.map_or(Ok(()), |value| setting.check(value)), Ok(()));
        }
    }

    #[test]
    fn a_value_that_kafka_refuses_is_refused() {
        for words in [
            "no.such.setting=1",
            "retention.ms=-2",
            "max.message.bytes=2147483648",
            "segment.ms=soon",
            "min.insync.replicas=0",
            "min.cleanable.dirty.ratio=NaN",
            "compression.type=brotli",
            "compression.gzip.level=0",
            "preallocate=yes",
            "cleanup.policy=keep",
            "leader.replication.throttled.replicas=1",
            "min.compaction.lag.ms=2 max.compaction.lag.ms=1",
        ] {
            let error = Values::default().edited(&edits(words)).err();
            assert_eq!(error.map(|error| error.code), Some(Code::InvalidConfig), "{words}");
        }
    }

    fn with_policy_edited(values: Values, operation: Operation, policies: &str) -> Values {
        let edit = Edit { name: CLEANUP_POLICY.into(), operation, value: Some(policies.into()) };
        values.edited(&[edit]).unwrap()
    }

    #[test]
    fn a_list_grows_from_its_default() {
        let both = with_policy_edited(Values::default(), Operation::Append, "compact,delete");
        assert_eq!(both.get(CLEANUP_POLICY), Some("delete,compact"));
    }

    #[test]
    fn a_list_loses_the_items_that_are_subtracted() {
        let both = with_policy_edited(Values::default(), Operation::Append, "compact,delete");
        let one = with_policy_edited(both, Operation::Subtract, "delete");
        assert_eq!(one.get(CLEANUP_POLICY), Some("compact"));
    }
}
