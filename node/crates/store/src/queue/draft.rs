//! A choice that is not worth an entry yet.

use std::collections::BTreeMap;

use raftlog_core::{Offset, PartitionId};
use raftlog_state::ShardState;
use raftlog_state::stored::Choice;
use raftlog_state::subscriptions::Subscription;

/// Whether a choice may wait as a draft: it only moves cursors on, past records that no worker could
/// get now.
pub fn may_wait(choice: &Choice, subscription: &Subscription) -> bool {
    choice.revision == subscription.revision
        && choice.grants.is_empty()
        && choice.gone.is_empty()
        && choice.exhausted.is_empty()
        && choice.passed.iter().all(|blocked| subscription.head_of(blocked.key).is_some())
}

/// Where the cursors are, by a draft.
pub(super) struct Cursors(pub(super) BTreeMap<PartitionId, Offset>);

impl Cursors {
    pub(super) fn after(draft: Option<&Choice>) -> Self {
        let cursors = draft.into_iter().flat_map(|draft| &draft.cursors);
        Self(cursors.map(|cursor| (PartitionId(cursor.topic), Offset(cursor.offset))).collect())
    }

    pub(super) fn of(&self, subscription: &Subscription, partition: PartitionId) -> Offset {
        self.0.get(&partition).copied().unwrap_or_else(|| subscription.lane(partition).cursor)
    }
}

/// Whether a choice could find anything beyond the draft. It does not block.
pub fn has_work(
    state: &ShardState,
    subscription: &Subscription,
    draft: Option<&Choice>,
    clock_ms: u64,
) -> bool {
    let cursors = Cursors::after(draft);
    subscription.next_redelivery_ms().is_some_and(|due_ms| due_ms <= clock_ms)
        || subscription.ready().next().is_some()
        || state
            .cursors_of(subscription)
            .any(|(partition, end)| cursors.of(subscription, partition.id) < end)
}
