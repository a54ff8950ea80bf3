//! `Append`, and the search for a leader that every append begins with.

use std::sync::Arc;
use std::time::{Duration, Instant};

use raftlog_proto::Failure;
use raftlog_proto::v1::AppendResponse;
use tokio::sync::watch;
use tokio::time::timeout_at;
use tonic::Status;

use super::admission::WhenFull;
use super::framing::Incoming;
use super::propose::submit;
use super::validate::{ValidatedBatch, validate};
use super::{Call, failures, forward};
use crate::auth::Right;
use crate::raft::{Leader, LeaderState, Replica};
use crate::server::Node;

/// How long a call waits for a leader. It outlasts an ordinary election.
pub const LEADER_WAIT: Duration = Duration::from_millis(1500);

pub async fn unary(call: &Call, mut incoming: Incoming) -> Result<AppendResponse, Status> {
    let (Call { node, visitor, .. }, length) = (call, incoming.length().await?);
    let admitted = node.admission.receive(visitor, &mut incoming, length, WhenFull::Refuse).await?;
    incoming.end().await?;
    let append = validate(admitted)?;
    call.require(Right::Append(&append.topic))?;
    place(node, append).await
}

/// Appends here, or through the leader.
pub async fn place(node: &Arc<Node>, append: ValidatedBatch) -> Result<AppendResponse, Status> {
    let mut search = LeaderResolver::new(node);
    loop {
        let Resolved { replica, view, route } = search.next().await?;
        match route {
            Leader::Remote(leader) => {
                match Box::pin(forward::unary(&leader, view, &append)).await {
                    Err(forward::Failed::NotSent) => {}
                    Err(forward::Failed::Status(status)) => return Err(status),
                    Ok(response) => return Ok(response),
                }
            }
            _ => return Ok(submit(node, replica, view, append).await?.answer().await?),
        }
    }
}

/// A leader, and a receiver that sees the next change of leader.
pub struct Resolved<'a> {
    pub replica: &'a Arc<Replica>,
    pub view: watch::Receiver<LeaderState>,
    pub route: Leader,
}

/// Looks for a leader on behalf of one append.
pub struct LeaderResolver<'a> {
    node: &'a Node,
    deadline: Instant,
    tried: Option<LeaderState>,
}

impl<'a> LeaderResolver<'a> {
    pub fn new(node: &'a Node) -> Self {
        Self { node, deadline: Instant::now() + LEADER_WAIT, tried: None }
    }

    /// Waits for a leader other than the one that it returned last.
    pub async fn next(&mut self) -> Result<Resolved<'a>, Failure> {
        if self.node.stopping.initialized() {
            return Err(failures::stopping());
        }
        let found = timeout_at(self.deadline.into(), async {
            let replica = self.node.replica.wait().await;
            let mut view = replica.view();
            let is_new =
                |it: &LeaderState| it.route != Leader::Unknown && Some(it) != self.tried.as_ref();
            let mut seen = view.wait_for(is_new).await.ok()?.clone();
            while seen.route == Leader::Local && *replica.transfer_in_progress.borrow() {
                replica
                    .transfer_in_progress
                    .subscribe()
                    .wait_for(|transfer_in_progress| !transfer_in_progress)
                    .await
                    .ok()?;
                seen = view.wait_for(is_new).await.ok()?.clone();
            }
            Some((Resolved { replica, view, route: seen.route.clone() }, seen))
        });
        let (leader, seen) = found.await.ok().flatten().ok_or_else(failures::no_leader)?;
        self.tried = Some(seen);
        Ok(leader)
    }
}
