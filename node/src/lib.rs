//! The raftlog server: it puts the layers in `crates/` together, and runs them for the command
//! line.
//!
//! Each layer is a crate that knows only those below it. This crate is the one place that sees them
//! all, and it is small: it opens the ports and the disk, hands them to the layers, and stops the
//! layers in order. The simulation starts its nodes through the same code.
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
