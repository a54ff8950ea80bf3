//! A trim that has been worked out, and the limits that it goes by.
//!
//! The search may read whole partitions, so it can take a while. An operator who raises a limit
//! meanwhile, perhaps to undo a mistake, must not lose records to the old one afterwards.

use raftlog_core::PartitionId;
use raftlog_runtime::config::Retention;
use raftlog_state::ShardState;
use raftlog_state::stored::Trim;

pub struct DueTrim {
    pub(super) trim: Trim,
    pub(super) limits: Retention,
    /// The state that was searched, which has the topics' own limits.
    pub(super) searched: ShardState,
}

impl DueTrim {
    /// The trim, unless the nodes' limits or the settings of a topic in it are different by now.
    pub fn confirm(self, limits: Retention, state: &ShardState) -> Option<Trim> {
        let has_changed = |&id: &u32| {
            let settings_in = |state: &ShardState| {
                state.topics.get(PartitionId(id)).map(|partition| partition.topic.settings)
            };
            settings_in(state).is_some_and(|now| Some(now) != settings_in(&self.searched))
        };
        let holds = limits == self.limits && !self.trim.partitions.iter().any(has_changed);
        holds.then_some(self.trim)
    }
}

#[cfg(test)]
mod tests {
    use raftlog_core::LogIndex;
    use raftlog_state::entry::command::control_body;
    use raftlog_state::stored::control::Kind;
    use raftlog_state::stored::{TopicChange, TopicSettings, topic_change};

    use super::*;
    use crate::expiry::Expiry;
    use crate::test_store::{TestStore, append, create_topic, upgrade};

    const ROOM_FOR_ONE_RECORD: Retention = Retention { max_age: None, max_bytes: Some(1500) };

    /// `full` has three records, of which two have expired. `empty` has none.
    async fn search() -> (TestStore, DueTrim) {
        let mut log = TestStore::beginning_at(LogIndex(0)).await;
        log.commit([upgrade()]);
        log.commit(["full", "empty"].map(|name| create_topic(name, TopicSettings::default())));
        log.commit(["a", "b", "c"].map(|key| append("full", key, 1000)));
        let due =
            Expiry::default().due_trim(&log.store, ROOM_FOR_ONE_RECORD).ok().flatten().unwrap();
        (log, due)
    }

    fn keep_forever(log: &mut TestStore, name: &str) {
        let revision = log.store.state().partition(name).unwrap().topic.revision;
        let settings =
            TopicSettings { partitions: 1, has_own_retention: true, ..TopicSettings::default() };
        let kind = Some(topic_change::Kind::Update(settings));
        let change = TopicChange { name: name.into(), revision, kind, ..TopicChange::default() };
        log.commit([control_body(Kind::ChangeTopic(change))]);
    }

    #[tokio::test]
    async fn a_trim_is_dropped_if_the_nodes_limit_was_lifted_during_the_search() {
        let (log, due) = search().await;
        assert_eq!(due.confirm(Retention::default(), &log.store.state()), None);
    }

    #[tokio::test]
    async fn a_trim_is_dropped_if_its_topics_limit_was_lifted_during_the_search() {
        let (mut log, due) = search().await;
        keep_forever(&mut log, "full");
        assert_eq!(due.confirm(ROOM_FOR_ONE_RECORD, &log.store.state()), None);
    }

    #[tokio::test]
    async fn a_change_to_another_topic_holds_no_trim_back() {
        let (mut log, due) = search().await;
        keep_forever(&mut log, "empty");
        let trim = due.confirm(ROOM_FOR_ONE_RECORD, &log.store.state()).unwrap();
        assert_eq!(trim.first_offsets, [2]);
    }
}
