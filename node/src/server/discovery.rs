//! Answers the calls that name no recipient.

use std::sync::Arc;

use tonic::{Request, Response, Status};

use super::Node;
use crate::pb::peer::discovery_server::Discovery;
use crate::pb::peer::{
    Empty, EnrolRequest, EnrolResponse, FetchRequest, FetchResponse, Introduction,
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
        let EnrolRequest { cluster_id, member, is_new } = request.into_inner();
        self.check(&cluster_id)?;
        let replica = self.0.replica.get().ok_or_else(starting)?;
        let standing = replica.enrol(member.unwrap_or_default(), is_new).await;
        Ok(Response::new(EnrolResponse { standing: standing.into() }))
    }

    async fn fetch(
        &self,
        request: Request<FetchRequest>,
    ) -> Result<Response<FetchResponse>, Status> {
        self.check(&request.get_ref().cluster_id)?;
        let log = self.0.mender.get().ok_or_else(starting)?.log.clone();
        let lent =
            crate::blocking::blocking(move || crate::mend::lend(&log, request.get_ref())).await;
        lent.map(Response::new).map_err(|error| Status::internal(error.to_string()))
    }
}
