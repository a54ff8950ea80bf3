//! The settings that decide for the whole cluster, though each node has its own copy.
//!
//! One node's copy may be a mistake, and that node may come to lead. So a leader goes by what a
//! majority of the voters allows: it deletes a record, for instance, only once most of them would
//! have. If `retention.max_age` is 2s, 7d and 7d on three voters, records stay for 7 days, whichever
//! of them leads.

use std::collections::BTreeMap;
use std::time::Duration;

use bytesize::ByteSize;
use raftlog_runtime::config::{DynamicConfig, Retention};
use raftlog_runtime::format::difference;

use crate::peer_api::SharedSettings;

/// What is assumed of a voter that has not been heard from: nothing that deletes, risks or refuses a record.
const CAUTIOUS: SharedSettings = SharedSettings {
    max_age_ms: None,
    max_bytes: None,
    auto_create: true,
    erase_within_ms: u64::MAX,
    transaction_max_age_ms: u64::MAX,
    groups_expire_after_ms: u64::MAX,
    is_async: false,
};

impl SharedSettings {
    pub fn of(config: &DynamicConfig) -> Self {
        let millis = |time: Duration| time.as_millis().try_into().unwrap_or(u64::MAX);
        Self {
            max_age_ms: config.retention.max_age.map(millis),
            max_bytes: config.retention.max_bytes,
            auto_create: config.auto_create,
            erase_within_ms: millis(config.erase_within),
            transaction_max_age_ms: millis(config.transaction_max_age),
            groups_expire_after_ms: millis(config.groups_expire_after),
            is_async: config.is_async,
        }
    }

    pub(crate) fn retention(&self) -> Retention {
        Retention { max_age: self.max_age_ms.map(Duration::from_millis), max_bytes: self.max_bytes }
    }

    /// What this node is to go by, given the other voters' settings as far as they are known.
    pub(crate) fn agreed_with(self, others: impl Iterator<Item = Option<Self>>) -> Self {
        let others = others.map(|known| known.unwrap_or(CAUTIOUS));
        let voters = Vec::from_iter(others.chain([self]));
        // The lowest value that a majority is at or below.
        let median = |value_of: fn(&Self) -> u64| {
            let mut values = Vec::from_iter(voters.iter().map(value_of));
            values.sort_unstable();
            values[values.len() / 2]
        };
        let limit = |value_of| Some(median(value_of)).filter(|&limit| limit < u64::MAX);
        let most = |is_on: fn(&Self) -> bool| {
            2 * voters.iter().filter(|voter| is_on(voter)).count() > voters.len()
        };
        Self {
            max_age_ms: limit(|voter| voter.max_age_ms.unwrap_or(u64::MAX)),
            max_bytes: limit(|voter| voter.max_bytes.unwrap_or(u64::MAX)),
            auto_create: !most(|voter| !voter.auto_create),
            erase_within_ms: median(|voter| voter.erase_within_ms),
            transaction_max_age_ms: median(|voter| voter.transaction_max_age_ms),
            groups_expire_after_ms: median(|voter| voter.groups_expire_after_ms),
            // The sync mode risks nothing, so a leader may choose it alone.
            is_async: self.is_async && most(|voter| voter.is_async),
        }
    }

    /// Each setting's key, and its value as an operator would write it.
    fn as_written(&self) -> [(&'static str, String); 7] {
        let time = |ms| humantime::format_duration(Duration::from_millis(ms)).to_string();
        let size = |bytes| ByteSize(bytes).to_string();
        let or_none = |value: Option<String>| value.unwrap_or_else(|| "none".to_owned());
        [
            ("retention.max_age", or_none(self.max_age_ms.map(time))),
            ("retention.max_size", or_none(self.max_bytes.map(size))),
            ("topics.auto_create", self.auto_create.to_string()),
            ("cleaner.erase_within", time(self.erase_within_ms)),
            ("transactions.max_age", time(self.transaction_max_age_ms)),
            ("groups.expire_after", time(self.groups_expire_after_ms)),
            ("flush.mode", if self.is_async { "async" } else { "sync" }.to_owned()),
        ]
    }
}

/// A sentence for each setting on which the named nodes differ.
pub(crate) fn differences(nodes: &BTreeMap<String, SharedSettings>) -> Vec<String> {
    let mut by_key = BTreeMap::<&str, Vec<(&str, String)>>::new();
    for (name, settings) in nodes {
        for (key, value) in settings.as_written() {
            by_key.entry(key).or_default().push((name, value));
        }
    }
    by_key.into_iter().filter_map(|(key, values)| difference(key, values)).collect()
}

#[cfg(test)]
mod tests {
    use raftlog_runtime::config::Config;

    use super::*;

    fn keeping_for(ms: Option<u64>) -> SharedSettings {
        SharedSettings { max_age_ms: ms, ..SharedSettings::of(&Config::default().dynamic) }
    }

    fn agreed_age(own: Option<u64>, others: &[Option<Option<u64>>]) -> Option<u64> {
        let others = others.iter().map(|known| known.map(keeping_for));
        keeping_for(own).agreed_with(others).max_age_ms
    }

    #[test]
    fn one_nodes_limit_decides_nothing() {
        assert_eq!(agreed_age(Some(2), &[Some(None), Some(None)]), None);
        assert_eq!(agreed_age(Some(2), &[Some(Some(70)), Some(Some(70))]), Some(70));
        assert_eq!(agreed_age(None, &[Some(Some(70)), Some(Some(70))]), Some(70));
        assert_eq!(agreed_age(Some(2), &[Some(Some(70))]), Some(70));
        assert_eq!(agreed_age(Some(2), &[]), Some(2));
    }

    #[test]
    fn a_voter_that_has_not_been_heard_from_allows_no_deletion() {
        assert_eq!(agreed_age(Some(2), &[None, None]), None);
        assert_eq!(agreed_age(Some(2), &[None, Some(Some(70))]), Some(70));
    }

    #[test]
    fn a_voter_that_has_not_been_heard_from_does_not_second_the_leader() {
        let usual = keeping_for(None);
        let odd = SharedSettings { auto_create: false, erase_within_ms: 1, ..usual };
        assert_eq!(odd.agreed_with([Some(usual), None].into_iter()).auto_create, usual.auto_create);
        assert!(odd.agreed_with([Some(usual), None].into_iter()).erase_within_ms > 1);
    }

    #[test]
    fn the_async_mode_takes_the_leader_and_a_majority() {
        let mode = |is_async| SharedSettings { is_async, ..keeping_for(None) };
        let agreed = |own, others: [bool; 2]| {
            mode(own).agreed_with(others.into_iter().map(|other| Some(mode(other)))).is_async
        };
        const ASYNC: bool = true;
        const SYNC: bool = false;
        assert_eq!(agreed(ASYNC, [ASYNC, SYNC]), ASYNC);
        assert_eq!(agreed(ASYNC, [SYNC, SYNC]), SYNC);
        assert_eq!(agreed(SYNC, [ASYNC, ASYNC]), SYNC);
    }

    #[test]
    fn a_difference_is_named_with_each_value_and_its_nodes() {
        let nodes = [("n1", None), ("n2", Some(2000)), ("n3", None)];
        let nodes = nodes.map(|(name, ms)| (name.to_owned(), keeping_for(ms))).into();
        let expected = "the setting retention.max_age differs: 2s on n2, none on n1 and n3";
        assert_eq!(differences(&nodes), [expected]);
    }
}
