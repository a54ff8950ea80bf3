//! `raftlog inspect`: describes and verifies a stopped node's folder, and changes nothing in it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use raftlog_core::{DataDir, Inspection, LogIndex, PartitionIndex, SegmentReader};
use raftlog_runtime::format::counted;
use raftlog_store::checkpoints::inspect_checkpoints;
use raftlog_store::files::local::LocalFiles;
use raftlog_store::identity;
use raftlog_store::replay::{Replay, describe_file};
use serde_json::{Value, json};

use crate::output::{TextColumns, print, table};

#[derive(Args)]
pub struct Options {
    /// A node's data folder
    dir: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub struct SegmentReport {
    file: String,
    last_term: u64,
    first: u64,
    last: u64,
    bytes: u64,
    damaged_entries: u64,
    /// The first problem that was found.
    pub problem: Option<String>,
}

/// What a folder has of the files that its last state lists.
#[derive(Default)]
pub struct ArchiveReport {
    /// The files that should be in the folder.
    pub local_files: u64,
    /// The files that are only in the bucket, and so are not checked.
    pub bucket_files: u64,
    /// One for each file that is missing or damaged.
    pub problems: Vec<String>,
}

/// Opens a node's folder. Unlike [`DataDir::open`], it never creates one.
pub fn open_stopped(dir: &Path) -> Result<DataDir> {
    let is_ours = ["identity", "commitlog"].iter().any(|name| dir.join(name).exists());
    ensure!(is_ours, "{} is not a node's data folder: give what its --data-dir was", dir.display());
    Ok(DataDir::open(dir)?)
}

/// All that `inspect` has found in a folder.
struct Report {
    name: String,
    cluster_id: Option<String>,
    term: Option<u64>,
    format_version: Option<u32>,
    /// A node would refuse to start on the folder.
    is_fatal: bool,
    stopped_cleanly: bool,
    has_torn_tail: bool,
    segments: Vec<SegmentReport>,
    archive: ArchiveReport,
    index_runs: u64,
    checkpoints: u64,
    problems: Vec<String>,
}

pub fn run(Options { dir, json }: Options) -> Result<()> {
    let folder = open_stopped(&dir)?;
    let report = Report::of(&folder)?;
    if json {
        print(report.as_json())?;
    } else {
        report.print_as_text()?;
    }
    let advice = if report.is_fatal {
        "a node will not start on it. If a majority is whole, move it aside"
    } else {
        "a node repairs its segments and files from its peers, and rebuilds its caches, when it runs"
    };
    ensure!(report.problems.is_empty(), "{} is damaged: {advice}", dir.display());
    Ok(())
}

impl Report {
    fn of(folder: &DataDir) -> Result<Self> {
        let mut problems = Vec::new();
        let loaded =
            identity::load(folder).and_then(|found| found.context("the file identity is missing"));
        let (identity, marker) = or_note(&mut problems, loaded).unzip();
        let identity = identity.unwrap_or_default();
        let log = or_note(&mut problems, Inspection::of(folder));
        let mut term = None;
        if let Some(log) = &log {
            term = or_note(&mut problems, log.vote.clone()).flatten().map(|vote| vote.term);
            or_note(&mut problems, log.ending.clone());
        }
        // A node can repair or rebuild all that is checked from here on.
        let is_fatal = !problems.is_empty();

        let segments = Vec::from_iter(log.iter().flat_map(|log| &log.segments).map(verify));
        problems.extend(segments.iter().filter_map(|segment| segment.problem.clone()));
        let runs = PartitionIndex::inspect(folder)?;
        let checkpoints = inspect_checkpoints(folder)?;
        problems.extend(runs.iter().filter_map(|run| Some(run.as_ref().err()?.to_string())));
        problems
            .extend(checkpoints.iter().filter_map(|file| Some(file.as_ref().err()?.to_string())));
        // A node of a newer version may have entries that this build cannot apply.
        let archive = log
            .as_ref()
            .filter(|_| marker.is_some())
            .and_then(|log| or_note(&mut problems, verify_archive(folder, &log.segments)));
        let archive = archive.unwrap_or_default();
        problems.extend_from_slice(&archive.problems);

        Ok(Self {
            name: identity.name,
            cluster_id: identity.bootstrap.map(|founding| founding.cluster_id),
            term,
            format_version: marker.map(|version| version.number()),
            is_fatal,
            stopped_cleanly: log.as_ref().is_some_and(|log| log.stopped_cleanly),
            has_torn_tail: log.as_ref().is_some_and(|log| log.has_torn_tail),
            segments,
            archive,
            index_runs: runs.len() as u64,
            checkpoints: checkpoints.len() as u64,
            problems,
        })
    }

