//! Starts a node on a [`Platform`] that is not the operating system, and lets its owner look
//! inside.
//!
//! It is built only with the feature `unstable-simulation`. The simulation itself is the example
//! `simulate` of `cluster-tests`.

use std::sync::Arc;

use anyhow::Result;
use futures_util::future::BoxFuture;
use prost::Message;
use raftlog_cluster::router::{Router, ShardId};
use raftlog_runtime::NodeSetup;
pub use raftlog_runtime::config::BucketConfig;
use raftlog_runtime::config::sources::Setting;
use raftlog_runtime::config::{Config, DynamicConfig};
use raftlog_runtime::env::Env;
pub use raftlog_runtime::env::{
    Bucket, BucketError, BucketResult, Listener, Object, PageFaults, Platform, Socket,
};
use raftlog_shard::raft::Leader;
use raftlog_state::ShardState;
pub use raftlog_state::size::IS_TINY;
use tokio::sync::{Notify, watch};

use crate::server::Server;

#[derive(Clone, Debug)]
pub struct Settings {
    /// Each setting as `--set` takes it.
    pub assignments: Vec<String>,
    /// This and `max_log_bytes` may be far below what an operator may set.
    pub segment_bytes: u32,
    pub max_log_bytes: Option<u64>,
}

impl Settings {
    fn config(&self) -> Result<Config> {
        let settings =
            self.assignments.iter().map(|text| Setting::assignment(text, "in the simulation"));
        let mut config = Config::new(&settings.collect::<Result<Vec<_>, _>>()?)?;
        config.segment_bytes = self.segment_bytes;
        config.dynamic.retention.max_bytes = self.max_log_bytes;
        Ok(config)
    }
}

/// What one replica has made of the log.
#[derive(PartialEq, Eq)]
pub struct AppliedState {
    pub last_entry: u64,
    pub encoded: Vec<u8>,
}

pub struct RunningNode {
    router: Router,
    dynamic: watch::Sender<DynamicConfig>,
    stop: Arc<Notify>,
}

impl RunningNode {
    /// The future runs the node until it stops. Poll it on the runtime that this is called on.
    pub fn start(
        platform: Arc<dyn Platform>,
        settings: &Settings,
    ) -> Result<(Self, BoxFuture<'static, Result<()>>)> {
        let config = settings.config()?;
        let (dynamic, changes) = watch::channel(config.dynamic.clone());
        let server = Server::start(NodeSetup {
            env: Env::new(platform),
            config,
            security: Arc::default(),
            dynamic: changes,
            metrics: Arc::default(),
        })?;
        let stop = Arc::new(Notify::new());
        let node = Self { router: server.router(), dynamic, stop: stop.clone() };
        Ok((node, Box::pin(server.run(stop.notified_owned()))))
    }

    /// As SIGTERM does.
    pub fn stop(&self) {
        self.stop.notify_one();
    }

    /// As SIGHUP does.
    pub fn reload(&self, settings: &Settings) -> Result<()> {
        self.dynamic.send_replace(settings.config()?.dynamic);
        Ok(())
    }

    pub fn id(&self) -> u64 {
        self.router.node().member().node_id
    }

    /// The term in which the node believes that it leads.
    pub fn leads_in(&self) -> Option<u64> {
        let shard = self.router.local(ShardId::Catalog)?;
        (shard.leader() == Leader::Local).then(|| shard.report().term)
    }

    /// The ids of the voters as this node knows them. `None` while any member is a learner.
    pub fn voters(&self) -> Option<Vec<u64>> {
        let report = self.router.local(ShardId::Catalog)?.report();
        (report.voters.len() == report.members.len()).then(|| Vec::from_iter(report.voters))
    }

    pub fn state(&self) -> Option<ShardState> {
        Some(self.router.local(ShardId::Catalog)?.state().clone())
    }

    pub fn applied_state(&self) -> Option<AppliedState> {
        let shard = self.router.local(ShardId::Catalog)?;
        let encoded = shard.state().to_stored().encode_to_vec();
        Some(AppliedState { last_entry: shard.applied()?.0, encoded })
    }
}
