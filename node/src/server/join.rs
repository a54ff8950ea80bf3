//! A node's own side of being a member: getting in, and noticing when it is no longer the node
//! that the cluster takes it for.
//!
//! A node on an empty directory has a new node id, and asks the leader to let it in, or to let it
//! replace its old self. A node on an outdated copy has its old id, and cannot tell. So every node
//! keeps asking the leader for its standing. One that is told to renew draws a new id, keeps its
//! log, and starts afresh as a learner.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::bootstrap::{self, WARNING_INTERVAL};
use super::{Node, discovery};
use crate::blocking::blocking;
use crate::raft::Leader;
use crate::seeds::{self, SeedNodes};
use crate::store::identity;
use crate::transport::Peers;
use crate::types::exit::Exit;
use crate::types::pb::peer::{EnrolRequest, EnrolResponse, MemberStatus};
use crate::types::pb::stored::{BootstrapRecord, Identity};

const ENROL_TIMEOUT: Duration = Duration::from_secs(1);
const MIN_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// A node that has only just died still counts as live for a moment.
const NAME_TAKEN_TIMEOUT: Duration = Duration::from_secs(5);

/// The leader's answer or, failing that, all the members that the others know of.
async fn ask(
    node: &Node,
    listed: &SeedNodes,
    cluster_id: &str,
    identity: &Identity,
) -> EnrolResponse {
    let request = EnrolRequest {
        cluster_id: cluster_id.to_owned(),
        member: Some(node.member.clone()),
        is_new: !identity.has_been_voter,
        may_join: identity.founding.is_none() && !node.config.join.is_empty(),
    };
    let remote = listed.clients().map(|mut client| {
        let request = request.clone();
        async move { seeds::answer(ENROL_TIMEOUT, client.enrol(request)).await.ok() }
    });
    let own = tokio::time::timeout(ENROL_TIMEOUT, discovery::enrol(node, request.clone()));
    let (own, remote) =
        tokio::join!(own, remote.collect::<FuturesUnordered<_>>().collect::<Vec<_>>());
    let mut undecided = EnrolResponse::default();
    for answer in own.into_iter().chain(remote).flatten() {
        if answer.status() != MemberStatus::AskTheLeader {
            return answer;
        }
        undecided.members.extend(answer.members);
    }
    undecided
}

/// Founds a cluster, or is accepted by the one that the listed nodes are in. The caller must sync
/// `identity` before it tells anyone.
pub async fn enter_a_cluster(
    node: &Node,
    listed: &SeedNodes,
    identity: &mut Identity,
) -> Result<BootstrapRecord> {
    let (name, mut name_free_at) = (&node.member.name, Instant::now());
    let (mut complain_at, mut reachable) = (Instant::now() + WARNING_INTERVAL / 5, listed.clone());
    let founding = loop {
        let founding = bootstrap::find_cluster(node, listed).await;
        let cluster = &founding.cluster_id;
        if founding.in_memory != node.config.in_memory {
            let kind = if founding.in_memory { "memory" } else { "file" };
            bail!("cluster {cluster} has storage.kind = \"{kind}\": give every node the same");
        }
        identity.has_been_voter = founding.founders.iter().any(|it| it.node_id == identity.node_id);
        if identity.has_been_voter {
            break founding;
        }
        let answer = ask(node, &reachable, cluster, identity).await;
        match answer.status() {
            MemberStatus::Learner | MemberStatus::Voter => {
                tracing::warn!(cluster_id = %cluster, "this folder is new: joining as a learner");
                identity.members = answer.members;
                break founding;
            }
            MemberStatus::NotAMember => {
                bail!("cluster {cluster} has no member {name}: fix --name, or add it with --join")
            }
            MemberStatus::NameTaken if name_free_at.elapsed() > NAME_TAKEN_TIMEOUT => {
                bail!("cluster {cluster} has a live member {name}: fix --name or --data-dir")
            }
            MemberStatus::NameTaken => {}
            MemberStatus::AskTheLeader | MemberStatus::Renew => name_free_at = Instant::now(),
        }
        // The leader may be none of those that are listed.
        answer.members.iter().for_each(|member| reachable.add(&member.name, &member.peer_address));
        if Instant::now() >= complain_at {
            tracing::warn!(cluster_id = %cluster, "waiting for a leader to let this new folder in");
            complain_at = Instant::now() + WARNING_INTERVAL;
        }
        tokio::time::sleep(MIN_BACKOFF).await;
    };
    identity.founding = Some(founding.clone());
    Ok(founding)
}

