//! The raftlog server and its command-line tools.
//!
//! Each directory is a layer, and imports only from the layers below it. `docs/architecture.md`
//! has the map, and `tests/layers.rs` enforces it.
//!
//! Its only public item is the command's entry point. Programs that use raftlog want the crate `raftlog-client`.

mod auth;
mod broker;
mod cli;
mod cluster;
mod config;
mod env;
mod frontend;
mod metrics;
mod raft;
mod repair;
mod server;
mod shard;
#[cfg(feature = "unstable-simulation")]
#[doc(hidden)]
pub mod simulation;
mod state;
mod store;
mod transport;
mod types;

pub use cli::main;
