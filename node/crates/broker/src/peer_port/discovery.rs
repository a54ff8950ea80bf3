//! Answers the calls that name no recipient.

use std::sync::Arc;

use raftlog_cluster::router::ShardId;
use raftlog_core::LogIndex;
use raftlog_shard::peer_api::discovery_server::Discovery;
use raftlog_shard::peer_api::{
    Empty, FetchRequest, FetchResponse, Introduction, JoinRequest, JoinResponse,
};
use raftlog_shard::peers::header::check_caller_supports;
use tonic::{Request, Response, Status};

use crate::Broker;
use crate::peer_port::{required, starting};

pub struct DiscoveryService(pub Arc<Broker>);

impl DiscoveryService {
    fn check_cluster(&self, cluster_id: &str) -> Result<(), Status> {
        match self.0.node().cluster() {
            Some(own) if own.id.as_str() == cluster_id => Ok(()),
            _ => Err(Status::permission_denied("it is not of this cluster")),
        }
    }
}

#[tonic::async_trait]
impl Discovery for DiscoveryService {
    async fn hello(&self, _: Request<Empty>) -> Result<Response<Introduction>, Status> {
        Ok(Response::new(self.0.node().introduction()))
    }

    async fn enrol(&self, request: Request<JoinRequest>) -> Result<Response<JoinResponse>, Status> {
        let node = self.0.node();
        self.check_cluster(&request.get_ref().cluster_id)?;
        let caller = required(request.get_ref().member.as_ref())?.node_id;
        // While the version is being raised, no node may slip in that has not stored the marker.
        let members = self.0.router.local(ShardId::Catalog).ok_or_else(starting)?.report().members;
        if members.iter().all(|member| member.node_id != caller) {
            check_caller_supports(request.metadata().as_ref(), node.marker())?;
        }
        node.answer_join(request.into_inner()).await.map(Response::new).ok_or_else(starting)
    }

    async fn fetch(
        &self,
        request: Request<FetchRequest>,
    ) -> Result<Response<FetchResponse>, Status> {
        let FetchRequest { cluster_id, from, anchor } = request.into_inner();
        self.check_cluster(&cluster_id)?;
        let repairer = self.0.router.repairer(ShardId::Catalog).ok_or_else(starting)?;
        let served = repairer.serve_entries(LogIndex(from), required(anchor)?.into()).await;
        served.map(Response::new).map_err(|error| Status::internal(error.to_string()))
    }
}
