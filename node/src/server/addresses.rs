//! The addresses that other nodes and clients are told.
//!
//! A wildcard such as `0.0.0.0` is good for listening on. Whoever is told to call it calls their
//! own host.

use anyhow::{Result, bail};
use raftlog_cluster::Addresses;
use raftlog_runtime::config::values::{host_of, is_wildcard};
use raftlog_runtime::config::{Config, UsageError};
use raftlog_shard::peer_api::ProtocolAddresses;

/// The ports that the node listens on, which the system has chosen if they were given as 0.
#[derive(Clone, Copy)]
pub(super) struct BoundPorts {
    pub(super) clients: u16,
    pub(super) peers: u16,
    pub(super) kafka: Option<u16>,
}

/// On a node's first start, a wildcard that others would call is refused. A node that has run
/// before is only warned, since a cluster on one host can live with a wildcard.
pub(super) fn advertised(
    config: &Config,
    bound: BoundPorts,
    is_first_start: bool,
) -> Result<Addresses> {
    let listed = config.cluster.get(&config.name);
    if let (Some(listed), None) = (listed, &config.peer_advertise)
        && !listed.ends_with(&format!(":{}", bound.peers))
    {
        tracing::warn!(
            "the others are told {listed}, from --cluster, but this node listens on port {}: is \
             --peer-advertise missing?",
            bound.peers
        );
    }
    let as_bound = |address: &str, port| format!("{}:{port}", host_of(address));
    let peers = config.peer_advertise.as_ref().or(listed).cloned();
    let peers = peers.unwrap_or_else(|| as_bound(&config.peer_listen, bound.peers));
    // A node that listens on every interface can be reached on the host that its peers use.
    let client_host = if is_wildcard(&config.listen) { &peers } else { &config.listen };
    let clients = config.advertise.clone().unwrap_or_else(|| as_bound(client_host, bound.clients));

    let kafka = kafka_address(config, bound, &clients)?;
    let rocketmq = config.rocketmq_advertise.clone().unwrap_or_default();

    match wildcard_problem(config, &peers) {
        Some(problem) if is_first_start => bail!(UsageError(problem)),
        Some(problem) => tracing::warn!("{problem}"),
        None => {}
    }
    Ok(Addresses { peers, clients, protocols: ProtocolAddresses { kafka, rocketmq } })
}

/// Kafka clients call only the address that they are told, also on a node that is alone.
fn kafka_address(config: &Config, bound: BoundPorts, clients: &str) -> Result<String> {
    let Some((listen, port)) = config.kafka_listen.as_deref().zip(bound.kafka) else {
        return Ok(String::new());
    };
    let host = host_of(if is_wildcard(listen) { clients } else { listen });
    let address = config.kafka_advertise.clone().unwrap_or_else(|| format!("{host}:{port}"));
    if is_wildcard(&address) {
        bail!(UsageError(format!(
            "Kafka clients would be told to call {address}, which is a wildcard and no host's address: give --kafka-advertise an address that they can reach"
        )));
    }
    Ok(address)
}

/// Finds a wildcard that others would be told. A node on its own tells nobody its address, unless a
/// flag asks it to.
fn wildcard_problem(config: &Config, peer_address: &String) -> Option<String> {
    let given = [
        ("--advertise", &config.advertise),
        ("--peer-advertise", &config.peer_advertise),
        ("--rocketmq-advertise", &config.rocketmq_advertise),
    ];
    let given = given.into_iter().filter_map(|(flag, address)| Some((flag, address.as_ref()?)));
    let founders = config.cluster.values().map(|address| ("--cluster", address));
    let joiner = (!config.join.is_empty()).then_some(("--peer-advertise", peer_address));
    let (flag, address) =
        given.chain(founders).chain(joiner).find(|(_, address)| is_wildcard(address))?;
    Some(format!(
        "others would be told to call {address}, which is a wildcard and no host's address: give {flag} an address that they can reach"
    ))
}

#[cfg(test)]
mod tests {
    use raftlog_runtime::config::sources::Setting;

    use super::*;

    /// The addresses for clients, for peers and for Kafka.
    fn told(settings: &[&str]) -> Result<[String; 3]> {
        let common = ["data_dir=d", "name=n1", "listen=0.0.0.0:1", "peer_listen=[::]:2"];
        let parse = |text: &&str| Setting::assignment(text, "").unwrap();
        let config = Config::new(&Vec::from_iter(common.iter().chain(settings).map(parse)))?;
        let bound = BoundPorts { clients: 1, peers: 2, kafka: Some(3) };
        let is_first_start = true;
        let Addresses { peers, clients, protocols } = advertised(&config, bound, is_first_start)?;
        Ok([clients, peers, protocols.kafka])
    }

    #[test]
    fn clients_are_told_the_peers_host_instead_of_a_wildcard() {
        let told = told(&["cluster=n1=alpha:2,n2=beta:2", "kafka_listen=0.0.0.0:3"]);
        assert_eq!(told.unwrap(), ["alpha:1", "alpha:2", "alpha:3"]);
    }

    #[test]
    fn a_wildcard_that_others_would_call_is_refused_with_the_flag_that_cures_it() {
        for (setting, flag) in [
            ("advertise=0.0.0.0:1", "--advertise"),
            ("peer_advertise=[::]:2", "--peer-advertise"),
            ("cluster=n1=alpha:2,n2=0.0.0.0:2", "--cluster"),
            ("join=alpha:2", "--peer-advertise"),
            ("kafka_listen=0.0.0.0:3", "--kafka-advertise"),
        ] {
            let refusal = told(&[setting]).unwrap_err().to_string();
            assert!(refusal.contains(&format!("give {flag} an address")), "{refusal}");
        }
    }
}
