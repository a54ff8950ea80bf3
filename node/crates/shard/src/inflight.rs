//! The proposals that this node has submitted to Raft and that have a stage left, oldest first.
//!
//! A proposal stays here after its caller has been answered, with a timeout or from the page cache.
//! So the oldest proposal shows whether the log is moving, and a stalled leader stops taking more.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use raftlog_runtime::env::Instant;
use raftlog_runtime::stage::Stage;

use crate::raft::tracker::ProposalTracker;
use crate::retries::BatchKey;

const MAX_PROPOSALS: usize = 100_000;

#[derive(Default)]
pub(crate) struct InflightProposals(Mutex<Proposals>);

#[derive(Default)]
struct Proposals {
    in_order: VecDeque<(Arc<ProposalTracker>, Option<BatchKey>)>,
    /// The latest attempt at each batch that has a producer.
    by_batch: HashMap<BatchKey, Arc<ProposalTracker>>,
    /// When the last proposal of a client arrived.
    client_arrived: Option<Instant>,
}

impl InflightProposals {
    /// Returns whether there was room. `client_arrived` is `None` for a job's proposal.
    pub fn push(
        &self,
        tracker: Arc<ProposalTracker>,
        key: Option<BatchKey>,
        client_arrived: Option<Instant>,
    ) -> bool {
        let mut proposals = self.pruned();
        proposals.client_arrived = proposals.client_arrived.max(client_arrived);
        if proposals.in_order.len() >= MAX_PROPOSALS {
            return false;
        }
        if let Some(key) = key {
            proposals.by_batch.insert(key, tracker.clone());
        }
        proposals.in_order.push_back((tracker, key));
        true
    }

    /// An attempt at this batch that may still be applied.
    pub fn find(&self, key: BatchKey) -> Option<Arc<ProposalTracker>> {
        let tracker = self.pruned().by_batch.get(&key)?.clone();
        let marks = tracker.marks();
        (marks.abort.is_none() && marks.applied.is_none()).then_some(tracker)
    }

    pub fn has_had_a_client_within(&self, span: Duration) -> bool {
        self.0.lock().client_arrived.is_some_and(|at| at.elapsed() < span)
    }

    pub fn is_empty(&self) -> bool {
        self.pruned().in_order.is_empty()
    }

    /// The stage that the oldest proposal is in, and since when.
    pub fn oldest_stage(&self) -> Option<(Stage, Instant)> {
        let proposals = self.pruned();
        let (oldest, _) = proposals.in_order.front()?;
        oldest.marks().current()
    }

    /// The arrival of the oldest proposal whose caller still waits.
    pub fn oldest_unanswered(&self) -> Option<Instant> {
        let proposals = self.pruned();
        let mut marks = proposals.in_order.iter().map(|(tracker, _)| tracker.marks());
        marks.find(|marks| !marks.is_answered).map(|marks| marks.arrived)
    }

    /// Locks the list, and drops the finished proposals at its front.
    fn pruned(&self) -> MutexGuard<'_, Proposals> {
        let mut proposals = self.0.lock();
        let is_finished = |(tracker, _): &mut (Arc<ProposalTracker>, _)| {
            let marks = tracker.marks();
            marks.abort.is_some() || marks.current().is_none()
        };
        while let Some((tracker, key)) = proposals.in_order.pop_front_if(is_finished) {
            // The key may belong to a later attempt by now.
            if let Some(key) = key
                && proposals.by_batch.get(&key).is_some_and(|latest| Arc::ptr_eq(latest, &tracker))
            {
                proposals.by_batch.remove(&key);
            }
        }
        proposals
    }
}
