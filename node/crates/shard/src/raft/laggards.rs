//! Finds the followers that do not keep up with their leader.
//!
//! A count of entries cannot say that. A thousand may be in flight to a healthy follower, and one
//! large entry can hold a follower up for a minute. So lag is measured in time.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use raftlog_core::LogIndex;
use raftlog_runtime::env::Instant;

use crate::peer_api::Laggard;
use crate::peer_api::laggard::Cause;
use crate::peers::Peer;
use crate::raft::Replica;
use crate::raft::members::Follower;

/// How far the log was applied at each recent heartbeat, oldest first.
#[derive(Default)]
pub(super) struct History(Mutex<VecDeque<(Instant, Option<LogIndex>)>>);

impl History {
    fn note(&self, applied: Option<LogIndex>, span: Duration) {
        let mut marks = self.0.lock();
        marks.push_back((Instant::now(), applied));
        while marks.get(1).is_some_and(|(at, _)| at.elapsed() >= span) {
            marks.pop_front();
        }
    }

    /// The latest entry that is known to have been committed at least `span` ago.
    fn as_of(&self, span: Duration) -> Option<LogIndex> {
        let marks = self.0.lock();
        let &(noted_at, applied) = marks.front()?;
        applied.filter(|_| noted_at.elapsed() >= span)
    }
}

impl Replica {
    /// Runs on a leader, with each heartbeat.
    pub(super) fn note_progress(&self, follower: &Peer) {
        let span = self.peers.timing().tolerated_lag;
        self.history.note(*self.store.applied.borrow(), span);
        // A snapshot is recent, so for a while a follower that has only that looks caught up.
        let has_had_time = follower.overtaken_at().is_some_and(|at| at.elapsed() > span);
        if has_had_time && self.matched_by(follower) >= self.history.as_of(span) {
            follower.note_caught_up();
        }
    }

    /// Empty unless this node leads.
    pub fn laggards(&self) -> Vec<Laggard> {
        let timing = self.peers.timing();
        let leader = self.vote().leader_id;
        let expected = self.history.as_of(timing.tolerated_lag);
        let laggard = |Follower { peer, matched, .. }| {
            let cause = if self.contacts.is_lost(leader, peer.id, timing.election_timeout) {
                Cause::OutOfReach
            } else if matched.map(LogIndex) >= expected {
                return None;
            } else if peer.overtaken_at().is_some() {
                Cause::Overtaken
            } else {
                Cause::Behind
            };
            Some(Laggard { node_id: peer.id, cause: cause.into() })
        };
        self.followers().into_iter().filter_map(laggard).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_follower_is_expected_to_have_what_was_committed_a_span_ago() {
        let second = Duration::from_secs(1);
        let history = History::default();
        let mut expected = Vec::new();
        for applied in [10, 20, 30, 40] {
            history.note(Some(LogIndex(applied)), 2 * second);
            expected.push(history.as_of(2 * second).map(|index| index.0));
            tokio::time::advance(second).await;
        }
        assert_eq!(expected, [None, None, Some(10), Some(20)]);
    }
}