/// Keeps asking for this node's standing, and acts on it. Returns once it has been removed.
pub async fn keep(
    node: &Node,
    listed: &SeedNodes,
    peers: &Peers,
    mut identity: Identity,
) -> Result<()> {
    let (cluster_id, name) = (&peers.cluster_id, &node.member.name);
    let (mut pause, mut was_member, mut name_free_at) = (MIN_BACKOFF, false, Instant::now());
    let (mut reachable, mut view) = (listed.clone(), node.replica.wait().await.view());
    loop {
        let answer = ask(node, &reachable.with(&peers.roster()), cluster_id, &identity).await;
        let (standing, before) = (answer.status(), identity.clone());
        match standing {
            MemberStatus::Voter | MemberStatus::Learner => {
                identity.has_been_voter |= standing == MemberStatus::Voter;
                peers.set_roster(&answer.members, identity.node_id);
                (identity.members, was_member, reachable) = (answer.members, true, listed.clone());
            }
            MemberStatus::Renew => identity::renew(&mut identity),
            MemberStatus::AskTheLeader => {
                let former = identity.former_cluster_id.as_deref();
                bootstrap::check_belongs(
                    cluster_id,
                    former,
                    node.config.join.is_empty(),
                    &listed.ask().await,
                )?;
                // The leader may have joined, or moved, while this node was away.
                let founders = identity.founding.iter().flat_map(|it| &it.founders);
                let known: Vec<_> =
                    founders.chain(&identity.members).map(|it| &it.peer_address).collect();
                let unknown = answer.members.iter().filter(|it| !known.contains(&&it.peer_address));
                unknown.for_each(|member| reachable.add(&member.name, &member.peer_address));
            }
            MemberStatus::NotAMember if was_member => {
                tracing::warn!("this node has been removed from the cluster");
                return Ok(());
            }
            MemberStatus::NotAMember => bail!(
                "{name} has been removed from cluster {cluster_id}: to add it again, start it on \
                 an empty folder with --join"
            ),
            MemberStatus::NameTaken if name_free_at.elapsed() > NAME_TAKEN_TIMEOUT => {
                bail!("cluster {cluster_id} has a live member {name}: is this folder a copy?")
            }
            MemberStatus::NameTaken => {}
        }
        if standing != MemberStatus::NameTaken {
            name_free_at = Instant::now();
        }
        if identity != before {
            let (file, stored) = (node.identity.clone(), identity.clone());
            match blocking(move || file.store(stored)).await {
                Err(error) if error.is_disk_full() => identity = before,
                Err(error) => return Err(error.into()),
                Ok(()) if standing == MemberStatus::Renew => {
                    bail!(Exit::Restart(
                        "this folder is outdated: rejoining under a new node id".into()
                    ))
                }
                Ok(()) if identity.has_been_voter != before.has_been_voter => {
                    tracing::info!("this node has caught up, and votes");
                }
                Ok(()) => {}
            }
        }
        pause = if identity.has_been_voter { MAX_BACKOFF.min(pause * 2) } else { MIN_BACKOFF * 2 };
        // A new leader asks itself at once, which finishes any change that the last left half done.
        let takes_office =
            async { while view.changed().await.is_ok() && view.borrow().route != Leader::Local {} };
        tokio::time::timeout(pause, takes_office).await.ok();
    }
}
