//! The `raftlog` command: the server and its tools. `docs/architecture.md` is the tour.

mod api;
mod auth;
mod blocking;
mod cli;
mod config;
mod delays;
mod metrics;
mod raft;
mod repair;
mod retention;
mod seeds;
mod server;
mod state;
mod store;
mod transport;
mod types;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cli::main()
}
