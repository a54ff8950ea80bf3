//! A running node: how it starts, what its parts share, and how it stops.

mod discovery;
mod founding;
mod http;
pub mod identity;
mod listeners;
mod page;
mod standing;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use listeners::Listeners;
use raftlog_core::{CommitLog, Folder, Options};
use tokio::sync::{SetOnce, watch};

use crate::alarm::Alarm;
use crate::api::{Admission, Backlog};
use crate::blocking::blocking;
use crate::config::{Config, Tuning};
use crate::listed::Listed;
use crate::mend::{Mender, scrub};
use crate::pb::peer::Introduction;
use crate::pb::stored::{Founding, Identity, Member};
use crate::peers::{Addressee, Doorman, Peers};
use crate::raft::{Replica, hand_over_when_stuck};
use crate::telemetry::Telemetry;

/// How long a founder leaves the first entry to the first founder before writing it itself.
const FOUNDING_GRACE: Duration = Duration::from_secs(3);
/// Gives the other founders time to learn of the cluster, or its first election would fail.
const FOUNDING_PAUSE: Duration = Duration::from_millis(100);
/// How long a stopping node waits for the answers that it owes.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
/// Lets the last answers reach their sockets.
const FAREWELL: Duration = Duration::from_millis(20);

pub struct Node {
    pub config: Config,
    /// This node, with the addresses that others are told.
    pub member: Member,
    /// Set once it is durable.
    pub founding: SetOnce<Founding>,
    pub doorman: Doorman,
    /// Set once the log is open. It serves repairs even while this node waits for one.
    pub mender: SetOnce<Arc<Mender>>,
    /// Set once Raft runs.
    pub replica: Arc<SetOnce<Arc<Replica>>>,
    pub admission: Admission,
    pub backlog: Backlog,
    pub telemetry: Arc<Telemetry>,
    /// What SIGHUP last loaded. `config` keeps the values of the start.
    pub tuning: watch::Sender<Tuning>,
    /// Set when the node has been asked to stop.
    pub stopping: SetOnce<()>,
}

impl Node {
    pub fn introduction(&self) -> Introduction {
        Introduction {
            member: Some(self.member.clone()),
            founder_names: self.config.cluster.keys().cloned().collect(),
            founding: self.founding.get().cloned(),
        }
    }

    fn enter(&self, founding: &Founding) {
        self.doorman.0.set(Addressee::new(&founding.cluster_id, self.member.node_id)).ok();
        self.founding.set(founding.clone()).ok();
    }
}

/// Runs a node until `stop` completes, or until it fails. The error may be a [`crate::alarm::Halt`].
pub async fn run(
    config: Config,
    tuning: watch::Sender<Tuning>,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    // Nothing is being served yet, so these may block.
    let listeners = Listeners::bind(&config)?;
    let folder = if config.in_memory {
        tracing::warn!("storage.kind is memory: this node's data ends with the process");
        Folder::in_memory()
    } else {
        Folder::open(&config.data_dir)?
    };
    let identity = identity::establish(&folder, &config.name)?;

    let listed_address = config.cluster.get(&config.name).cloned();
    let member = Member {
        node_id: identity.node_id,
        name: config.name.clone(),
        peer_address: match config.peer_advertise.clone().or(listed_address) {
            Some(address) => address,
            None => advertised(&config.peer_listen, &listeners.peers)?,
        },
        client_address: match config.advertise.clone() {
            Some(address) => address,
            None => advertised(&config.listen, &listeners.clients)?,
        },
    };
    let (founding, doorman, mender, replica, admission, backlog, telemetry, stopping) =
        Default::default();
    let node = Node {
        config,
        member,
        founding,
        doorman,
        mender,
        replica,
        admission,
        backlog,
        telemetry,
        tuning,
        stopping,
    };
    let node = Arc::new(node);
    tokio::spawn(node.telemetry.clone().run(
        folder.clone(),
        node.config.summary_interval,
        node.config.min_free_bytes,
    ));
    identity.founding.iter().for_each(|founding| node.enter(founding));
    let http = listeners.http.local_addr()?;
    listeners.serve(&node)?;

    let outcome = tokio::select! {
        biased;
        halt = node.telemetry.alarm.raised() => Err(halt.into()),
        // What comes back through openraft is the same cause in many wrappers.
        failed = start(&node, folder, identity, http) => {
            node.telemetry.alarm.cause().map_or(failed, |halt| Err(halt.into()))
        }
        () = stop => finish(&node).await,
    };
    tokio::time::sleep(FAREWELL).await;
    outcome
}

