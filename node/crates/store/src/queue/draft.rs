//! A choice that is not worth an entry yet.
//!
//! A subscription whose tags match few records would log an entry for each append, only to move its
//! cursor on. So the dispatcher keeps such a choice in memory as a *draft*, and the next choice goes on
//! from where the draft has got to. Losing a draft costs nothing but reading those records again.

use std::collections::BTreeMap;

use raftlog_core::{Offset, PartitionId};
use raftlog_state::stored::{self, Choice};
use raftlog_state::subscriptions::{RecordId, Subscription};
use raftlog_state::{Partition, ShardState};

/// Whether a choice may wait as a draft: it only moves cursors on, past records that no worker could
/// get now.
pub fn may_wait(choice: &Choice, subscription: &Subscription) -> bool {
    choice.revision == subscription.revision
        && choice.grants.is_empty()
        && choice.gone.is_empty()
        && choice.exhausted.is_empty()
        && choice.passed.iter().all(|blocked| subscription.head_of(blocked.key).is_some())
}

/// The cursors that a choice has moved. The others are where the state has them.
pub(super) struct Cursors(BTreeMap<PartitionId, Offset>);

impl Cursors {
    pub(super) fn after(draft: Option<&Choice>) -> Self {
        let cursors = draft.into_iter().flat_map(|draft| &draft.cursors);
        Self(cursors.map(|cursor| (PartitionId(cursor.partition), Offset(cursor.offset))).collect())
    }

    pub(super) fn of(&self, subscription: &Subscription, partition: PartitionId) -> Offset {
        self.0.get(&partition).copied().unwrap_or_else(|| subscription.cursor_in(partition).next)
    }

    pub(super) fn set(&mut self, partition: PartitionId, cursor: Offset) {
        self.0.insert(partition, cursor);
    }

    pub(super) fn into_stored(self) -> Vec<stored::RecordId> {
        let cursors = self.0.into_iter();
        cursors.map(|(partition, offset)| RecordId { partition, offset }.into()).collect()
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
    let is_behind =
        |(partition, end): (&Partition, Offset)| cursors.of(subscription, partition.id) < end;
    subscription.next_redelivery_ms().is_some_and(|due_ms| due_ms <= clock_ms)
        || subscription.ready().next().is_some()
        || state.cursors_of(subscription).any(is_behind)
}
