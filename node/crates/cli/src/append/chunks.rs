//! Gathers records in chunks, each of which becomes one batch.
//!
//! A file fills its chunks. A pipe may be silent for hours, so whatever has been gathered is delivered
//! before each read that could wait.

use std::cell::RefCell;
use std::io::{self, Read};

use prost::Message;
use raftlog_client::Record;
use raftlog_proto::limits;

const CHUNK_BYTES: usize = 256 << 10;
/// Leaves room for the rest of a request.
const FULL_BATCH_BYTES: usize = limits::BATCH_BYTES - 1024;
/// A record's tag and length in a request.
const FRAMING_BYTES: usize = 5;

pub struct Chunks<'a> {
    /// Returns whether more chunks are wanted.
    deliver: &'a mut dyn FnMut(Vec<Record>) -> bool,
    /// Chunks are as large as a batch may be, even if that means waiting for the input.
    fills_batches: bool,
    chunk: Vec<Record>,
    bytes: usize,
    pub are_wanted: bool,
}

impl<'a> Chunks<'a> {
    pub fn new(deliver: &'a mut dyn FnMut(Vec<Record>) -> bool, fills_batches: bool) -> Self {
        Self { deliver, fills_batches, chunk: Vec::new(), bytes: 0, are_wanted: true }
    }

    pub fn push(&mut self, record: Record) {
        let bytes = record.encoded_len() + FRAMING_BYTES;
        let most_bytes = if self.fills_batches { FULL_BATCH_BYTES } else { CHUNK_BYTES };
        if self.bytes + bytes > most_bytes || self.chunk.len() == limits::BATCH_RECORDS {
            self.flush();
        }
        self.bytes += bytes;
        self.chunk.push(record);
    }

    pub fn flush(&mut self) {
        let chunk = std::mem::take(&mut self.chunk);
        self.bytes = 0;
        self.are_wanted = self.are_wanted && (chunk.is_empty() || (self.deliver)(chunk));
    }

    /// Flushes before a wait or an error, unless the batch is to be all or nothing.
    pub fn flush_early(&mut self) {
        if !self.fills_batches {
            self.flush();
        }
    }
}

/// An input that flushes the chunk before each read, and ends once no more chunks are wanted.
pub struct Flushing<'a, 'b, R> {
    pub input: R,
    pub chunks: &'a RefCell<Chunks<'b>>,
}

impl<R: Read> Read for Flushing<'_, '_, R> {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        let mut chunks = self.chunks.borrow_mut();
        chunks.flush_early();
        if !chunks.are_wanted {
            return Ok(0);
        }
        loop {
            match self.input.read(output) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                read => return read,
            }
        }
    }
}
