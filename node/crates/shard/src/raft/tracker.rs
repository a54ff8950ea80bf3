//! Follows one proposal through its stages, and says where its time went.
//!
//! The tracker exists before its entry does, and travels with it. The writer, the flusher and Raft
//! each leave a mark on it, and the waiter reads the marks. So there is no registration that could
//! come too late, and no wake-up to miss.
//!
//! Replication runs beside the leader's own write and flush. The stages are made not to overlap by
//! ending each no earlier than the one before it.

use std::sync::Arc;

use parking_lot::Mutex;
use raftlog_core::WriteReport;
use raftlog_proto::v1::Timings;
use raftlog_runtime::budgets::Permit;
use raftlog_runtime::env::Instant;
use raftlog_runtime::stage::Stage;
use raftlog_state::Applied;
use tokio::sync::Notify;

/// Why a proposal will never complete here.
#[derive(Clone, Debug)]
pub(crate) enum Abort {
    /// Raft turned the entry away before it got an index, because this node does not lead.
    NotLeader,
    /// The entry got no index, because no majority has answered this leader lately.
    CutOff,
    /// The entry was cut from this node's log, or Raft stopped. Another node may still commit it.
    Discarded,
    StorageFailed(raftlog_core::Error),
}

#[derive(Clone, Debug)]
pub(crate) struct StageTimes {
    pub arrived: Instant,
    /// When the proposal went to Raft, which is later if it had to wait for room or for a leader.
    submitted: Instant,
    /// When each stage's own work was done.
    done: [Option<Instant>; 5],
    /// The stage after which the caller is answered.
    goal: Stage,
    pub write: Option<WriteReport>,
    pub applied: Option<Applied>,
    pub abort: Option<Abort>,
    /// The caller has been answered, or has gone.
    pub is_answered: bool,
}

impl StageTimes {
    fn new(arrived: Instant, goal: Stage) -> Self {
        Self {
            arrived,
            submitted: Instant::now(),
            done: [None; 5],
            goal,
            write: None,
            applied: None,
            abort: None,
            is_answered: false,
        }
    }

    /// As [`StageTimes::current`], but `None` as soon as the caller can be answered.
    pub fn awaited(&self) -> Option<(Stage, Instant)> {
        self.current().filter(|(stage, _)| *stage <= self.goal)
    }

    /// The first stage that is not done, and when it began. `None` once all are.
    pub fn current(&self) -> Option<(Stage, Instant)> {
        let mut began = self.submitted;
        for (stage, done) in Stage::ALL.into_iter().zip(self.done) {
            match done {
                Some(done) => began = began.max(done),
                // One timeout covers both the queue and the write.
                None if stage == Stage::PageCache => return Some((stage, self.submitted)),
                None => return Some((stage, began)),
            }
        }
        None
    }

    /// Each stage's time so far. The times add up to `now` less the arrival, to the microsecond.
    pub fn timings(&self, now: Instant) -> Timings {
        let mut elapsed_us = 0;
        let [queue_us, page_cache_us, flush_us, quorum_us, apply_us] = Stage::ALL.map(|stage| {
            // The last stage that is waited for lasts until the answer is ready.
            let end = self.done[stage as usize].filter(|_| stage < self.goal).unwrap_or(now);
            let end_us = end.min(now).saturating_duration_since(self.arrived).as_micros() as u64;
            let took_us = end_us.saturating_sub(elapsed_us);
            elapsed_us += took_us;
            took_us
        });
        Timings { queue_us, page_cache_us, flush_us, quorum_us, apply_us }
    }
}

/// The trackers of one entry: one for each append that shares it, in their order, and otherwise just one.
pub(crate) type Trackers = Arc<[Arc<ProposalTracker>]>;

pub(crate) struct ProposalTracker {
    marks: Mutex<StageTimes>,
    settled: Notify,
    /// The request's bytes count as in flight until they are flushed, even if its caller gives up.
    permit: Mutex<Option<Permit>>,
}

impl ProposalTracker {
    pub fn new(arrived: Instant, goal: Stage, permit: Option<Permit>) -> Arc<Self> {
        let marks = StageTimes::new(arrived, goal);
        Arc::new(Self {
            marks: Mutex::new(marks),
            settled: Notify::new(),
            permit: Mutex::new(permit),
        })
    }

