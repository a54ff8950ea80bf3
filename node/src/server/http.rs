//! The HTTP port.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use raftlog_proto::v1::StatusRequest;
use tokio::sync::mpsc;

use super::Node;
use super::connection::Connection;
use crate::auth::Caller;

/// A connection carries one request, and gets this long for it and its answer.
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn serve(node: Arc<Node>, mut connections: mpsc::Receiver<std::io::Result<Connection>>) {
    let service = TowerToHyperService::new(routes(node));
    while let Some(Ok(connection)) = connections.recv().await {
        let exchange = http1::Builder::new()
            .keep_alive(false)
            .serve_connection(TokioIo::new(connection), service.clone());
        // However it ends, only its client is affected.
        tokio::spawn(tokio::time::timeout(EXCHANGE_TIMEOUT, exchange));
    }
}

/// No page needs a token, but a wrong one is not passed over in silence.
async fn refuse_wrong_tokens(
    State(node): State<Arc<Node>>,
    request: Request,
    next: Next,
) -> Response {
    let caller = Caller::of(request.headers());
    match node.security.access(&caller) {
        Err(failure) if caller.has_token() => (
            StatusCode::UNAUTHORIZED,
            [(header::WWW_AUTHENTICATE, "Bearer")],
            format!("{failure}\n"),
        )
            .into_response(),
        _ => next.run(request).await,
    }
}

fn routes(node: Arc<Node>) -> Router {
    Router::new()
        .route("/", get(page))
        .route("/metrics", get(metrics))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .layer(middleware::from_fn_with_state(node.clone(), refuse_wrong_tokens))
        .with_state(node)
}

async fn ready(State(node): State<Arc<Node>>) -> (StatusCode, String) {
    match crate::api::readiness(&node).await {
        Ok(_) => (StatusCode::OK, "ready\n".to_owned()),
        Err(failure) => (StatusCode::SERVICE_UNAVAILABLE, format!("{failure}\n")),
    }
}

async fn metrics(State(node): State<Arc<Node>>, headers: HeaderMap) -> impl IntoResponse {
    let access = node.security.access(&Caller::of(&headers));
    let shows = |topic: &str| access.as_ref().is_ok_and(|it| it.shows_groups_of(topic));
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let text =
        node.telemetry.metrics.render(&node, shows).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR);
    ([(header::CONTENT_TYPE, kind)], text)
}

async fn page(State(node): State<Arc<Node>>) -> impl IntoResponse {
    let status = crate::api::status(&node, StatusRequest { history: true }).await;
    let policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";
    let headers = [(header::CONTENT_SECURITY_POLICY, policy), (header::CACHE_CONTROL, "no-store")];
    (headers, Html(super::page::render(&node.member.name, &status)))
}
