//! The proposals that this node has handed to Raft and that are not through yet, oldest first.
//!
//! A proposal stays here after its caller has been answered, with a timeout or from the page cache.
//! So the oldest shows whether the log is moving, and a stalled leader stops taking more.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use crate::env::Instant;
use crate::raft::tracker::ProposalTracker;
use crate::types::stage::Stage;

const MAX_PROPOSALS: usize = 100_000;

#[derive(Default)]
pub struct InflightProposals(Mutex<VecDeque<Arc<ProposalTracker>>>);

impl InflightProposals {
    /// Returns whether there was room.
    pub fn push(&self, tracker: Arc<ProposalTracker>) -> bool {
        let mut trackers = self.pruned();
        let has_room = trackers.len() < MAX_PROPOSALS;
        if has_room {
            trackers.push_back(tracker);
        }
        has_room
    }

    pub fn is_empty(&self) -> bool {
        self.pruned().is_empty()
    }

    /// The stage that the oldest proposal is in, and since when.
    pub fn oldest_stage(&self) -> Option<(Stage, Instant)> {
        self.pruned().front()?.marks().current()
    }

    /// When the oldest proposal arrived whose caller still waits.
    pub fn oldest_unanswered(&self) -> Option<Instant> {
        let trackers = self.pruned();
        trackers
            .iter()
            .map(|tracker| tracker.marks())
            .find(|it| !it.is_answered)
            .map(|it| it.arrived)
    }

    fn pruned(&self) -> MutexGuard<'_, VecDeque<Arc<ProposalTracker>>> {
        let mut trackers = self.0.lock();
        let is_through = |tracker: &mut Arc<ProposalTracker>| {
            let marks = tracker.marks();
            marks.abort.is_some() || marks.current().is_none()
        };
        while trackers.pop_front_if(is_through).is_some() {}
        trackers
    }
}
