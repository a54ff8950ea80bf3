//! A running node: how it starts, what its parts share, and how it stops.

mod bootstrap;
mod connection;
mod discovery;
mod http;
mod join;
pub mod leadership;
mod listener;
mod listeners;
mod page;
mod startup;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use listeners::Listeners;
use raftlog_core::DataDir;
use tokio::sync::{SetOnce, watch};

use crate::api::{Admission, InflightProposals, Pacer};
use crate::auth::Security;
use crate::config::{Config, DynamicConfig};
use crate::metrics::Metrics;
use crate::raft::Replica;
use crate::repair::Repairer;
use crate::store::identity::IdentityFile;
use crate::transport::{Dialer, PeerHeader, PeerInterceptor, VersionCheck};
use crate::types::exit::with_next_step;
use crate::types::pb::peer::{Introduction, Versions};
use crate::types::pb::stored::{BootstrapRecord, Member};
use crate::types::version::{SharedVersion, Version};

/// How long a stopping node waits for the answers that it owes.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
/// Lets the last answers reach their sockets.
const FAREWELL: Duration = Duration::from_millis(20);

pub struct Node {
    pub config: Config,
    /// This node, with the addresses that others are told.
    pub member: Member,
    is_rescued: bool,
    pub identity: Arc<IdentityFile>,
    /// The version that the cluster was founded at, or a later one that this node has applied.
    pub active_version: SharedVersion,
    /// Set once it is durable.
    pub founding: SetOnce<BootstrapRecord>,
    pub doorman: PeerInterceptor,
    pub security: Arc<Security>,
    /// Set once the log is open. It serves repairs even while this node waits for one.
    pub repairer: SetOnce<Arc<Repairer>>,
    /// Set once Raft runs.
    pub replica: Arc<SetOnce<Arc<Replica>>>,
    pub admission: Admission,
    pub backlog: InflightProposals,
    pub pacer: Pacer,
    pub telemetry: Arc<Metrics>,
    /// What SIGHUP last loaded. `config` keeps the values of the start.
    pub dynamic: watch::Sender<DynamicConfig>,
    /// Set when the node has been asked to stop.
    pub leaving: SetOnce<()>,
    /// Set when it has handed over, and takes no more calls.
    pub stopping: SetOnce<()>,
}

impl Node {
    pub fn introduction(&self) -> Introduction {
        Introduction {
            member: Some(self.member.clone()),
            founder_names: self.config.cluster.keys().cloned().collect(),
            founding: self.founding.get().cloned(),
            is_rescued: self.is_rescued,
            max_version: Version::MAX.to_field(),
        }
    }

    pub fn versions(&self) -> Versions {
        Versions {
            active: self.active_version.get().to_field(),
            marker: self.identity.marker().to_field(),
            max: Version::MAX.to_field(),
        }
    }

    pub fn dialer(&self) -> Dialer {
        Dialer { security: self.security.clone(), active_version: self.active_version.clone() }
    }

    fn enter(&self, founding: &BootstrapRecord) {
        self.active_version.raise_to(Version::from_field(founding.version));
        let own =
            PeerHeader::new(&founding.cluster_id, self.member.node_id, self.active_version.clone());
        self.doorman.own.set(own).ok();
        self.founding.set(founding.clone()).ok();
    }
}

/// Runs a node until `stop` completes, or until it fails. The error may be a [`crate::types::exit::Exit`].
pub async fn run(
    config: Config,
    security: Arc<Security>,
    dynamic: watch::Sender<DynamicConfig>,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    // Nothing is being served yet, so these may block.
    let listeners = Listeners::bind(&config)?;
    if config.secrets.cert.is_some() && config.secrets.tokens.is_none() {
        tracing::warn!("auth.tokens is not set: whoever can connect may read and write");
    } else if config.secrets.cert.is_none() && config.secrets.tokens.is_some() {
        tracing::warn!("without TLS, tokens travel in the clear and the peer port is open to all");
    }
    let folder = if config.in_memory {
        tracing::warn!("storage.kind is memory: this node's data ends with the process");
        DataDir::in_memory()
    } else {
        DataDir::open(&config.data_dir)?
    };
    let identity_file = IdentityFile::establish(&folder, &config.name).map_err(with_next_step)?;
    let identity = identity_file.get();

    let listed_address = config.cluster.get(&config.name).cloned();
    let port = listeners.peers.local_addr()?.port();
    if let (Some(listed), None) = (&listed_address, &config.peer_advertise)
        && !listed.ends_with(&format!(":{port}"))
    {
        tracing::warn!(
            "the others are told {listed}, from --cluster, but this node listens on port {port}: is --peer-advertise missing?"
        );
    }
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
    let active_version = SharedVersion::default();
    let doorman =
        PeerInterceptor { own: Arc::default(), versions: VersionCheck(active_version.clone()) };
    let (founding, repairer, replica, pacer, backlog, telemetry, leaving, stopping) =
        Default::default();
    let node = Node {
        is_rescued: identity.former_cluster_id.is_some(),
        identity: identity_file,
        active_version,
        config,
        member,
        founding,
        doorman,
        security,
        repairer,
        replica,
        admission: Admission::start(),
        pacer,
        backlog,
        telemetry,
        dynamic,
        leaving,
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

    let live = async {
        tokio::select! {
            removed = startup::start(&node, folder, identity, http) => removed?,
            () = stop => {}
        }
        finish(&node).await
    };
    let outcome = tokio::select! {
        biased;
        halt = node.telemetry.alarm.raised() => Err(halt.into()),
        // What comes back through openraft is the same cause in many wrappers.
        ended = live => node.telemetry.alarm.cause().map_or(ended, |halt| Err(halt.into())),
    };
    tokio::time::sleep(FAREWELL).await;
    outcome
}

/// The listening address as it was given, with the port that the system chose for port 0.
fn advertised(given: &str, listener: &std::net::TcpListener) -> Result<String> {
    let host = given.rsplit_once(':').map_or(given, |(host, _)| host);
    Ok(format!("{host}:{}", listener.local_addr()?.port()))
}

async fn finish(node: &Node) -> Result<()> {
    tracing::info!("stopping");
    node.leaving.set(()).ok();
    if let Some(replica) = node.replica.get()
        && let Err(cause) = leadership::step_down(node, replica).await
    {
        tracing::info!("not handing over: {cause}");
    }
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
