//! The HTTP port.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;

use super::Node;

pub fn routes(node: Arc<Node>) -> Router {
    Router::new().route("/healthz", get("ok\n")).route("/readyz", get(ready)).with_state(node)
}

/// Ready means that a linearizable read would succeed now.
async fn ready(State(node): State<Arc<Node>>) -> (StatusCode, String) {
    match crate::api::catch_up(&node).await {
        Ok(_) => (StatusCode::OK, "ready\n".to_owned()),
        Err(failure) => (StatusCode::SERVICE_UNAVAILABLE, format!("{failure}\n")),
    }
}
