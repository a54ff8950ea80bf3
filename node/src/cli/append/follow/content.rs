//! Compares a file's content with a load, or with another file. All of it blocks.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::Result;
use raftlog_client::Record;

use super::super::input::{Input, OnBadValue, read_all};
use super::super::partitions::Splitter;
use super::super::records::Recipe;
use super::loads::Stored;
use super::rotation::LogFile;
use crate::state::extend_checksum;

const BUFFER_BYTES: usize = 256 << 10;

/// How a file's records compare with those that a load has stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fit {
    Same,
    /// It begins with them.
    Longer,
    /// It has no more records than were stored, so a checksum cannot tell whether it is their beginning.
    Shorter,
    Other,
}

impl Fit {
    pub fn is_match(self) -> bool {
        matches!(self, Self::Same | Self::Longer)
    }
}

/// Reads a file with a position of its own.
struct Reader {
    file: Arc<File>,
    position: u64,
}

impl Reader {
    fn new(file: &LogFile) -> io::Result<Self> {
        Ok(Self { file: file.file.clone(), position: file.start()? })
    }
}

impl Read for Reader {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read_at(output, self.position)?;
        self.position += length as u64;
        Ok(length)
    }
}

/// `sent` records of it have been sent before, so what is wrong with those is not said again.
pub fn input_of(file: &LogFile, reader: impl Read + Send + 'static, sent: u64) -> Input {
    Input {
        reader: Box::new(reader),
        path: Some(file.listed.path.clone()),
        is_named: true,
        is_growing: Arc::default(),
        may_be_cut: false,
        on_bad_value: OnBadValue::Skip { quiet_records: sent },
    }
}

/// Visits the file's records for as long as `visit` returns true.
fn scan(file: &LogFile, recipe: &Recipe, visit: &mut dyn FnMut(Vec<Record>) -> bool) -> Result<()> {
    let input = input_of(file, Reader::new(file)?, u64::MAX);
    read_all([Ok(input)], recipe, visit, &drop).map(drop)
}

pub fn first_record(file: &LogFile, recipe: &Recipe) -> Result<Option<Record>> {
    let mut first = None;
    let scanned = scan(file, recipe, &mut |chunk| {
        first = chunk.into_iter().next();
        false
    });
    if first.is_some() { Ok(first) } else { scanned.map(|()| None) }
}

/// It fails only if the file cannot be read as far as the stored records go.
pub fn fit(file: &LogFile, recipe: &Recipe, stored: &[Stored]) -> Result<Fit> {
    let expected: u64 = stored.iter().map(|stored| stored.records).sum();
    let mut splitter = Splitter::new(stored.len());
    let mut found = vec![Stored::default(); stored.len()];
    let mut records = 0;
    let is_short = |found: &[Stored]| {
        found.iter().zip(stored).any(|(found, stored)| found.records < stored.records)
    };
    let scanned = scan(file, recipe, &mut |chunk| {
        records += chunk.len() as u64;
        for ((found, stored), share) in found.iter_mut().zip(stored).zip(splitter.split(chunk)) {
            for record in share.iter().take((stored.records - found.records) as usize) {
                found.records += 1;
                found.checksum = extend_checksum(found.checksum, &record.value);
            }
        }
        is_short(&found) || records == expected
    });
    if found == stored {
        return Ok(if records == expected && scanned.is_ok() { Fit::Same } else { Fit::Longer });
    }
    scanned?;
    Ok(if records <= expected { Fit::Shorter } else { Fit::Other })
}

/// Whether `original` begins with all that `copy` has, once that is unpacked.
pub fn is_copy(copy: &LogFile, original: &LogFile, recipe: &Recipe) -> io::Result<bool> {
    let text =
        |file| recipe.syntax.text(BufReader::with_capacity(BUFFER_BYTES, Reader::new(file)?));
    let (mut copy, mut original) = (text(copy)?, text(original)?);
    loop {
        let (copied, own) = (copy.fill_buf()?, original.fill_buf()?);
        let length = copied.len().min(own.len());
        if length == 0 || copied[..length] != own[..length] {
            return Ok(copied.is_empty());
        }
        copy.consume(length);
        original.consume(length);
    }
}
