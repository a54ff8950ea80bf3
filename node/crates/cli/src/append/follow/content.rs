//! Compares a file's content with a load, or with another file. All of it blocks.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Result, ensure};
use raftlog_client::Record;
use raftlog_state::extend_checksum;

use crate::append::follow::loads::Stored;
use crate::append::follow::names::is_unreadable;
use crate::append::follow::rotation::LogFile;
use crate::append::input::{Input, LeftOut, OnBadValue, read_all};
use crate::append::partitions::Splitter;
use crate::append::records::RecordSpec;

const BUFFER_BYTES: usize = 256 << 10;

/// How a file's records compare with those that a load has stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fit {
    Same,
    /// The file begins with the stored records, and has more.
    Longer,
    /// The file has no more records than were stored, so a checksum cannot tell whether the file is
    /// their beginning.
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

/// The file's first `sent` records have been sent before, so their warnings are not repeated.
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
fn scan(
    file: &LogFile,
    spec: &RecordSpec,
    visit: &mut dyn FnMut(Vec<Record>) -> bool,
) -> Result<LeftOut> {
    let already_sent = 0;
    let ignore_notices = &drop;
    read_all([Ok(input_of(file, Reader::new(file)?, already_sent))], spec, visit, ignore_notices)
}

/// `None` if the file has nothing to send. Fails if it has content, and none of that makes a record.
pub fn first_record(file: &LogFile, spec: &RecordSpec) -> Result<Option<Record>> {
    let path = &file.listed.path;
    ensure!(!is_unreadable(path), "{} is packed, and not with gzip or zstd", path.display());
    let mut first = None;
    let scanned = scan(file, spec, &mut |chunk| {
        first = chunk.into_iter().next();
        false
    });
    if first.is_none() {
        ensure!(scanned?.bad_values == 0, "{} has only lines that make no record", path.display());
    }
    Ok(first)
}

/// Shares the file's records out as a load does, and compares each partition's count and checksum with
/// `stored`. Fails only if the file cannot be read as far as the stored records go.
pub fn fit(file: &LogFile, spec: &RecordSpec, stored: &[Stored]) -> Result<Fit> {
    let expected: u64 = stored.iter().map(|stored| stored.records).sum();
    let mut splitter = Splitter::new(stored.len());
    let mut found = vec![Stored::default(); stored.len()];
    let mut records = 0;
    let is_short = |found: &[Stored]| {
        found.iter().zip(stored).any(|(found, stored)| found.records < stored.records)
    };
    let scanned = scan(file, spec, &mut |chunk| {
        records += chunk.len() as u64;
        for ((found, stored), share) in found.iter_mut().zip(stored).zip(splitter.split(chunk)) {
            for record in share.iter().take((stored.records - found.records) as usize) {
                found.records += 1;
                found.checksum = extend_checksum(found.checksum, &record.value);
            }
        }
        // One record more than was stored is enough to tell `Longer` from `Same`.
        is_short(&found) || records == expected
    });
    if found == stored {
        return Ok(if records == expected && scanned.is_ok() { Fit::Same } else { Fit::Longer });
    }
    scanned?;
    Ok(if records <= expected { Fit::Shorter } else { Fit::Other })
}

/// Whether `original` begins with all that `copy` has, once that is unpacked. A copy that is still
/// being packed ends in the middle of its data.
pub fn is_copy(copy: &LogFile, original: &LogFile, spec: &RecordSpec) -> io::Result<bool> {
    let text = |file| spec.syntax.text(BufReader::with_capacity(BUFFER_BYTES, Reader::new(file)?));
    let mut copy = text(copy)?;
    let mut original = text(original)?;
    loop {
        let copied = match copy.fill_buf() {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(true),
            copied => copied?,
        };
        let own = original.fill_buf()?;
        let length = copied.len().min(own.len());
        if length == 0 || copied[..length] != own[..length] {
            return Ok(copied.is_empty());
        }
        copy.consume(length);
        original.consume(length);
    }
}
