//! Opens the node's shard, waits for its [`Exit`], and acts on that.
//!
//! Any task of the shard can find that it must not go on, and none of them tries to put that right
//! in place. The task raises an exit, and the supervisor stops the node or opens the shard again,
//! by the same code that recovers from a crash.
//!
//! Each opening is a [`ShardRun`], with its own scope for tasks and its own exit signal. A run is
//! shut down completely before the next opens the same directory.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use raftlog_core::Options;
use raftlog_runtime::env::Env;
use raftlog_runtime::exit::{Exit, ExitSignal};
use raftlog_shard::peers::Peers;
use raftlog_shard::raft::make_sole_voter;
use raftlog_shard::repair::Repairer;
use raftlog_shard::{Shard, ShardParts};
use raftlog_state::size::Size;
use raftlog_state::stored::{BootstrapRecord, Identity, Member};
use raftlog_store::Storage;
use raftlog_store::identity::IdentityFile;

use crate::join::{self, Departure};
use crate::seeds::SeedNodes;
use crate::{Cluster, Node, Phase, Shutdown, bootstrap};

/// Gives the other founders time to learn of the cluster, or its first election would fail.
const FIRST_FOUNDER_DELAY: Duration = Duration::from_millis(100);
/// How long the other founders leave the first entry to the first founder.
const OTHER_FOUNDER_DELAY: Duration = Duration::from_secs(3);
const DISK_FULL_BACKOFF: Duration = Duration::from_secs(1);
const ENTRY_CACHE_BYTES: Size = Size::new("entry cache", 8 << 20, 1000);

/// Returns when the node has stopped cleanly, or has failed. `http` is only for the log.
pub async fn supervise(node: &Node, http: SocketAddr) -> Result<()> {
    loop {
        let env = node.env().child();
        let mut run = ShardRun { node, env, exit: ExitSignal::default(), storage: None, http };
        let must_renew = match Box::pin(run.until_exit()).await {
            Exit::Stopped => return run.close().await,
            Exit::Fatal(cause) => bail!(cause),
            Exit::Reopen(cause) => {
                tracing::warn!("reopening the log: {cause}");
                false
            }
            Exit::Rejoin => {
                tracing::warn!("this folder is outdated: rejoining under a new node id");
                true
            }
        };
        run.abort().await?;
        if must_renew {
            renew_node_id(node).await?;
        }
        node.metrics.counters.reopens.inc();
    }
}

struct ShardRun<'a> {
    node: &'a Node,
    env: Env,
    exit: ExitSignal,
    /// `None` until the log is open.
    storage: Option<Arc<Storage>>,
    http: SocketAddr,
}

impl ShardRun<'_> {
    /// Serves until an exit is raised, by the shard or because the node is to stop or to rejoin.
    async fn until_exit(&mut self) -> Exit {
        let node = self.node;
        let exit = self.exit.clone();
        let serve_and_stop = async {
            let departure = tokio::select! {
                biased;
                () = node.reaches(Shutdown::Leaving) => None,
                departure = self.open_and_serve() => Some(departure),
            };
            match departure {
                Some(Err(error)) => return self.exit.fail(error),
                Some(Ok(Departure::MustRenew)) => return self.exit.raise(Exit::Rejoin),
                Some(Ok(Departure::Removed)) => {
                    tracing::warn!("this node has been removed from the cluster");
                    node.advance_to(Shutdown::Leaving);
                }
                None => {}
            }
            node.reaches(Shutdown::Drained).await;
            self.exit.raise(Exit::Stopped);
        };
        tokio::select! {
            biased;
            _ = exit.raised() => {}
            () = serve_and_stop => {}
        }
        exit.raised().await
    }

    async fn open_and_serve(&mut self) -> Result<Departure> {
        let node = self.node;
        let file = node.disk.identity.clone();
        let mut identity = self.env.blocking(move || file.get()).await;
        node.lifecycle.send_modify(|lifecycle| lifecycle.member.node_id = identity.node_id);
        let seeds = SeedNodes::of(node);
        if let Some(cluster) = node.cluster() {
            join::check_belongs(node, &seeds, cluster.id.as_str(), &identity).await?;
        } else if let Some(former) = &identity.former_cluster_id {
            bootstrap::check_is_alone(former, &seeds.ask().await)?;
        }

        let storage = self.open_storage(&identity).await?;
        let cluster = match node.cluster() {
            Some(cluster) => cluster,
            None => enter_a_cluster(node, &storage, &seeds, &mut identity).await?,
        };
        let shard = self.open_shard(storage.clone(), cluster, &identity).await?;
        let Member { name, client_address: clients, peer_address: peers, .. } = shard.member();
        tracing::info!(%name, cluster_id = %cluster.id, %clients, %peers, http = %self.http, "serving");

        let stay = join::stay_a_member(node, &seeds, &shard, &storage, identity);
        tokio::select! {
            biased;
            Err(error) = write_first_entry(&shard, &cluster.record) => Err(error),
            departure = stay => departure,
        }
    }

    async fn open_storage(&mut self, identity: &Identity) -> Result<Arc<Storage>> {
        let Node { config, disk, metrics, .. } = self.node;
        let options = Options {
            segment_bytes: config.segment_bytes,
            cache_bytes: ENTRY_CACHE_BYTES.get(),
            keep_cached_bytes: config.keep_cached_bytes,
            write_path: config.write_path,
            // The log is made before the node enters a cluster. From then on, no log means a lost one.
            may_create: identity.bootstrap.is_none() && identity.former_cluster_id.is_none(),
            ..Options::default()
        };
        let opening = Storage::open(
            self.env.clone(),
            self.exit.clone(),
            disk.clone(),
            options,
            metrics.clone(),
        );
        Ok(self.storage.insert(opening.await?).clone())
    }

    async fn open_shard(
        &self,
        storage: Arc<Storage>,
        cluster: &Cluster,
        identity: &Identity,
    ) -> Result<Arc<Shard>> {
        let Node { config, dialer, dynamic, lifecycle, .. } = self.node;
        let initial_members = &cluster.record.initial_members;
        let peers =
            Peers::new(cluster.id.clone(), initial_members, &config.cluster, dialer.clone());
        let peers = Arc::new(peers);
        let last_known =
            if identity.members.is_empty() { initial_members } else { &identity.members };
        peers.set_roster(last_known, identity.node_id);
        let repairer = Repairer::new(storage.clone(), peers.clone());
        lifecycle.send_modify(|lifecycle| lifecycle.phase = Phase::Recovering(repairer.clone()));

        let parts = ShardParts {
            member: self.node.member(),
            storage,
            repairer: repairer.clone(),
            peers,
            dynamic: dynamic.clone(),
            budgets: self.node.budgets.clone(),
            client_env: self.node.client_env.clone(),
            scrub: config.scrub,
            bucket: self.node.bucket.clone(),
            in_memory: config.in_memory,
        };
        let shard = Box::pin(Shard::open(parts)).await?;
        lifecycle
            .send_modify(|lifecycle| lifecycle.phase = Phase::Serving(repairer, shard.clone()));
        Ok(shard)
    }

    /// Ends the run cleanly.
    async fn close(self) -> Result<()> {
        if let Some(shard) = self.node.shard() {
            shard.close().await?;
            self.env.shut_down().await;
        }
        self.check_disk().await
    }

    /// Ends the run as a crash would. Returns once nothing of this run can touch the directory
    /// again.
    async fn abort(self) -> Result<()> {
        let shard = self.node.shard();
        // The port stays open, so the followers would otherwise wait out an election timeout.
        if let Some(shard) = &shard {
            let limit = self.node.config.timing.transfer_drain;
            if let Ok(Err(cause)) = tokio::time::timeout(limit, shard.step_down()).await {
                tracing::info!("not handing over: {cause}");
            }
        }
        self.node.lifecycle.send_modify(|lifecycle| lifecycle.phase = Phase::Bootstrapping);
        match (shard, &self.storage) {
            (Some(shard), _) => shard.abort().await?,
            (None, Some(storage)) => storage.blocking(|storage| storage.log.abort()).await,
            (None, None) => {}
        }
        self.env.shut_down().await;
        self.check_disk().await
    }

    /// A write or sync that was under way when the run ended may have failed since.
    async fn check_disk(&self) -> Result<()> {
        match self.exit.raised().await {
            Exit::Fatal(cause) => bail!(cause),
            _ => Ok(()),
        }
    }
}

