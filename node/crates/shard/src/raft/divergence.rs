//! What happens when entries that were acknowledged turn out to be gone.
//!
//! Raft assumes that this never happens, and openraft does not even compare the entries below its
//! commit index. In the async flush mode it does happen, and is that mode's price. But replicas
//! must still end up equal, so both ends check before openraft sees a message.

use std::sync::Arc;

use anyhow::{Result, ensure};
use openraft::errors::Fatal;
use openraft::raft::AppendEntriesRequest;
use raftlog_core::LogIndex;
use raftlog_runtime::exit::Exit;
use raftlog_state::upgrade::version_of;
use tonic::Status;

use crate::peer_api;
use crate::peers::Peer;
use crate::raft::Replica;
use crate::raft::convert::id_to_core;
use crate::raft::types::{LogId, Types};

/// Runs on a leader when a follower says that it lacks an entry. If the follower had acknowledged
/// that entry, it has lost data. An error keeps the follower's answer from openraft.
pub(super) async fn check_follower(
    replica: &Replica,
    follower: &Peer,
    lacking: u64,
) -> Result<(), Status> {
    if replica.matched_by(follower) < Some(LogIndex(lacking)) {
        return Ok(());
    }
    if !replica.storage().flush_mode.has_asked_for_async() {
        // The follower learns this when it next asks for its status, and returns under a new id.
        follower.mark_data_lost();
        let problem = "it lacks entries that it had flushed: was its folder put back from a copy?";
        return follower.note(Err(Status::data_loss(problem)));
    }
    tracing::warn!(follower = %follower.name, "a follower has lost its unflushed tail");
    let is_allowed = true;
    match replica.raft.trigger().allow_next_revert(&follower.id, is_allowed).await {
        Ok(Ok(())) => Ok(()),
        _ => Err(Status::unavailable("this node no longer leads it")),
    }
}

/// On a follower, checks one replication stream against what this node holds to be committed.
pub(super) struct DivergenceCheck {
    replica: Arc<Replica>,
    /// What was committed here when the stream began, once the first request has come. Later commits
    /// come from this same leader.
    committed: Option<Option<LogId>>,
}

impl DivergenceCheck {
    pub fn new(replica: Arc<Replica>) -> Self {
        Self { replica, committed: None }
    }

    /// Turns a message into a request for openraft. `None` ends the stream.
    pub async fn admit(
        &mut self,
        message: peer_api::AppendEntries,
    ) -> Option<AppendEntriesRequest<Types>> {
        let is_lazy = message.lazy.is_some();
        // A node that joined after an upgrade learns of it from the log.
        if let Some(version) = message.entries.iter().map(|entry| version_of(&entry.body)).max()
            && let Err(error) = self.replica.storage().store_marker(version).await
        {
            tracing::warn!(%error, "cannot take the leader's entries");
            return None;
        }
        let request = message.into_raft().ok()?;
        self.replica.heard_from(request.vote);
        match self.check(&request, is_lazy).await {
            Ok(agrees) => agrees.then_some(request),
            // Whatever stopped Raft has raised the exit, if there is cause to.
            Err(error) if error.is::<Fatal<Types>>() => None,
            Err(error) => {
                self.replica.storage().exit.fail(error);
                None
            }
        }
    }

    /// Returns whether the request agrees with what is committed here.
    async fn check(
        &mut self,
        request: &AppendEntriesRequest<Types>,
        is_lazy: bool,
    ) -> Result<bool> {
        if is_lazy {
            self.replica.storage().record_async().await?;
        }
        let committed = match self.committed {
            Some(committed) => committed,
            None => *self.committed.insert(self.fence(request).await?),
        };
        let Some(committed) = committed else { return Ok(true) };
        // Logs that agree on an entry agree on all before it, and so do one leader's entries.
        let entry_ids = request.entries.iter().map(|entry| entry.log_id);
        let ids = request.prev_log_id.into_iter().chain(entry_ids);
        let theirs = ids.take_while(|id| id.index <= committed.index).last();
        let Some(theirs) = theirs.filter(|id| id.leader_id != committed.leader_id) else {
            return Ok(true);
        };
        let index = LogIndex(theirs.index);
        let ours = self.replica.repairer.entry(index).await?;
        if ours.is_none_or(|ours| ours.id == id_to_core(theirs)) {
            return Ok(true);
        }
        // A task of its own, because the stream that runs this check ends when Raft stops.
        let replica = self.replica.clone();
        self.replica.storage().env.spawn(async move {
            if let Err(error) = truncate_and_reopen(&replica, index).await {
                replica.storage().exit.fail(error);
            }
        });
        Ok(false)
    }

    /// Makes Raft follow the stream's leader, so that no earlier leader can commit anything more,
    /// and returns the commit. `None` also if Raft knows a later leader, and will refuse the stream.
    async fn fence(&self, request: &AppendEntriesRequest<Types>) -> Result<Option<LogId>> {
        let raft = &self.replica.raft;
        let vote = request.vote;
        let empty =
            AppendEntriesRequest { vote, prev_log_id: None, entries: vec![], leader_commit: None };
        // A refusal shows in the vote below.
        let _answer = raft.append_entries(empty).await.map_err(|_| Fatal::<Types>::Stopped)?;
        let committed = move |state: &openraft::RaftState<Types>| {
            state.local_committed().copied().filter(|_| *state.vote_ref() == vote)
        };
        Ok(raft.with_raft_state(committed).await?)
    }
}

/// Cuts the log, and has the shard reopened so that the state is rebuilt from the rest.
async fn truncate_and_reopen(replica: &Replica, index: LogIndex) -> Result<()> {
    let problem = format!("the leader has another entry {index} than the one committed here");
    ensure!(
        replica.storage().flush_mode.has_been_async(),
        "{problem}. The other nodes have lost flushed data, and this folder may hold the only \
             copy of some records: keep it"
    );
    let storage = replica.storage();
    replica.stop().await?;
    storage.log.forget_committed();
    storage.blocking(move |storage| storage.log.truncate(index)).await?;
    let cause = format!("{problem}: a majority lost it in the async flush mode");
    storage.exit.raise(Exit::Reopen(cause));
    Ok(())
}
