//! The one way into the log: submit an entry to Raft, and wait for each stage within its own deadline.
//!
//! An entry is queued, written to the page cache, flushed, stored by a majority, and applied. A client
//! whose append is late is told in which of these [`Stage`]s it is stuck. The deadlines are kept by
//! the task that answers, and need nothing from the writer, the flusher or Raft. So they fire
//! whichever of those is stuck.
//!
//! openraft commits and applies as soon as any majority has an entry, with or without the leader's
//! own disk. The answer here waits for the leader's flush as well.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use raftlog_core::Flush;
use raftlog_proto::Outcome;
use raftlog_proto::v1::Timings;
use raftlog_runtime::budgets::Permit;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::{Error, Stall};
use raftlog_runtime::stage::{Stage, Timeouts};
use raftlog_state::entry::command::control_body;
use raftlog_state::entry::kind::BLANK;
use raftlog_state::stored::control;
use raftlog_state::upgrade::version_required_by;
use raftlog_state::version::Version;
use raftlog_state::{Applied, Refusal};
use raftlog_store::flush_mode::Mode;
use tokio::sync::watch;
use tokio::time::sleep_until;

use crate::Shard;
use crate::raft::tracker::{Abort, ProposalTracker, StageTimes};
use crate::raft::{Follower, LeaderState};
use crate::retries::{Original, ProducerBatch};
use crate::submissions::{Burst, Submission};

/// What an entry is for. That decides when it is refused, and how it is flushed and awaited.
///
/// | Class | From | Refused for space when the leader or a majority | Flushed |
/// | --- | --- | --- | --- |
/// | `Append` | A client | Is full | As `flush.mode` says |
/// | `Delivery` | A job | The same | The same |
/// | `Position` | A client | Is down to its reserve | The same |
/// | `Addition` | An operator | The same | Always |
/// | `Change` | An operator | Has no next segment | Always |
/// | `Relocation` | The cleaner | Has no room for it in the segments that it has | Always |
/// | `Control` | A job or an operator | Never, for any reason: a trim or a deletion is what makes room | Always |
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Append,
    Delivery,
    Position,
    /// A change that makes the state larger.
    Addition,
    /// A change that may free space, but can be repeated without end.
    Change,
    Relocation,
    Control,
}

impl Class {
    /// A client is answered at a stage's deadline. A job waits on, because it must not propose the
    /// same again while the first may still commit.
    fn has_client(self) -> bool {
        matches!(self, Self::Append | Self::Position)
    }

    /// An operator's entry is never held up by the appends in flight.
    fn joins_the_appends(self) -> bool {
        !matches!(self, Self::Addition | Self::Change | Self::Control)
    }

    fn is_always_flushed(self) -> bool {
        !matches!(self, Self::Append | Self::Delivery | Self::Position)
    }
}

/// An entry that is to be logged, and how to wait for it.
pub struct Proposal {
    pub class: Class,
    pub body: Bytes,
    /// What errors and log lines name: a topic, a group, or nothing. For an append it must be the
    /// partition's name, by which a retry is recognised.
    pub subject: String,
    /// Identifies an append's batch, so that a retry's payload is not logged again.
    pub producer_batch: Option<ProducerBatch>,
    /// Only for a body of one append with a header, which may share its entry: what its payload unpacks to.
    pub unpacked_bytes: Option<usize>,
    /// The stage after which the proposer is answered.
    pub goal: Stage,
    pub arrived: Instant,
    /// The term whose state the entry was built from. The entry is not logged in a later term.
    pub in_term: Option<u64>,
    /// The entry's share of the memory budget, kept until it has been both flushed and answered.
    pub permit: Option<Permit>,
}

impl Proposal {
    pub fn of_job(class: Class, body: Bytes) -> Self {
        Self {
            class,
            body,
            subject: String::new(),
            producer_batch: None,
            unpacked_bytes: None,
            goal: Stage::Apply,
            arrived: Instant::now(),
            in_term: None,
            permit: None,
        }
    }
}

/// A proposal that has reached its goal.
#[derive(Debug)]
pub struct Committed {
    /// `None` if the goal came before the apply.
    pub applied: Option<Applied>,
    pub timings: Timings,
    /// The entry is on the disks of a majority, the leader's among them.
    pub is_flushed: bool,
}

/// A proposal that has its place in the order of the log.
pub struct Pending {
    shard: Arc<Shard>,
    leadership: watch::Receiver<LeaderState>,
    tracker: Arc<ProposalTracker>,
    class: Class,
    subject: String,
    goal: Stage,
    /// For a retry, in whose place an empty entry was proposed.
    original: Option<Original>,
    mode: Mode,
    timeouts: Timeouts,
    /// The deadline for answering the client.
    answer_by: Option<Instant>,
    _permit: Option<Permit>,
}

