//! The gRPC API: validate, admit, forward, time, answer.
//!
//! tonic carries the connections, but calls are routed here and not by generated code. That code
//! would buffer and decode a whole request before we saw it, and we need two things from the raw
//! message: to admit it by its length before it takes any memory, and to log it as it is.

mod admission;
mod append;
mod backlog;
mod backup;
mod describe;
mod failures;
mod forward;
mod framing;
mod gather;
mod groups;
mod members;
mod orders;
mod page;
mod pending;
mod read;
mod relay;
mod status;
mod stream;
mod validate;

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

pub use admission::Admission;
pub use backlog::Backlog;
use framing::{Incoming, Reply};
use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use raftlog_proto::CLUSTER_ID_KEY;
use raftlog_proto::v1::{
    BackupRequest, ListMembersRequest, RemoveMemberRequest, TransferLeaderRequest,
};
pub use read::catch_up;
pub use relay::RelayService;
pub use status::status;
use tonic::Status;
use tonic::body::Body;

use crate::pb::peer::order::Kind;
use crate::server::Node;

#[derive(Clone)]
pub struct ClientService(pub Arc<Node>);

impl tonic::codegen::Service<http::Request<Body>> for ClientService {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let node = self.0.clone();
        Box::pin(async move {
            let (head, body) = request.into_parts();
            let reply = route(&node, head.uri.path(), Incoming::new(body)).await;
            let mut response =
                count_refusals(&node, reply).map_or_else(Status::into_http, Reply::into_http);
            let cluster_id = node.doorman.0.get().map(|own| own.cluster_id().as_encoded_bytes());
            if let Some(Ok(cluster_id)) = cluster_id.map(http::HeaderValue::from_bytes) {
                response.headers_mut().insert(CLUSTER_ID_KEY, cluster_id);
            }
            Ok(response)
        })
    }
}

fn count_refusals(node: &Node, reply: Result<Reply, Status>) -> Result<Reply, Status> {
    match reply.inspect_err(|status| node.telemetry.refused(status))? {
        Reply::Many(messages) => {
            let telemetry = node.telemetry.clone();
            Ok(Reply::Many(Box::pin(messages.inspect_err(move |status| telemetry.refused(status)))))
        }
        one => Ok(one),
    }
}

async fn route(node: &Arc<Node>, path: &str, incoming: Incoming) -> Result<Reply, Status> {
    Ok(match path.strip_prefix("/raftlog.v1.").unwrap_or(path) {
        "LogService/Append" => Reply::one(&append::unary(node, incoming).await?),
        "LogService/AppendStream" => Reply::many(stream::from_client(node.clone(), incoming)),
        "LogService/Read" => Reply::One(read::read(node, incoming.only().await?).await?),
        "LogService/Follow" => Reply::Many(read::follow(node, incoming.only().await?).await?),
        "LogService/DescribeTopic" => {
            Reply::one(&describe::describe_topic(node, incoming.only().await?).await?)
        }
        "LogService/ListTopics" => {
            Reply::one(&describe::list_topics(node, incoming.only().await?).await?)
        }
        "LogService/DescribeProducer" => {
            Reply::one(&describe::describe_producer(node, incoming.only().await?).await?)
        }
        "LogService/FindByKey" => Reply::One(read::find(node, incoming.only().await?).await?),
        "LogService/CommitOffset" => {
            Reply::one(&groups::commit(node, incoming.only().await?).await?)
        }
        "LogService/FetchOffset" => Reply::one(&groups::fetch(node, incoming.only().await?).await?),
        "AdminService/ListGroups" => Reply::one(&groups::list(node, incoming.only().await?).await?),
        "AdminService/Status" => Reply::one(&status(node, incoming.only().await?).await),
        "AdminService/ListMembers" => {
            let ListMembersRequest {} = incoming.only().await?;
            Reply::one(&members::list(node).await?)
        }
        "AdminService/RemoveMember" => {
            let RemoveMemberRequest { name } = incoming.only().await?;
            Reply::one(&orders::give(node, Kind::Remove(name)).await?)
        }
        "AdminService/TransferLeader" => {
            let TransferLeaderRequest { name } = incoming.only().await?;
            Reply::one(&orders::give(node, Kind::TransferTo(name)).await?)
        }
        "AdminService/Backup" => {
            let BackupRequest {} = incoming.only().await?;
            Reply::many(backup::take(node).await?)
        }
        _ => return Err(Status::unimplemented(format!("this server does not offer {path}"))),
    })
}
