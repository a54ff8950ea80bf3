//! The `raftlog` command line.
//!
//! Each command is a module with its flags (`Options`, or `Action` if it has subcommands) and a
//! function `run`. The doc comments on those flags are the help that users see. Most commands are
//! clients, and use only the public client crate to reach a cluster. `serve` and `dev` run nodes,
//! and `inspect`, `restore` and `recover` work on the folder of a node that is stopped.
//!
//! People and scripts use the same commands, so every command keeps three rules:
//!
//! - Data goes to standard output, and all else to standard error. A reader that closes its pipe early,
//!   as in `raftlog read orders | head`, is not a failure.
//! - The exit status is 0 for success, 1 for a failure and 2 for wrong usage. A command returns its
//!   error, and [`main`] prints it once, with advice on what to do next.
//! - A command that would destroy something first says what, and then asks for `Consent`.

mod advice;
mod append;
mod archive;
mod backup;
mod bench;
mod bucket;
mod certs;
mod clean;
mod connection;
mod consent;
mod delayed;
mod dev;
mod examples;
mod find;
mod group;
mod groups;
mod inspect;
mod leader;
mod member;
mod output;
mod partitions;
mod read;
mod record_format;
mod recover;
mod restore;
mod serve;
mod signals;
mod start;
mod status;
mod subscription;
mod topic;
mod topics;
mod upgrade;
mod work;

use std::io::ErrorKind;
use std::mem::ManuallyDrop;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use connection::Connection;
use output::{exit_status, say};
pub use serve::RunNode;

/// A Raft-replicated commit log that flushes every record before it answers.
#[derive(Parser)]
#[command(name = "raftlog", version, after_help = "Start with `raftlog dev`.")]
struct Cli {
    #[command(flatten)]
    connection: Connection,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a local cluster, one process per node
    Dev(dev::Options),
    /// Run one node
    Serve(Box<serve::Options>),
    /// Append records to a topic, from files or standard input
    Append(append::Options),
    /// Print a topic's records
    Read(read::Options),
    /// Print the records that have a key, newest first
    Find(find::Options),
    /// List the consumer groups, with their lag
    Groups(groups::Options),
    /// List the topics
    Topics(topics::Options),
    /// Create, update, describe, truncate or delete a topic, or erase a key in it
    #[command(subcommand)]
    Topic(topic::Action),
    /// Move a consumer group's position, or delete the group
    #[command(subcommand)]
    Group(group::Action),
    /// Create, update, list, describe, reset, redrive or delete the subscriptions that workers share
    #[command(subcommand)]
    Subscription(subscription::Action),
    /// Run a command for each record of a subscription, shared with other workers
    Work(work::Options),
    /// List or cancel delayed batches
    #[command(subcommand)]
    Delayed(delayed::Action),
    /// Take all that has been deleted, erased or superseded off every member's disk
    Clean,
    /// List the files that hold old records, or give up a lost one
    #[command(subcommand)]
    Archive(archive::Action),
    /// Delete the objects of a cluster that this one was restored from
    #[command(subcommand)]
    Bucket(bucket::Action),
    /// Show each node's progress, and where appends spend their time
    Status(status::Options),
    /// Measure append throughput and latency
    Bench(bench::Options),
    /// List the members, or remove one
    #[command(subcommand)]
    Member(member::Action),
    /// Move the lead
    #[command(subcommand)]
    Leader(leader::Action),
    /// Show the cluster version, or raise it once every node has been upgraded
    #[command(subcommand)]
    Upgrade(upgrade::Action),
    /// Copy a running cluster into a file
    Backup(backup::Options),
    /// Make a new cluster of one from a backup
    Restore(restore::Options),
    /// Make a new cluster of one from the survivor of a lost majority
    Recover(recover::Options),
    /// Describe and verify a stopped node's folder
    Inspect(inspect::Options),
    /// Make a certificate authority, the nodes' certificates and a first token
    Certs(certs::Options),
    /// Print a script of completions for a shell
    Completions { shell: clap_complete::Shell },
}

fn command() -> clap::Command {
    examples::add_to_subcommands(Cli::command(), "raftlog")
}

/// Runs the command that the process was started with, and returns its exit status.
pub fn main(run_node: RunNode) -> ExitCode {
    let arguments = command().get_matches();
    let Cli { connection, command } =
        Cli::from_arg_matches(&arguments).unwrap_or_else(|error| error.exit());
    // One thread runs a command, or a node's Raft. More of them means smaller flush groups and more
    // wake-ups, which cost more than they bring.
    let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        // Dropping the runtime would wait for threads that may be stuck on a disk or on standard input.
        Ok(runtime) => ManuallyDrop::new(runtime),
        Err(error) => {
            say!("error: {error}");
            return ExitCode::FAILURE;
        }
    };
    let Err(error) = runtime.block_on(run(&connection, command, run_node)) else {
        return ExitCode::SUCCESS;
    };
    let io_error_kind = error.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
    if io_error_kind == Some(ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    let meant = runtime.block_on(async {
        error.downcast_ref::<raftlog_client::Error>()?;
        advice::meant_name(connection.client().ok()?, &arguments, &error).await
    });
    say!("error: {error:#}{}{}", advice::next_step(&error), advice::question(meant));
    exit_status(&error).into()
}

async fn run(connection: &Connection, command: Command, run_node: RunNode) -> Result<()> {
    match command {
        Command::Dev(options) => dev::run(options).await,
        Command::Serve(options) => serve::run(*options, run_node).await,
        Command::Append(options) => append::run(connection.client()?, options).await,
        Command::Read(options) => read::run(connection.client()?, options).await,
        Command::Find(options) => find::run(connection.client()?, options).await,
        Command::Groups(options) => groups::run(connection.client()?, options).await,
        Command::Topics(options) => topics::run(connection.client()?, options).await,
        Command::Topic(action) => topic::run(connection.client()?, action).await,
        Command::Group(action) => group::run(connection.client()?, action).await,
        Command::Subscription(action) => subscription::run(connection.client()?, action).await,
        Command::Work(options) => work::run(connection.client()?, options).await,
        Command::Delayed(action) => delayed::run(connection.client()?, action).await,
        Command::Clean => clean::run(connection.client()?).await,
        Command::Archive(action) => archive::run(connection.client()?, action).await,
        Command::Bucket(action) => bucket::run(connection.client()?, action).await,
        Command::Status(options) => status::run(connection.client()?, options).await,
        Command::Member(action) => member::run(connection.client()?, action).await,
        Command::Leader(action) => leader::run(connection.client()?, action).await,
        Command::Upgrade(action) => upgrade::run(connection.client()?, action).await,
        Command::Backup(options) => backup::run(connection.client()?, options).await,
        Command::Restore(options) => restore::run(options),
        Command::Recover(options) => recover::run(options),
        Command::Certs(options) => certs::run(options),
        Command::Completions { shell } => {
            // clap would panic if it wrote the script straight to a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut self::command(), "raftlog", &mut script);
            Ok(output::print(String::from_utf8_lossy(&script))?)
        }
        Command::Inspect(options) => inspect::run(options),
        Command::Bench(options) => bench::run(connection.client()?, options).await,
    }
}
