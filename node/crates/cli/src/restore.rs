//! `raftlog restore`: makes a data folder from a backup.
//!
//! The identity is written last, so a folder that was left half made never starts.

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use raftlog_core::{CommitLog, DataDir, Entry, Error, Flush, Offset, Options as LogOptions};
use raftlog_runtime::env::Env;
use raftlog_state::entry::kind::is_boundary;
use raftlog_state::version::Version;
use raftlog_store::backup::{Part, Reader};
use raftlog_store::checked_backup::CheckedReader;
use raftlog_store::checkpoints::Checkpoints;
use raftlog_store::files::local::{self, LocalFiles};
use raftlog_store::identity;
use raftlog_store::shortfall::Shortfall;
use raftlog_store::snapshot::MAX_SNAPSHOT_BYTES;

use crate::output::{byte_progress, say};

/// What a node keeps in its folder, but for the lock.
const NODE_FILES: [&str; 7] =
    ["identity", "commitlog", local::DIR, "snapshot", "checkpoints", "index", "async"];
const MAX_QUEUED_BYTES: usize = 32 << 20;
const ROOM_NEEDED: &str =
    "a restore needs room for the whole backup, even for what was in a bucket";

#[derive(Args)]
pub struct Options {
    /// What `raftlog backup` wrote. With -, standard input
    file: PathBuf,
    /// A new or empty folder
    #[arg(long, value_name = "DIR", env = "RAFTLOG_DATA_DIR")]
    data_dir: PathBuf,
}

pub fn run(Options { file, data_dir }: Options) -> Result<()> {
    let (input, length): (Box<dyn Read>, _) = if file.as_os_str() == "-" {
        (Box::new(io::stdin()), None)
    } else {
        let opened =
            File::open(&file).with_context(|| format!("cannot open {}", file.display()))?;
        let metadata = opened.metadata()?;
        (Box::new(opened), metadata.is_file().then_some(metadata.len()))
    };
    let input = BufReader::with_capacity(1 << 20, byte_progress(length)?.wrap_read(input));
    let reader = Reader::new(input, &file)?;
    let cluster_id = reader.cluster_id.clone();
    let version = reader.version;
    ensure!(
        version <= Version::MAX,
        "{} is of cluster version {version}, and this build knows {}: run a newer raftlog",
        file.display(),
        Version::MAX
    );

    let folder = DataDir::open(&data_dir)?;
    let dir = data_dir.display();
    let is_half_made = data_dir.join("commitlog").exists() && !data_dir.join("identity").exists();
    ensure!(
        !is_half_made,
        "{dir} holds a log with no identity, as an interrupted restore leaves it: empty it"
    );
    let is_used = folder.list()?.iter().any(|name| NODE_FILES.contains(&name.as_str()));
    ensure!(!is_used, "{dir} holds a node's data already: give a new or empty folder");
    if let Some((needed, free)) = length.zip(folder.free_bytes()?) {
        ensure!(
            needed <= free,
            "the disk of {dir} is too small, with {} free for a backup of {}: {ROOM_NEEDED}",
            ByteSize(free),
            ByteSize(needed)
        );
    }
    if let Err(mut error) = fill(&folder, CheckedReader::new(reader)) {
        if error.downcast_ref().is_some_and(Error::is_disk_full) {
            error = error.context(format!("the disk of {dir} is too small, and {ROOM_NEEDED}"));
        }
        clear(&data_dir).unwrap_or_else(|error| say!("cannot clear {dir}: {error}"));
        return Err(error.context("nothing was restored"));
    }
    // The node gets its name when it first starts.
    let no_name = "";
    identity::mark_for_new_cluster(&Env::os(), &folder, no_name, cluster_id.clone(), version)?;
    say!("restored the backup of cluster {cluster_id}. It starts as a new cluster of one:");
    say!("  raftlog serve --data-dir {dir}\nAdd the other nodes with --join, on empty folders.");
    say!(
        "If that cluster had a bucket, its objects are still there: see docs/archive.md, \"After a restore\"."
    );
    Ok(())
}

/// Writes the backup's files, its snapshot, and then its entries.
fn fill(folder: &DataDir, mut reader: CheckedReader<impl Read>) -> Result<()> {
    let options = LogOptions { cache_bytes: 0, ..LogOptions::default() };
    let log = CommitLog::open(folder, options)?;
    let checkpoints = Checkpoints::open(folder)?;
    let mut part = store_files(folder, &mut reader)?;
    let mut snapshot = Vec::new();
    while let Some(Part::Snapshot(piece)) = &part {
        snapshot.extend_from_slice(piece);
        part = reader.next_part()?;
    }
    if !snapshot.is_empty() {
        checkpoints.store_snapshot(&snapshot)?;
        checkpoints.restore(&log)?;
    }
    drop(snapshot);
    while let Some(Part::Entry(entry)) = part {
        append(&log, entry)?;
        part = reader.next_part()?;
    }
    let shortfall = reader.finish()?;
    let nothing_queued = 0;
    wait_for_queue(&log, nothing_queued)?;
    for warning in shortfall_warnings(&shortfall) {
        say!("warning: {warning}");
    }
    Ok(log.close()?)
}

/// Writes the files of the archive, and returns the part after them.
fn store_files(folder: &DataDir, reader: &mut CheckedReader<impl Read>) -> Result<Option<Part>> {
    let files = LocalFiles::open(folder)?;
    let mut part = reader.next_part()?;
    while let Some(Part::File(id, _)) = part {
        let mut content = Vec::new();
        while let Some(Part::File(same, piece)) = &part
            && *same == id
        {
            content.extend_from_slice(piece);
            ensure!(content.len() <= MAX_SNAPSHOT_BYTES, "a file in the backup is too large");
            part = reader.next_part()?;
        }
        let kept_bytes = 0;
        files.store(id, &content, kept_bytes)?;
    }
    Ok(part)
}

pub fn shortfall_warnings(shortfall: &Shortfall) -> Vec<String> {
    let describe = |(partition, offsets): (String, Range<Offset>)| {
        let first = offsets.start;
        let last = offsets.end.0 - 1;
        format!(
            "The log lacks the entries that held offsets {first} to {last} of topic {partition:?}, so any of those may be LOST."
        )
    };
    shortfall.offsets().into_iter().map(describe).collect()
}

fn append(log: &CommitLog, entry: Entry) -> Result<()> {
    let index = entry.id.index;
    if is_boundary(&entry.body) {
        log.begin_segment_at(index);
    }
    log.append(vec![entry], Flush::Now, Box::new(()))?;
    log.set_committed(index);
    wait_for_queue(log, MAX_QUEUED_BYTES)
}

fn wait_for_queue(log: &CommitLog, most_bytes: usize) -> Result<()> {
    while log.progress().queued_bytes > most_bytes {
        // The log would wait for space, for ever.
        ensure!(
            !log.progress().disk_full,
            "the disk is too small for the next segment, and {ROOM_NEEDED}"
        );
        log.check()?;
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

fn clear(data_dir: &Path) -> io::Result<()> {
    let paths = NODE_FILES.map(|name| data_dir.join(name));
    paths.iter().filter(|path| path.exists()).try_for_each(|path| {
        if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
    })
}
