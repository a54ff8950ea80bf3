//! A node for the tests of the layers above: a cluster of one, in memory, with no port.

use std::sync::Arc;

use raftlog_core::DataDir;
use raftlog_runtime::NodeSetup;
use raftlog_runtime::config::Config;
use raftlog_runtime::env::Env;
use raftlog_shard::peer_api::ProtocolAddresses;
use raftlog_store::NodeDisk;
use raftlog_store::health::DiskHealth;
use raftlog_store::identity::IdentityFile;
use tokio::sync::watch;

use crate::{Addresses, Node, supervise};

impl Node {
    /// Returns once it leads. It runs until the test's runtime ends.
    pub async fn for_test() -> Arc<Self> {
        let env = Env::os();
        let config = Config { in_memory: true, ..Config::default() };
        let dir = DataDir::in_memory();
        let identity = IdentityFile::establish(&env, &dir, &config.name).unwrap();
        let disk = NodeDisk { dir, identity, health: Arc::new(DiskHealth::new(0)) };
        let addresses = Addresses {
            peers: "127.0.0.1:1".into(),
            clients: "127.0.0.1:2".into(),
            protocols: ProtocolAddresses::default(),
        };
        let setup = NodeSetup {
            env: env.clone(),
            dynamic: watch::channel(config.dynamic.clone()).1,
            config,
            security: Arc::default(),
            metrics: Arc::default(),
        };
        let node = Self::new(setup, env.clone(), disk, addresses).unwrap();
        let supervised = node.clone();
        env.spawn(async move { supervise(&supervised, ([127, 0, 0, 1], 3).into()).await.unwrap() });
        node.wait_for_shard().await.wait_for_leader(None).await;
        node
    }
}
