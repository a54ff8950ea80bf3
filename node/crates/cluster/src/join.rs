//! A node's own side of being a member: getting in, and noticing when it is no longer the node
//! that the cluster takes it for.
//!
//! Raft is safe only if a voter never forgets what it has stored. A node on an empty directory has
//! a new node id, so nobody counts on it. It asks the leader to let it in, or to let it replace its
//! old self.
//!
//! A node on an outdated copy of its directory has its old id, and cannot tell. So every node keeps
//! asking the leader for its status. A node that is told to renew draws a new id, keeps its log,
//! and starts afresh as a learner.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::future::join_all;
use raftlog_runtime::config::values::is_wildcard;
use raftlog_runtime::env::Instant;
use raftlog_shard::Shard;
use raftlog_shard::peer_api::{JoinRequest, JoinResponse, MemberStatus};
use raftlog_shard::peers::answer_within;
use raftlog_shard::raft::Leader;
use raftlog_state::stored::{BootstrapRecord, Identity, Member};
use raftlog_store::Storage;
use tokio::time::timeout;

use crate::Node;
use crate::bootstrap::{self, Reminder};
use crate::seeds::SeedNodes;

const MIN_BACKOFF: Duration = Duration::from_millis(50);
const LEARNER_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// How long a node waits for its name to be free. A node that has only just died still counts as
/// live for a moment.
const NAME_TAKEN_TIMEOUT: Duration = Duration::from_secs(5);

/// Why a node has stopped being the member that it was.
pub(crate) enum Departure {
    Removed,
    /// The node's directory is outdated, and it needs a new node id.
    MustRenew,
}

/// Founds a cluster, or is accepted by the one that the seeds are in. The caller must sync
/// `identity` with the record before it tells anyone.
pub(crate) async fn found_or_join(
    node: &Node,
    seeds: &SeedNodes,
    identity: &mut Identity,
) -> Result<BootstrapRecord> {
    let name = &node.config.name;
    let mut name_free_at = Instant::now();
    let mut reminder = Reminder::new();
    let mut reachable = seeds.clone();
    loop {
        let record = bootstrap::find_cluster(node, seeds).await;
        check_seeds_can_be_called(node, seeds).await?;
        let cluster_id = &record.cluster_id;
        if record.in_memory != node.config.in_memory {
            let kind = if record.in_memory { "memory" } else { "file" };
            bail!("cluster {cluster_id} has storage.kind = \"{kind}\": give every node the same");
        }
        identity.has_been_voter =
            record.initial_members.iter().any(|founder| founder.node_id == identity.node_id);
        if identity.has_been_voter {
            return Ok(record);
        }
        let answer = ask_for_status(node, &reachable, cluster_id, identity).await;
        match answer.status() {
            MemberStatus::Learner | MemberStatus::Voter => {
                tracing::warn!(%cluster_id, "this folder is new: joining as a learner");
                identity.members = answer.members;
                return Ok(record);
            }
            MemberStatus::NotAMember => {
                bail!(
                    "cluster {cluster_id} has no member {name}: fix --name, or add it with --join"
                )
            }
            MemberStatus::NameTaken if name_free_at.elapsed() > NAME_TAKEN_TIMEOUT => {
                bail!("cluster {cluster_id} has a live member {name}: fix --name or --data-dir")
            }
            MemberStatus::NameTaken => {}
            MemberStatus::AskTheLeader | MemberStatus::Renew => name_free_at = Instant::now(),
        }
        // The leader may be none of the seeds.
        for member in &answer.members {
            reachable.add(&member.name, &member.peer_address);
        }
        if reminder.is_due() {
            tracing::warn!(%cluster_id, "waiting for a leader to let this new folder in");
        }
        tokio::time::sleep(MIN_BACKOFF).await;
    }
}

/// Fails if a seed tells others a wildcard, as a node that was started alone may. This node could
/// not reach such a seed from another host.
async fn check_seeds_can_be_called(node: &Node, seeds: &SeedNodes) -> Result<()> {
    if node.config.join.is_empty() {
        return Ok(());
    }
    for (address, answer) in seeds.ask().await {
        let Ok(seed) = answer else { continue };
        let Member { name, peer_address, .. } = seed.member;
        if is_wildcard(&peer_address) && !is_on_this_host(&address) {
            bail!(
                "{name} tells others to call {peer_address}, which is a wildcard: restart it with --peer-advertise {address}"
            );
        }
    }
    Ok(())
}

fn is_on_this_host(address: &str) -> bool {
    match address.parse::<SocketAddr>() {
        Ok(address) => address.ip().is_loopback(),
        Err(_) => address.starts_with("localhost:"),
    }
}

/// Fails if most of the seeds are in another cluster than this directory.
pub(crate) async fn check_belongs(
    node: &Node,
    seeds: &SeedNodes,
    cluster_id: &str,
    identity: &Identity,
) -> Result<()> {
    let is_listed_itself = node.config.join.is_empty();
    let former = identity.former_cluster_id.as_deref();
    bootstrap::check_belongs(cluster_id, former, is_listed_itself, &seeds.ask().await)
}

