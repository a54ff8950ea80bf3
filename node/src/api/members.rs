//! The admin calls on members: list them, remove one, and make one the leader.

use std::sync::Arc;

use futures_util::future::join_all;
use raftlog_proto::v1::{ListMembersResponse, Member, Role};
use raftlog_proto::{Failure, Reason};

use super::read::read_barrier;
use crate::raft::{Follower, Leader, Replica, Report};
use crate::server::{Node, leadership};
use crate::types::format::listed;
use crate::types::pb::peer::DescribeRequest;
use crate::types::pb::stored;

pub async fn list(node: &Node) -> Result<ListMembersResponse, Failure> {
    read_barrier(node).await?;
    let replica = node.replica.wait().await;
    let Report { members, voters, .. } = replica.report();
    let leader = match &replica.view().borrow().route {
        Leader::Local => Some(node.member.node_id),
        Leader::Remote(leader) => Some(leader.id),
        Leader::Unknown => None,
    };
    let describe = |stored::Member { node_id, name, peer_address, client_address }| {
        let role = match voters.contains(&node_id) {
            true if leader == Some(node_id) => Role::Leader,
            true => Role::Follower,
            false => Role::Learner,
        };
        Member { name, role: role.into(), address: client_address, peer_address }
    };
    let mut members: Vec<Member> = members.into_iter().map(describe).collect();
    members.sort_by(|a, b| (&a.name, a.role).cmp(&(&b.name, b.role)));
    Ok(ListMembersResponse { members })
}

fn refused(message: impl Into<String>) -> Failure {
    Failure::new(Reason::ChangeRefused, message)
}

fn not_found(name: &str) -> Failure {
    Failure::new(
        Reason::MemberNotFound,
        format!("there is no member {name:?}: see `raftlog member list`"),
    )
}

/// On the leader.
pub async fn remove(node: &Node, replica: &Arc<Replica>, name: &str) -> Result<(), Failure> {
    let Report { members, voters, .. } = replica.report();
    if members.iter().all(|member| member.name != name) {
        return Err(not_found(name));
    }
    let rest: Vec<_> =
        members.iter().filter(|it| it.name != name && voters.contains(&it.node_id)).collect();
    if rest.is_empty() {
        return Err(refused(format!("{name} is the only voter: add another with --join first")));
    }
    // They are asked now. A node that died a moment ago still counts as being in touch.
    let is_silent = async |member: &&stored::Member| {
        member.node_id != node.member.node_id
            && replica
                .peers
                .get(member)
                .describe(DescribeRequest::default())
                .await
                .is_none_or(|it| it.is_unready)
    };
    let silent = rest.iter().zip(join_all(rest.iter().map(is_silent)).await).filter(|(_, is)| *is);
    let silent: Vec<&str> = silent.map(|(member, _)| member.name.as_str()).collect();
    if 2 * silent.len() >= rest.len() {
        return Err(refused(format!(
            "without {name} the cluster would lose its quorum, because there is no answer from {}: \
             start or remove what is down first",
            listed(&silent)
        )));
    }
    if name == node.member.name {
        leadership::step_down(node, replica)
            .await
            .map_err(|cause| refused(format!("{name} cannot hand over: {cause}")))?;
    } else if replica.remove(name, &voters).await {
        return Ok(());
    }
    Err(Failure::new(
        Reason::LeaderChanged,
        "the leader or the members changed meanwhile: try again",
    ))
}

/// On the leader.
pub async fn transfer(node: &Node, replica: &Replica, name: &str) -> Result<(), Failure> {
    if name == node.member.name {
        return replica.confirm_leadership().await.map(drop).ok_or_else(super::failures::no_leader);
    }
    let named: Vec<Follower> =
        replica.followers().into_iter().filter(|it| it.peer.name == name).collect();
    if named.is_empty() {
        return Err(not_found(name));
    } else if named.iter().all(|it| !it.is_voter) {
        return Err(refused(format!("{name} is a learner: wait until it has caught up")));
    }
    let successor = leadership::willing(named.into_iter().filter(|it| it.is_voter), false).await;
    let successor = successor
        .ok_or_else(|| refused(format!("{name} does not answer: see `raftlog status`")))?;
    leadership::transfer(node, replica, &successor).await.map_err(refused)
}
