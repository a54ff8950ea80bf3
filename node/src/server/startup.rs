//! From an open directory to a serving node: the log, the cluster, Raft, and the tasks around it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use raftlog_core::{CommitLog, DataDir, Options};
use tokio::sync::watch;

use super::{Node, bootstrap, join, leadership};
use crate::blocking::blocking;
use crate::config::DynamicConfig;
use crate::raft::{Checkpoints, Replica, hand_over_when_stuck, make_sole_voter};
use crate::repair::{Repairer, scrub, watch_files};
use crate::seeds::SeedNodes;
use crate::transport::Peers;
use crate::types::exit::{ExitSignal, with_next_step};
use crate::types::pb::stored::{BootstrapRecord, Identity, Member};
use crate::{delays, retention};

/// How long a founder leaves the first entry to the first founder before writing it itself.
const FOUNDING_GRACE: Duration = Duration::from_secs(3);
/// Gives the other founders time to learn of the cluster, or its first election would fail.
const FOUNDING_BACKOFF: Duration = Duration::from_millis(100);

/// Brings the node into its cluster, and watches that it belongs there, until it is removed.
pub async fn start(
    node: &Arc<Node>,
    folder: DataDir,
    mut identity: Identity,
    http: std::net::SocketAddr,
) -> Result<()> {
    let listed = SeedNodes::of(node);
    if let Some(founding) = &identity.founding {
        let former = identity.former_cluster_id.as_deref();
        bootstrap::check_belongs(
            &founding.cluster_id,
            former,
            node.config.join.is_empty(),
            &listed.ask().await,
        )?;
    } else if let Some(former) = &identity.former_cluster_id {
        bootstrap::check_is_alone(former, &listed.ask().await)?;
    }

    // The log is made before the node enters a cluster. From then on, no log means a lost one.
    let mut options = Options::default();
    options.segment_bytes = node.config.segment_bytes;
    options.keep_cached_bytes = node.config.keep_cached_bytes;
    options.may_create = identity.founding.is_none() && identity.former_cluster_id.is_none();
    options.write_path = node.config.write_path;
    options.monitor = node.telemetry.clone();
    let opening = folder.clone();
    let log = Arc::new(
        blocking(move || CommitLog::open(&opening, options)).await.map_err(with_next_step)?,
    );

    let founding = match identity.founding.clone() {
        Some(founding) => founding,
        None => {
            let founding = match identity.former_cluster_id {
                Some(_) => refound(node, &log, &folder, &mut identity).await?,
                None => join::enter_a_cluster(node, &listed, &mut identity).await?,
            };
            let (file, identity) = (node.identity.clone(), identity.clone());
            blocking(move || file.store(identity)).await?;
            node.enter(&founding);
            founding
        }
    };

    let peers = Arc::new(Peers::new(&founding, &node.config.cluster, node.dialer()));
    let BootstrapRecord { cluster_id, founders, .. } = founding;
    peers.set_roster(
        if identity.members.is_empty() { &founders } else { &identity.members },
        identity.node_id,
    );
    let (root, others, telemetry) = (folder.clone(), peers.clone(), node.telemetry.clone());
    let identity_file = node.identity.clone();
    let repairer =
        blocking(move || Repairer::open(&root, identity_file, log, others, telemetry)).await?;
    node.repairer.set(repairer.clone()).ok();
    let (node_id, telemetry) = (node.member.node_id, node.telemetry.clone());
    let replica = Replica::start(node_id, folder.clone(), repairer.clone(), peers, telemetry);
    let replica = replica.await.map_err(with_next_step)?;
    tokio::spawn(watch_files(repairer.clone()));
    tokio::spawn(scrub(repairer, replica.topics.clone(), node.config.scrub));
    let mut dynamic = node.dynamic.subscribe();
    let flush = dynamic.borrow_and_update().flush();
    replica.flush_mode.set(flush).await?;
    tokio::spawn(follow_flush_mode(replica.clone(), dynamic.clone(), node.telemetry.alarm.clone()));
    tokio::spawn(hand_over_when_stuck(replica.clone(), dynamic.clone()));
    tokio::spawn(retention::run(replica.clone(), dynamic));
    tokio::spawn(delays::deliver(node.clone(), replica.clone()));
    tokio::spawn(delays::carry(node.clone(), replica.clone()));
    tokio::spawn(leadership::yield_to_preferred(node.clone(), replica.clone()));
    node.replica.set(replica.clone()).ok();
    let Member { name, client_address: clients, peer_address: peers, .. } = &node.member;
    tracing::info!(%name, %cluster_id, %clients, %peers, %http, "serving");

    // Any founder may write the first entry, since all would write the same members. One that did
    // so at once would only disturb the first founder's election.
    let initialize = async {
        let Some(rank) = founders.iter().position(|founder| founder.node_id == node_id) else {
            return Ok(());
        };
        let pause = if rank == 0 { FOUNDING_BACKOFF } else { FOUNDING_GRACE };
        tokio::time::sleep(if founders.len() > 1 { pause } else { Duration::ZERO }).await;
        replica.initialize(founders).await
    };
    tokio::try_join!(initialize, join::keep(node, &listed, &replica.peers, identity)).map(drop)
}

async fn follow_flush_mode(
    replica: Arc<Replica>,
    mut dynamic: watch::Receiver<DynamicConfig>,
    alarm: ExitSignal,
) {
    while dynamic.changed().await.is_ok() {
        let flush = dynamic.borrow_and_update().flush();
        replica.flush_mode.set(flush).await.unwrap_or_else(|error| alarm.raise(error));
    }
}

/// Founds a cluster of one on a log that `restore` or `recover` has left.
async fn refound(
    node: &Node,
    log: &Arc<CommitLog>,
    folder: &DataDir,
    identity: &mut Identity,
) -> Result<BootstrapRecord> {
    let (log, folder, member) = (log.clone(), folder.clone(), node.member.clone());
    let prepare = move || {
        // This brings the log in line with the snapshot.
        Checkpoints::open(&folder)?.restore(&log)?;
        anyhow::Ok(make_sole_voter(&log, &member)?)
    };
    blocking(prepare).await?;
    let founding = bootstrap::new_founding(node);
    tracing::warn!(cluster_id = %founding.cluster_id, "founding a cluster of one on a rescued log: add nodes with --join");
    (identity.founding, identity.has_been_voter) = (Some(founding.clone()), true);
    Ok(founding)
}
