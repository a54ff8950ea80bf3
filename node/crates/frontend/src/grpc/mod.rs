//! raftlog's own API, on the client port. `docs/api.md` describes its calls.
//!
//! The log stores a record in the very encoding in which this API carries it. So the calls that move records
//! never decode one: an append is logged as the bytes that arrived, and a read wraps the stored bytes in a
//! response. tonic's generated servers cannot do that, so these calls are served by hand, in `records.rs`,
//! `follow_partitions.rs` and `work.rs`. `build.rs` lists them, and leaves them out of the generated servers.
//!
//! All other calls are small, and go to the generated servers. Their handlers are in `services.rs`, `topics.rs`
//! and `subscriptions.rs`, and a call that is added to a `.proto` file does not compile until it has a handler.
//!
//! The port has no codes of its own. The broker's `Error` becomes a status that carries its reason and outcome.

mod codec;
mod follow_partitions;
mod health;
mod records;
mod request_fields;
mod services;
mod subscriptions;
mod topics;
mod work;

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue};
use raftlog_broker::Broker;
use raftlog_runtime::auth::Caller;
use request_fields::{partition_counts, topic_pin};
use tonic::Status;
use tonic::codec::CompressionEncoding;
use tonic::service::Routes;
use tower::ServiceExt;

use crate::calls::{Call, Protocol, Request, Response, headers};

const REFLECTION_REQUEST_BYTES: usize = 4 << 10;

/// All the services of the client port, to be served by a [`Service`](crate::calls::Service).
#[derive(Clone)]
pub struct Api {
    generated: Routes,
}

impl Api {
    /// Also starts the task that keeps the health service up to date.
    pub fn new(broker: &Arc<Broker>) -> anyhow::Result<Self> {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(raftlog_proto::FILE_DESCRIPTOR_SET)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let reflection_v1 = reflection()
            .build_v1()?
            .accept_compressed(CompressionEncoding::Gzip)
            .max_decoding_message_size(REFLECTION_REQUEST_BYTES);
        let reflection_v1alpha = reflection()
            .build_v1alpha()?
            .accept_compressed(CompressionEncoding::Gzip)
            .max_decoding_message_size(REFLECTION_REQUEST_BYTES);
        let generated = services::routes(broker)
            .add_service(health::server(broker.clone()))
            .add_service(reflection_v1)
            .add_service(reflection_v1alpha)
            .prepare();
        Ok(Self { generated })
    }
}

impl Protocol for Api {
    fn caller(&self, headers: &HeaderMap) -> Caller {
        Caller::from_authorization(
            headers.get(http::header::AUTHORIZATION).map(HeaderValue::as_bytes),
        )
    }

    /// Each route has a future of its own size, so an append does not allocate room for a backup's.
    fn route(&self, call: Call, request: Request) -> BoxFuture<'static, Result<Response, Status>> {
        let (head, body) = request.into_parts();
        match head.uri.path() {
            "/raftlog.v1.LogService/Append" => records::append(
                call,
                body,
                topic_pin(&head.headers),
                partition_counts(&head.headers),
            )
            .boxed(),
            "/raftlog.v1.LogService/AppendStream" => {
                records::append_stream(call, body, head.headers).boxed()
            }
            "/raftlog.v1.LogService/Read" => records::read(call, body).boxed(),
            "/raftlog.v1.LogService/Follow" => records::follow(call, body, head.headers).boxed(),
            "/raftlog.v1.LogService/FollowPartitions" => {
                follow_partitions::follow(call, body).boxed()
            }
            "/raftlog.v1.LogService/FindByKey" => records::find(call, body).boxed(),
            "/raftlog.v1.SubscriptionService/Receive" => work::receive(call, body).boxed(),
            "/raftlog.v1.SubscriptionService/Settle" => work::settle(call, body).boxed(),
            "/raftlog.v1.SubscriptionService/Transact" => {
                work::transact(call, body, partition_counts(&head.headers)).boxed()
            }
            _ => call_generated(self.generated.clone(), call, Request::from_parts(head, body))
                .boxed(),
        }
    }
}

/// Only health and reflection are open to all. A request is read before tonic sees it, so that its
/// size and its time are bounded as in the hand-written calls.
async fn call_generated(
    generated: Routes,
    call: Call,
    request: Request,
) -> Result<Response, Status> {
    let (mut head, mut body) = request.into_parts();
    let path = head.uri.path();
    if !path.starts_with("/grpc.reflection.") {
        let mut incoming = call.incoming(body);
        if !["/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"].contains(&path) {
            call.authenticate(&mut incoming).await?;
            // Whatever its body: a client learns from this that the node is too old for the call.
            if !services::CALLS.contains(&path) {
                return Err(Status::unimplemented(format!("this server does not offer {path}")));
            }
        }
        body = incoming.only_message().await?.into_request_body();
        head.headers.remove(headers::ENCODING);
    }
    head.extensions.insert(call.caller);
    let Ok(response) = generated.oneshot(Request::from_parts(head, body)).await;
    Ok(response)
}
