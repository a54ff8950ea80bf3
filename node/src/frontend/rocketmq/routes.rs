//! Where a client is to call. Every topic has one queue, also before it exists, and every consumer gets it.

use std::net::IpAddr;

use super::codes::{Refusal, ok};
use super::pb::endpoints::{Address, Scheme};
use super::pb::{self, Code, MessageType, queue};
use super::{Context, group_name, topic_name};
use crate::auth::Right;
use crate::config::values::host_of;

const BROKER_NAME: &str = "raftlog";

fn address_of(advertised: &str) -> (Scheme, Address) {
    let host = host_of(advertised).trim_matches(['[', ']']).to_owned();
    let port = advertised.rsplit(':').next().and_then(|it| it.parse().ok()).unwrap_or(0);
    let scheme = match host.parse() {
        Ok(IpAddr::V4(_)) => Scheme::IPv4,
        Ok(IpAddr::V6(_)) => Scheme::IPv6,
        Err(_) => Scheme::DomainName,
    };
    (scheme, Address { host, port })
}

/// The client's own addresses, which are right behind any NAT or balancer, unless this node advertises one.
async fn endpoints(
    context: &Context,
    given: Option<pb::Endpoints>,
) -> Result<pb::Endpoints, Refusal> {
    let own = &context.broker().node().protocols().rocketmq;
    if own.is_empty() {
        let missing = || {
            Refusal::new(
                Code::IllegalAccessPoint,
                "the request names no endpoint, and this node advertises none",
            )
        };
        return given.filter(|it| !it.addresses.is_empty()).ok_or_else(missing);
    }
    let (scheme, own) = address_of(own);
    // Clients take several addresses only if they are numbers, and of one kind.
    let addresses = if scheme == Scheme::DomainName {
        vec![own]
    } else {
        let all = context.broker().directory(|it| &it.rocketmq).await?.endpoints;
        all.iter()
            .map(|it| address_of(&it.address))
            .filter(|it| it.0 == scheme)
            .map(|it| it.1)
            .collect()
    };
    Ok(pb::Endpoints { scheme: scheme.into(), addresses })
}

async fn queue(
    context: &Context,
    topic: Option<pb::Resource>,
    given: Option<pb::Endpoints>,
) -> Result<pb::Queue, Refusal> {
    let access = context.broker().authenticate(&context.call.caller)?;
    access.require(Right::See(&topic_name(topic.as_ref())?))?;
    let types =
        [MessageType::Normal, MessageType::Fifo, MessageType::Delay, MessageType::Transaction];
    Ok(pb::Queue {
        topic,
        permission: queue::Permission::ReadWrite.into(),
        broker: Some(queue::Broker {
            name: BROKER_NAME.into(),
            endpoints: Some(endpoints(context, given).await?),
        }),
        accept_message_types: types.map(i32::from).into(),
    })
}

pub async fn route(context: Context, request: pb::RouteQuery) -> Result<pb::Route, Refusal> {
    Ok(pb::Route {
        status: ok(),
        message_queues: vec![queue(&context, request.topic, request.endpoints).await?],
    })
}

pub async fn assignment(
    context: Context,
    request: pb::AssignmentQuery,
) -> Result<pb::Assignments, Refusal> {
    let message_queue = Some(queue(&context, request.topic, request.endpoints).await?);
    group_name(request.group.as_ref())?;
    Ok(pb::Assignments {
        status: ok(),
        assignments: vec![pb::assignments::Assignment { message_queue }],
    })
}
