//! This node's place in its cluster, from an empty directory to a clean stop.
//!
//! A [`Node`] lives as long as the process, and its shard may not. When what the shard holds in
//! memory is no longer true, or the cluster no longer trusts the node's id, the shard is closed and
//! opened again from its directory. The ports stay open meanwhile. The supervisor takes the node
//! through each [`Phase`], and starts over whenever the shard has to be reopened:
//!
//! ```text
//! Bootstrapping --> Recovering --> Serving --> Exit::Stopped or Exit::Fatal
//!       ^               |             |
//!       +---------------+-------------+  Exit::Reopen or Exit::Rejoin
//! ```
//!
//! So the layers above keep no shard of their own. They ask the [`router`] for each request, and
//! the router waits while the shard is being opened.
//!
//! `bootstrap.rs` makes empty nodes into exactly one cluster. `join.rs` gets a node into a cluster
//! that exists, and keeps it there.
#![expect(missing_docs, reason = "an inner layer of the node, with no stable API")]

mod bootstrap;
mod join;
pub mod router;
mod seeds;
mod supervisor;
#[cfg(feature = "test-support")]
mod test_support;

use std::sync::{Arc, OnceLock};

use raftlog_runtime::NodeSetup;
use raftlog_runtime::auth::{Access, Caller, Right, Security};
use raftlog_runtime::budgets::Budgets;
use raftlog_runtime::config::{BucketUrl, Config, DynamicConfig, UsageError};
use raftlog_runtime::env::Env;
use raftlog_runtime::error::Error;
use raftlog_runtime::metrics::Metrics;
use raftlog_runtime::timing::Timing;
use raftlog_shard::peer_api::{
    Introduction, JoinRequest, JoinResponse, ProtocolAddresses, SharedSettings, Versions,
};
use raftlog_shard::peers::Dialer;
use raftlog_shard::peers::header::ClusterId;
use raftlog_shard::repair::Repairer;
use raftlog_shard::{ConfiguredBucket, JoinKind, Shard};
use raftlog_state::stored::{BootstrapRecord, Member};
use raftlog_state::version::{SharedVersion, Version};
use raftlog_store::NodeDisk;
use raftlog_store::health::DiskHealth;
pub use seeds::SeedNodes;
pub use supervisor::supervise;
use tokio::sync::watch;

#[derive(Clone)]
enum Phase {
    /// The node opens its log and, the first time, founds or joins a cluster.
    Bootstrapping,
    /// The node loads its state. That may wait for a repair, so it serves other nodes' repairs
    /// meanwhile.
    Recovering(Arc<Repairer>),
    Serving(Arc<Repairer>, Arc<Shard>),
}

/// The member and the phase share one channel. The node id changes when the node rejoins, so it
/// must be read together with the phase.
#[derive(Clone)]
struct Lifecycle {
    member: Member,
    phase: Phase,
}

/// How far a node has got with stopping. It only moves forward.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shutdown {
    NotAsked,
    /// The node is handing over leadership, and says that it is not ready.
    Leaving,
    /// The node takes no more calls.
    Draining,
    /// The node owes no more answers, and its shard may close.
    Drained,
}

/// The cluster that a node is in.
pub struct Cluster {
    pub id: ClusterId,
    pub record: BootstrapRecord,
}

impl Cluster {
    fn of(record: BootstrapRecord) -> anyhow::Result<Self> {
        Ok(Self { id: ClusterId::parse(&record.cluster_id)?, record })
    }
}

/// The addresses that other nodes and clients are told.
pub struct Addresses {
    pub peers: String,
    pub clients: String,
    pub protocols: ProtocolAddresses,
}

/// What outlives each opening of the shard: the settings, the disk, the threads and the budgets.
pub struct Node {
    config: Config,
    dynamic: watch::Receiver<DynamicConfig>,
    disk: NodeDisk,
    bucket: Option<ConfiguredBucket>,
    dialer: Dialer,
    metrics: Arc<Metrics>,
    client_env: Env,
    budgets: Arc<Budgets>,
    protocols: ProtocolAddresses,
    /// The node's directory comes from `restore` or `recover`.
    is_restored: bool,
    /// Set once the cluster's record is durable, and never changed.
    cluster: OnceLock<Cluster>,
    lifecycle: watch::Sender<Lifecycle>,
    shutdown: watch::Sender<Shutdown>,
}

impl Node {
    /// Blocks, to read the node's identity.
    pub fn new(
        setup: NodeSetup,
        client_env: Env,
        disk: NodeDisk,
        addresses: Addresses,
    ) -> anyhow::Result<Arc<Self>> {
        let NodeSetup { env, config, security, dynamic, metrics } = setup;
        let open_bucket = |url: BucketUrl| {
            let store = env.open_bucket(&config.bucket).map_err(UsageError)?;
            Ok::<_, UsageError>(ConfiguredBucket { url: url.to_string(), store })
        };
        let bucket = config.bucket.url.clone().map(open_bucket).transpose()?;
        let identity = disk.identity.get();
        let member = Member {
            node_id: identity.node_id,
            name: config.name.clone(),
            peer_address: addresses.peers,
            client_address: addresses.clients,
        };
        let node = Self {
            dialer: Dialer {
                env,
                security,
                timing: config.timing,
                active_version: SharedVersion::default(),
            },
            budgets: Budgets::start(&client_env, config.connections.in_all, &metrics),
            client_env,
            config,
            dynamic,
            disk,
            bucket,
            metrics,
            protocols: addresses.protocols,
            is_restored: identity.former_cluster_id.is_some(),
            cluster: OnceLock::new(),
            lifecycle: watch::Sender::new(Lifecycle { member, phase: Phase::Bootstrapping }),
            shutdown: watch::Sender::new(Shutdown::NotAsked),
        };
        node.dialer.active_version.raise_to(Version::OLDEST_SERVED);
        if let Some(record) = identity.bootstrap {
            node.enter(Cluster::of(record)?);
        }
        Ok(Arc::new(node))
    }

