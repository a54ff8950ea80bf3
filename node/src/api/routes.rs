//! Each call's path, the right that it takes, and the code that serves it.

use futures_util::{Stream, StreamExt};
use raftlog_proto::v1::{
    BackupRequest, CommitOffsetRequest, DescribeClusterRequest, DescribeProducerRequest,
    DescribeTopicRequest, FetchOffsetRequest, FindByKeyRequest, FinishUpgradeRequest,
    ListMembersRequest, ReadRequest, RemoveMemberRequest, TransferLeaderRequest,
};
use tonic::Status;

use super::framing::{Incoming, Reply};
use super::{
    Call, append, backup, describe, groups, health, members, orders, read, status, stream, upgrade,
};
use crate::auth::Right::{Admin, Read, See};
use crate::types::pb::peer::order::Kind;

pub async fn route(call: Call, path: &str, incoming: Incoming) -> Result<Reply, Status> {
    // A future is as large as its largest branch, and each call allocates and moves all of it. So
    // the call that comes by the thousand has a small one of its own.
    if path == "/raftlog.v1.LogService/Append" && call.node.security.access(&call.caller).is_ok() {
        return Ok(Reply::one(&append::unary(&call, incoming).await?));
    }
    Box::pin(route_any(call, path, incoming)).await
}

async fn route_any(call: Call, path: &str, mut incoming: Incoming) -> Result<Reply, Status> {
    let node = &call.node.clone();
    match path {
        "/grpc.health.v1.Health/Check" => {
            return Ok(Reply::one(&health::check(node, incoming.only().await?).await?));
        }
        "/grpc.health.v1.Health/Watch" => {
            return Ok(Reply::many(health::watch(node.clone(), incoming.only().await?)));
        }
        _ => {}
    }
    let name = path.strip_prefix("/raftlog.v1.").unwrap_or(path);
    // An unknown caller's request takes no memory.
    let access = match node.security.access(&call.caller) {
        Ok(access) => access,
        Err(refusal) if name == "LogService/AppendStream" => return Err(refusal.into()),
        Err(refusal) => {
            let length = incoming.next_length().await.ok().flatten().unwrap_or(0);
            return Err(incoming.refuse(length, refusal).await);
        }
    };
    Ok(match name {
        "LogService/Append" => Reply::one(&append::unary(&call, incoming).await?),
        "LogService/AppendStream" => Reply::many(stream::from_client(call, incoming)),
        "LogService/Read" => {
            let request: ReadRequest = incoming.only().await?;
            access.require(Read(&request.topic))?;
            Reply::One(read::read(node, request).await?)
        }
        "LogService/Follow" => {
            let request: ReadRequest = incoming.only().await?;
            let topic = request.topic.clone();
            access.require(Read(&topic))?;
            Reply::Many(
                while_allowed(read::follow(node, request).await?, move || {
                    call.require(Read(&topic))
                })
                .boxed(),
            )
        }
        "LogService/FindByKey" => {
            let request: FindByKeyRequest = incoming.only().await?;
            access.require(Read(&request.topic))?;
            Reply::One(read::find(node, request).await?)
        }
        "LogService/DescribeTopic" => {
            let request: DescribeTopicRequest = incoming.only().await?;
            access.require(See(&request.topic))?;
            Reply::one(&describe::describe_topic(node, request).await?)
        }
        "LogService/ListTopics" => {
            Reply::one(&describe::list_topics(node, &access, incoming.only().await?).await?)
        }
        "LogService/DescribeProducer" => {
            let request: DescribeProducerRequest = incoming.only().await?;
            access.require(See(&request.topic))?;
            Reply::one(&describe::describe_producer(node, request).await?)
        }
        "LogService/CommitOffset" => {
            let request: CommitOffsetRequest = incoming.only().await?;
            access.require(Read(&request.topic))?;
            Reply::one(&groups::commit(node, request).await?)
        }
        "LogService/FetchOffset" => {
            let request: FetchOffsetRequest = incoming.only().await?;
            access.require(Read(&request.topic))?;
            Reply::one(&groups::fetch(node, request).await?)
        }
        "AdminService/ListGroups" => {
            Reply::one(&groups::list(node, &access, incoming.only().await?).await?)
        }
        "AdminService/Status" => Reply::one(&status(node, incoming.only().await?).await),
        "AdminService/ListMembers" => {
            let ListMembersRequest {} = incoming.only().await?;
            Reply::one(&members::list(node).await?)
        }
        "AdminService/RemoveMember" => {
            let RemoveMemberRequest { name } = incoming.only().await?;
            access.require(Admin)?;
            Reply::one(&orders::give(node, Kind::Remove(name)).await?)
        }
        "AdminService/TransferLeader" => {
            let TransferLeaderRequest { name } = incoming.only().await?;
            access.require(Admin)?;
            Reply::one(&orders::give(node, Kind::TransferTo(name)).await?)
        }
        "AdminService/Backup" => {
            let BackupRequest {} = incoming.only().await?;
            access.require(Admin)?;
            Reply::many(while_allowed(backup::take(node).await?, move || call.require(Admin)))
        }
        "ClusterService/DescribeCluster" => {
            let DescribeClusterRequest { .. } = incoming.only().await?;
            Reply::one(&upgrade::describe(node).await?)
        }
        "ClusterService/FinishUpgrade" => {
            let FinishUpgradeRequest { .. } = incoming.only().await?;
            access.require(Admin)?;
            Reply::one(&upgrade::finish(node).await?)
        }
        _ => return Err(Status::unimplemented(format!("this server does not offer {path}"))),
    })
}

/// A token may lose its rights while a stream is open.
fn while_allowed<T>(
    messages: impl Stream<Item = Result<T, Status>>,
    check: impl Fn() -> Result<(), raftlog_proto::Failure>,
) -> impl Stream<Item = Result<T, Status>> {
    messages.map(move |message| check().map_or_else(|refusal| Err(refusal.into()), |()| message))
}
