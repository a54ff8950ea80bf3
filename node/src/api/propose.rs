//! An append on the leader: hand it to Raft, and wait for each stage within its own deadline.
//!
//! The deadlines are kept here, by the task that answers, and need nothing from the writer, the
//! flusher or Raft. So they fire whichever of those is stuck.
//!
//! openraft commits and applies as soon as any majority has an entry, with or without the leader's
//! own disk. The answer here waits for the leader's flush as well.

use std::sync::Arc;
use std::time::Instant;

use raftlog_core::Flush;
use raftlog_proto::v1::{AppendResponse, Timings};
use raftlog_proto::{Failure, Outcome, limits};
use tokio::sync::watch;
use tokio::time::timeout_at;

use super::failures;
use super::validate::ValidatedBatch;
use crate::config::Timeouts;
use crate::raft::{LeaderState, Mode, Replica};
use crate::server::Node;
use crate::state::command::{CONTROL, now_ms};
use crate::state::{Applied, Refusal};
use crate::types::trace::{Abort, Permit, ProposalTracker, Stage, StageTimes};

/// An append that this node has handed to Raft.
pub struct Pending {
    node: Arc<Node>,
    replica: Arc<Replica>,
    view: watch::Receiver<LeaderState>,
    tracker: Arc<ProposalTracker>,
    topic: String,
    /// Otherwise it is a group's position, which may use the disk's reserve and is not measured.
    is_append: bool,
    goal: Stage,
    mode: Mode,
    timeouts: Timeouts,
    _permit: Permit,
}

/// Hands a batch to Raft. `view` must have shown this node as the leader.
pub async fn submit(
    node: &Arc<Node>,
    replica: &Arc<Replica>,
    view: watch::Receiver<LeaderState>,
    ValidatedBatch { body, topic, goal, deliver_at_ms, permit, arrived }: ValidatedBatch,
) -> Result<Pending, Failure> {
    if let Some(at_ms) = deliver_at_ms {
        let delay_ms = at_ms.saturating_sub(now_ms()).max(0) as usize;
        limits::check_size("deliver_at_ms", delay_ms, limits::DELAY_MS, "ms ahead")?;
    }
    let pending = Pending {
        node: node.clone(),
        replica: replica.clone(),
        view,
        tracker: ProposalTracker::new(arrived, goal, Some(permit.clone())),
        topic,
        is_append: body[0] != CONTROL,
        goal,
        mode: replica.flush_mode.current(),
        timeouts: node.dynamic.borrow().timeouts,
        _permit: permit,
    };
    pending.check_can_take_it()?;
    if !node.backlog.push(pending.tracker.clone()) {
        return Err(failures::overloaded("too many appends have yet to be committed"));
    }
    // Raft's inbox takes a message whole or not at all.
    let proposing = replica.propose(body, pending.mode.flush, pending.tracker.clone());
    match timeout_at((Instant::now() + pending.timeouts.page_cache).into(), proposing).await {
        Ok(()) => Ok(pending),
        Err(_) => Err(pending.stalled(Stage::Queue, Outcome::NotWritten)),
    }
}

impl Pending {
    /// Refuses at once what could only join a stall.
    fn check_can_take_it(&self) -> Result<(), Failure> {
        let progress = self.replica.topics.log.progress();
        if self.is_append && !self.replica.topics.state().has_room_for(&self.topic) {
            return Err(failures::refused(Refusal::TooManyTopics, &self.topic));
        } else if progress.disk_full
            || (self.is_append && self.node.telemetry.disk.is_full(&progress))
        {
            return Err(failures::disk_full("the leader's disk is"));
        } else if self.is_append && self.replica.is_majority_full() {
            return Err(failures::disk_full("the disks of a majority are"));
        }
        let writing = progress.writing_since.map(|since| (Stage::PageCache, since));
        for (stage, since) in writing.into_iter().chain(self.node.backlog.oldest_stage()) {
            // The contract has no "not written" for a flush or an apply that is late.
            let may_refuse = !matches!(stage, Stage::Flush | Stage::Apply);
            if may_refuse && since.elapsed() >= stage.timeout(&self.timeouts) {
                return Err(self.stalled(stage, Outcome::NotWritten));
            }
        }
        Ok(())
    }

    pub async fn answer(mut self) -> Result<AppendResponse, Failure> {
        let mut deposed = false;
        loop {
            let (marks, now) = (self.tracker.marks(), Instant::now());
            let Some((stage, began)) = marks.awaited() else { return self.finish(&marks) };
            let deadline = began + stage.timeout(&self.timeouts);
            if let Some(abort) = &marks.abort {
                return Err(self.aborted(abort));
            } else if deposed {
                self.record(&marks);
                return Err(failures::leader_changed());
            } else if now >= deadline {
                return Err(self.stalled(stage, Outcome::Unknown));
            }
            // Nobody wakes us when a stage ends, so look again before any later one could expire.
            let later = Stage::ALL.into_iter().filter(|&later| later > stage);
            let look_at =
                later.map(|later| now + later.timeout(&self.timeouts)).fold(deadline, Instant::min);
            tokio::select! {
                biased;
                () = self.tracker.settled() => {}
                _ = self.view.changed() => deposed = true,
                () = tokio::time::sleep_until(look_at.into()) => {}
            }
        }
    }

    fn finish(&self, marks: &StageTimes) -> Result<AppendResponse, Failure> {
        let timings = Some(self.record(marks));
        let (first, duplicate) = match marks.applied.filter(|_| self.goal == Stage::Apply) {
            Some(Applied::New(_, batch)) => (Some(batch.first.0), false),
            Some(Applied::Duplicate(first)) => (Some(first.0), true),
            Some(Applied::Refused(refusal)) => return Err(failures::refused(refusal, &self.topic)),
            Some(Applied::Delayed { is_duplicate }) => (None, is_duplicate),
            Some(Applied::Done) | None => (None, false),
        };
        // A follower may have been told to be lazy if the mode changed while the batch was out.
        let was_sync =
            self.mode.flush == Flush::Now && self.replica.flush_mode.current() == self.mode;
        let flushed = was_sync && self.goal == Stage::Apply && !self.node.config.in_memory;
        let leader = self.node.member.client_address.clone();
        Ok(AppendResponse { first_offset: first, duplicate, timings, leader, flushed })
    }

    fn aborted(&self, abort: &Abort) -> Failure {
        match abort {
            Abort::NotLeader => failures::no_leader(),
            Abort::LeaseExpired => self.stalled(Stage::Quorum, Outcome::NotWritten),
            Abort::UpgradeRequired(version) => failures::upgrade_required(*version),
            Abort::Discarded => failures::leader_changed(),
            Abort::StorageFailed(error) => failures::storage(error).with_outcome(Outcome::Unknown),
        }
    }

    fn stalled(&self, stage: Stage, outcome: Outcome) -> Failure {
        let marks = self.tracker.marks();
        // One that was turned away took no time, and would only flatter the percentiles.
        let timings = match outcome {
            Outcome::Unknown => self.record(&marks),
            Outcome::NotWritten => marks.timings(Instant::now()),
        };
        let timeout = stage.timeout(&self.timeouts);
        failures::stalled(stage, timeout, outcome, &timings, &self.replica.lagging())
    }

    fn record(&self, marks: &StageTimes) -> Timings {
        let timings = marks.timings(Instant::now());
        if self.is_append {
            self.node.telemetry.appended(
                &self.topic,
                &timings,
                marks.write,
                self.timeouts.slow_append,
            );
        }
        timings
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.tracker.answered();
    }
}