    /// Makes this node part of `cluster`, whose record must be durable.
    fn enter(&self, cluster: Cluster) -> &Cluster {
        self.dialer.active_version.raise_to(Version::from_field(cluster.record.version));
        self.cluster.get_or_init(|| cluster)
    }

    /// Raft's thread.
    pub fn env(&self) -> &Env {
        &self.dialer.env
    }

    /// The threads that do clients' work.
    pub fn client_env(&self) -> &Env {
        &self.client_env
    }

    pub fn budgets(&self) -> &Budgets {
        &self.budgets
    }

    pub fn timing(&self) -> &Timing {
        &self.config.timing
    }

    /// The settings at the start.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The settings that SIGHUP last loaded. Never hold them across an `await`.
    pub fn dynamic(&self) -> watch::Ref<'_, DynamicConfig> {
        self.dynamic.borrow()
    }

    pub fn security(&self) -> &Arc<Security> {
        &self.dialer.security
    }

    /// Fails for a caller that is unknown.
    pub fn authenticate(&self, caller: &Caller) -> Result<Access, Error> {
        self.security().access(caller)
    }

    /// Fails unless the caller has the right, by the tokens that are in force now.
    pub fn require(&self, caller: &Caller, right: Right<'_>) -> Result<(), Error> {
        self.authenticate(caller)?.require(right)
    }

    pub fn metrics(&self) -> &Metrics {
        &self.metrics
    }

    pub fn disk_health(&self) -> &DiskHealth {
        &self.disk.health
    }

    /// `None` until this node has founded or joined a cluster.
    pub fn cluster(&self) -> Option<&Cluster> {
        self.cluster.get()
    }

    /// This node, as the others know it.
    pub fn member(&self) -> Member {
        self.lifecycle.borrow().member.clone()
    }

    pub fn protocols(&self) -> &ProtocolAddresses {
        &self.protocols
    }

    /// The version that the cluster was founded at, or a later one that this node has applied.
    pub fn active_version(&self) -> Version {
        self.dialer.active_version.get()
    }

    /// The version in this node's directory, which keeps older binaries out.
    pub fn marker(&self) -> Version {
        self.disk.identity.marker()
    }

    pub fn versions(&self) -> Versions {
        Versions::of_this_build(self.active_version(), self.marker())
    }

    /// What this node tells another that asks who it is.
    pub fn introduction(&self) -> Introduction {
        Introduction {
            member: Some(self.member()),
            initial_names: self.config.cluster.keys().cloned().collect(),
            bootstrap: self.cluster().map(|cluster| cluster.record.clone()),
            is_restored: self.is_restored,
            max_version: Version::MAX.to_field(),
            unix_ms: Some(self.env().wall_clock_ms()),
            cluster_ms: Some(self.env().unix_ms()),
            settings: Some(SharedSettings::of(&self.dynamic())),
            protocols: Some(self.protocols.clone()),
        }
    }

    /// This node's id, and the shard that runs under that id if there is one.
    fn id_and_shard(&self) -> (u64, Option<Arc<Shard>>) {
        let lifecycle = self.lifecycle.borrow();
        match &lifecycle.phase {
            Phase::Serving(_, shard) => (lifecycle.member.node_id, Some(shard.clone())),
            Phase::Bootstrapping | Phase::Recovering(_) => (lifecycle.member.node_id, None),
        }
    }

    fn shard(&self) -> Option<Arc<Shard>> {
        let (_node_id, shard) = self.id_and_shard();
        shard
    }

    /// This may wait for ever, so the caller needs a deadline.
    async fn wait_for_shard(&self) -> Arc<Shard> {
        loop {
            if let Some(shard) = self.shard().filter(|shard| !shard.has_ended()) {
                return shard;
            }
            let serves = |lifecycle: &Lifecycle| match &lifecycle.phase {
                Phase::Serving(_, shard) => !shard.has_ended(),
                Phase::Bootstrapping | Phase::Recovering(_) => false,
            };
            // The sender is a field of `self`, so the channel stays open.
            self.lifecycle.subscribe().wait_for(serves).await.ok();
        }
    }

    fn repairer(&self) -> Option<Arc<Repairer>> {
        match &self.lifecycle.borrow().phase {
            Phase::Bootstrapping => None,
            Phase::Recovering(repairer) | Phase::Serving(repairer, _) => Some(repairer.clone()),
        }
    }

    /// Answers a node that asks for its status. `None` if there is no shard, or if the request
    /// names no member.
    pub async fn answer_join(&self, request: JoinRequest) -> Option<JoinResponse> {
        let shard = self.shard()?;
        let kind = match (request.is_new, request.may_join) {
            (false, _) => JoinKind::FormerVoter,
            (true, false) => JoinKind::Replacement,
            (true, true) => JoinKind::Joiner,
        };
        let status = shard.answer_join(request.member?, kind).await;
        Some(JoinResponse { status: status.into(), members: shard.report().members })
    }

    pub fn has_reached(&self, stage: Shutdown) -> bool {
        *self.shutdown.borrow() >= stage
    }

    pub async fn reaches(&self, stage: Shutdown) {
        // The sender is a field of `self`, so the channel stays open.
        self.shutdown.subscribe().wait_for(|reached| *reached >= stage).await.ok();
    }

    pub fn advance_to(&self, stage: Shutdown) {
        self.shutdown.send_modify(|reached| *reached = stage.max(*reached));
    }
}
