//! `raftlog work`: runs a command for each record of a subscription.
//!
//! The command is started directly, with no shell. The record reaches the command on standard input
//! alone, and never in an argument or a variable.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;
use clap::Args;
use futures_util::future::OptionFuture;
use raftlog_client::{Client, Job, StoredRecord, Verdict};
use raftlog_proto::limits::REASON_BYTES;
use raftlog_runtime::config::UsageError;
use raftlog_runtime::env::Env;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, ChildStderr, Command};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::advice::tell_if_missing;
use crate::output::say;
use crate::record_format;
use crate::signals::{second_stop_signal, stop_signal};
use crate::subscription::Name;

/// How long to go on reading a command's standard error after the command has ended. A process that
/// the command has left behind may keep the pipe open.
const STDERR_TIMEOUT: Duration = Duration::from_millis(200);
/// The files that this process keeps open for each running command.
const OPEN_FILES_EACH: u64 = 3;
const OTHER_OPEN_FILES: u64 = 32;
/// The group id that stands for the child's own process id.
const NEW_PROCESS_GROUP: i32 = 0;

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
    /// Give the command the whole record, as `read --format records` prints it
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
    /// The error with which `work` is to end.
    fault: OnceLock<String>,
}

pub async fn run(client: Client, options: Options) -> Result<()> {
    let program = options.command[0].clone();
    // Otherwise a typo would cost a record one of its attempts.
    if !is_runnable(&program) {
        bail!(UsageError(format!(
            "{program:?} is not a program that can be run: check its name and its mode"
        )));
    }
    let needed = OTHER_OPEN_FILES + OPEN_FILES_EACH * u64::from(options.concurrency);
    if Env::os().raise_open_files_limit()?.is_some_and(|limit| limit < needed) {
        bail!(UsageError(format!(
            "this --concurrency takes {needed} open files: lower it, or raise `ulimit -n`"
        )));
    }
    let Name { topic, subscription } = &options.name;
    let topic = topic.clone();
    let worker = client.worker(&topic, subscription).with_concurrency(options.concurrency.into());
    let runner = Arc::new(Runner {
        options,
        stopping: CancellationToken::new(),
        aborting: CancellationToken::new(),
        commands: TaskTracker::new(),
        fault: OnceLock::new(),
    });

    let first_signal = stop_signal()?;
    let mut hangups = (!ignores_hangups()?).then(|| signal(SignalKind::hangup())).transpose()?;
    let signalled_twice = async {
        tokio::select! {
            () = first_signal => {}
            Some(_) = OptionFuture::from(hangups.as_mut().map(|hangups| hangups.recv())) => {}
        }
        if !runner.commands.is_empty() {
            say!("waiting for the commands that run: Ctrl-C again kills them");
        }
        runner.stopping.cancel();
        second_stop_signal().await?;
        runner
            .fault
            .get_or_init(|| "the commands were killed, which cost each record an attempt".into());
        runner.aborting.cancel();
        std::future::pending::<Result<()>>().await
    };
    let handler = |job| runner.commands.track_future(runner.clone().handle(job));
    tokio::select! {
        failed = signalled_twice => failed?,
        () = tell_if_missing(client.clone(), &topic) => {}
        worked = worker.run_until(runner.stopping.cancelled(), handler) => worked?,
    }
    runner.fault.get().map_or(Ok(()), |fault| bail!("{fault}"))
}

/// Whether SIGHUP is ignored, as under `nohup`. Installing a handler would undo that.
fn ignores_hangups() -> Result<bool> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let ignored = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    let hangup_bit = 1 << (Signal::HUP.as_raw() - 1);
    Ok(ignored.is_some_and(|signals| signals & hangup_bit != 0))
}

