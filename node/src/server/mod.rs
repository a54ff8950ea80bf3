//! Puts a node together from its layers, runs it, and stops it in order.
//!
//! Whatever can be wrong with the settings, the ports or the directory fails in [`Server::start`],
//! before the node has said a word to its cluster.
//!
//! A planned stop should cost clients no election timeout and no lost answer. So the node first
//! hands over leadership, then turns new calls away, then answers the calls that it has taken, and
//! only then closes its log.

mod addresses;
mod open_files;
mod ports;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::BoxFuture;
use ports::Ports;
use raftlog_broker::Broker;
use raftlog_cluster::router::Router;
use raftlog_cluster::{Node, Shutdown, supervise};
use raftlog_core::DataDir;
use raftlog_runtime::NodeSetup;
use raftlog_runtime::config::Config;
use raftlog_runtime::env::Env;
use raftlog_runtime::exit::with_next_step;
use raftlog_store::NodeDisk;
use raftlog_store::health::DiskHealth;
use raftlog_store::identity::IdentityFile;
use tokio::time::{sleep, timeout};

/// How long a stopping node waits for the answers that it owes.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
/// Lets the last answers reach their sockets.
const LINGER: Duration = Duration::from_millis(20);
/// With no write for this long, the node gives freed memory back.
const IDLE_AFTER: Duration = Duration::from_secs(2);
/// What an idle node keeps of its newest entries, for the readers at the end of the log.
const IDLE_CACHE_BYTES: usize = 256 << 10;
/// Anyone may call the HTTP port. On a thread of their own, its handshakes and pages hold up
/// neither Raft nor other clients, and take at most one core.
const HTTP_THREADS: usize = 1;

pub struct Server {
    node: Arc<Node>,
    http: SocketAddr,
    /// Completes only if a port can no longer be served.
    serving: BoxFuture<'static, anyhow::Error>,
}

impl Server {
    /// Opens the ports and the data directory. Nothing is being served yet, so it may block.
    pub fn start(setup: NodeSetup) -> Result<Self> {
        let env = setup.env.clone();
        let config = &setup.config;
        let limits = open_files::fit(&env, config.connections)?;
        let client_threads = config.client_threads.unwrap_or_else(|| default_client_threads(&env));
        let client_env = env.for_clients(client_threads)?;
        let http_env = env.for_clients(HTTP_THREADS)?;
        let ports = Ports::bind(&env, &client_env, &http_env, config)?;
        warn_of_weak_security(config);
        let disk = open_disk(&env, config)?;
        let is_first_start = disk.identity.get().bootstrap.is_none();
        let addresses = addresses::advertised(config, ports.bound(), is_first_start)?;
        let node = Node::new(setup, client_env, disk, addresses)?;
        let broker = Broker::start(node.clone());
        let http = ports.http_address();
        let serving = Box::pin(ports.serve(&broker, limits)?);
        env.spawn(log_summaries(node.clone()));
        for env in [&env, broker.env(), &http_env] {
            env.spawn(release_idle_memory(node.clone()));
        }
        Ok(Self { node, http, serving })
    }

    #[cfg(feature = "unstable-simulation")]
    pub fn router(&self) -> Router {
        Router::new(self.node.clone())
    }

    /// Runs the node until `stop` completes, or until the node is removed or fails.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<()> {
        let Self { node, http, serving } = self;
        let outcome = tokio::select! {
            biased;
            outcome = supervise(&node, http) => outcome,
            failure = serving => Err(failure),
            never = stop_in_order(&node, stop) => match never {},
        };
        if outcome.is_ok() {
            tracing::info!("stopped");
        }
        sleep(LINGER).await;
        node.env().cancel();
        outcome
    }
}

/// One core is left to Raft. With just one other core, handing each call over to it costs more than
/// it gains, so Raft's thread serves the clients too.
fn default_client_threads(env: &Env) -> usize {
    if env.cores() > 2 { env.cores() - 1 } else { 0 }
}

fn warn_of_weak_security(config: &Config) {
    match (&config.secrets.cert, &config.secrets.tokens) {
        (Some(_), None) => {
            tracing::warn!("auth.tokens is not set: whoever can connect may read and write")
        }
        (None, Some(_)) => tracing::warn!(
            "without TLS, tokens travel in the clear and the peer port is open to all"
        ),
        _ => {}
    }
}

/// Blocks.
fn open_disk(env: &Env, config: &Config) -> Result<NodeDisk> {
    let dir = if config.in_memory {
        tracing::warn!("storage.kind is memory: this node's data ends with the process");
        DataDir::in_memory()
    } else {
        env.open_data_dir(&config.data_dir)?
    };
    let identity = IdentityFile::establish(env, &dir, &config.name).map_err(with_next_step)?;
    Ok(NodeDisk { dir, identity, health: Arc::new(DiskHealth::new(config.min_free_bytes)) })
}

/// Hands over leadership, turns new calls away, and answers the old ones. The supervisor then
/// closes the shard.
async fn stop_in_order(node: &Arc<Node>, stop: impl Future<Output = ()>) -> Infallible {
    tokio::select! {
        biased;
        () = stop => node.advance_to(Shutdown::Leaving),
        // The node has been removed from the cluster.
        () = node.reaches(Shutdown::Leaving) => {}
    }
    tracing::info!("stopping");
    for shard in Router::new(node.clone()).local_shards() {
        if let Err(cause) = shard.step_down().await {
            tracing::info!("not handing over: {cause}");
        }
    }
    node.advance_to(Shutdown::Draining);
    if timeout(DRAIN_TIMEOUT, node.budgets().admission.drained()).await.is_err() {
        tracing::warn!("stopping with appends still unanswered");
    }
    node.advance_to(Shutdown::Drained);
    std::future::pending().await
}

async fn log_summaries(node: Arc<Node>) {
    let interval = node.config().summary_interval;
    loop {
        sleep(interval).await;
        node.metrics().log_summary(interval);
    }
}

/// The allocator gives freed memory back only while it is being called, and only for the thread
/// that calls. So each group of threads runs this.
async fn release_idle_memory(node: Arc<Node>) {
    let router = Router::new(node.clone());
    loop {
        sleep(IDLE_AFTER).await;
        if !node.disk_health().has_written_within(IDLE_AFTER) {
            for shard in router.local_shards() {
                shard.shrink_entry_cache(IDLE_CACHE_BYTES);
            }
            node.env().release_memory();
        }
    }
}
