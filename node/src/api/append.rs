//! One append: find the leader, hand the batch to Raft, and wait for every stage.
//!
//! openraft commits and applies as soon as any majority has an entry, with or without the leader's
//! own disk. The answer here waits for the leader's flush as well.

use std::sync::Arc;
use std::time::{Duration, Instant};

use raftlog_proto::v1::AppendResponse;
use raftlog_proto::{Failure, Outcome};
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::timeout_at;
use tonic::Status;

use super::admission::WhenFull;
use super::framing::Incoming;
use super::validate::{Valid, validate};
use super::{failures, forward};
use crate::ledger::{Applied, Refusal};
use crate::raft::{Replica, Route, View};
use crate::server::Node;
use crate::ticket::{Abort, Marks, Stage, Ticket};

/// How long a call waits for a leader. It outlasts an ordinary election.
pub const LEADER_WAIT: Duration = Duration::from_millis(1500);

pub async fn unary(node: &Arc<Node>, mut incoming: Incoming) -> Result<AppendResponse, Status> {
    let length = incoming.length().await?;
    let admitted = node.admission.receive(&mut incoming, length, WhenFull::Refuse).await?;
    incoming.end().await?;
    let append = validate(admitted)?;

    let mut search = Search::new(node, &append);
    loop {
        let Leader { replica, view, route } = search.next().await?;
        match route {
            Route::Peer(leader) => match forward::unary(&leader, view, &append).await {
                Err(forward::Failed::NotSent) => {}
                Err(forward::Failed::Status(status)) => return Err(status),
                Ok(response) => return Ok(response),
            },
            _ => return Ok(submit(node, replica, view, append).await?.answer().await?),
        }
    }
}

/// A leader, and a receiver that sees the next change of leader.
pub struct Leader<'a> {
    pub replica: &'a Arc<Replica>,
    pub view: watch::Receiver<View>,
    pub route: Route,
}

/// Looks for a leader on behalf of one append.
pub struct Search<'a> {
    node: &'a Node,
    deadline: Instant,
    tried: Option<View>,
}

impl<'a> Search<'a> {
    pub fn new(node: &'a Node, append: &Valid) -> Self {
        Self { node, deadline: append.arrived + LEADER_WAIT, tried: None }
    }

    /// Waits for a leader other than the one that it returned last.
    pub async fn next(&mut self) -> Result<Leader<'a>, Failure> {
        if self.node.stopping.initialized() {
            return Err(failures::stopping());
        }
        let found = timeout_at(self.deadline.into(), async {
            let replica = self.node.replica.wait().await;
            let mut view = replica.view();
            let is_new = |it: &View| it.route != Route::Nowhere && Some(it) != self.tried.as_ref();
            let seen = view.wait_for(is_new).await.ok()?.clone();
            Some((Leader { replica, view, route: seen.route.clone() }, seen))
        });
        let (leader, seen) = found.await.ok().flatten().ok_or_else(failures::no_leader)?;
        self.tried = Some(seen);
        Ok(leader)
    }
}

/// Hands a batch to Raft. `view` must have shown this node as the leader.
pub async fn submit(
    node: &Arc<Node>,
    replica: &Arc<Replica>,
    view: watch::Receiver<View>,
    Valid { body, topic, permit, arrived }: Valid,
) -> Result<Pending, Failure> {
    if !replica.topics.ledger().has_room_for(&topic) {
        return Err(failures::refused(Refusal::TooManyTopics));
    }
    if replica.topics.log.progress().disk_full {
        return Err(failures::disk_full());
    }
    let ticket = Ticket::new(arrived, Some(permit.clone()));
    replica.propose(body, ticket.clone()).await;
    Ok(Pending { node: node.clone(), replica: replica.clone(), view, ticket, _permit: permit })
}

/// An append that this node has handed to Raft.
pub struct Pending {
    node: Arc<Node>,
    replica: Arc<Replica>,
    view: watch::Receiver<View>,
    ticket: Arc<Ticket>,
    _permit: Arc<OwnedSemaphorePermit>,
}

impl Pending {
    pub async fn answer(mut self) -> Result<AppendResponse, Failure> {
        let timeouts = self.node.config.timeouts;
        let mut deposed = false;
        loop {
            let (marks, now) = (self.ticket.marks(), Instant::now());
            let Some((stage, began)) = marks.current() else { return self.finish(&marks, now) };
            let deadline = began + stage.timeout(&timeouts);
            if let Some(abort) = &marks.abort {
                return Err(self.aborted(abort, &marks, now));
            } else if deposed {
                return Err(failures::leader_changed());
            } else if now >= deadline {
                return Err(self.stalled(stage, Outcome::Unknown, &marks, now));
            }
            // Nobody wakes us when a stage ends, so look again before any later one could expire.
            let soonest = Stage::ALL.map(|later| now + later.timeout(&timeouts)).into_iter().min();
            tokio::select! {
                biased;
                () = self.ticket.settled() => {}
                _ = self.view.changed() => deposed = true,
                () = tokio::time::sleep_until(deadline.min(soonest.unwrap_or(deadline)).into()) => {}
            }
        }
    }

    fn finish(&self, marks: &Marks, now: Instant) -> Result<AppendResponse, Failure> {
        let (first, duplicate) = match marks.applied {
            Some(Applied::New(_, batch)) => (batch.first, false),
            Some(Applied::Duplicate(first)) => (first, true),
            Some(Applied::Refused(refusal)) => return Err(failures::refused(refusal)),
            None => return Err(failures::leader_changed()),
        };
        Ok(AppendResponse {
            first_offset: Some(first.0),
            duplicate,
            timings: Some(marks.timings(now)),
            leader: self.node.member.client_address.clone(),
            flushed: true,
        })
    }

    fn aborted(&self, abort: &Abort, marks: &Marks, now: Instant) -> Failure {
        match abort {
            Abort::NotLeader => failures::no_leader(),
            Abort::LeaseExpired => self.stalled(Stage::Quorum, Outcome::NotWritten, marks, now),
            Abort::Discarded => failures::leader_changed(),
            Abort::StorageFailed(error) => failures::storage(error).with_outcome(Outcome::Unknown),
        }
    }

    fn stalled(&self, stage: Stage, outcome: Outcome, marks: &Marks, now: Instant) -> Failure {
        let timeout = stage.timeout(&self.node.config.timeouts);
        failures::stalled(stage, timeout, outcome, &marks.timings(now), &self.replica.lagging())
    }
}
