//! What happens when entries that were acknowledged turn out to be gone.
//!
//! Raft assumes that this never happens, and openraft does not even compare the entries below its
//! commit index. In the async flush mode it does happen, and is that mode's price. But replicas
//! must still end up equal, so both ends check before openraft sees a message.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Result, ensure};
use openraft::errors::Fatal;
use openraft::raft::AppendEntriesRequest;
use raftlog_core::LogIndex;
use tonic::Status;

use super::Replica;
use super::convert::id_to_core;
use super::types::{LogId, Types};
use crate::blocking::blocking;
use crate::state::command::version_of;
use crate::transport::Peer;
use crate::types::pb::peer;

/// On a leader, when a follower says that it lacks an entry. An error keeps that from openraft.
pub async fn check_follower(
    replica: &Replica,
    follower: &Peer,
    lacking: u64,
) -> Result<(), Status> {
    if replica.matched_by(follower) < Some(LogIndex(lacking)) {
        return Ok(());
    }
    if !replica.flush_mode.has_asked_for_async() {
        // It learns this when it next asks for its standing, and comes back under a new id.
        follower.has_lost_data.store(true, Ordering::Relaxed);
        let problem = "it lacks entries that it had flushed: was its folder put back from a copy?";
        return follower.note(Err(Status::data_loss(problem)));
    }
    tracing::warn!(follower = %follower.name, "a follower has lost its unflushed tail");
    match replica.raft.trigger().allow_next_revert(&follower.id, true).await {
        Ok(Ok(())) => Ok(()),
        _ => Err(Status::unavailable("this node no longer leads it")),
    }
}

/// On a follower, checks one replication stream against what this node holds to be committed.
pub struct DivergenceCheck {
    replica: Arc<Replica>,
    /// What was committed here when the stream began. Later commits come from this same leader.
    committed: Option<Option<LogId>>,
}

impl DivergenceCheck {
    pub fn new(replica: Arc<Replica>) -> Self {
        Self { replica, committed: None }
    }

    /// `None` ends the stream.
    pub async fn admit(
        &mut self,
        message: peer::AppendEntries,
    ) -> Option<AppendEntriesRequest<Types>> {
        let is_lazy = message.lazy.is_some();
        // A node that joined after an upgrade learns of it from the log.
        if let Some(version) = message.entries.iter().map(|entry| version_of(&entry.body)).max() {
            let stored = self.replica.store_marker(version).await;
            stored
                .inspect_err(|error| tracing::warn!(%error, "cannot take the leader's entries"))
                .ok()?;
        }
        let request = message.into_raft().ok()?;
        match self.check(&request, is_lazy).await {
            Ok(agrees) => agrees.then_some(request),
            // Whatever stopped Raft has raised the alarm, if there is cause to.
            Err(error) if error.is::<Fatal<Types>>() => None,
            Err(error) => {
                self.replica.alarm.raise(error);
                None
            }
        }
    }

    async fn check(
        &mut self,
        request: &AppendEntriesRequest<Types>,
        is_lazy: bool,
    ) -> Result<bool> {
        if is_lazy {
            self.replica.flush_mode.record_async().await?;
        }
        let committed = match self.committed {
            Some(committed) => committed,
            None => *self.committed.insert(self.fence(request).await?),
        };
        let Some(committed) = committed else { return Ok(true) };
        // Logs that agree on an entry agree on all before it, and so do one leader's entries.
        let ids = request.prev_log_id.into_iter().chain(request.entries.iter().map(|it| it.log_id));
        let theirs = ids.take_while(|id| id.index <= committed.index).last();
        let Some(theirs) = theirs.filter(|id| id.leader_id != committed.leader_id) else {
            return Ok(true);
        };
        let index = LogIndex(theirs.index);
        let ours = self.replica.repairer.read(index..index.next(), 0).await?.pop();
        if ours.is_none_or(|ours| ours.id == id_to_core(theirs)) {
            return Ok(true);
        }
        self.drop_from(index).await.map(|()| false)
    }

    /// Makes Raft follow the stream's leader, so that no earlier one can commit anything more, and
    /// returns the commit. `None` also if Raft knows a later leader, and will refuse the stream.
    async fn fence(&self, request: &AppendEntriesRequest<Types>) -> Result<Option<LogId>> {
        let (raft, vote) = (&self.replica.raft, request.vote);
        let empty =
            AppendEntriesRequest { vote, prev_log_id: None, entries: vec![], leader_commit: None };
        raft.append_entries(empty).await.map_err(|_| Fatal::<Types>::Stopped)?;
        let committed = move |state: &openraft::RaftState<Types>| {
            state.local_committed().copied().filter(|_| *state.vote_ref() == vote)
        };
        Ok(raft.with_raft_state(committed).await?)
    }

    /// Cuts the log, and starts the process afresh so that the state is rebuilt from the rest.
    async fn drop_from(&self, index: LogIndex) -> Result<()> {
        let problem = format!("the leader has another entry {index} than the one committed here");
        ensure!(
            self.replica.flush_mode.has_been_async(),
            "{problem}. The other nodes have lost flushed data, and this folder may hold the only \
             copy of some records: keep it"
        );
        let log = self.replica.topics.log.clone();
        self.replica.stop_raft().await?;
        log.forget_committed();
        blocking(move || log.truncate(index)).await?;
        self.replica
            .alarm
            .restart(format!("{problem}: a majority lost it in the async flush mode"));
        Ok(())
    }
}
