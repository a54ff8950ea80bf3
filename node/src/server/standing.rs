//! A node's own side of being a member: getting in, and noticing when it is no longer the node
//! that the cluster takes it for.
//!
//! A node on a wiped folder has a new node id, and asks the leader to let it replace its old self.
//! A node on an outdated copy has its old id, and cannot tell. So every node keeps asking the
//! leader for its standing. One that is told to renew draws a new id, keeps its log, and starts
//! afresh as a learner.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use raftlog_core::Folder;

use super::founding::{self, COMPLAINT_PAUSE};
use super::{Node, identity};
use crate::alarm::Halt;
use crate::blocking::blocking;
use crate::listed::Listed;
use crate::pb::peer::{EnrolRequest, Standing};
use crate::pb::stored::{Founding, Identity};

const ENROL_TIMEOUT: Duration = Duration::from_secs(1);
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// A node that has only just died still counts as live for a moment.
const NAME_TAKEN_PATIENCE: Duration = Duration::from_secs(5);

async fn ask(node: &Node, listed: &Listed, cluster_id: &str, identity: &Identity) -> Standing {
    let (cluster_id, member) = (cluster_id.to_owned(), Some(node.member.clone()));
    let request = EnrolRequest { cluster_id, member, is_new: !identity.has_been_voter };
    let answers = listed.call(ENROL_TIMEOUT, |mut client| {
        let request = request.clone();
        async move { client.enrol(request).await }
    });
    let mut standings = answers.await.into_values().flatten().map(|answer| answer.standing());
    standings.find(|standing| *standing != Standing::AskTheLeader).unwrap_or(Standing::AskTheLeader)
}

/// Founds a cluster, or is accepted by the one that the listed nodes are in. The caller must sync
/// `identity` before it tells anyone.
pub async fn enter_a_cluster(
    node: &Node,
    listed: &Listed,
    identity: &mut Identity,
) -> Result<Founding> {
    let (name, mut name_free_at) = (&node.member.name, Instant::now());
    let mut complain_at = Instant::now() + COMPLAINT_PAUSE / 5;
    let founding = loop {
        let founding = founding::find_cluster(node, listed).await;
        let cluster = &founding.cluster_id;
        if founding.in_memory != node.config.in_memory {
            let kind = if founding.in_memory { "memory" } else { "file" };
            bail!("cluster {cluster} has storage.kind = \"{kind}\": give every node the same");
        }
        identity.has_been_voter = founding.founders.iter().any(|it| it.node_id == identity.node_id);
        if identity.has_been_voter {
            break founding;
        }
        match ask(node, listed, cluster, identity).await {
            Standing::Learner | Standing::Voter => {
                tracing::warn!(cluster_id = %cluster, "this folder is new: rejoining as a learner");
                break founding;
            }
            Standing::Stranger => {
                bail!("cluster {cluster} has no member {name}: fix --name or --cluster")
            }
            Standing::NameTaken if name_free_at.elapsed() > NAME_TAKEN_PATIENCE => {
                bail!(
                    "cluster {cluster} has a live member {name}: fix --name, --data-dir or --cluster"
                )
            }
            Standing::NameTaken => {}
            Standing::AskTheLeader | Standing::Renew => name_free_at = Instant::now(),
        }
        if Instant::now() >= complain_at {
            tracing::warn!(cluster_id = %cluster, "waiting for a leader to let this new folder in");
            complain_at = Instant::now() + COMPLAINT_PAUSE;
        }
        tokio::time::sleep(SHORTEST_PAUSE).await;
    };
    identity.founding = Some(founding.clone());
    Ok(founding)
}

/// Keeps asking for this node's standing, and acts on it. Returns only errors.
pub async fn keep(
    node: &Node,
    listed: &Listed,
    cluster_id: &str,
    folder: Folder,
    mut identity: Identity,
) -> Result<()> {
    let mut pause = SHORTEST_PAUSE;
    loop {
        let standing = ask(node, listed, cluster_id, &identity).await;
        let before = identity.clone();
        match standing {
            Standing::Voter => identity.has_been_voter = true,
            Standing::Renew => {
                (identity.node_id, identity.has_been_voter) = (rand::random(), false)
            }
            Standing::AskTheLeader => founding::check_belongs(cluster_id, &listed.ask().await)?,
            Standing::Stranger => {
                bail!("cluster {cluster_id} has no member {} any more", identity.name)
            }
            Standing::Learner | Standing::NameTaken => {}
        }
        if identity != before {
            let (folder, stored) = (folder.clone(), identity.clone());
            blocking(move || identity::store(&folder, &stored)).await?;
            if standing == Standing::Renew {
                bail!(Halt::Restart(
                    "this folder is outdated: rejoining under a new node id".into()
                ));
            }
            tracing::info!("this node has caught up, and votes");
        }
        pause =
            if identity.has_been_voter { LONGEST_PAUSE.min(pause * 2) } else { SHORTEST_PAUSE * 2 };
        tokio::time::sleep(pause).await;
    }
}
