//! The calls for operators.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use raftlog_proto::v1::{
    BackupRequest, DescribeCleaningRequest, DescribeClusterRequest, FinishUpgradeRequest,
    ListMembersRequest, RemoveMemberRequest, StartCleaningRequest, StatusRequest,
    TransferLeaderRequest,
};
use tokio::time::timeout;
use tonic::Streaming;

use crate::endpoints::Node;
use crate::{
    BackupChunk, Client, DescribeCleaningResponse, DescribeClusterResponse, Error,
    FinishUpgradeResponse, Member, Reason, StatusResponse,
};

/// By default a node answers a status call within a second. This leaves time to connect.
const STATUS_TIMEOUT: Duration = Duration::from_millis(1500);
/// The longest election timeout.
const MAX_STATUS_TIMEOUT: Duration = Duration::from_secs(60);

impl Client {
    /// Describes the cluster, with no retries. All nodes are asked at once, and the first that sees
    /// a leader is believed.
    ///
    /// A node that gives no sign of life for 1.5 s is passed over. A node that is alive waits for the
    /// others for up to its `raft.election_timeout`.
    pub async fn status(&self) -> Result<StatusResponse, Error> {
        let ask = |node: Arc<Node>| async move {
            let mut admin = node.admin();
            let answer = admin.status(StatusRequest::default());
            let answer = node.connection.wait_while_alive(STATUS_TIMEOUT, answer);
            let answer = timeout(MAX_STATUS_TIMEOUT, answer).await.ok().flatten();
            self.endpoints.accept(&node, answer.ok_or_else(|| node.silent())?)
        };
        let mut answers: FuturesUnordered<_> = self.endpoints.all().into_iter().map(ask).collect();
        let mut best = Err(self.endpoints.current().silent());
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(status) if status.leader.is_some() => return Ok(status),
                other if best.is_err() => best = other,
                _ => {}
            }
        }
        best
    }

    /// The members, sorted by name.
    pub async fn members(&self) -> Result<Vec<Member>, Error> {
        let call =
            |node: Arc<Node>, request| async move { node.admin().list_members(request).await };
        Ok(self.call(ListMembersRequest {}, call).await?.members)
    }

    /// Takes a member out, unless the rest would have no quorum. If the member is running, it then exits.
    pub async fn remove_member(&self, name: &str) -> Result<(), Error> {
        let existed = self.members().await?.iter().any(|member| member.name == name);
        let attempts = AtomicU32::new(0);
        let call = |node: Arc<Node>, request| {
            attempts.fetch_add(1, Ordering::Relaxed);
            async move { node.admin().remove_member(request).await }
        };
        let answer = self.call(RemoveMemberRequest { name: name.to_owned() }, call).await;
        // An earlier attempt may have removed the member, and its answer been lost.
        let may_be_done = existed && attempts.into_inner() > 1;
        match answer {
            Err(error) if may_be_done && error.reason() == Some(Reason::MemberNotFound) => Ok(()),
            answer => answer.map(drop),
        }
    }

    /// Returns once the named voter leads.
    pub async fn transfer_leader(&self, name: &str) -> Result<(), Error> {
        let call =
            |node: Arc<Node>, request| async move { node.admin().transfer_leader(request).await };
        self.call(TransferLeaderRequest { name: name.to_owned() }, call).await.map(drop)
    }

    /// The cluster version, and the versions that each member supports.
    pub async fn describe_cluster(&self) -> Result<DescribeClusterResponse, Error> {
        let call = |node: Arc<Node>, request| async move {
            node.cluster().describe_cluster(request).await
        };
        self.call(DescribeClusterRequest::default(), call).await
    }

    /// Raises the cluster version, if every member supports a later one. After this, the old
    /// binary cannot be put back. It succeeds if there is nothing to do.
    pub async fn finish_upgrade(&self) -> Result<FinishUpgradeResponse, Error> {
        let call =
            |node: Arc<Node>, request| async move { node.cluster().finish_upgrade(request).await };
        self.call(FinishUpgradeRequest::default(), call).await
    }

    /// Begins to rid every member's files of all that is hidden or superseded now, and returns the
    /// goal to pass to [`Client::describe_cleaning`]. The cluster goes on by itself.
    pub async fn start_cleaning(&self) -> Result<u64, Error> {
        let call =
            |node: Arc<Node>, request| async move { node.cluster().start_cleaning(request).await };
        Ok(self.call(StartCleaningRequest::default(), call).await?.goal)
    }

    /// A member is clean once its `deleted_before` has reached the goal. Without a goal, it says how
    /// much a cleaning would copy.
    pub async fn describe_cleaning(
        &self,
        goal: Option<u64>,
    ) -> Result<DescribeCleaningResponse, Error> {
        let call = |node: Arc<Node>, request| async move {
            node.cluster().describe_cleaning(request).await
        };
        self.call(DescribeCleaningRequest { goal }, call).await
    }

    /// Begins a backup of everything that has been acknowledged.
    pub async fn backup(&self) -> Result<Backup, Error> {
        let call = |node: Arc<Node>, request| async move {
            let answer = node.admin().backup(request).await;
            answer.map(|answer| answer.map(|chunks| Backup { node, chunks }))
        };
        self.call(BackupRequest {}, call).await
    }
}

/// A backup on its way from one node. After an error, begin another.
pub struct Backup {
    node: Arc<Node>,
    chunks: Streaming<BackupChunk>,
}

impl Backup {
    /// The next piece of the file that `raftlog restore` takes. `None` at its end.
    pub async fn next(&mut self) -> Result<Option<BackupChunk>, Error> {
        self.chunks.message().await.map_err(|status| self.node.error(&status))
    }
}