/// Founds or joins a cluster, and makes that durable before anyone is told.
async fn enter_a_cluster<'a>(
    node: &'a Node,
    storage: &Arc<Storage>,
    seeds: &SeedNodes,
    identity: &mut Identity,
) -> Result<&'a Cluster> {
    let record = if identity.former_cluster_id.is_some() {
        identity.has_been_voter = true;
        force_new_cluster(node, storage).await?
    } else {
        join::found_or_join(node, seeds, identity).await?
    };
    let cluster = Cluster::of(record.clone())?;
    identity.bootstrap = Some(record);
    let entered = identity.clone();
    store_identity(node, move |file| file.update(|stored| *stored = entered.clone())).await?;
    Ok(node.enter(cluster))
}

/// Founds a cluster of one on a log that `restore` or `recover` has left.
async fn force_new_cluster(node: &Node, storage: &Arc<Storage>) -> Result<BootstrapRecord> {
    let member = node.member();
    let prepare = move |storage: &Storage| {
        // This brings the log in line with the snapshot.
        storage.checkpoints.restore(&storage.log)?;
        anyhow::Ok(make_sole_voter(&storage.log, &member)?)
    };
    storage.write(prepare).await?;
    let record = bootstrap::new_record(node);
    let advice = "add nodes with --join";
    tracing::warn!(cluster_id = %record.cluster_id, "founding a cluster of one on a rescued log: {advice}");
    Ok(record)
}

/// Any founder may write the first entry, since all would write the same members. But the others
/// wait for the first founder, whose election they would only disturb.
async fn write_first_entry(shard: &Shard, record: &BootstrapRecord) -> Result<()> {
    let founders = &record.initial_members;
    let own_id = shard.member().node_id;
    let delay = match founders.iter().position(|founder| founder.node_id == own_id) {
        None => return Ok(()),
        Some(_) if founders.len() == 1 => Duration::ZERO,
        Some(0) => FIRST_FOUNDER_DELAY,
        Some(_) => OTHER_FOUNDER_DELAY,
    };
    tokio::time::sleep(delay).await;
    shard.initialize(founders.clone()).await
}

async fn renew_node_id(node: &Node) -> Result<()> {
    let env = node.env().clone();
    store_identity(node, move |file| file.renew(&env)).await
}

/// Changes the identity file. On a full disk this waits for room, unless the node is asked to stop.
async fn store_identity(
    node: &Node,
    store: impl Fn(&IdentityFile) -> raftlog_core::Result<()> + Clone + Send + 'static,
) -> Result<()> {
    loop {
        let file = node.disk.identity.clone();
        let store = store.clone();
        match node.env().blocking(move || store(&file)).await {
            Err(error) if error.is_disk_full() && !node.has_reached(Shutdown::Leaving) => {
                tracing::warn!(%error, "cannot store this node's identity yet");
                tokio::time::sleep(DISK_FULL_BACKOFF).await;
            }
            stored => return Ok(stored?),
        }
    }
}