    pub fn marks(&self) -> StageTimes {
        self.marks.lock().clone()
    }

    /// Returns when the goal is reached or the append is aborted, even if that was before the call.
    pub async fn settled(&self) {
        self.settled.notified().await;
    }

    pub fn write_began(&self, at: Instant) {
        self.update(|marks| marks.done[Stage::Queue as usize] = Some(at));
    }

    pub fn written(&self, report: &WriteReport) {
        self.update(|marks| {
            marks.done[Stage::PageCache as usize] = Some(report.at.into());
            marks.write = Some(*report);
        });
    }

    pub fn flushed(&self, at: Instant) {
        self.permit.lock().take();
        self.update(|marks| marks.done[Stage::Flush as usize] = Some(at));
    }

    pub fn committed(&self) {
        self.update(|marks| marks.done[Stage::Quorum as usize] = Some(Instant::now()));
    }

    pub fn applied(&self, applied: Applied) {
        self.update(|marks| {
            marks.done[Stage::Apply as usize] = Some(Instant::now());
            marks.applied = Some(applied);
        });
    }

    pub fn abort(&self, abort: Abort) {
        // The entry may never be flushed, and the list of proposals in flight keeps the tracker until
        // the next proposal.
        self.permit.lock().take();
        self.update(|marks| marks.abort = marks.abort.take().or(Some(abort)));
    }

    pub fn answered(&self) {
        self.marks.lock().is_answered = true;
    }

    fn update(&self, change: impl FnOnce(&mut StageTimes)) {
        let mut marks = self.marks.lock();
        change(&mut marks);
        if marks.abort.is_some() || marks.awaited().is_none() {
            self.settled.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn marks(done_us: [Option<u64>; 5]) -> (StageTimes, impl Fn(u64) -> Instant) {
        let arrived = Instant::now();
        let at = move |us| arrived + Duration::from_micros(us);
        let marks = StageTimes {
            done: done_us.map(|us| us.map(at)),
            submitted: at(5),
            ..StageTimes::new(arrived, Stage::Apply)
        };
        (marks, at)
    }

    fn micros(timings: Timings) -> [u64; 5] {
        Stage::ALL.map(|stage| stage.micros(&timings))
    }

    #[test]
    fn the_quorum_is_billed_only_what_remained_after_the_flush() {
        let (marks, at) = marks([10, 30, 100, 250, 260].map(Some));
        assert_eq!(micros(marks.timings(at(270))), [10, 20, 70, 150, 20]);
        assert_eq!(marks.current(), None);
    }

    #[test]
    fn an_append_that_the_followers_committed_still_waits_for_the_leaders_flush() {
        let (marks, at) = marks([Some(10), Some(30), None, Some(50), Some(60)]);
        assert_eq!(marks.current(), Some((Stage::Flush, at(30))));
        assert_eq!(micros(marks.timings(at(900))), [10, 20, 870, 0, 0]);
    }

    #[test]
    fn the_timeout_of_the_write_counts_from_the_submission() {
        let (marks, at) = marks([Some(10), None, None, None, None]);
        assert_eq!(marks.current(), Some((Stage::PageCache, at(5))));
    }

    #[test]
    fn a_caller_that_waits_only_for_the_page_cache_is_billed_nothing_else() {
        let (marks, at) = marks([Some(10), Some(30), Some(35), None, None]);
        let marks = StageTimes { goal: Stage::PageCache, ..marks };
        assert_eq!(marks.awaited(), None);
        assert_eq!(micros(marks.timings(at(40))), [10, 30, 0, 0, 0]);
    }

    #[test]
    fn an_aborted_append_gives_its_share_of_the_budget_back() {
        let budget = Arc::new(tokio::sync::Semaphore::new(1));
        let permit = Arc::new(budget.clone().try_acquire_owned().unwrap());
        let tracker = ProposalTracker::new(Instant::now(), Stage::Apply, Some(permit));
        tracker.abort(Abort::NotLeader);
        assert_eq!(budget.available_permits(), 1);
    }

    #[tokio::test]
    async fn a_tracker_that_settled_before_anyone_waited_still_wakes_the_waiter() {
        let tracker = ProposalTracker::new(Instant::now(), Stage::Apply, None);
        tracker.abort(Abort::Discarded);
        assert!(futures_util::FutureExt::now_or_never(tracker.settled()).is_some());
    }
}
