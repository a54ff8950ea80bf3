//! The HTTP port.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse};
use axum::routing::get;
use raftlog_proto::v1::StatusRequest;

use super::Node;

pub fn routes(node: Arc<Node>) -> Router {
    Router::new()
        .route("/", get(page))
        .route("/metrics", get(metrics))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .with_state(node)
}

/// Ready means that a linearizable read would succeed now.
async fn ready(State(node): State<Arc<Node>>) -> (StatusCode, String) {
    match crate::api::catch_up(&node).await {
        Ok(_) => (StatusCode::OK, "ready\n".to_owned()),
        Err(failure) => (StatusCode::SERVICE_UNAVAILABLE, format!("{failure}\n")),
    }
}

async fn metrics(State(node): State<Arc<Node>>) -> impl IntoResponse {
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let text = node.telemetry.metrics.render(&node).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR);
    ([(header::CONTENT_TYPE, kind)], text)
}

async fn page(State(node): State<Arc<Node>>) -> impl IntoResponse {
    let status = crate::api::status(&node, StatusRequest { history: true }).await;
    let policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";
    let headers = [(header::CONTENT_SECURITY_POLICY, policy), (header::CACHE_CONTROL, "no-store")];
    (headers, Html(super::page::render(&node.member.name, &status)))
}
