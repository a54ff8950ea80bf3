//! The *seeds*: the nodes that `--cluster` or `--join` lists.
//!
//! Raft calls a peer by its node id, which a new node does not know, and which changes when a peer
//! rejoins. A seed is called by its address alone, and says who it is.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use raftlog_shard::peer_api::{Empty, Introduction};
use raftlog_shard::peers::{Dialer, Discovery, Peer, answer_within};
use raftlog_state::stored::Member;

use crate::Node;

/// What each seed said, or why it said nothing, by name. For `--join`, an address is the name.
pub type Answers = BTreeMap<String, Result<Introduced, String>>;

#[derive(Clone)]
pub struct Introduced {
    /// Taken out of the introduction, which has been checked to have one.
    pub member: Member,
    pub introduction: Introduction,
}

#[derive(Clone)]
pub struct SeedNodes {
    dialer: Dialer,
    /// By address.
    nodes: BTreeMap<String, Seed>,
}

#[derive(Clone)]
struct Seed {
    name: String,
    client: Discovery,
}

impl SeedNodes {
    /// The others in `--cluster`, or those in `--join`.
    pub fn of(node: &Node) -> Self {
        let config = &node.config;
        let mut seeds = Self { dialer: node.dialer.clone(), nodes: BTreeMap::new() };
        for (name, address) in config.cluster.iter().filter(|(name, _)| **name != config.name) {
            seeds.add(name, address);
        }
        for address in &config.join {
            seeds.add(address, address);
        }
        seeds
    }

    /// Does nothing if the address is listed already.
    pub(crate) fn add(&mut self, name: &str, address: &str) {
        let seed = || Seed { name: name.to_owned(), client: self.dialer.discovery(address) };
        self.nodes.entry(address.to_owned()).or_insert_with(seed);
    }

    /// These seeds, and `peers` too.
    pub(crate) fn with(&self, peers: &[Peer]) -> Self {
        let mut all = self.clone();
        for peer in peers {
            all.nodes
                .insert(peer.address(), Seed { name: peer.address(), client: peer.discovery() });
        }
        all
    }

    pub(crate) fn clients(&self) -> impl Iterator<Item = Discovery> {
        self.nodes.values().map(|seed| seed.client.clone())
    }

    /// Asks each seed who it is.
    pub async fn ask(&self) -> Answers {
        let names = self.nodes.values().map(|seed| seed.name.clone());
        let answers = join_all(self.clients().map(|client| self.hello(client))).await;
        names.zip(answers).collect()
    }

    async fn hello(&self, mut client: Discovery) -> Result<Introduced, String> {
        let mut introduction =
            answer_within(self.dialer.timing.round_trip, client.hello(Empty {})).await?;
        let member = introduction.member.take().ok_or("its answer names no node")?;
        Ok(Introduced { member, introduction })
    }
}
