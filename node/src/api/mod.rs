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
mod fetch;
mod forward;
mod framing;
mod groups;
mod health;
mod members;
mod orders;
mod propose;
mod read;
mod reader;
mod relay;
mod routes;
mod status;
mod stream;
mod throttle;
mod turnstile;
mod upgrade;
mod validate;

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

pub use admission::{Admission, ClientQuota};
pub use backlog::InflightProposals;
use framing::{Incoming, Reply};
use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
pub use health::readiness;
use http_body_util::BodyExt;
use raftlog_proto::{CLUSTER_ID_KEY, Failure};
pub use relay::RelayService;
pub use status::status;
pub use throttle::Pacer;
use tonic::Status;
use tonic::body::Body;
use tonic::service::Routes;
use tower::ServiceExt;

use crate::auth::{Caller, Right};
use crate::server::Node;

const REFLECTION_REQUEST_BYTES: usize = 4 << 10;

/// One call from a client.
struct Call {
    node: Arc<Node>,
    caller: Caller,
    visitor: ClientQuota,
}

impl Call {
    /// By the tokens that are in force now.
    fn require(&self, right: Right<'_>) -> Result<(), Failure> {
        self.node.security.access(&self.caller)?.require(right)
    }
}

#[derive(Clone)]
pub struct ClientService {
    node: Arc<Node>,
    reflection: Routes,
}

impl ClientService {
    pub fn new(node: Arc<Node>) -> anyhow::Result<Self> {
        let files = || {
            let builder = tonic_reflection::server::Builder::configure();
            let builder =
                builder.register_encoded_file_descriptor_set(raftlog_proto::FILE_DESCRIPTOR_SET);
            builder.register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let v1 = files().build_v1()?.max_decoding_message_size(REFLECTION_REQUEST_BYTES);
        let v1alpha = files().build_v1alpha()?.max_decoding_message_size(REFLECTION_REQUEST_BYTES);
        Ok(Self { node, reflection: Routes::new(v1).add_service(v1alpha) })
    }
}

impl tonic::codegen::Service<http::Request<Body>> for ClientService {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let node = self.node.clone();
        let reflection =
            request.uri().path().starts_with("/grpc.reflection.").then(|| self.reflection.clone());
        Box::pin(async move {
            let visitor = request.extensions().get::<ClientQuota>().cloned().unwrap_or_default();
            let turn = visitor.begin_call();
            let response = match (&turn, reflection) {
                (Ok(_), Some(reflection)) => Box::pin(reflection.oneshot(request)).await?,
                (Err(refusal), _) => refuse(&node, refusal.clone().into()),
                (Ok(_), None) => {
                    let (head, body) = request.into_parts();
                    let call =
                        Call { node: node.clone(), caller: Caller::of(&head.headers), visitor };
                    match routes::route(call, head.uri.path(), Incoming::new(body)).await {
                        Ok(reply) => counting_refusals(&node, reply).into_http(),
                        Err(status) => refuse(&node, status),
                    }
                }
            };
            let mut response = response.map(|body| {
                Body::new(body.map_err(move |status| {
                    let _kept_until_the_answer_ends = &turn;
                    status
                }))
            });
            let cluster_id = node.doorman.own.get().map(|own| own.cluster_id().as_encoded_bytes());
            if let Some(Ok(cluster_id)) = cluster_id.map(http::HeaderValue::from_bytes) {
                response.headers_mut().insert(CLUSTER_ID_KEY, cluster_id);
            }
            Ok(response)
        })
    }
}

fn refuse(node: &Node, status: Status) -> http::Response<Body> {
    node.telemetry.refused(&status);
    status.into_http()
}

fn counting_refusals(node: &Node, reply: Reply) -> Reply {
    let Reply::Many(messages) = reply else { return reply };
    let telemetry = node.telemetry.clone();
    Reply::Many(Box::pin(messages.inspect_err(move |status| telemetry.refused(status))))
}
