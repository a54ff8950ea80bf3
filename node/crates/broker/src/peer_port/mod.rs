//! The peer port: what other nodes ask of this one.
//!
//! | Service | For | Must name this node as its recipient |
//! | --- | --- | --- |
//! | `Discovery` | Founding, joining and repair | No, because the caller may not know who is here |
//! | `Consensus` | Raft | Yes |
//! | `Relay` | Clients' requests that another node passes on | Yes |
//!
//! A node that rejoins gets a new id, and an address may pass to another cluster. So the recipient
//! is checked here, once, before a service sees the call.
//!
//! No call names a shard, so all are for [`ShardId::Catalog`].

mod discovery;
mod relay;

use std::convert::Infallible;
use std::sync::Arc;

use discovery::DiscoveryService;
use raftlog_cluster::router::ShardId;
use raftlog_proto::limits::MESSAGE_BYTES;
use raftlog_shard::peer_api::consensus_server::{self, ConsensusServer};
use raftlog_shard::peer_api::discovery_server::{self, DiscoveryServer};
use raftlog_shard::peer_api::relay_server::{self, RelayServer};
use raftlog_shard::peers::header::{check_recipient, check_versions};
use relay::RelayService;
use tonic::Status;
use tonic::body::Body;
use tower::ServiceExt;
use tower::util::BoxCloneService;

use crate::Broker;

type Request = http::Request<Body>;
type Response = http::Response<Body>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Service {
    Discovery,
    Consensus,
    Relay,
}

pub fn service(broker: Arc<Broker>) -> BoxCloneService<Request, Response, Infallible> {
    BoxCloneService::new(tower::service_fn(move |request| {
        let broker = broker.clone();
        async move { Ok(route(broker, request).await.unwrap_or_else(Status::into_http)) }
    }))
}

async fn route(broker: Arc<Broker>, request: Request) -> Result<Response, Status> {
    let node = broker.node();
    let service = match request.uri().path().split('/').nth(1) {
        Some(discovery_server::SERVICE_NAME) => Service::Discovery,
        Some(consensus_server::SERVICE_NAME) => Service::Consensus,
        Some(relay_server::SERVICE_NAME) => Service::Relay,
        _ => return Err(Status::unimplemented("")),
    };
    check_versions(request.headers(), node.active_version())?;
    let (node_id, shard) = broker.router.recipient(ShardId::Catalog);
    if service != Service::Discovery {
        let cluster =
            node.cluster().ok_or_else(|| Status::unavailable("it is not in a cluster yet"))?;
        check_recipient(request.headers(), &cluster.id, node_id)?;
    }
    let Ok(response) = match service {
        Service::Discovery => {
            DiscoveryServer::new(DiscoveryService { broker }).oneshot(request).await
        }
        Service::Consensus => {
            let server = ConsensusServer::new(shard.ok_or_else(starting)?.consensus_service());
            server.max_decoding_message_size(MESSAGE_BYTES).oneshot(request).await
        }
        Service::Relay => {
            let server = RelayServer::new(RelayService { broker });
            server.max_decoding_message_size(MESSAGE_BYTES).oneshot(request).await
        }
    };
    Ok(response)
}

fn starting() -> Status {
    Status::unavailable("it is starting")
}

fn required<T>(field: Option<T>) -> Result<T, Status> {
    field.ok_or_else(|| Status::invalid_argument("a peer's message lacks a field"))
}
