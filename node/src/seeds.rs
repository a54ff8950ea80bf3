//! The nodes that a flag lists, whatever their node ids are by now.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use tonic::{Response, Status};

use crate::server::Node;
use crate::transport::{self, Dialer, Discovery, Peer};
use crate::types::pb::peer::{Empty, Introduction};

const HELLO_TIMEOUT: Duration = Duration::from_millis(500);

/// What each of them said, or why it said nothing, by name. For `--join`, an address is the name.
pub type Answers = BTreeMap<String, Result<Introduction, String>>;

#[derive(Clone)]
pub struct SeedNodes {
    dialer: Dialer,
    /// Each one's name and a client, by its address.
    nodes: BTreeMap<String, (String, Discovery)>,
}

impl SeedNodes {
    /// The others in `--cluster`, or those in `--join`.
    pub fn of(node: &Node) -> Self {
        let config = &node.config;
        let mut listed = Self { dialer: node.dialer(), nodes: BTreeMap::new() };
        let founders = config.cluster.iter().filter(|(name, _)| **name != config.name);
        founders.for_each(|(name, address)| listed.add(name, address));
        config.join.iter().for_each(|address| listed.add(address, address));
        listed
    }

    /// Does nothing if the address is listed already.
    pub fn add(&mut self, name: &str, address: &str) {
        self.nodes
            .entry(address.to_owned())
            .or_insert_with(|| (name.to_owned(), self.dialer.discovery(address)));
    }

    pub fn with(&self, peers: &[Peer]) -> Self {
        let peers = peers.iter().map(|peer| (peer.address(), (peer.address(), peer.discovery())));
        Self {
            dialer: self.dialer.clone(),
            nodes: self.nodes.clone().into_iter().chain(peers).collect(),
        }
    }

    pub fn clients(&self) -> impl Iterator<Item = Discovery> {
        self.nodes.values().map(|(_, client)| client.clone())
    }

    pub async fn ask(&self) -> Answers {
        let names = self.nodes.values().map(|(name, _)| name.clone());
        names.zip(join_all(self.clients().map(hello)).await).collect()
    }
}

pub async fn hello(mut client: Discovery) -> Result<Introduction, String> {
    answer(HELLO_TIMEOUT, client.hello(Empty {})).await
}

/// A call's answer, or why there was none.
pub async fn answer<T>(
    timeout: Duration,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, String> {
    match tokio::time::timeout(timeout, call).await {
        Ok(answer) => {
            answer.map(Response::into_inner).map_err(|status| transport::cause_of(&status))
        }
        Err(_) => Err("no answer".to_owned()),
    }
}
