//! A node for the tests of the layers above: a cluster of one, in memory, with no port.

use std::net::SocketAddr;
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
    /// Returns once the node leads. It runs until the test's runtime ends.
    pub async fn for_test() -> Arc<Self> {
        let env = Env::os();
        let config = Config { in_memory: true, ..Config::default() };
        let dir = DataDir::in_memory();
        let identity = IdentityFile::establish(&env, &dir, &config.name).unwrap();
        let min_free_bytes = 0;
        let disk = NodeDisk { dir, identity, health: Arc::new(DiskHealth::new(min_free_bytes)) };
        let addresses = Addresses {
            peers: "127.0.0.1:1".into(),
            clients: "127.0.0.1:2".into(),
            protocols: ProtocolAddresses::default(),
        };
        let (_, dynamic) = watch::channel(config.dynamic.clone());
        let setup = NodeSetup {
            env: env.clone(),
            dynamic,
            config,
            security: Arc::default(),
            metrics: Arc::default(),
        };
        let node = Self::new(setup, env.clone(), disk, addresses).unwrap();
        let supervised = node.clone();
        let http = SocketAddr::from(([127, 0, 0, 1], 3));
        env.spawn(async move { supervise(&supervised, http).await.unwrap() });
        node.wait_for_shard().await.wait_for_leader(None).await;
        node
    }
}
