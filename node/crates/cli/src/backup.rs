//! `raftlog backup`: copies a running cluster into a file, and checks the copy on its way.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::{Buf, Bytes};
use bytesize::ByteSize;
use clap::Args;
use indicatif::ProgressBar;
use raftlog_client::{Backup, Client};
use raftlog_runtime::config::UsageError;
use raftlog_runtime::env::Env;
use raftlog_runtime::format::counted;
use raftlog_state::version::Version;
use raftlog_store::backup::Reader;
use raftlog_store::checked_backup::CheckedReader;
use tokio::runtime::Handle;

use crate::consent::Consent;
use crate::output::{byte_progress, say};
use crate::signals::stop_signal;

#[derive(Args)]
pub struct Options {
    /// It appears, or is replaced, only once the copy is whole. With -, standard output
    file: PathBuf,
    #[command(flatten)]
    consent: Consent,
}

pub async fn run(client: Client, Options { file, consent }: Options) -> Result<()> {
    let name = file.display();
    if file.as_os_str() == "-" {
        if io::stdout().is_terminal() {
            bail!(UsageError("a backup is not text: give a file, or a pipe".into()));
        }
        // Even a closed pipe is a failure here.
        let report = copy(&client, io::stdout())
            .await
            .map_err(|error| anyhow!("the backup is not whole: {error:#}"));
        return report.map(|report| say!("{report}"));
    }
    let is_special = file.metadata().is_ok_and(|metadata| !metadata.is_file());
    ensure!(
        !is_special,
        "{name} is not a plain file: give a file's name, or - for standard output"
    );
    if let Some(bytes) = size_unless_backup(&file) {
        say!("This replaces {name}, which has {} and is not a backup.", ByteSize(bytes));
        consent.confirm().await?;
    }
    let folder =
        file.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let cannot_write = || format!("cannot write {name}");
    // The draft is private to its owner, and is deleted on any failure.
    let draft = tempfile::Builder::new().prefix(".raftlog-backup").tempfile_in(folder);
    let draft = draft.with_context(cannot_write)?;
    let interrupted = stop_signal()?;
    let report = tokio::select! {
        report = copy(&client, draft.reopen().with_context(cannot_write)?) => report,
        () = interrupted => Err(anyhow!("interrupted")),
    };
    let report = report.with_context(|| format!("{name} was not written"))?;
    draft.as_file().sync_all().with_context(cannot_write)?;
    draft.persist(&file).with_context(cannot_write)?;
    File::open(folder).and_then(|folder| folder.sync_all()).with_context(cannot_write)?;
    say!("{report} to {name}");
    Ok(())
}

/// The size of a file that a backup would replace. `None` if the file is missing, is empty or is an
/// earlier backup. Blocks.
fn size_unless_backup(path: &Path) -> Option<u64> {
    let bytes = path.metadata().ok()?.len();
    let is_backup = File::open(path).is_ok_and(|file| Reader::new(file, path).is_ok());
    (bytes > 0 && !is_backup).then_some(bytes)
}

/// Writes the backup to `output` while parsing it, and returns a summary for the user.
async fn copy(client: &Client, output: impl Write + Send + 'static) -> Result<String> {
    let backup = client.backup().await?;
    let progress = byte_progress(None)?;
    let mut tee = Tee {
        backup,
        output,
        progress,
        runtime: Handle::current(),
        chunk: Bytes::new(),
        failure: None,
    };
    Env::os()
        .blocking(move || {
            let checked = Reader::new(&mut tee, Path::new("the backup")).and_then(check);
            let contents = tee.failure.take().map_or(checked, Err)?;
            tee.output.flush()?;
            Ok(format!("backed up {} of {contents}", ByteSize(tee.progress.position())))
        })
        .await
}

/// Reads a backup to its end, and says what it is of.
fn check(mut reader: Reader<impl Read>) -> Result<String> {
    let cluster = format!("cluster {}", reader.cluster_id);
    if reader.version > Version::MAX {
        // This build cannot follow a newer cluster's state, so the parts' checksums must do.
        while reader.next_part()?.is_some() {}
        return Ok(cluster);
    }
    let mut reader = CheckedReader::new(reader);
    while reader.next_part()?.is_some() {}
    Ok(match reader.finish()?.state().archive.files().count() {
        0 => cluster,
        files => format!("{cluster} (with {} of the archive)", counted(files as u64, "file")),
    })
}

/// Reads the backup, and writes out what it reads.
struct Tee<W> {
    backup: Backup,
    output: W,
    progress: ProgressBar,
    runtime: Handle,
    chunk: Bytes,
    /// Why the stream ended early. The parser sees only an end of file.
    failure: Option<anyhow::Error>,
}

impl<W: Write> Tee<W> {
    fn refill(&mut self) -> Result<()> {
        while self.chunk.is_empty()
            && let Some(chunk) = self.runtime.block_on(self.backup.next())?
        {
            self.output.write_all(&chunk.data).context("cannot write the backup")?;
            self.progress.inc(chunk.data.len() as u64);
            self.progress.set_length(chunk.estimated_bytes.max(self.progress.position()));
            self.chunk = chunk.data;
        }
        Ok(())
    }
}

impl<W: Write> Read for Tee<W> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.failure = self.failure.take().or_else(|| self.refill().err());
        (&mut self.chunk).reader().read(into)
    }
}
