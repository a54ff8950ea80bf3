//! The standard gRPC health service, on tonic-health. It gives the same answer as `/readyz`.
//!
//! Readiness costs a round trip to a majority, so it is looked up only when someone asks: for each
//! `Check`, and once a second for all the watchers together.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use raftlog_broker::Broker;
use tokio::sync::{Mutex, watch};
use tonic::{Request, Response, Status};
use tonic_health::ServingStatus;
use tonic_health::pb::health_check_response::ServingStatus::ServiceUnknown;
use tonic_health::pb::health_server::{Health, HealthServer};
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};
use tonic_health::server::{HealthReporter, HealthService};

const SERVICES: [&str; 3] = ["", "raftlog.v1.LogService", "raftlog.v1.AdminService"];
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

pub struct NodeHealth {
    broker: Arc<Broker>,
    reporter: HealthReporter,
    service: HealthService,
    /// The last status that was reported. The reporter would send watchers an unchanged status again.
    reported: Mutex<Option<ServingStatus>>,
    /// Tells whether anyone is watching: each watcher holds a receiver. Nothing is ever sent.
    watchers: watch::Sender<()>,
}

pub fn server(broker: Arc<Broker>) -> HealthServer<NodeHealth> {
    let reporter = HealthReporter::new();
    let health = Arc::new(NodeHealth {
        service: HealthService::from_health_reporter(reporter.clone()),
        broker: broker.clone(),
        reporter,
        reported: Mutex::default(),
        watchers: watch::Sender::new(()),
    });
    broker.env().spawn(health.clone().refresh_for_watchers());
    HealthServer::from_arc(health)
}

impl NodeHealth {
    async fn refresh(&self) {
        let status = match self.broker.status.check_ready().await {
            Ok(()) => ServingStatus::Serving,
            Err(_) => ServingStatus::NotServing,
        };
        let mut reported = self.reported.lock().await;
        if reported.replace(status) != Some(status) {
            for service in SERVICES {
                self.reporter.set_service_status(service, status).await;
            }
        }
    }

    async fn refresh_for_watchers(self: Arc<Self>) {
        loop {
            tokio::time::sleep(WATCH_INTERVAL).await;
            if !self.watchers.is_closed() {
                self.refresh().await;
            }
        }
    }
}

#[tonic::async_trait]
impl Health for NodeHealth {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        self.refresh().await;
        self.service.check(request).await
    }

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        // The protocol keeps a watch of an unknown service open, where tonic-health would end it.
        if !SERVICES.contains(&request.get_ref().service.as_str()) {
            let unknown = HealthCheckResponse { status: ServiceUnknown.into() };
            return Ok(Response::new(stream::iter([Ok(unknown)]).chain(stream::pending()).boxed()));
        }
        self.refresh().await;
        let watcher = self.watchers.subscribe();
        let keep_watcher = move |_: &_| {
            let _kept_with_the_stream = &watcher;
        };
        let statuses = self.service.watch(request).await?.into_inner();
        Ok(Response::new(statuses.inspect(keep_watcher).boxed()))
    }
}
