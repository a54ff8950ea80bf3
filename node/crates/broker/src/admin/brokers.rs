//! Tells the clients of another protocol which nodes speak it, and which of them to call.
//!
//! Any node serves any request, so the choice costs no safety. The leader is preferred, which saves
//! a hop. If the leader has no such port, the first node by name that has one is preferred.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use raftlog_cluster::router::{Consistency, ShardId};
use raftlog_runtime::error::Error;
use raftlog_shard::peer_api::ProtocolAddresses;
use raftlog_shard::raft::Leader;
use raftlog_state::stored::Member;

use crate::admin::ClusterAdmin;

pub struct Endpoint {
    /// The node's name.
    pub name: String,
    pub address: String,
}

pub struct Brokers {
    pub cluster_id: String,
    /// The nodes that answer and have the port, by name.
    pub endpoints: Vec<Endpoint>,
    /// The names of all members.
    pub members: Vec<String>,
    /// The node to call.
    pub preferred: Endpoint,
}

impl ClusterAdmin {
    /// `address_in` picks the protocol's address from those of a node. This node must have that
    /// port.
    pub async fn brokers(
        &self,
        address_in: fn(&ProtocolAddresses) -> &String,
    ) -> Result<Brokers, Error> {
        let shard = self.router.for_read(ShardId::Catalog, Consistency::Local).await?;
        let own = shard.member();
        let leader = match shard.leader() {
            Leader::Remote(leader) => leader.name.clone(),
            Leader::Local | Leader::Unknown => own.name.clone(),
        };
        let ask = async |member: &Member| {
            let timing = self.node.timing();
            let limit =
                if member.name == leader { timing.round_trip } else { timing.heartbeat_interval };
            let protocols = shard.peers().get(member).protocols(limit).await?;
            let address = address_in(&protocols);
            (!address.is_empty()).then(|| (member.name.clone(), address.clone()))
        };
        let mut others = shard.report().members;
        others.retain(|member| member.name != own.name);
        let answers = join_all(others.iter().map(ask)).await;

        let own_address = address_in(self.node.protocols());
        // A node that is replacing its former self is listed once.
        let addresses: BTreeMap<_, _> = answers
            .into_iter()
            .flatten()
            .chain([(own.name.clone(), own_address.clone())])
            .collect();
        let names: BTreeSet<_> =
            others.iter().chain([own]).map(|member| member.name.clone()).collect();
        let endpoint = |(name, address): (&String, &String)| Endpoint {
            name: name.clone(),
            address: address.clone(),
        };
        let preferred = addresses.get_key_value(&leader).or(addresses.first_key_value());
        Ok(Brokers {
            cluster_id: shard.peers().cluster_id.to_string(),
            preferred: endpoint(preferred.unwrap_or((&own.name, own_address))),
            endpoints: addresses.iter().map(endpoint).collect(),
            members: names.into_iter().collect(),
        })
    }
}
