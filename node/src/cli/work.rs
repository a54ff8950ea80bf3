//! `raftlog work`: runs a command for each record of a subscription.
//!
//! The command is started directly, with no shell. The record reaches it on standard input alone, and
//! never in an argument or a variable.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;
use clap::Args;
use raftlog_client::{Client, Job, StoredRecord, Verdict};
use raftlog_proto::limits::REASON_BYTES;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStderr, Command};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::output::say;
use super::stop_signal;
use super::subscription::Name;
use crate::config::UsageError;

/// A process that the command has left behind may keep its standard error open.
const LAST_WORDS_TIMEOUT: Duration = Duration::from_millis(200);

#[derive(Args)]
#[command(
    after_help = "The record's value is on the command's standard input. Exit status 0 acknowledges \
    it, and any other retries it. RAFTLOG_PARTITION, RAFTLOG_OFFSET and RAFTLOG_ATTEMPT are set."
)]
pub struct Options {
    #[command(flatten)]
    name: Name,
    /// How many commands run at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1000))]
    concurrency: u16,
    /// Give the command the whole record, as `read --json` prints it
    #[arg(long)]
    json: bool,
    /// An exit status that makes the record a dead letter at once
    #[arg(long, value_name = "STATUS", value_parser = clap::value_parser!(i32).range(1..=255))]
    reject_on: Vec<i32>,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

struct Runner {
    options: Options,
    /// The worker is to take no more records.
    stopping: CancellationToken,
    /// The commands are to be killed.
    aborting: CancellationToken,
    commands: TaskTracker,
}

pub async fn run(client: Client, options: Options) -> Result<()> {
    let program = options.command[0].clone();
    // Otherwise a slip would cost a record one of its attempts.
    if !is_runnable(&program) {
        bail!(UsageError(format!(
            "{program:?} is not a program that can be run: check its name and its mode"
        )));
    }
    let Name { topic, subscription } = &options.name;
    let worker = client.worker(topic, subscription).with_concurrency(options.concurrency.into());
    let (stopping, aborting, commands) = Default::default();
    let runner = Arc::new(Runner { options, stopping, aborting, commands });

    let first_signal = stop_signal()?;
    let signalled_twice = async {
        first_signal.await;
        let second_signal = stop_signal()?;
        if !runner.commands.is_empty() {
            say!("waiting for the commands that run: Ctrl-C again kills them");
        }
        runner.stopping.cancel();
        second_signal.await;
        runner.aborting.cancel();
        std::future::pending::<Result<()>>().await
    };
    let handler = |job| runner.commands.track_future(runner.clone().handle(job));
    tokio::select! {
        failed = signalled_twice => failed?,
        worked = worker.run_until(runner.stopping.cancelled(), handler) => worked?,
    }
    if runner.aborting.is_cancelled() {
        bail!("stopped before all the commands had ended well: their records will be retried");
    }
    Ok(())
}

fn is_runnable(program: &OsStr) -> bool {
    let is_executable = |path: PathBuf| {
        path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
    };
    match std::env::var_os("PATH") {
        _ if Path::new(program).components().count() > 1 => is_executable(program.into()),
        Some(folders) => std::env::split_paths(&folders).any(|it| is_executable(it.join(program))),
        None => true,
    }
}

impl Runner {
    async fn handle(self: Arc<Self>, job: Job) -> Verdict {
        let place = format!(
            "offset {} of partition {}, attempt {}",
            job.offset, job.partition, job.attempt
        );
        let (reason, is_rejected) = match self.execute(job).await {
            Ok((status, _)) if status.success() => return Verdict::ack(),
            Ok((status, last_words)) => {
                say!("{place}: {status}");
                let is_rejected =
                    status.code().is_some_and(|it| self.options.reject_on.contains(&it));
                (
                    if last_words.is_empty() {
                        status.to_string()
                    } else {
                        format!("{status}: {last_words}")
                    },
                    is_rejected,
                )
            }
            Err(error) => {
                say!("{place}: cannot run {:?}: {error}", self.options.command[0]);
                // The next records would fare no better.
                self.stopping.cancel();
                self.aborting.cancel();
                (format!("cannot run the command: {error}"), false)
            }
        };
        if is_rejected { Verdict::reject(reason) } else { Verdict::retry(reason) }
    }

    /// Returns how the command ended, and the last line on its standard error.
    async fn execute(&self, job: Job) -> io::Result<(ExitStatus, String)> {
        let Job { record, partition, offset, timestamp_ms, attempt, .. } = job;
        let mut command = Command::new(&self.options.command[0]);
        command.args(&self.options.command[1..]).stdin(Stdio::piped()).stderr(Stdio::piped());
        command
            .env("RAFTLOG_PARTITION", partition.to_string())
            .env("RAFTLOG_OFFSET", offset.to_string());
        // In a group of its own, a terminal's Ctrl-C does not reach it.
        let mut child =
            command.env("RAFTLOG_ATTEMPT", attempt.to_string()).process_group(0).spawn()?;

        let input: Bytes = if self.options.json {
            let stored = StoredRecord { offset, timestamp_ms, record: Some(record) };
            let mut object = super::read::as_json(stored);
            object.insert("partition".into(), partition.into());
            format!("{}\n", serde_json::Value::Object(object)).into()
        } else {
            record.value
        };
        let (stdin, stderr, mut tail) = (child.stdin.take(), child.stderr.take(), Vec::new());
        let feed = async move {
            let Some(mut stdin) = stdin else { return Ok(()) };
            // A command need not read its input.
            stdin
                .write_all(&input)
                .await
                .or_else(|it| if it.kind() == ErrorKind::BrokenPipe { Ok(()) } else { Err(it) })
        };
        let status = {
            let mut streams =
                std::pin::pin!(async { tokio::try_join!(feed, pass_on(stderr, &mut tail)) });
            tokio::select! {
                ended = &mut streams => ended.map(drop).and(self.wait(&mut child).await)?,
                status = self.wait(&mut child) => {
                    tokio::time::timeout(LAST_WORDS_TIMEOUT, streams).await.ok().transpose()?;
                    status?
                }
            }
        };
        Ok((
            status,
            String::from_utf8_lossy(&tail)
                .trim_end()
                .lines()
                .next_back()
                .unwrap_or_default()
                .to_owned(),
        ))
    }

    async fn wait(&self, child: &mut Child) -> io::Result<ExitStatus> {
        if let Some(status) = self.aborting.run_until_cancelled(child.wait()).await {
            return status;
        }
        if let Some(group) = child.id().and_then(|id| Pid::from_raw(id as i32)) {
            kill_process_group(group, Signal::KILL)?;
        }
        child.wait().await
    }
}

/// Copies a command's standard error to ours, and keeps the end of it.
async fn pass_on(stderr: Option<ChildStderr>, tail: &mut Vec<u8>) -> io::Result<()> {
    let (Some(mut stderr), mut buffer) = (stderr, [0; 4096]) else { return Ok(()) };
    while let count @ 1.. = stderr.read(&mut buffer).await? {
        let part = buffer[..count].to_vec();
        tail.extend_from_slice(&part);
        tail.drain(..tail.len().saturating_sub(REASON_BYTES / 2));
        // A slow terminal must not hold up the renewals. If it is closed, there is nobody to tell.
        crate::env::Env::os()
            .blocking(move || io::Write::write_all(&mut io::stderr(), &part).ok())
            .await;
    }
    Ok(())
}