/// Keeps asking for this node's status, and keeps `identity` up to date with the answers.
pub(crate) async fn stay_a_member(
    node: &Node,
    seeds: &SeedNodes,
    shard: &Shard,
    storage: &Arc<Storage>,
    mut identity: Identity,
) -> Result<Departure> {
    let name = &node.config.name;
    let peers = shard.peers();
    let cluster_id = peers.cluster_id.as_str();
    let mut leader_changes = shard.watch_leader();
    let mut reachable = seeds.clone();
    let mut backoff = MIN_BACKOFF;
    let mut was_member = false;
    let mut name_free_at = Instant::now();
    loop {
        let answer =
            ask_for_status(node, &reachable.with(&peers.roster()), cluster_id, &identity).await;
        let status = answer.status();
        match status {
            MemberStatus::Voter | MemberStatus::Learner => {
                was_member = true;
                reachable = seeds.clone();
                peers.set_roster(&answer.members, identity.node_id);
                remember(storage, &mut identity, status, answer.members).await?;
            }
            MemberStatus::Renew => return Ok(Departure::MustRenew),
            MemberStatus::AskTheLeader => {
                check_belongs(node, seeds, cluster_id, &identity).await?;
                // The leader may have joined, or moved, while this node was away.
                for member in
                    answer.members.iter().filter(|member| !knows_address(&identity, member))
                {
                    reachable.add(&member.name, &member.peer_address);
                }
            }
            MemberStatus::NotAMember if was_member => return Ok(Departure::Removed),
            MemberStatus::NotAMember => bail!(
                "{name} has been removed from cluster {cluster_id}: to add it again, start it on \
                 an empty folder with --join"
            ),
            MemberStatus::NameTaken if name_free_at.elapsed() > NAME_TAKEN_TIMEOUT => {
                bail!("cluster {cluster_id} has a live member {name}: is this folder a copy?")
            }
            MemberStatus::NameTaken => {}
        }
        if status != MemberStatus::NameTaken {
            name_free_at = Instant::now();
        }
        backoff =
            if identity.has_been_voter { MAX_BACKOFF.min(backoff * 2) } else { LEARNER_BACKOFF };
        // A new leader asks itself at once, which finishes any change that the last left half done.
        let becomes_leader = async {
            while leader_changes.changed().await.is_ok()
                && leader_changes.borrow().leader != Leader::Local
            {}
        };
        timeout(backoff, becomes_leader).await.ok();
    }
}

/// Asks this node and the seeds for this node's status. Returns the leader's answer or, failing
/// that, all the members that the others know of.
async fn ask_for_status(
    node: &Node,
    seeds: &SeedNodes,
    cluster_id: &str,
    identity: &Identity,
) -> JoinResponse {
    let request = JoinRequest {
        cluster_id: cluster_id.to_owned(),
        member: Some(node.member()),
        is_new: !identity.has_been_voter,
        may_join: identity.bootstrap.is_none() && !node.config.join.is_empty(),
    };
    let limit = node.config.timing.connect;
    let others = seeds.clients().map(|mut client| {
        let request = request.clone();
        async move { answer_within(limit, client.enrol(request)).await.ok() }
    });
    let (own, others) =
        tokio::join!(timeout(limit, node.answer_join(request.clone())), join_all(others));
    let mut undecided = JoinResponse::default();
    for answer in own.into_iter().chain(others).flatten() {
        if answer.status() != MemberStatus::AskTheLeader {
            return answer;
        }
        undecided.members.extend(answer.members);
    }
    undecided
}

fn knows_address(identity: &Identity, member: &Member) -> bool {
    let initial_members = identity.bootstrap.iter().flat_map(|record| &record.initial_members);
    initial_members.chain(&identity.members).any(|known| known.peer_address == member.peer_address)
}

/// Stores what the leader has said, if that is news. On a full disk, storing is left to the next
/// answer.
async fn remember(
    storage: &Arc<Storage>,
    identity: &mut Identity,
    status: MemberStatus,
    members: Vec<Member>,
) -> Result<()> {
    let becomes_voter = status == MemberStatus::Voter && !identity.has_been_voter;
    if !becomes_voter && members == identity.members {
        return Ok(());
    }
    let store = move |storage: &Storage| -> raftlog_core::Result<Identity> {
        storage.identity.update(|stored| {
            stored.has_been_voter |= becomes_voter;
            stored.members = members;
        })?;
        Ok(storage.identity.get())
    };
    match storage.write(store).await {
        Ok(stored) => *identity = stored,
        Err(error) if error.is_disk_full() => return Ok(()),
        Err(error) => return Err(error.into()),
    }
    if becomes_voter {
        tracing::info!("this node has caught up, and votes");
    }
    Ok(())
}
