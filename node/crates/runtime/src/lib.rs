//! What every layer of the node stands on.
#![expect(missing_docs, reason = "an inner layer of the node, with no stable API")]

pub mod auth;
pub mod budgets;
pub mod config;
pub mod disk;
pub mod env;
pub mod error;
pub mod exit;
pub mod format;
pub mod json;
pub mod metrics;
pub mod net;
pub mod since;
pub mod stage;
pub mod timing;

use std::sync::Arc;

use tokio::sync::watch;

/// What a node is started with: by `raftlog serve`, by the simulation or by a test.
pub struct NodeSetup {
    pub env: env::Env,
    pub config: config::Config,
    pub security: Arc<auth::Security>,
    /// The settings that SIGHUP reloads.
    pub dynamic: watch::Receiver<config::DynamicConfig>,
    pub metrics: Arc<metrics::Metrics>,
}
