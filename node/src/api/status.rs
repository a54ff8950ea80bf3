//! `Status`: asks every member about itself, and puts the answers side by side.

use std::time::Duration;

use futures_util::future::join_all;
use prost::Message;
use raftlog_proto::v1::{NodeStatus, Role, StatusRequest, StatusResponse};
use tokio::time::timeout;

use crate::metrics::verdict;
use crate::seeds::SeedNodes;
use crate::server::Node;
use crate::types::pb::peer::{DescribeRequest, Description};
use crate::types::pb::stored::Member;

const QUORUM_CHECK_TIMEOUT: Duration = Duration::from_millis(500);

fn bare(member: &Member, role: Role) -> NodeStatus {
    let (name, address) = (member.name.clone(), member.client_address.clone());
    NodeStatus { name, role: role.into(), address, ..NodeStatus::default() }
}

/// This node's own row. It answers even if the disk or Raft is stuck.
pub async fn describe(node: &Node, request: DescribeRequest) -> Description {
    let versions = Some(node.versions());
    let Some(replica) = node.replica.get() else {
        let status = bare(&node.member, Role::Learner).encode_to_vec().into();
        return Description { status, is_unready: true, versions, ..Description::default() };
    };
    let confirmation = timeout(QUORUM_CHECK_TIMEOUT, replica.confirm_leadership());
    let has_quorum =
        replica.report().role == Role::Leader && matches!(confirmation.await, Ok(Some(_)));
    let applied = *replica.topics.applied.borrow();
    let (report, progress) = (replica.report(), replica.topics.log.progress());
    let mut status = NodeStatus {
        is_async: node.dynamic.borrow().is_async,
        is_damaged: replica.repairer.has_unrepaired_damage(),
        disk: Some(node.telemetry.disk.describe(&progress)),
        written_index: progress.written.map(|index| index.0),
        flushed_index: progress.flushed.map(|index| index.0),
        committed_index: report.committed,
        applied_index: applied.map(|index| index.0),
        ..bare(&node.member, report.role)
    };
    node.telemetry.describe_appends(&mut status, request.history);
    let differing = replica
        .followers()
        .into_iter()
        .filter(|it| it.peer.differs())
        .map(|it| it.peer.id)
        .collect();
    Description {
        status: status.encode_to_vec().into(),
        term: report.term,
        has_quorum,
        differing,
        is_unready: node.leaving.initialized(),
        prefers_another: node.dynamic.borrow().prefers_another_to(&node.member.name),
        versions,
    }
}

pub async fn status(node: &Node, request: StatusRequest) -> StatusResponse {
    let status = gather(node, DescribeRequest { history: request.history }).await;
    StatusResponse { verdict: verdict(&status), ..status }
}

async fn gather(node: &Node, request: DescribeRequest) -> StatusResponse {
    let (Some(founding), Some(replica)) = (node.founding.get(), node.replica.get()) else {
        return while_starting(node).await;
    };
    let members = Some(replica.report().members).filter(|members| !members.is_empty());
    let members = members.unwrap_or_else(|| founding.founders.clone());
    let ask = |member: Member| async move {
        let description = if member.node_id == node.member.node_id {
            Some(describe(node, request).await)
        } else {
            replica.peers.get(&member).describe(request).await
        };
        let status = description.as_ref().and_then(|it| NodeStatus::decode(&it.status[..]).ok());
        (
            status.unwrap_or_else(|| bare(&member, Role::Unreachable)),
            description.unwrap_or_default(),
        )
    };
    let mut rows = join_all(members.iter().cloned().map(ask)).await;
    let differing: Vec<u64> = rows.iter().flat_map(|(_, it)| it.differing.clone()).collect();
    for ((status, _), member) in rows.iter_mut().zip(&members) {
        status.differs = differing.contains(&member.node_id);
    }

    let leader = rows.iter().filter(|(_, it)| it.has_quorum).max_by_key(|(_, it)| it.term);
    let highest_term = rows.iter().map(|(_, it)| it.term).max().unwrap_or(0);
    let term = leader.map_or(highest_term, |(_, it)| it.term);
    let is_async = leader.is_some_and(|(status, _)| status.is_async);
    let leader = leader.map(|(status, _)| status.name.clone());
    let mut nodes: Vec<NodeStatus> = rows.into_iter().map(|(status, _)| status).collect();
    // A node that is replacing its former self is listed once.
    nodes.sort_by_key(|node| (node.name.clone(), node.role() == Role::Unreachable));
    nodes.dedup_by(|a, b| a.name == b.name);

    let count = |index: Option<u64>| index.map_or(0, |index| index + 1);
    let committed = nodes.iter().map(|node| count(node.committed_index)).max().unwrap_or(0);
    for node in nodes.iter_mut().filter(|node| node.role() != Role::Unreachable) {
        let held = if is_async { node.written_index } else { node.flushed_index };
        node.lag = Some(committed.saturating_sub(count(held)));
    }
    StatusResponse {
        cluster_id: founding.cluster_id.clone(),
        leader,
        term,
        nodes,
        verdict: String::new(),
    }
}

/// Before Raft runs there are no members, only the nodes in `--cluster`.
async fn while_starting(node: &Node) -> StatusResponse {
    let mut nodes = vec![bare(&node.member, Role::Learner)];
    for (name, answer) in SeedNodes::of(node).ask().await {
        nodes.push(match answer.ok().and_then(|introduction| introduction.member) {
            Some(member) => bare(&member, Role::Learner),
            None => bare(&Member { name, ..Member::default() }, Role::Unreachable),
        });
    }
    nodes.sort_by(|a, b| a.name.cmp(&b.name));
    let cluster_id = node.founding.get().map(|it| it.cluster_id.clone()).unwrap_or_default();
    StatusResponse { cluster_id, nodes, ..StatusResponse::default() }
}