fn is_runnable(program: &OsStr) -> bool {
    let is_executable = |path: PathBuf| {
        path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    match std::env::var_os("PATH") {
        _ if Path::new(program).components().count() > 1 => is_executable(program.into()),
        Some(folders) => {
            std::env::split_paths(&folders).any(|folder| is_executable(folder.join(program)))
        }
        None => true,
    }
}

fn is_output_closed() -> bool {
    let output = io::stdout();
    let mut watched = [PollFd::new(&output, PollFlags::empty())];
    poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

impl Runner {
    async fn handle(self: Arc<Self>, job: Job) -> Verdict {
        let place = format!(
            "offset {} of partition {}, attempt {}",
            job.offset, job.partition, job.attempt
        );
        let (status, last_error_line) = match self.execute(job).await {
            Ok((status, _)) if status.success() => return Verdict::ack(),
            Ok(failed) => failed,
            Err(error) => {
                return self.give_up(format!("cannot run {:?}: {error}", self.options.command[0]));
            }
        };
        say!("{place}: {status}");
        let reason = if last_error_line.is_empty() {
            status.to_string()
        } else {
            format!("{status}: {last_error_line}")
        };
        if status.signal() == Some(Signal::PIPE.as_raw()) && is_output_closed() {
            self.give_up("standard output has been closed".into())
        } else if status.code().is_some_and(|code| self.options.reject_on.contains(&code)) {
            Verdict::reject(reason)
        } else {
            Verdict::retry(reason)
        }
    }

    /// Stops the worker for a fault that is not the record's, and that the next records would meet too.
    fn give_up(&self, fault: String) -> Verdict {
        self.stopping.cancel();
        self.fault.get_or_init(|| fault);
        Verdict::release()
    }

    /// Returns how the command ended, and the last line on its standard error.
    async fn execute(&self, job: Job) -> io::Result<(ExitStatus, String)> {
        let Job { record, partition, offset, timestamp_ms, attempt, .. } = job;
        let input: Bytes = if self.options.json {
            let stored = StoredRecord { offset, timestamp_ms, record: Some(record) };
            let mut object = record_format::as_json(stored);
            object.insert("partition".into(), partition.into());
            format!("{}\n", serde_json::Value::Object(object)).into()
        } else {
            record.value
        };
        // Unlike a pipe, a file stays whole if this process is killed.
        let mut stdin = File::from(memfd_create("record", MemfdFlags::CLOEXEC)?);
        stdin.write_all(&input)?;
        stdin.rewind()?;
        let mut child = Command::new(&self.options.command[0])
            .args(&self.options.command[1..])
            .env("RAFTLOG_PARTITION", partition.to_string())
            .env("RAFTLOG_OFFSET", offset.to_string())
            .env("RAFTLOG_ATTEMPT", attempt.to_string())
            .stdin(stdin)
            .stderr(Stdio::piped())
            // A terminal's Ctrl-C does not reach a command in a group of its own.
            .process_group(NEW_PROCESS_GROUP)
            .spawn()?;

        let stderr = child.stderr.take();
        let mut tail = Vec::new();
        let status = {
            let mut forwarding = std::pin::pin!(forward_stderr(stderr, &mut tail));
            tokio::select! {
                ended = &mut forwarding => ended.and(self.wait(&mut child).await)?,
                status = self.wait(&mut child) => {
                    tokio::time::timeout(STDERR_TIMEOUT, forwarding).await.ok().transpose()?;
                    status?
                }
            }
        };
        let tail = String::from_utf8_lossy(&tail);
        let last_line = tail.trim_end().lines().next_back().unwrap_or_default();
        Ok((status, last_line.to_owned()))
    }

    /// Waits for the command, or kills its process group once the commands are to be killed.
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

/// Copies a command's standard error to ours, and keeps its last bytes in `tail`.
async fn forward_stderr(stderr: Option<ChildStderr>, tail: &mut Vec<u8>) -> io::Result<()> {
    let Some(mut stderr) = stderr else { return Ok(()) };
    let mut buffer = [0; 4096];
    while let count @ 1.. = stderr.read(&mut buffer).await? {
        let part = buffer[..count].to_vec();
        tail.extend_from_slice(&part);
        tail.drain(..tail.len().saturating_sub(REASON_BYTES / 2));
        // A slow terminal must not hold up the renewals. If it is closed, there is nobody to tell.
        Env::os().blocking(move || io::stderr().write_all(&part).ok()).await;
    }
    Ok(())
}