    fn as_json(&self) -> Value {
        json!({
            "name": self.name,
            "cluster_id": self.cluster_id,
            "term": self.term,
            "format_version": self.format_version,
            "stopped_cleanly": self.stopped_cleanly,
            "torn_tail": self.has_torn_tail,
            "segments": self.segments.iter().map(SegmentReport::as_json).collect::<Value>(),
            "archive_files": self.archive.local_files,
            "bucket_files": self.archive.bucket_files,
            "problems": self.problems,
        })
    }

    fn print_as_text(&self) -> std::io::Result<()> {
        let name = if self.name.is_empty() { "-" } else { &self.name };
        let cluster = self.cluster_id.as_deref().unwrap_or("-");
        let term = self.term.map_or("-".to_owned(), |term| term.to_string());
        let condition = if self.is_fatal {
            "cannot be opened"
        } else if self.stopped_cleanly {
            "stopped cleanly"
        } else if self.has_torn_tail {
            "did not stop cleanly, and has a torn tail that its next start will cut"
        } else {
            "did not stop cleanly"
        };
        print(format!("node {name}, cluster {cluster}, term {term}: {condition}\n"))?;

        let rows = self.segments.iter().map(SegmentReport::as_row);
        print(table(
            ["segment", "first", "last", "last term", "bytes", "damaged"],
            TextColumns(1),
            rows,
        ))?;

        let files = counted(self.archive.local_files, "archive file");
        let elsewhere = match self.archive.bucket_files {
            0 => String::new(),
            count => format!(" (and {count} in the bucket, not checked)"),
        };
        let runs = counted(self.index_runs, "index run");
        let checkpoints = counted(self.checkpoints, "checkpoint");
        let problems = counted(self.problems.len() as u64, "problem");
        print(format!("\n{files}{elsewhere}, {runs}, {checkpoints}, {problems}"))?;
        self.problems.iter().try_for_each(print)
    }
}

impl SegmentReport {
    fn as_json(&self) -> Value {
        json!({
            "file": self.file,
            "first_index": self.first,
            "last_index": self.last,
            "last_term": self.last_term,
            "bytes": self.bytes,
            "damaged_entries": self.damaged_entries,
        })
    }

    fn as_row(&self) -> [String; 6] {
        [
            self.file.clone(),
            self.first.to_string(),
            self.last.to_string(),
            self.last_term.to_string(),
            self.bytes.to_string(),
            self.damaged_entries.to_string(),
        ]
    }
}

/// Returns the value, or else adds the error to `problems`.
fn or_note<T>(problems: &mut Vec<String>, result: Result<T, impl ToString>) -> Option<T> {
    result.map_err(|error| problems.push(error.to_string())).ok()
}

/// Reads every entry of a segment.
pub fn verify(segment: &SegmentReader) -> SegmentReport {
    let (LogIndex(first), LogIndex(last)) = segment.entries().into_inner();
    let mut problem = segment.check_file().err();
    let mut damaged_entries = 0;
    for error in (first..=last).filter_map(|index| segment.read(LogIndex(index)).err()) {
        problem.get_or_insert(error);
        damaged_entries += 1;
    }
    let file = segment.path().file_name().unwrap_or_default().to_string_lossy().into_owned();
    SegmentReport {
        last_term: segment.anchor(LogIndex(last)).term,
        file,
        first,
        last,
        bytes: segment.bytes(),
        damaged_entries,
        problem: problem.map(|error| error.to_string()),
    }
}

/// Reads every file of the archive that the folder should have.
pub fn verify_archive(folder: &DataDir, segments: &[SegmentReader]) -> Result<ArchiveReport> {
    let replay = Replay::of_folder(folder, segments)?;
    // An entry behind a damaged one may have dropped a file that is still listed here.
    let is_list_current = replay.covers(segments);
    let present = LocalFiles::inspect(folder)?;
    let mut report = ArchiveReport::default();
    for file in replay.state.archive.files() {
        let is_present = present.has(file.id());
        if file.is_in_bucket() && !is_present {
            report.bucket_files += 1;
        } else if is_present || is_list_current {
            report.local_files += 1;
            let problem = match present.read_checked(file) {
                Ok(_) => continue,
                Err(_) if !is_present => "is missing",
                Err(error) if error.is_damage() => "is damaged",
                Err(error) => return Err(error.into()),
            };
            let file = describe_file(&replay.state, file);
            report.problems.push(format!("the archive's file {file}, {problem}"));
        }
    }
    Ok(report)
}
