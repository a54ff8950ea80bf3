//! Topic settings until `upgrade finish`. Cluster version 2 can store only the settings of retention.

use raftlog_broker::types::{TopicSettings, Version};

use crate::kafka::Call;
use crate::kafka::codes::KafkaError;
use crate::kafka::configs::table::{MIN_COMPACTION_LAG_MS, Setting, TIMESTAMP_TYPE};
use crate::kafka::configs::values::{Edit, OF_RETENTION, Operation, invalid};

/// Version 2 takes any value for these, and drops it.
const DROPPED: &[&str] = &[
    "compression.type",
    "file.delete.delay.ms",
    "flush.messages",
    "flush.ms",
    "index.interval.bytes",
    "max.compaction.lag.ms",
    "max.message.bytes",
    "min.cleanable.dirty.ratio",
    "min.insync.replicas",
    "preallocate",
    "segment.bytes",
    "segment.index.bytes",
    "segment.jitter.ms",
    "segment.ms",
    "unclean.leader.election.enable",
];
/// Version 2 takes only the default for these.
const FIXED: [&str; 2] = [TIMESTAMP_TYPE, MIN_COMPACTION_LAG_MS];

pub fn is_active(call: &Call) -> bool {
    call.broker.node().active_version() < Version::THIRD
}

/// The edits that version 2 can store. There, a null value deletes.
pub fn edits(edits: &[Edit]) -> Result<Vec<Edit>, KafkaError> {
    let mut kept = Vec::new();
    for edit in edits {
        let name = edit.name.as_str();
        let operation = if edit.value.is_some() { edit.operation } else { Operation::Delete };
        let setting = Setting::named(name);
        let is_default = operation == Operation::Delete
            || edit.value.as_deref() == setting.and_then(|setting| setting.default);
        if OF_RETENTION.contains(&name) || setting.is_none() {
            kept.push(Edit { operation, ..edit.clone() });
        } else if !(DROPPED.contains(&name) || FIXED.contains(&name) && is_default) {
            return Err(invalid(name, "needs cluster version 3: run `raftlog upgrade finish`"));
        }
    }
    Ok(kept)
}

/// In version 2, a topic with any retention of its own takes neither of the nodes' limits.
pub fn settings(settings: TopicSettings) -> TopicSettings {
    TopicSettings { inherits_max_age: false, inherits_max_size: false, ..settings }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many edits are left to store, or `None` if the edit is refused.
    fn kept(name: &str, value: &str) -> Option<usize> {
        let edit = Edit { name: name.into(), operation: Operation::Set, value: Some(value.into()) };
        edits(&[edit]).ok().map(|kept| kept.len())
    }

    #[test]
    fn what_version_2_takes_is_taken() {
        assert_eq!(kept("retention.ms", "5"), Some(1));
        assert_eq!(kept("segment.ms", "anything"), Some(0));
        assert_eq!(kept(TIMESTAMP_TYPE, "CreateTime"), Some(0));
    }

    #[test]
    fn any_other_setting_waits_for_the_upgrade() {
        assert_eq!(kept(TIMESTAMP_TYPE, "LogAppendTime"), None);
    }
}
