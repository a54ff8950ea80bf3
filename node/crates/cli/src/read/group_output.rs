//! Writes a group's records to standard output or to a command, and commits only what was taken.
//!
//! On standard output, each page is committed as far as the reader has taken it. With a command, the
//! commits are kept back until the command has exited with status 0, so a failed command gets the same
//! records in the next run.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::process::Stdio;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::LocalBoxFuture;
use futures_util::{StreamExt, TryStreamExt, stream};
use raftlog_client::Error;
use raftlog_runtime::env::Env;
use tokio::process::{Child, Command};

use crate::output::say;
use crate::read::counting_writer::{CountingWriter, Taken};
use crate::record_format::Printed;

/// So many partitions' positions are fetched or committed at a time.
pub const CONCURRENT_CALLS: usize = 32;

/// Stores a position, when it is awaited.
pub type Commit = LocalBoxFuture<'static, Result<(), Error>>;

/// The command has ended, or closed its input, before the records did.
#[derive(Debug, thiserror::Error)]
#[error("the command has not read all its input")]
pub struct InputClosed;

pub struct GroupOutput {
    /// `None` only while a page is being written.
    writer: Option<CountingWriter>,
    command: Option<RunningCommand>,
}

struct RunningCommand {
    program: OsString,
    child: Child,
    /// By partition: the position after what the command has taken.
    commits: BTreeMap<u32, Commit>,
    has_left_records: bool,
}

impl GroupOutput {
    pub fn to_standard_output() -> Result<Self> {
        let output = io::stdout().as_fd().try_clone_to_owned()?;
        Ok(Self { writer: Some(CountingWriter::new(output)), command: None })
    }

    /// The command is started directly, with no shell.
    pub fn to_command(words: &[OsString]) -> Result<Self> {
        let (input, output) = io::pipe()?;
        let program = words[0].clone();
        let child = Command::new(&program).args(&words[1..]).stdin(Stdio::from(input)).spawn();
        let child = child.with_context(|| format!("cannot run {program:?}"))?;
        let running =
            RunningCommand { program, child, commits: BTreeMap::new(), has_left_records: false };
        Ok(Self { writer: Some(CountingWriter::new(output.into())), command: Some(running) })
    }

    /// `format_page` runs on another thread. `commit_after` gets the number of records that were taken,
    /// and returns their commit, or `None` if they do not move the position.
    pub async fn write_page(
        &mut self,
        partition: u32,
        format_page: impl FnOnce() -> io::Result<Printed> + Send + 'static,
        commit_after: impl FnOnce(usize) -> Option<Commit>,
    ) -> Result<()> {
        let mut writer = self.writer.take().context("the output has been given up")?;
        // A slow reader must not keep the connection's pings unanswered.
        let write = move || format_page().map(|printed| (writer.write(&printed), writer));
        let (Taken { records, outcome }, writer) = Env::os().blocking(write).await?;
        self.writer = Some(writer);
        match (commit_after(records), &mut self.command) {
            (Some(commit), Some(running)) => _ = running.commits.insert(partition, commit),
            (Some(commit), None) => commit.await?,
            (None, _) => {}
        }
        match (outcome, &mut self.command) {
            (Err(error), Some(running)) if error.kind() == io::ErrorKind::BrokenPipe => {
                running.has_left_records = true;
                Err(anyhow!(InputClosed))
            }
            (outcome, _) => outcome.context("cannot write the output"),
        }
    }

    /// Ends a command's input, and commits if the command then succeeds. `read` is how the reading ended.
    pub async fn finish(self, read: Result<()>) -> Result<()> {
        drop(self.writer);
        let Some(RunningCommand { program, mut child, commits, has_left_records }) = self.command
        else {
            return read;
        };
        let status = child.wait().await?;
        ensure!(
            status.success(),
            "{program:?} has failed ({status}), so its records were not committed"
        );
        stream::iter(commits.into_values())
            .buffer_unordered(CONCURRENT_CALLS)
            .try_collect::<()>()
            .await?;
        if has_left_records {
            say!("{program:?} did not read all its input. The next run gets the rest");
        }
        read.or_else(|error| if error.is::<InputClosed>() { Ok(()) } else { Err(error) })
    }
}
