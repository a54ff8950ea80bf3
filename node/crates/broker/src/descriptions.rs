//! What each member of the cluster says of itself.
//!
//! The status, the cleaning report and the count of replicas all need facts that only each member
//! knows. A member answers even if its disk or Raft is stuck, which is when the answer matters
//! most.

use futures_util::future::join_all;
use raftlog_cluster::Shutdown;
use raftlog_cluster::router::{Router, ShardId};
use raftlog_proto::v1::{NodeStatus, Role};
use raftlog_shard::Shard;
use raftlog_shard::peer_api::{DescribeRequest, Description};
use raftlog_state::stored::Member;
use tokio::time::timeout;

/// This node's own answer.
pub(crate) async fn describe_self(router: &Router, request: DescribeRequest) -> Description {
    let node = router.node();
    let versions = Some(node.versions());
    let Some(shard) = router.local(ShardId::Catalog) else {
        let status = Some(bare_status(&node.member(), Role::Learner));
        return Description { status, is_unready: true, versions, ..Description::default() };
    };
    let has_quorum = shard.report().role == Role::Leader
        && timeout(node.timing().round_trip, shard.has_quorum()).await == Ok(true);
    // In this order, no figure can be ahead of one that it follows.
    let applied = shard.applied();
    let report = shard.report();
    let progress = shard.log_progress();
    let dynamic = node.dynamic().clone();
    let mut status = NodeStatus {
        is_async: shard.is_async(),
        is_damaged: shard.has_unrepaired_damage(),
        disk: Some(shard.disk()),
        archive: Some(shard.archive_status()),
        written_index: progress.written.map(|index| index.0),
        flushed_index: progress.flushed.map(|index| index.0),
        committed_index: report.committed,
        applied_index: applied.map(|index| index.0),
        ..bare_status(shard.member(), report.role)
    };
    node.metrics().describe_appends(&mut status, request.history);
    let peers = shard.followers().into_iter().map(|follower| follower.peer);
    Description {
        status: Some(status),
        term: report.term,
        has_quorum,
        differing: peers.filter(|peer| peer.differs()).map(|peer| peer.id).collect(),
        is_unready: node.has_reached(Shutdown::Leaving),
        prefers_another: dynamic.prefers_another_to(&shard.member().name),
        versions,
        laggards: shard.laggards(),
        deleted_before: shard.deleted_before().0,
        has_files_as_of: shard.has_files_as_of(),
        short_of_room: if has_quorum { shard.short_of_room() } else { Vec::new() },
    }
}

/// Asks all the members at once. A member that does not answer gets an empty description.
pub(crate) async fn describe_members(
    router: &Router,
    shard: &Shard,
    members: &[Member],
    request: DescribeRequest,
) -> Vec<Description> {
    let ask = async |member: &Member| {
        if member.node_id == shard.member().node_id {
            return describe_self(router, request).await;
        }
        shard.peers().get(member).describe(request).await.unwrap_or_default()
    };
    join_all(members.iter().map(ask)).await
}

/// A status with no figures.
pub(crate) fn bare_status(member: &Member, role: Role) -> NodeStatus {
    NodeStatus {
        name: member.name.clone(),
        address: member.client_address.clone(),
        role: role.into(),
        ..NodeStatus::default()
    }
}

/// The description of the leader that has a quorum. If several say so, the latest term wins.
pub(crate) fn leading(descriptions: &[Description]) -> Option<&Description> {
    let with_quorum = descriptions.iter().filter(|description| description.has_quorum);
    with_quorum.max_by_key(|description| description.term)
}
