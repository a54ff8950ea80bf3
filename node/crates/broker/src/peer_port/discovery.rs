//! Answers the calls that name no recipient: those of nodes that found, join or repair.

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

pub(super) struct DiscoveryService {
    pub(super) broker: Arc<Broker>,
}

impl DiscoveryService {
    fn check_cluster(&self, cluster_id: &str) -> Result<(), Status> {
        match self.broker.node().cluster() {
            Some(own) if own.id.as_str() == cluster_id => Ok(()),
            _ => Err(Status::permission_denied("it is not of this cluster")),
        }
    }
}

#[tonic::async_trait]
impl Discovery for DiscoveryService {
    async fn hello(&self, _: Request<Empty>) -> Result<Response<Introduction>, Status> {
        Ok(Response::new(self.broker.node().introduction()))
    }

    async fn enrol(&self, request: Request<JoinRequest>) -> Result<Response<JoinResponse>, Status> {
        let node = self.broker.node();
        self.check_cluster(&request.get_ref().cluster_id)?;
        let caller_id = required(request.get_ref().member.as_ref())?.node_id;
        let members =
            self.broker.router.local(ShardId::Catalog).ok_or_else(starting)?.report().members;
        // While the version is being raised, no node may slip in that has not stored the marker.
        if members.iter().all(|member| member.node_id != caller_id) {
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
        let repairer = self.broker.router.repairer(ShardId::Catalog).ok_or_else(starting)?;
        let served = repairer.serve_entries(LogIndex(from), required(anchor)?.into()).await;
        served.map(Response::new).map_err(|error| Status::internal(error.to_string()))
    }
}
