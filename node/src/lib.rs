//! The raftlog server: it puts the layers in `crates/` together, and runs them for the command line.
//!
//! `docs/architecture.md` has the map. Programs that use raftlog want the crate `raftlog-client`.

mod server;
#[cfg(feature = "unstable-simulation")]
#[doc(hidden)]
pub mod simulation;

use std::process::ExitCode;

use server::Server;

/// Runs the command that the process was started with, and returns its exit status.
pub fn main() -> ExitCode {
    raftlog_cli::main(|setup, stop| Box::pin(async { Server::start(setup)?.run(stop).await }))
}
