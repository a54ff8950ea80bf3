//! `append --follow`: ships a log as it is written, through rotation and restarts.
//!
//! No position is kept on this machine. Each file of the log is a load of its own, and the cluster
//! keeps each load's count and checksum. So the file to go on with is the newest one that begins with
//! the records of its load, whatever it is called by now and however it is packed.
//!
//! The first file's producer is `NAME`, as without `--follow`. A later file's is `NAME/HASH/N`, where
//! `HASH` is of its first record, and `N` counts the earlier files that began with the same.

mod rotation;
mod tail;

use std::io::{Read, Seek};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Result;
use futures_util::future::try_join_all;
use raftlog_client::Record;
pub use rotation::is_rotated_from;
use rotation::{LogFile, files_of};
use tail::{POLL_INTERVAL, Tail};
use tokio_util::sync::CancellationToken;
use twox_hash::XxHash3_64;

use super::input::{Input, read_all};
use super::load::Target;
use super::loader::InputTooShort;
use super::partitions::Splitter;
use super::records::Recipe;
use crate::cli::output::say;
use crate::env::Env;
use crate::state::extend_checksum;

/// How many records of a load one partition has, and their checksum.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Stored {
    records: u64,
    checksum: u32,
}

pub struct Follower<'a> {
    pub target: &'a Target,
    pub log: &'a Path,
    pub name: String,
    pub stopping: CancellationToken,
}

