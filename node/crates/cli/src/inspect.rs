//! `raftlog inspect`: describes and verifies a stopped node's folder, and changes nothing in it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use raftlog_core::{DataDir, Inspection, LogIndex, PartitionIndex, SegmentReader};
use raftlog_runtime::format::counted;
use raftlog_store::checkpoints::inspect_checkpoints;
use raftlog_store::identity;
use serde_json::{Value, json};

use crate::output::{print, table};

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
    /// The first one.
    pub problem: Option<String>,
}

/// Opens a node's folder, and makes none.
pub fn open_stopped(dir: &Path) -> Result<DataDir> {
    let is_ours = ["identity", "commitlog"].iter().any(|name| dir.join(name).exists());
    ensure!(is_ours, "{} is not a node's data folder: give what its --data-dir was", dir.display());
    Ok(DataDir::open(dir)?)
}

pub fn run(Options { dir, json }: Options) -> Result<()> {
    let folder = open_stopped(&dir)?;
    let mut problems = Vec::new();
    let identity =
        identity::load(&folder).and_then(|it| it.context("the file identity is missing"));
    let (identity, marker) = or_note(&mut problems, identity).unzip();
    let identity = identity.unwrap_or_default();
    let log = or_note(&mut problems, Inspection::of(&folder));
    let term = log
        .as_ref()
        .and_then(|log| or_note(&mut problems, log.vote.clone())?)
        .map(|vote| vote.term);
    log.iter().for_each(|log| _ = or_note(&mut problems, log.ending.clone()));

    let is_fatal = !problems.is_empty();
    let segments: Vec<SegmentReport> =
        log.iter().flat_map(|log| &log.segments).map(verify).collect();
    problems.extend(segments.iter().filter_map(|segment| segment.problem.clone()));
    let (runs, checkpoints) = (PartitionIndex::inspect(&folder)?, inspect_checkpoints(&folder)?);
    let caches = format!(
        "{}, {}",
        counted(runs.len() as u64, "index run"),
        counted(checkpoints.len() as u64, "checkpoint")
    );
    problems.extend(runs.into_iter().filter_map(|run| Some(run.err()?.to_string())));
    problems.extend(checkpoints.into_iter().filter_map(|file| Some(file.err()?.to_string())));

    let cluster_id = identity.bootstrap.map(|founding| founding.cluster_id);
    let (is_clean, is_torn) =
        log.map_or((false, false), |log| (log.stopped_cleanly, log.has_torn_tail));
    if json {
        let segments = segments.iter().map(|it| {
            json!({
                "file": it.file, "first_index": it.first, "last_index": it.last,
                "last_term": it.last_term, "bytes": it.bytes, "damaged_entries": it.damaged_entries,
            })
        });
        print(json!({
            "name": identity.name, "cluster_id": cluster_id, "term": term,
            "format_version": marker.map(|version| version.number()),
            "stopped_cleanly": is_clean, "torn_tail": is_torn,
            "segments": segments.collect::<Value>(), "problems": problems,
        }))?;
    } else {
        let stop = match (is_clean, is_torn) {
            _ if is_fatal => "cannot be opened",
            (true, _) => "stopped cleanly",
            (false, false) => "did not stop cleanly",
            (false, true) => {
                "did not stop cleanly, and has a torn tail that its next start will cut"
            }
        };
        let rows = segments.iter().map(|it| {
            let [first, last, term, bytes, damaged] =
                [it.first, it.last, it.last_term, it.bytes, it.damaged_entries]
                    .map(|it| it.to_string());
            [it.file.clone(), first, last, term, bytes, damaged]
        });
        let facts = [
            Some(identity.name).filter(|name| !name.is_empty()),
            cluster_id,
            term.map(|it| it.to_string()),
        ];
        let [name, cluster, term] = facts.map(|fact| fact.unwrap_or_else(|| "-".to_owned()));
        print(format!("node {name}, cluster {cluster}, term {term}: {stop}\n"))?;
        print(table(["segment", "first", "last", "last term", "bytes", "damaged"], 1, rows))?;
        print(format!("\n{caches}, {}", counted(problems.len() as u64, "problem")))?;
        problems.iter().try_for_each(print)?;
    }
    let advice = match is_fatal {
        true => "a node will not start on it. If a majority is whole, move it aside",
        false => {
            "a node repairs its segments from its peers, and rebuilds its caches, when it runs"
        }
    };
    ensure!(problems.is_empty(), "{} is damaged: {advice}", dir.display());
    Ok(())
}

fn or_note<T>(problems: &mut Vec<String>, result: Result<T, impl ToString>) -> Option<T> {
    result.map_err(|error| problems.push(error.to_string())).ok()
}

pub fn verify(segment: &SegmentReader) -> SegmentReport {
    let (LogIndex(first), LogIndex(last)) = segment.entries().into_inner();
    let (mut problem, mut damaged_entries) = (segment.check_file().err(), 0);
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
        problem: problem.map(|it| it.to_string()),
    }
}
