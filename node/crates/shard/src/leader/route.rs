//! A leader that has been found for one request: this node, or another.

use std::sync::Arc;

use raftlog_runtime::budgets::WhenFull;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_state::entry::command::control_body;
use raftlog_state::stored::control;
use tokio::sync::watch;

use crate::Shard;
use crate::leader::Leadership;
use crate::peers::Peer;
use crate::propose::{Class, Pending, Proposal};
use crate::raft::{Leader, LeaderState};

/// Where a request must go to reach the leader.
pub enum Route {
    Local(LocalLeader),
    Remote(RemoteLeader),
}

pub struct RemoteLeader {
    pub peer: Peer,
    /// Sees the next change of leader.
    pub changes: watch::Receiver<LeaderState>,
}

/// The right to make one proposal in this node's term. A transfer of leadership waits while any such
/// right exists, so give it up before waiting for anything long.
pub struct LocalLeader {
    pub(super) leadership: Arc<Leadership>,
    /// Sees the next change of leader.
    changes: watch::Receiver<LeaderState>,
    _counted: Arc<()>,
}

impl LocalLeader {
    pub fn shard(&self) -> &Arc<Shard> {
        &self.leadership.shard
    }

    pub fn term(&self) -> u64 {
        self.leadership.term
    }

    /// Gives up the right to propose.
    pub fn into_shard(self) -> Arc<Shard> {
        self.shard().clone()
    }

    /// Gives up the right to propose, for a request that goes on within the term.
    pub(super) fn into_leadership(self) -> Arc<Leadership> {
        self.leadership
    }

    pub fn propose(self, proposal: Proposal) -> Result<Pending, Error> {
        self.leadership.shard.propose(proposal, self.changes)
    }

    /// Commits a group's position or generation. The entry takes the same way as a batch, with the same
    /// bounds and deadlines. `subject` is for the errors.
    pub async fn commit_group_entry(
        self,
        subject: String,
        entry: control::Kind,
        in_term: Option<u64>,
    ) -> Result<(), Error> {
        let arrived = Instant::now();
        let body = control_body(entry);
        let admission = &self.shard().budgets().admission;
        let permit = Some(admission.reserve(None, body.len(), WhenFull::Wait).await?);
        let proposal = Proposal {
            subject,
            arrived,
            in_term,
            permit,
            ..Proposal::of_job(Class::Position, body)
        };
        self.propose(proposal)?.committed().await.map(drop)
    }
}

impl Leadership {
    /// Waits out a transfer of leadership. Fails if the term ends first.
    pub(super) async fn right_to_propose(&self) -> Result<LocalLeader, Error> {
        tokio::select! {
            biased;
            () = self.ended.cancelled() => Err(Error::NoLeader),
            (_, route) = self.shard.wait_for_leader(None) => match route {
                Route::Local(leader) if leader.term() == self.term => Ok(leader),
                _ => Err(Error::NoLeader),
            },
        }
    }
}

impl Shard {
    /// Waits for a leader that takes proposals, other than `tried`. Without a leader it waits for ever, so
    /// the caller needs a deadline.
    pub async fn wait_for_leader(&self, tried: Option<&LeaderState>) -> (LeaderState, Route) {
        let mut changes = self.watch_leader();
        // All the senders live as long as the shard, so no channel closes.
        loop {
            let state = changes.borrow_and_update().clone();
            match &state.leader {
                _ if Some(&state) == tried => _ = changes.changed().await,
                Leader::Unknown => _ = changes.changed().await,
                Leader::Remote(peer) => {
                    let peer = peer.clone();
                    return (state, Route::Remote(RemoteLeader { peer, changes }));
                }
                Leader::Local => {
                    let Some(leadership) = self.leadership_of(state.term) else {
                        // Boxed, so that no append carries its size.
                        Box::pin(self.wait_for_leadership_of(state.term, &mut changes)).await;
                        continue;
                    };
                    // Counted before the look, so that a transfer which begins in between waits.
                    let _counted = self.proposers.clone();
                    if !*self.transfer_in_progress.borrow() {
                        let leader = LocalLeader { leadership, changes, _counted };
                        return (state, Route::Local(leader));
                    }
                    drop(_counted);
                    let mut transfer = self.transfer_in_progress.subscribe();
                    transfer.wait_for(|is_moving| !is_moving).await.ok();
                }
            }
        }
    }

    fn leadership_of(&self, term: u64) -> Option<Arc<Leadership>> {
        self.leadership.borrow().as_ref().filter(|leadership| leadership.term == term).cloned()
    }

    /// Returns once the [`Leadership`] of that term has begun, or else at the next change of leader.
    async fn wait_for_leadership_of(&self, term: u64, changes: &mut watch::Receiver<LeaderState>) {
        let mut leadership = self.leadership.subscribe();
        let has_begun = |now: &Option<Arc<Leadership>>| {
            now.as_ref().is_some_and(|leadership| leadership.term == term)
        };
        tokio::select! {
            biased;
            _ = leadership.wait_for(has_begun) => {}
            _ = changes.changed() => {}
        }
    }
}
