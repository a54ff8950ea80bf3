//! Cuts the input at its line endings, or takes all of it as one value.

use std::io::BufRead;

use anyhow::{Context, Result};
use raftlog_proto::limits::VALUE_BYTES;

use crate::append::formats::{Format, MAX_ENCODED_BYTES, Piece, Pieces, TooLarge};

/// What a CR with no LF after it means. The first line's ending decides.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LoneCr {
    Undecided,
    EndsLine,
    IsText,
}

pub struct Lines<R> {
    input: R,
    format: Format,
    line: u64,
    lone_cr: LoneCr,
    /// A line is returned as soon as its CR is read, so an LF may be left to skip.
    is_after_cr: bool,
    /// The rest of a line that was too large has yet to be skipped.
    is_in_long_line: bool,
}

impl<R: BufRead> Lines<R> {
    pub fn new(input: R, format: Format) -> Self {
        let lone_cr = if format.is_text() { LoneCr::Undecided } else { LoneCr::IsText };
        Self { input, format, line: 0, lone_cr, is_after_cr: false, is_in_long_line: false }
    }

    /// Returns whether the line has an ending.
    fn read_line(&mut self, line: &mut Vec<u8>) -> Result<bool> {
        let limit = if self.format == Format::Records { MAX_ENCODED_BYTES } else { VALUE_BYTES };
        loop {
            let buffer = self.input.fill_buf().context("cannot read it")?;
            let Some(&first) = buffer.first() else { return Ok(false) };
            if std::mem::take(&mut self.is_after_cr) {
                if self.lone_cr == LoneCr::Undecided {
                    self.lone_cr = if first == b'\n' { LoneCr::IsText } else { LoneCr::EndsLine };
                }
                if first == b'\n' {
                    self.input.consume(1);
                    continue;
                }
            }
            let ending = match self.lone_cr {
                _ if self.format == Format::Whole => None,
                LoneCr::IsText => memchr::memchr(b'\n', buffer),
                _ => memchr::memchr2(b'\n', b'\r', buffer),
            };
            let length = ending.unwrap_or(buffer.len());
            if !self.is_in_long_line {
                line.extend_from_slice(&buffer[..length]);
            }
            let may_be_ending = self.format.is_text() && line.ends_with(b"\r");
            if line.len() - usize::from(may_be_ending) > limit {
                self.is_in_long_line = true;
                return Err(TooLarge { limit, is_array: line.starts_with(b"[") }.into());
            }
            self.is_after_cr = ending.is_some_and(|index| buffer[index] == b'\r');
            self.input.consume(length + usize::from(ending.is_some()));
            if ending.is_some() {
                if self.lone_cr == LoneCr::Undecided && !self.is_after_cr {
                    self.lone_cr = LoneCr::IsText;
                }
                if !std::mem::take(&mut self.is_in_long_line) {
                    return Ok(true);
                }
            }
        }
    }
}

impl<R: BufRead> Pieces for Lines<R> {
    fn next(&mut self) -> Result<Option<Piece>> {
        self.line += 1;
        let mut line = Vec::new();
        let has_ending = match self.read_line(&mut line) {
            Err(error) if error.is::<TooLarge>() => return Ok(Some(Piece::Bad(error))),
            has_ending => has_ending?,
        };
        if self.format == Format::Whole {
            return Ok((self.line == 1).then_some(Piece::Value(line)));
        }
        if line.is_empty() && !has_ending {
            return Ok(None);
        }
        if self.format.is_text() {
            while line.pop_if(|last| *last == b'\r').is_some() {}
            if line.iter().all(|byte| b" \t\r".contains(byte)) {
                return Ok(Some(Piece::Blank));
            }
        }
        Ok(Some(if has_ending { Piece::Value(line) } else { Piece::Unfinished(Ok(line)) }))
    }

    fn line(&self) -> u64 {
        self.line
    }
}