/// The listening address as it was given, with the port that the system chose for port 0.
fn advertised(given: &str, listener: &std::net::TcpListener) -> Result<String> {
    let host = given.rsplit_once(':').map_or(given, |(host, _)| host);
    Ok(format!("{host}:{}", listener.local_addr()?.port()))
}

/// Brings the node into its cluster, and then watches that it belongs there. Returns only errors.
async fn start(
    node: &Node,
    folder: Folder,
    mut identity: Identity,
    http: std::net::SocketAddr,
) -> Result<()> {
    let listed = Listed::of(&node.config);
    if let Some(founding) = &identity.founding {
        founding::check_belongs(&founding.cluster_id, &listed.ask().await)?;
    }

    // The log is made before the node enters a cluster. From then on, no log means a lost one.
    let mut options = Options::default();
    options.segment_bytes = node.config.segment_bytes;
    options.keep_cached_bytes = node.config.keep_cached_bytes;
    options.may_create = identity.founding.is_none();
    options.write_path = node.config.write_path;
    options.monitor = node.telemetry.clone();
    let opening = folder.clone();
    let log = Arc::new(blocking(move || CommitLog::open(&opening, options)).await?);

    let founding = match identity.founding.clone() {
        Some(founding) => founding,
        None => {
            let founding = standing::enter_a_cluster(node, &listed, &mut identity).await?;
            let (folder, identity) = (folder.clone(), identity.clone());
            blocking(move || identity::store(&folder, &identity)).await?;
            node.enter(&founding);
            founding
        }
    };

    let Founding { cluster_id, founders, .. } = founding;
    let peers = Arc::new(Peers::new(&cluster_id, node.config.cluster.clone()));
    let listed = listed.with(&founders);
    let mender = Mender::new(log, &cluster_id, listed.clone(), node.telemetry.clone());
    node.mender.set(mender.clone()).ok();
    let (node_id, telemetry) = (node.member.node_id, node.telemetry.clone());
    let replica = Replica::start(node_id, folder.clone(), mender.clone(), peers, telemetry).await?;
    tokio::spawn(scrub(mender, replica.topics.clone(), node.config.scrub));
    let mut tuning = node.tuning.subscribe();
    let flush = tuning.borrow_and_update().flush();
    replica.flush_mode.set(flush).await?;
    tokio::spawn(follow_flush_mode(replica.clone(), tuning.clone(), node.telemetry.alarm.clone()));
    tokio::spawn(hand_over_when_stuck(replica.clone(), tuning));
    node.replica.set(replica.clone()).ok();
    let Member { name, client_address: clients, peer_address: peers, .. } = &node.member;
    tracing::info!(%name, %cluster_id, %clients, %peers, %http, "serving");

    // Any founder may write the first entry, since all would write the same members. One that did
    // so at once would only disturb the first founder's election.
    let initialize = async {
        let Some(rank) = founders.iter().position(|founder| founder.node_id == node_id) else {
            return Ok(());
        };
        let pause = if rank == 0 { FOUNDING_PAUSE } else { FOUNDING_GRACE };
        tokio::time::sleep(if founders.len() > 1 { pause } else { Duration::ZERO }).await;
        replica.initialize(founders).await
    };
    tokio::try_join!(initialize, standing::keep(node, &listed, &cluster_id, folder, identity))
        .map(drop)
}

async fn follow_flush_mode(
    replica: Arc<Replica>,
    mut tuning: watch::Receiver<Tuning>,
    alarm: Alarm,
) {
    while tuning.changed().await.is_ok() {
        let flush = tuning.borrow_and_update().flush();
        replica.flush_mode.set(flush).await.unwrap_or_else(|error| alarm.raise(error));
    }
}

async fn finish(node: &Node) -> Result<()> {
    tracing::info!("stopping");
    node.stopping.set(()).ok();
    if tokio::time::timeout(DRAIN_TIMEOUT, node.admission.drained()).await.is_err() {
        tracing::warn!("stopping with appends still unanswered");
    }
    if let Some(replica) = node.replica.get() {
        replica.stop().await?;
    }
    tracing::info!("stopped");
    Ok(())
}
