//! The `raftlog` command: the server and its tools. `docs/architecture.md` is the tour.

mod alarm;
mod api;
mod backup;
mod blocking;
mod cli;
mod config;
mod courier;
mod identity;
mod ledger;
mod listed;
mod mend;
mod pb;
mod peers;
mod raft;
mod retention;
mod security;
mod server;
mod telemetry;
mod ticket;
mod topics;
mod version;
mod words;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cli::main()
}