impl Follower<'_> {
    /// Runs until it is stopped.
    pub async fn run(self) -> Result<()> {
        let mut finished = None;
        let mut is_first_look = true;
        let mut has_begun = self.has_begun().await?;
        while !self.stopping.is_cancelled() {
            let files = self.files().await?;
            let (files, mut resumed) =
                self.left_to_ship(files, finished.as_ref(), is_first_look).await?;
            if std::mem::take(&mut is_first_look) && resumed.is_none() {
                if has_begun {
                    say!(
                        "warning: no file beside {} has the records that were shipped last. If more \
                         lines came after those, they are missing",
                        self.log.display()
                    );
                }
                if files.is_empty() {
                    say!("waiting for {}, which does not exist yet", self.log.display());
                }
            }
            if files.is_empty() {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            for file in files {
                let tail = Tail::new(file.file.clone(), self.log, self.stopping.clone());
                let is_growing = tail.is_growing.clone();
                let input = Input { is_growing: is_growing.clone(), ..input_of(&file, tail) };
                let mut reading = self.target.read([Ok(input)])?;
                let name = match (resumed.take(), reading.first().await) {
                    (_, None) => None,
                    (Some(name), _) => Some(name),
                    (None, Some(_)) if !has_begun => Some(self.name.clone()),
                    (None, Some(first)) => Some(self.names_for(first).await?.1),
                };
                has_begun |= name.is_some();
                match self.target.load(reading, name).await {
                    // It was stopped, or the file emptied, while it skipped.
                    Err(error) if error.is::<InputTooShort>() => {}
                    loaded => drop(loaded?),
                }
                // It stays open, so that no other file can get its identity.
                finished = (!is_growing.load(Ordering::Relaxed)).then_some(file);
            }
        }
        Ok(())
    }

    /// Whether anything has been shipped under this name.
    pub async fn has_begun(&self) -> Result<bool> {
        Ok(self.stored(&self.name).await?.is_some())
    }

    /// Whether one of this log's files has been shipped under this name.
    pub async fn can_resume(&self) -> Result<bool> {
        Ok(self.has_begun().await?
            && self.left_to_ship(self.files().await?, None, true).await?.1.is_some())
    }

    async fn files(&self) -> Result<Vec<LogFile>> {
        let log = self.log.to_owned();
        Env::os().blocking(move || files_of(&log)).await
    }

    /// Oldest first, with the name of the first file's load if that has begun. `files` are newest first.
    async fn left_to_ship(
        &self,
        files: Vec<LogFile>,
        finished: Option<&LogFile>,
        may_resume_live_file: bool,
    ) -> Result<(Vec<LogFile>, Option<String>)> {
        let mut left = Vec::new();
        for file in files {
            if finished.is_some_and(|it| it.identity == file.identity) {
                return Ok((left, None));
            }
            let may_have_begun = may_resume_live_file || !file.is_live;
            let name = if may_have_begun { self.load_of(&file).await? } else { None };
            if name.is_some() || file.is_live || file.is_numbered {
                left.insert(0, file);
            }
            if name.is_some() {
                return Ok((left, name));
            }
        }
        left.retain(|file| file.is_live);
        Ok((left, None))
    }

    /// The producer that has stored the beginning of this file.
    async fn load_of(&self, file: &LogFile) -> Result<Option<String>> {
        let (recipe, probed) = (self.target.recipe.clone(), file.clone());
        let first = Env::os().blocking(move || first_record(&probed, &recipe)).await?;
        let Some(first) = first else { return Ok(None) };
        let (last_used, _) = self.names_for(&first).await?;
        for name in last_used.into_iter().chain([self.name.clone()]) {
            let Some(stored) = self.stored(&name).await? else { continue };
            let (recipe, probed) = (self.target.recipe.clone(), file.clone());
            if Env::os().blocking(move || begins_with(&probed, &recipe, &stored)).await? {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    /// Of the producers for files that begin with this record, the last that was used and the next.
    async fn names_for(&self, first: &Record) -> Result<(Option<String>, String)> {
        let hash = XxHash3_64::oneshot(&first.value);
        let mut last_used = None;
        let mut number = 0_u64;
        loop {
            let name = format!("{}/{hash:016x}/{number}", self.name);
            if self.stored(&name).await?.is_none() {
                return Ok((last_used, name));
            }
            last_used = Some(name);
            number += 1;
        }
    }

    /// For each partition. `None` if the producer has stored nothing.
    async fn stored(&self, name: &str) -> Result<Option<Vec<Stored>>> {
        let Target { client, partitions, .. } = self.target;
        let known =
            try_join_all(partitions.iter().map(|it| client.describe_producer(it, name))).await?;
        let stored =
            known.iter().map(|it| Stored { records: it.next_sequence, checksum: it.values_crc32c });
        Ok(known.iter().any(|it| it.next_sequence > 0).then(|| stored.collect()))
    }
}

fn input_of(file: &LogFile, reader: impl Read + Send + 'static) -> Input {
    Input {
        reader: Box::new(reader),
        path: Some(file.path.clone()),
        is_named: true,
        is_growing: Arc::default(),
        may_be_cut: false,
    }
}

/// Reads from the file's start, as far as it holds records. Blocks.
fn probe(
    file: &LogFile,
    recipe: &Recipe,
    visit: &mut dyn FnMut(Vec<Record>) -> bool,
) -> Result<()> {
    let mut reader = file.file.clone();
    reader.rewind()?;
    match read_all([Ok(input_of(file, reader))], recipe, visit, &drop) {
        Err(error)
            if error
                .downcast_ref::<std::io::Error>()
                .is_some_and(|it| it.raw_os_error().is_some()) =>
        {
            Err(error)
        }
        // It may be no log at all. If it is one, its load comes to the same error and reports it.
        _ => Ok(()),
    }
}

fn first_record(file: &LogFile, recipe: &Recipe) -> Result<Option<Record>> {
    let mut first = None;
    probe(file, recipe, &mut |chunk| {
        first = chunk.into_iter().next();
        false
    })?;
    Ok(first)
}

fn begins_with(file: &LogFile, recipe: &Recipe, stored: &[Stored]) -> Result<bool> {
    let mut splitter = Splitter::new(stored.len());
    let mut found = vec![Stored::default(); stored.len()];
    probe(file, recipe, &mut |chunk| {
        for ((found, stored), share) in found.iter_mut().zip(stored).zip(splitter.split(chunk)) {
            for record in share.iter().take((stored.records - found.records) as usize) {
                found.records += 1;
                found.checksum = extend_checksum(found.checksum, &record.value);
            }
        }
        found.iter().zip(stored).any(|(found, stored)| found.records < stored.records)
    })?;
    Ok(found == stored)
}
