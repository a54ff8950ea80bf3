//! The HTTP port, for operators and their tools: the console, `/metrics`, and the probes.
//!
//! `/healthz` says only that the process answers, and `/readyz` that the node can serve clients. The probes and
//! the metrics need no token, since a load balancer or a scraper often has none.
//!
//! Anyone who reaches the port can therefore open connections, so none may stay. A connection carries one
//! request, has a time limit, and keeps its answer on its meter. The port has its own thread, so that it still
//! answers when the node's clients keep every other thread busy.

mod console;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use raftlog_broker::Broker;
use raftlog_runtime::auth::Caller;
use raftlog_runtime::env::Env;
use raftlog_runtime::net::{Connections, Meter};
use tower::Layer;

/// A connection carries one request, and gets this long for the request and its answer. After that,
/// the answer must keep moving.
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(10);
/// A browser sends the cookies of every program on the host.
const MAX_HEAD_BYTES: usize = 128 << 10;

/// Serves each connection on the threads of `env`.
pub async fn serve(broker: Arc<Broker>, env: Env, mut connections: Connections<()>) {
    let routes = routes(broker.clone());
    // The probes and the console may wait for a leader.
    let limit = EXCHANGE_TIMEOUT.max(2 * broker.node().config().timing.leader_wait);
    while let Some(connection) = connections.recv().await {
        let meter = connection.meter().clone();
        let service = TowerToHyperService::new(Extension(meter.clone()).layer(routes.clone()));
        let exchange = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(MAX_HEAD_BYTES)
            .serve_connection(TokioIo::new(connection), service);
        // However the exchange ends, only its client is affected.
        env.spawn(async move { meter.sent.timeout_unless_flowing(limit, exchange).await });
    }
}

fn caller_of(headers: &HeaderMap) -> Caller {
    Caller::from_authorization(headers.get(header::AUTHORIZATION).map(|value| value.as_bytes()))
}

/// The probes and the metrics need no token, but a wrong token is not passed over in silence.
async fn refuse_wrong_tokens(
    State(broker): State<Arc<Broker>>,
    request: Request,
    next: Next,
) -> Response {
    let caller = caller_of(request.headers());
    match broker.authenticate(&caller) {
        Err(error) if caller.has_token() => {
            let headers = [(header::WWW_AUTHENTICATE, "Bearer")];
            (StatusCode::UNAUTHORIZED, headers, format!("{error}\n")).into_response()
        }
        _ => next.run(request).await,
    }
}

fn routes(broker: Arc<Broker>) -> Router {
    console::routes()
        .route("/metrics", get(metrics))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .layer(middleware::from_fn_with_state(broker.clone(), refuse_wrong_tokens))
        .with_state(broker)
}

async fn ready(State(broker): State<Arc<Broker>>) -> (StatusCode, String) {
    match broker.status.check_ready().await {
        Ok(()) => (StatusCode::OK, "ready\n".to_owned()),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")),
    }
}

async fn metrics(
    State(broker): State<Arc<Broker>>,
    Extension(meter): Extension<Arc<Meter>>,
    headers: HeaderMap,
) -> impl IntoResponse {
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let text = broker.status.scrape(caller_of(&headers), meter).await;
    let text = text.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR);
    ([(header::CONTENT_TYPE, kind)], text)
}