impl Shard {
    /// Submits an entry to Raft. Entries are applied in the order of these calls. An error
    /// here means that nothing was written.
    ///
    /// `leadership` has last shown this node as the leader. Its next change fails the proposal.
    pub(crate) fn propose(
        self: &Arc<Self>,
        proposal: Proposal,
        leadership: watch::Receiver<LeaderState>,
    ) -> Result<Pending, Error> {
        let Proposal {
            class,
            body,
            subject,
            producer_batch,
            unpacked_bytes,
            goal,
            arrived,
            in_term,
            permit,
        } = proposal;
        let required = version_required_by(&body);
        if required > Version::FIRST && required > self.state().version() {
            return Err(Error::UpgradeRequired(required));
        }
        let key = producer_batch.as_ref().map(|batch| batch.key(&subject));
        let original = producer_batch
            .zip(key)
            .and_then(|(batch, key)| self.original_of(&subject, &batch, key));
        // An empty entry stands in for a retry, and is no original for further retries.
        let is_retry = original.is_some();
        let body = if is_retry { Bytes::from_static(&[BLANK]) } else { body };
        let key = key.filter(|_| !is_retry);
        let pending = Pending {
            original,
            shard: self.clone(),
            leadership,
            tracker: ProposalTracker::new(arrived, goal, permit.clone()),
            class,
            subject,
            goal,
            mode: self.storage.flush_mode.current(),
            timeouts: self.dynamic.borrow().timeouts,
            answer_by: None,
            _permit: permit,
        };
        if !class.has_client() {
            pending.tracker.answered();
        }
        if class.joins_the_appends() {
            pending.check_admissible(body.len())?;
            if !self.inflight.push(
                pending.tracker.clone(),
                key,
                class.has_client().then_some(arrived),
            ) {
                return Err(Error::Overloaded("too many appends have yet to be committed".into()));
            }
        } else {
            self.check_space(class, body.len(), &self.log_progress())?;
        }
        let flush = if class.is_always_flushed() { Flush::Now } else { pending.mode.flush };
        let unpacked_bytes = unpacked_bytes.filter(|_| !is_retry);
        let tracker = pending.tracker.clone();
        self.submissions.push(Submission { body, unpacked_bytes, flush, in_term, tracker });
        Ok(pending)
    }

    /// See [`Burst`].
    pub fn begin_burst(&self) -> Burst {
        self.submissions.begin_burst()
    }

    /// Proposes a control entry, and waits until it has been applied.
    pub(crate) async fn commit_control(
        self: &Arc<Self>,
        kind: control::Kind,
    ) -> Result<Committed, Error> {
        let proposal = Proposal::of_job(Class::Control, control_body(kind));
        self.propose(proposal, self.watch_leader())?.committed().await
    }

    /// Why an append may not create its topic. The state decides that again when the batch is
    /// applied, and this check only keeps a batch that would be refused out of the log.
    fn refusal_to_create(&self, name: &str) -> Option<Refusal> {
        let state = self.state();
        if state.partition(name).is_some() {
            return None;
        }
        let refusal = state.refusal_to_create(name);
        drop(state);
        if self.agreed_settings().auto_create { refusal } else { Some(Refusal::NoAutoCreate) }
    }

    /// The names of the voters that are out of touch, or lack the first uncommitted entry.
    fn lagging_voters(&self) -> Vec<String> {
        let committed = self.report().committed;
        let lags =
            |voter: &Follower| !voter.is_in_touch || (voter.lag > 0 && voter.matched <= committed);
        let lagging = self.voting_followers().into_iter().filter(lags);
        lagging.map(|voter| voter.peer.name.clone()).collect()
    }
}

impl Pending {
    /// Refuses at once what has no room, or could only join a stall.
    fn check_admissible(&self, bytes: usize) -> Result<(), Error> {
        let shard = &self.shard;
        if self.class == Class::Append
            && let Some(refusal) = shard.refusal_to_create(&self.subject)
        {
            return Err(self.refused(refusal));
        }
        // The broker holds clients back during a transfer. A job tries again later.
        if !self.class.has_client() && *shard.transfer_in_progress.borrow() {
            return Err(Error::NoLeader);
        }
        let progress = shard.log_progress();
        shard.check_space(self.class, bytes, &progress)?;
        let writing = progress.writing_since.map(|since| (Stage::PageCache, since.into()));
        for (stage, since) in [writing, shard.inflight.oldest_stage()].into_iter().flatten() {
            // The contract has no "not written" for a flush or an apply that is late.
            let may_refuse = !matches!(stage, Stage::Flush | Stage::Apply);
            if may_refuse && since.elapsed() >= stage.timeout(&self.timeouts) {
                return Err(self.stalled(stage, Outcome::NotWritten));
            }
        }
        Ok(())
    }

