//! What every layer of a raftlog node stands on, and what knows nothing of Raft or of files of records.
//!
//! The store, the shard, the broker and the ports all need to tell the time, fail, count, and stay within
//! limits. If each did so in its own way, a node could be neither simulated nor bounded. So this crate has
//! one of each, and the layers above keep four rules:
//!
//! - **The world is reached only through an [`Env`](env::Env).** Clocks, sockets, threads and randomness
//!   come from there, which is how a whole cluster can run in one thread from one seed.
//! - **A failure is an [`Error`](error::Error) with a type**, from where it arises to the port that
//!   answers the client, even by way of another node. What a shard cannot survive is an
//!   [`Exit`](exit::Exit).
//! - **All that a client can make a node hold has a limit**: its connections in [`net`], and its requests
//!   and pages in [`budgets`]. What the client may do at all is for [`auth`] to say.
//! - **Settings are parsed once**, into a [`Config`](config::Config), and nothing decides by what
//!   [`metrics`] has seen.
//!
//! A node is started from a [`NodeSetup`], which has the few of these values that its owner must choose.
#![expect(missing_docs, reason = "an inner layer of the node, with no stable API")]

pub mod archive;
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

/// All that a node is started with.
///
/// `raftlog serve` makes one from the operating system and the settings, and keeps `security` and
/// `dynamic` current while the node runs. The simulation and the tests make their own, and so run the
/// same node in another world.
pub struct NodeSetup {
    pub env: env::Env,
    pub config: config::Config,
    pub security: Arc<auth::Security>,
    /// The settings that SIGHUP reloads.
    pub dynamic: watch::Receiver<config::DynamicConfig>,
    pub metrics: Arc<metrics::Metrics>,
}
