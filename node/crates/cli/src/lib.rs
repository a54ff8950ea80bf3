//! The command line: one file for each command.
//!
//! Data goes to standard output and all else to standard error. The exit status is 0 for success,
//! 1 for a failure and 2 for wrong usage.

mod advice;
mod append;
mod backup;
mod bench;
mod certs;
mod clean;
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
mod read;
mod recover;
mod restore;
mod serve;
mod status;
mod subscription;
mod topic;
mod topics;
mod upgrade;
mod work;

use std::io::ErrorKind;
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use output::say;
use raftlog_client::{Client, Credentials, partition_name};
use raftlog_runtime::config::{UsageError, sources, values};
pub use serve::RunNode;

const DEV_ENDPOINTS: &str = "127.0.0.1:7400,127.0.0.1:7401,127.0.0.1:7402";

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

#[derive(Args)]
#[command(next_help_heading = "Options of the client commands")]
struct Connection {
    /// The nodes' client addresses
    #[arg(long, global = true, value_name = "ADDR,...", env = "RAFTLOG_ENDPOINTS")]
    #[arg(default_value = DEV_ENDPOINTS)]
    endpoints: String,
    /// How long each request may take, retrying through elections
    #[arg(long, global = true, value_name = "DURATION", env = "RAFTLOG_TIMEOUT")]
    #[arg(default_value = "30s", value_parser = values::duration)]
    timeout: Duration,
    /// Use TLS, and trust this certificate authority
    #[arg(long, global = true, value_name = "FILE", env = "RAFTLOG_CA")]
    ca: Option<PathBuf>,
    /// A file that holds the token. RAFTLOG_TOKEN may hold the token itself
    #[arg(long, global = true, value_name = "FILE", env = "RAFTLOG_TOKEN_FILE")]
    token_file: Option<PathBuf>,
}

impl Connection {
    fn credentials(&self) -> Result<Credentials> {
        let read = |path: &Path| {
            sources::read_text(path).with_context(|| format!("cannot read {}", path.display()))
        };
        let mut credentials = Credentials::default();
        if let Some(path) = &self.ca {
            credentials = credentials.with_ca(read(path)?).context("--ca")?;
        }
        let token = self
            .token_file
            .as_deref()
            .map(read)
            .transpose()?
            .or(std::env::var("RAFTLOG_TOKEN").ok());
        Ok(token.map_or(Ok(credentials.clone()), |token| credentials.with_token(&token))?)
    }

    fn client(&self) -> Result<Client, UsageError> {
        let addresses = self.endpoints.split(',').filter(|address| !address.trim().is_empty());
        let credentials = self.credentials().map_err(|error| UsageError(format!("{error:#}")))?;
        let client = Client::with_credentials(addresses, credentials)
            .map_err(|error| UsageError(format!("--endpoints: {error}")))?;
        Ok(client.with_timeout(self.timeout))
    }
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
        // Dropping it would wait for threads that may be stuck on a disk or on standard input.
        Ok(runtime) => ManuallyDrop::new(runtime),
        Err(error) => {
            say!("error: {error}");
            return ExitCode::FAILURE;
        }
    };
    let Err(error) = runtime.block_on(run(&connection, command, run_node)) else {
        return ExitCode::SUCCESS;
    };
    let closed_pipe = error.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
    if closed_pipe == Some(ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    let meant = runtime.block_on(async {
        error.downcast_ref::<raftlog_client::Error>()?;
        advice::meant_name(connection.client().ok()?, &arguments, &error).await
    });
    say!("error: {error:#}{}{}", advice::next_step(&error), advice::question(meant));
    exit_status(&error).into()
}

fn exit_status(error: &anyhow::Error) -> u8 {
    if error.is::<UsageError>() { 2 } else { 1 }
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
        Command::Status(options) => status::run(connection.client()?, options).await,
        Command::Member(action) => member::run(connection.client()?, action).await,
        Command::Leader(action) => leader::run(connection.client()?, action).await,
        Command::Upgrade(action) => upgrade::run(connection.client()?, action).await,
        Command::Backup(options) => backup::run(connection.client()?, options).await,
        Command::Restore(options) => restore::run(options),
        Command::Recover(options) => recover::run(options),
        Command::Certs(options) => certs::run(options),
        Command::Completions { shell } => {
            // Written directly, it would panic on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut self::command(), "raftlog", &mut script);
            Ok(output::print(String::from_utf8_lossy(&script))?)
        }
        Command::Inspect(options) => inspect::run(options),
        Command::Bench(options) => bench::run(connection.client()?, options).await,
    }
}

/// The value of a flag that takes a time, in milliseconds since the Unix epoch.
fn since(text: &str) -> Result<i64, String> {
    raftlog_runtime::since::parse(text, jiff::Timestamp::now().as_millisecond())
}

/// The names of the partitions that a command is for: the one that it names, or else all.
async fn partition_names(
    client: &Client,
    topic: &str,
    partition: Option<u32>,
) -> Result<Vec<String>> {
    names_among(client.partition_count(topic).await?, topic, partition)
}

fn names_among(count: u32, topic: &str, partition: Option<u32>) -> Result<Vec<String>> {
    match partition {
        Some(number) if number >= count => Err(UsageError(format!(
            "--partition must be below {count}, the count that {topic} has"
        ))
        .into()),
        Some(number) => Ok(vec![partition_name(topic, number)]),
        None => Ok((0..count).map(|number| partition_name(topic, number)).collect()),
    }
}

/// Completes on a SIGINT or SIGTERM that follows the one just received. `timeout` signals both the
/// process and its group, and such an echo is not a second request.
async fn second_stop_signal() -> Result<()> {
    const ECHO: std::time::Duration = std::time::Duration::from_millis(200);
    tokio::time::sleep(ECHO).await;
    stop_signal()?.await;
    Ok(())
}

/// Completes on SIGINT or SIGTERM. The handlers are in place when this returns.
fn stop_signal() -> Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
