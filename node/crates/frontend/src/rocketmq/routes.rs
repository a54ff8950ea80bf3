//! QueryRoute and QueryAssignment, which tell a client where to call.
//!
//! A topic has one queue, also before it exists, and that queue lists the addresses of all nodes. A client
//! that cannot use such a list gets a queue for each address instead, and fails over between the queues as
//! it would between RocketMQ's brokers. Every one of those queues is the whole topic.

use std::net::IpAddr;

use raftlog_proto::limits;
use raftlog_runtime::auth::Right;
use raftlog_runtime::config::values::host_of;

use crate::rocketmq::codes::{RocketMqError, ok};
use crate::rocketmq::headers::Library;
use crate::rocketmq::pb::endpoints::{Address, Scheme};
use crate::rocketmq::pb::{self, Code, MessageType, queue};
use crate::rocketmq::{Context, group_name, topic_name};

const BROKER_NAME: &str = "raftlog";
/// Each address may become a queue, so a request must not bring thousands.
const MAX_GIVEN_ADDRESSES: usize = 64;

fn address_of(advertised: &str) -> (Scheme, Address) {
    let host = host_of(advertised).trim_matches(['[', ']']).to_owned();
    let port = advertised.rsplit(':').next().and_then(|port| port.parse().ok()).unwrap_or_default();
    let scheme = match host.parse() {
        Ok(IpAddr::V4(_)) => Scheme::IPv4,
        Ok(IpAddr::V6(_)) => Scheme::IPv6,
        Err(_) => Scheme::DomainName,
    };
    (scheme, Address { host, port })
}

/// The advertised addresses of the nodes, if this node advertises an address. Otherwise the addresses that the
/// client has given, which are correct even behind a NAT or a load balancer.
async fn addresses(
    context: &Context,
    given: Option<pb::Endpoints>,
) -> Result<Vec<(Scheme, Address)>, RocketMqError> {
    if !context.broker().node().protocols().rocketmq.is_empty() {
        let nodes =
            context.broker().cluster.brokers(|protocols| &protocols.rocketmq).await?.endpoints;
        return Ok(nodes.iter().map(|node| address_of(&node.address)).collect());
    }
    let given = given.filter(|given| !given.addresses.is_empty()).ok_or_else(|| {
        RocketMqError::new(
            Code::IllegalAccessPoint,
            "the request names no endpoint, and this node advertises none",
        )
    })?;
    let count = given.addresses.len();
    limits::check_size("endpoints", count, MAX_GIVEN_ADDRESSES, "addresses")
        .map_err(|failure| RocketMqError::with_code(Code::IllegalAccessPoint, failure))?;
    let scheme = given.scheme();
    Ok(given.addresses.into_iter().map(|address| (scheme, address)).collect())
}

fn can_use_address_list(context: &Context) -> bool {
    match context.library {
        // Node takes the list for one host name, and C# dials only the first address.
        Library::Node | Library::CSharp => false,
        // Python looks for the whole list in the certificate.
        Library::Python => context.broker().node().security().tls().is_none(),
        Library::Rust | Library::Other => true,
    }
}

async fn brokers(
    context: &Context,
    given: Option<pb::Endpoints>,
) -> Result<Vec<queue::Broker>, RocketMqError> {
    let broker = |name, scheme: Scheme, addresses| queue::Broker {
        name,
        endpoints: Some(pb::Endpoints { scheme: scheme.into(), addresses }),
    };
    let all = addresses(context, given).await?;
    // No client takes a list of host names, or of addresses of two kinds.
    let is_list_of = |kind| all.iter().all(|(scheme, _)| *scheme == kind);
    let list_scheme = [Scheme::IPv4, Scheme::IPv6].into_iter().find(|&kind| is_list_of(kind));
    if let Some(scheme) = list_scheme.filter(|_| can_use_address_list(context)) {
        let addresses = all.into_iter().map(|(_, address)| address).collect();
        return Ok(vec![broker(BROKER_NAME.into(), scheme, addresses)]);
    }
    // A producer retries only at a broker with another name.
    let broker_at = |(scheme, address): (Scheme, Address)| {
        broker(format!("{BROKER_NAME}-{}-{}", address.host, address.port), scheme, vec![address])
    };
    Ok(all.into_iter().map(broker_at).collect())
}

async fn queues(
    context: &Context,
    topic: Option<pb::Resource>,
    given: Option<pb::Endpoints>,
) -> Result<Vec<pb::Queue>, RocketMqError> {
    let access = context.broker().authenticate(&context.call.caller)?;
    access.require(Right::See(&topic_name(topic.as_ref())?))?;
    let types =
        [MessageType::Normal, MessageType::Fifo, MessageType::Delay, MessageType::Transaction];
    let queue_at = |broker| pb::Queue {
        topic: topic.clone(),
        permission: queue::Permission::ReadWrite.into(),
        broker: Some(broker),
        accept_message_types: types.map(i32::from).into(),
    };
    Ok(brokers(context, given).await?.into_iter().map(queue_at).collect())
}

pub async fn route(context: Context, request: pb::RouteQuery) -> Result<pb::Route, RocketMqError> {
    let message_queues = queues(&context, request.topic, request.endpoints).await?;
    Ok(pb::Route { status: ok(), message_queues })
}

pub async fn assignment(
    context: Context,
    request: pb::AssignmentQuery,
) -> Result<pb::Assignments, RocketMqError> {
    let queues = queues(&context, request.topic, request.endpoints).await?;
    group_name(request.group.as_ref())?;
    let assign = |queue| pb::assignments::Assignment { message_queue: Some(queue) };
    Ok(pb::Assignments { status: ok(), assignments: queues.into_iter().map(assign).collect() })
}
