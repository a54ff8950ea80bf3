//! Whether the node can serve: for `/readyz`, and the standard gRPC health service.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, stream};
use raftlog_proto::Failure;
use tonic::Status;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

use super::failures;
use super::read::read_barrier;
use crate::server::Node;

const SERVICES: [&str; 3] = ["", "raftlog.v1.LogService", "raftlog.v1.AdminService"];
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// Ready means that a linearizable read would succeed now, and that the node is not stopping.
pub async fn readiness(node: &Node) -> Result<(), Failure> {
    read_barrier(node).await?;
    if node.leaving.initialized() { Err(failures::stopping()) } else { Ok(()) }
}

async fn status_of(node: &Node, service: &str) -> ServingStatus {
    match SERVICES.contains(&service) {
        true => {
            readiness(node).await.map_or(ServingStatus::NotServing, |()| ServingStatus::Serving)
        }
        false => ServingStatus::ServiceUnknown,
    }
}

pub async fn check(
    node: &Node,
    request: HealthCheckRequest,
) -> Result<HealthCheckResponse, Status> {
    match status_of(node, &request.service).await {
        ServingStatus::ServiceUnknown => Err(Status::not_found("there is no such service")),
        status => Ok(HealthCheckResponse { status: status.into() }),
    }
}

pub fn watch(
    node: Arc<Node>,
    request: HealthCheckRequest,
) -> impl Stream<Item = Result<HealthCheckResponse, Status>> {
    stream::unfold((node, request.service, None), |(node, service, told)| async move {
        loop {
            let status = status_of(&node, &service).await;
            if Some(status) != told {
                return Some((
                    Ok(HealthCheckResponse { status: status.into() }),
                    (node, service, Some(status)),
                ));
            }
            tokio::time::sleep(WATCH_INTERVAL).await;
        }
    })
}
