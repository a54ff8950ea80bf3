//! Answers the calls that name no recipient.

use std::sync::Arc;

use tonic::{Request, Response, Status};

use super::Node;
use crate::raft::JoinKind;
use crate::transport::check_caller_supports;
use crate::types::pb::peer::discovery_server::Discovery;
use crate::types::pb::peer::{
    Empty, EnrolRequest, EnrolResponse, FetchRequest, FetchResponse, Introduction, MemberStatus,
};

pub struct DiscoveryService(pub Arc<Node>);

impl DiscoveryService {
    fn check(&self, cluster_id: &str) -> Result<(), Status> {
        match self.0.founding.get() {
            Some(own) if own.cluster_id == cluster_id => Ok(()),
            _ => Err(Status::permission_denied("it is not of this cluster")),
        }
    }
}

/// `None` while this node is starting.
pub async fn enrol(node: &Node, request: EnrolRequest) -> Option<EnrolResponse> {
    let (replica, member) = (node.replica.get()?, request.member.unwrap_or_default());
    let claim = match (request.is_new, request.may_join) {
        (false, _) => JoinKind::FormerVoter,
        (true, false) => JoinKind::Replacement,
        (true, true) => JoinKind::Joiner,
    };
    let is_copy = match member.node_id == node.member.node_id {
        true => member != node.member,
        false => !replica.peers.hear_from(&member).await,
    };
    let standing =
        if is_copy { MemberStatus::NameTaken } else { replica.enrol(member, claim).await };
    Some(EnrolResponse { status: standing.into(), members: replica.report().members })
}

fn starting() -> Status {
    Status::unavailable("it is starting")
}

#[tonic::async_trait]
impl Discovery for DiscoveryService {
    async fn hello(&self, _: Request<Empty>) -> Result<Response<Introduction>, Status> {
        Ok(Response::new(self.0.introduction()))
    }

    async fn enrol(
        &self,
        request: Request<EnrolRequest>,
    ) -> Result<Response<EnrolResponse>, Status> {
        self.check(&request.get_ref().cluster_id)?;
        // While the version is being raised, no node may slip in that has not stored the marker.
        let members = self.0.replica.get().ok_or_else(starting)?.report().members;
        let caller = request.get_ref().member.as_ref().map(|member| member.node_id);
        if members.iter().all(|member| Some(member.node_id) != caller) {
            check_caller_supports(request.metadata(), self.0.identity.marker())?;
        }
        enrol(&self.0, request.into_inner()).await.map(Response::new).ok_or_else(starting)
    }

    async fn fetch(
        &self,
        request: Request<FetchRequest>,
    ) -> Result<Response<FetchResponse>, Status> {
        self.check(&request.get_ref().cluster_id)?;
        let repairer = self.0.repairer.get().ok_or_else(starting)?.clone();
        let lent = crate::blocking::blocking(move || repairer.lend(request.get_ref())).await;
        lent.map(Response::new).map_err(|error| Status::internal(error.to_string()))
    }
}