    /// Sets a deadline for the whole wait. The stage that the entry is in by then counts as overdue.
    pub fn answered_by(mut self, deadline: Instant) -> Self {
        self.answer_by = Some(deadline);
        self
    }

    /// Waits until the goal is reached, leadership is lost, or a client's stage is overdue.
    pub async fn committed(mut self) -> Result<Committed, Error> {
        let mut is_deposed = false;
        loop {
            let marks = self.tracker.marks();
            let Some((stage, began)) = marks.awaited() else { return self.finish(&marks) };
            let now = Instant::now();
            let stage_deadline = began + stage.timeout(&self.timeouts);
            let deadline = self.answer_by.map_or(stage_deadline, |at| at.min(stage_deadline));
            let has_deadline = self.class.has_client();
            if let Some(abort) = &marks.abort {
                return Err(self.aborted(abort));
            } else if is_deposed {
                self.record(&marks);
                return Err(Error::LeaderChanged);
            } else if has_deadline && now >= deadline {
                return Err(self.stalled(stage, Outcome::Unknown));
            }
            // Nobody wakes us when a stage ends, so look again before any later one could expire.
            let later_stages = Stage::ALL.into_iter().filter(|&later| later > stage);
            let later_deadlines = later_stages.map(|later| now + later.timeout(&self.timeouts));
            let look_at = later_deadlines.fold(deadline, Instant::min);
            tokio::select! {
                biased;
                () = self.tracker.settled() => {}
                _ = self.leadership.changed() => is_deposed = true,
                () = sleep_until(look_at), if has_deadline => {}
            }
        }
    }

    fn finish(&self, marks: &StageTimes) -> Result<Committed, Error> {
        let timings = self.record(marks);
        let applied = match &self.original {
            Some(original) => Some(original.answer_to_retry()?),
            None => marks.applied.clone().filter(|_| self.goal == Stage::Apply),
        };
        if let Some(Applied::Refused(refusal)) = applied {
            return Err(self.refused(refusal));
        }
        // A follower may have been told to be lazy if the mode changed while the entry was out.
        let was_sync =
            self.mode.flush == Flush::Now && self.shard.storage.flush_mode.current() == self.mode;
        let is_flushed = was_sync && self.goal == Stage::Apply && !self.shard.in_memory;
        Ok(Committed { applied, timings, is_flushed })
    }

    fn refused(&self, refusal: Refusal) -> Error {
        Error::Refused { refusal, topic: self.subject.clone() }
    }

    fn aborted(&self, abort: &Abort) -> Error {
        match abort {
            Abort::NotLeader => Error::NoLeader,
            Abort::CutOff => self.stalled(Stage::Quorum, Outcome::NotWritten),
            Abort::Discarded => Error::LeaderChanged,
            Abort::StorageFailed(error) => Error::WriteFailed(error.clone().into()),
        }
    }

    fn stalled(&self, stage: Stage, outcome: Outcome) -> Error {
        let marks = self.tracker.marks();
        // A proposal that was turned away took no time, and would only flatter the percentiles.
        let timings = match outcome {
            Outcome::Unknown => self.record(&marks),
            Outcome::NotWritten => marks.timings(Instant::now()),
        };
        let began = marks.awaited().map(|(_, began)| began);
        let allowed =
            self.answer_by.zip(began).map_or(Duration::MAX, |(deadline, began)| deadline - began);
        let allowed_in_whole_ms = Duration::from_millis(allowed.as_millis() as u64);
        let timeout = stage.timeout(&self.timeouts).min(allowed_in_whole_ms);
        let lagging = self.shard.lagging_voters();
        Error::Stalled(Box::new(Stall { stage, timeout, outcome, timings, lagging }))
    }

    /// Returns the time that each stage has taken. Only an append's go into the metrics.
    fn record(&self, marks: &StageTimes) -> Timings {
        let timings = marks.timings(Instant::now());
        if self.class == Class::Append {
            let metrics = &self.shard.storage.metrics;
            metrics.appended(&self.subject, &timings, marks.write, self.timeouts.slow_append);
        }
        timings
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.tracker.answered();
    }
}
