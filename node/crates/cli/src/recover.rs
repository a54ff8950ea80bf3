//! `raftlog recover`: turns the survivor of a lost majority into a cluster of one.
//!
//! The command only replaces the folder's identity, in one step. The next start does the rest.

use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use clap::Args;
use prost::Message;
use raftlog_core::{DataDir, Inspection, LogIndex, SegmentReader};
use raftlog_runtime::env::Env;
use raftlog_runtime::format::{counted, listed};
use raftlog_state::entry::command::Command;
use raftlog_state::stored::Checkpoint;
use raftlog_store::checkpoints::Checkpoints;
use raftlog_store::identity;
use raftlog_store::shortfall::Shortfall;

use crate::consent::Consent;
use crate::inspect::{open_stopped, verify, verify_archive};
use crate::output::say;
use crate::restore::shortfall_warnings;

#[derive(Args)]
pub struct Options {
    /// The stopped survivor's folder
    #[arg(long, value_name = "DIR", env = "RAFTLOG_DATA_DIR")]
    data_dir: PathBuf,
    #[command(flatten)]
    consent: Consent,
}

pub fn run(Options { data_dir, consent }: Options) -> Result<()> {
    let folder = open_stopped(&data_dir)?;
    let dir = data_dir.display();
    let (own, marker) =
        identity::load(&folder)?.with_context(|| format!("{dir} has no file identity"))?;
    let bootstrap = own
        .bootstrap
        .with_context(|| format!("{dir} is in no cluster: just start a node on it"))?;
    let Inspection { segments, vote, ending, .. } = Inspection::of(&folder)?;
    vote.and(ending)?;

    let name = own.name;
    let cluster_id = bootstrap.cluster_id;
    let members = if own.members.is_empty() { bootstrap.initial_members } else { own.members };
    let mut others = Vec::from_iter(members.iter().map(|member| member.name.as_str()));
    others.retain(|other| *other != name);
    others.sort_unstable();
    let others = listed(&others);
    let others = if others.is_empty() { "other nodes" } else { &others };
    say!("This makes {name} of cluster {cluster_id} a new cluster of one, without {others}.");
    match last_append(&segments) {
        Some((index, at)) => say!("- Its last append is entry {index}, of {at}."),
        None => say!("- Its log holds no append."),
    }
    if let Some(last) = segments.last().map(|segment| segment.anchor(*segment.entries().end())) {
        say!(
            "- It ends in term {}, at entry {}. A survivor that ends in a later term, or later in that one, is better.",
            last.term,
            last.index
        );
    }
    for problem in segments.iter().filter_map(|segment| verify(segment).problem) {
        say!(
            "- DAMAGE: {problem}. No old member can repair it afterwards, and no node can join until retention has deleted it."
        );
    }
    let archive = verify_archive(&folder, &segments)?;
    for problem in &archive.problems {
        say!("- LOST, unless you copy it from another node's archive folder: {problem}.");
    }
    if archive.bucket_files > 0 {
        say!(
            "- It has {} only in the bucket. Start it with the same bucket.url, and keep the old cluster's objects until `raftlog status` says that they can be released.",
            counted(archive.bucket_files, "file")
        );
    }
    if !own.has_been_voter {
        say!("- It was still catching up, so it may lack a large part of the log.");
    }
    for warning in shortfall_warnings(&shortfall(&folder, &segments)?) {
        say!("- {warning}");
    }
    say!(
        "- Acknowledged records that only {others} had will be LOST, and their offsets given out again.\n\
         - Appends that it holds but that were never acknowledged will appear.\n\
         - The old members cannot join it with their folders. Make sure that they stay stopped:\n  \
         a majority of them would go on as the old cluster.\n\
         If a majority can still be started, do that instead: it loses nothing."
    );
    consent.confirm_offline()?;
    identity::mark_for_new_cluster(&Env::os(), &folder, &name, cluster_id, marker)?;
    say!("Start {name} as usual. Then add nodes with --join, on empty folders.");
    Ok(())
}

/// The offsets that the snapshot counts on and the log lacks, as far as the log can be read.
fn shortfall(folder: &DataDir, segments: &[SegmentReader]) -> Result<Shortfall> {
    let snapshot = Checkpoints::open(folder)?.snapshot()?.unwrap_or_default();
    let mut shortfall = Shortfall::after(Checkpoint::decode(snapshot)?);
    let entries = segments.iter().flat_map(|segment| {
        let (first, last) = segment.entries().into_inner();
        (first.0..=last.0).map(|index| segment.read(LogIndex(index)))
    });
    for entry in entries.map_while(Result::ok) {
        if !shortfall.is_open() {
            break;
        }
        shortfall.add(&entry)?;
    }
    Ok(shortfall)
}

/// The index of the last append that can be read, and when the leader took that append.
fn last_append(segments: &[SegmentReader]) -> Option<(u64, humantime::Rfc3339Timestamp)> {
    segments.iter().rev().find_map(|segment| {
        let (first, last) = segment.entries().into_inner();
        (first.0..=last.0).rev().find_map(|index| {
            let body = segment.read(LogIndex(index)).ok()?.body;
            let timestamp_ms = Command::parse(&body).ok()?.timestamp_ms()?.try_into().ok()?;
            let time = UNIX_EPOCH + Duration::from_millis(timestamp_ms);
            Some((index, humantime::format_rfc3339_millis(time)))
        })
    })
}
