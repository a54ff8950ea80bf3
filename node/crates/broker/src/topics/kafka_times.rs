//! A topic's compaction deadline and local age, as Kafka's values give them.
//!
//! A topic keeps the text of each value that a Kafka client has set, even while the value has no effect. For
//! example, `max.compaction.lag.ms` waits until the topic is compacted, which `raftlog topic update --compact` may
//! bring about. So every change of a topic reads the values, whichever protocol it comes from. A change that names
//! one of the two times drops Kafka's values for that time, which would otherwise bring the old time back.

use raftlog_proto::limits::FOR_EVER_MS;
use raftlog_state::stored::{TopicConfigs, TopicSettings};

use crate::topics::settings::{MIN_COMPACT_WITHIN_MS, SettingsChange};

pub const LOCAL_RETENTION_MS: &str = "local.retention.ms";
pub const MAX_COMPACTION_LAG_MS: &str = "max.compaction.lag.ms";
pub const REMOTE_COPY_DISABLE: &str = "remote.log.copy.disable";
pub const REMOTE_STORAGE_ENABLE: &str = "remote.storage.enable";

/// The values by which a Kafka client keeps a topic out of remote storage.
const OPT_OUTS: [(&str, &str); 2] =
    [(REMOTE_STORAGE_ENABLE, "false"), (REMOTE_COPY_DISABLE, "true")];

fn number(configs: &TopicConfigs, name: &str) -> Option<i64> {
    configs.values.get(name)?.parse().ok()
}

fn is_opt_out(name: &str, value: &str) -> bool {
    OPT_OUTS.iter().any(|&(known, word)| name == known && value.eq_ignore_ascii_case(word))
}

/// Whether the values keep the topic out of remote storage. Kafka then ignores `local.retention.*`.
pub fn opts_out(configs: &TopicConfigs) -> bool {
    configs.values.iter().any(|(name, value)| is_opt_out(name, value))
}

/// The deadline that the values give a compacted topic. Kafka's default, the largest number, gives none.
pub fn compact_within_ms(configs: &TopicConfigs) -> Option<u64> {
    let lag_ms = u64::try_from(number(configs, MAX_COMPACTION_LAG_MS)?).ok()?;
    (lag_ms < FOR_EVER_MS).then_some(lag_ms.max(MIN_COMPACT_WITHIN_MS))
}

/// The local age that the values give a topic.
pub fn local_age_ms(configs: &TopicConfigs) -> Option<u64> {
    if opts_out(configs) {
        return Some(FOR_EVER_MS);
    }
    match number(configs, LOCAL_RETENTION_MS)? {
        ..=-2 => None,
        -1 => Some(FOR_EVER_MS),
        age_ms => Some(age_ms.max(1) as u64),
    }
}

/// The values that are left after a change that does not come from Kafka.
pub(super) fn left_by(change: &SettingsChange, configs: &TopicConfigs) -> TopicConfigs {
    let mut left = configs.clone();
    if change.compact_within_ms.is_some() {
        left.values.remove(MAX_COMPACTION_LAG_MS);
    }
    if change.local_age_ms.is_some() {
        left.values.retain(|name, value| name != LOCAL_RETENTION_MS && !is_opt_out(name, value));
    }
    left
}

/// The settings, with the values' time for each time that they lack.
pub(super) fn filled_in(settings: TopicSettings, configs: &TopicConfigs) -> TopicSettings {
    let is_compacted = settings.keep_tombstones_ms.is_some();
    let deadline_ms = compact_within_ms(configs).filter(|_| is_compacted);
    TopicSettings {
        compact_within_ms: settings.compact_within_ms.or(deadline_ms),
        local_age_ms: settings.local_age_ms.or(local_age_ms(configs)),
        ..settings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From words such as `local.retention.ms=5`.
    fn configs(words: &str) -> TopicConfigs {
        let pairs = words.split_whitespace().map(|word| word.split_once('=').unwrap());
        TopicConfigs { values: pairs.map(|(name, value)| (name.into(), value.into())).collect() }
    }

    #[test]
    fn the_local_age_has_kafkas_meaning() {
        for (words, expected) in [
            ("", None),
            ("local.retention.ms=-2 remote.storage.enable=true", None),
            ("local.retention.ms=-1", Some(FOR_EVER_MS)),
            ("local.retention.ms=0", Some(1)),
            ("local.retention.ms=5", Some(5)),
            ("local.retention.ms=5 remote.storage.enable=False", Some(FOR_EVER_MS)),
            ("remote.log.copy.disable=true", Some(FOR_EVER_MS)),
        ] {
            assert_eq!(local_age_ms(&configs(words)), expected, "{words}");
        }
    }

    #[test]
    fn a_stored_lag_takes_effect_once_the_topic_is_compacted() {
        let plain = TopicSettings::default();
        let compacted = TopicSettings { keep_tombstones_ms: Some(1), ..plain };
        for (settings, lag_ms, expected) in [
            (plain, 5000, None),
            (compacted, 5000, Some(5000)),
            (compacted, 1, Some(MIN_COMPACT_WITHIN_MS)),
            (compacted, i64::MAX, None),
        ] {
            let configs = configs(&format!("max.compaction.lag.ms={lag_ms}"));
            assert_eq!(filled_in(settings, &configs).compact_within_ms, expected);
        }
    }

    #[test]
    fn a_change_drops_only_the_values_of_the_time_that_it_names() {
        let all =
            configs("max.compaction.lag.ms=1 local.retention.ms=5 remote.storage.enable=false");
        let deadline = SettingsChange { compact_within_ms: Some(0), ..SettingsChange::default() };
        let left = configs("local.retention.ms=5 remote.storage.enable=false");
        assert_eq!(left_by(&deadline, &all), left);
        let local_age = SettingsChange { local_age_ms: Some(0), ..SettingsChange::default() };
        assert_eq!(left_by(&local_age, &all), configs("max.compaction.lag.ms=1"));
    }
}
