//! The elements of JSON arrays, and values in a row. Each value comes out on one line.

use std::io::{self, BufRead, Read};

use anyhow::{Context, Result, anyhow, bail};
use raftlog_runtime::json::compact;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::append::formats::{MAX_ENCODED_BYTES, NOT_UTF8, Piece, Pieces};

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Outside,
    AtArrayStart,
    AfterComma,
    AfterElement,
    /// After a mistake, all is skipped up to a line that begins with an object or an array.
    Skipping {
        is_at_line_start: bool,
    },
}

pub struct Values<R> {
    input: R,
    state: State,
    /// The line that the input has reached.
    next_line: u64,
    /// The line of the latest piece.
    line: u64,
}

impl<R: BufRead> Values<R> {
    pub fn new(input: R) -> Self {
        Self { input, state: State::Outside, next_line: 1, line: 1 }
    }

    fn value(&mut self) -> Result<Piece> {
        let mut source = ValueSource { input: &mut self.input, read: Vec::new(), has_ended: false };
        let parsed =
            Box::<RawValue>::deserialize(&mut serde_json::Deserializer::from_reader(&mut source));
        let ValueSource { read, has_ended, .. } = source;
        let value = match parsed {
            Ok(value) => value,
            Err(error) if error.is_eof() => return Ok(self.cut_short()),
            Err(error) if error.is_io() && read.len() <= MAX_ENCODED_BYTES => {
                bail!(io::Error::from(error))
            }
            Err(error) => return Ok(self.skip_bad_value(error, &read)),
        };
        self.next_line += value.get().matches('\n').count() as u64;
        let compacted = compact(value.get()).into_bytes();
        // Only a number needs a look past its end. That byte stays in the input.
        match (has_ended, self.state) {
            (true, State::Outside) => return Ok(Piece::Unfinished(Ok(compacted))),
            (true, _) => return Ok(self.cut_short()),
            (false, _) => {
                let is_last_byte_its_own = read.len() == value.get().len();
                self.input.consume(usize::from(is_last_byte_its_own));
            }
        }
        Ok(Piece::Value(compacted))
    }

    /// Names the mistake, and begins to skip. The last byte of `read` is still in the input.
    fn skip_bad_value(&mut self, error: serde_json::Error, read: &[u8]) -> Piece {
        let taken = &read[..read.len().saturating_sub(1)];
        let first_line = self.line;
        self.next_line += memchr::memchr_iter(b'\n', taken).count() as u64;
        self.state = State::Skipping { is_at_line_start: taken.ends_with(b"\n") };
        if error.is_io() {
            return Piece::Bad(io::Error::from(error).into());
        } else if read.contains(&0) || str::from_utf8(read).is_err() {
            return Piece::Bad(anyhow!(NOT_UTF8));
        }
        self.line += error.line().saturating_sub(1) as u64;
        let position = format!(" at line {} column {}", error.line(), error.column());
        let mut cause = error.to_string().replace(&position, "");
        if self.line > first_line {
            cause += &format!(", in a value that begins on line {first_line}");
        }
        Piece::Bad(anyhow!("it is not JSON: {cause}. JSON has no comments, NaN or trailing commas"))
    }

    fn cut_short(&mut self) -> Piece {
        self.state = State::Outside;
        Piece::Unfinished(Err(anyhow!(
            "the input ends inside a value or an array. If it is still being written, give --growing"
        )))
    }
}

impl<R: BufRead> Pieces for Values<R> {
    fn next(&mut self) -> Result<Option<Piece>> {
        loop {
            self.line = self.next_line;
            let Some(&byte) = self.input.fill_buf().context("cannot read it")?.first() else {
                let is_inside = !matches!(self.state, State::Outside | State::Skipping { .. });
                return Ok(is_inside.then(|| self.cut_short()));
            };
            match (self.state, byte) {
                (State::Skipping { is_at_line_start: true }, b'{' | b'[') => {
                    self.state = State::Outside;
                    continue;
                }
                (State::Skipping { .. }, _) => {
                    self.next_line += u64::from(byte == b'\n');
                    self.state = State::Skipping { is_at_line_start: byte == b'\n' };
                }
                (_, b'\n') => self.next_line += 1,
                (_, b' ' | b'\t' | b'\r') => {}
                (State::Outside, b'[') => self.state = State::AtArrayStart,
                (State::AtArrayStart | State::AfterElement, b']') => self.state = State::Outside,
                (State::AfterElement, b',') => self.state = State::AfterComma,
                (State::AfterElement, _) => {
                    self.state = State::Skipping { is_at_line_start: true };
                    return Ok(Some(Piece::Bad(anyhow!("it is not JSON: expected `,` or `]`"))));
                }
                (State::Outside, _) => return self.value().map(Some),
                (State::AtArrayStart | State::AfterComma, _) => {
                    self.state = State::AfterElement;
                    return self.value().map(Some);
                }
            }
            self.input.consume(1);
        }
    }

    fn line(&self) -> u64 {
        self.line
    }
}

/// Gives the parser one byte at a time, up to the limit, and leaves the last byte in the input.
struct ValueSource<'a, R> {
    input: &'a mut R,
    read: Vec<u8>,
    has_ended: bool,
}

impl<R: BufRead> Read for ValueSource<'_, R> {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        if self.read.len() > MAX_ENCODED_BYTES {
            return Err(io::Error::other(
                "the value is too large for a record. If it wraps a list, `jq -c '.NAME[]'` takes that out",
            ));
        }
        self.input.consume(usize::from(!self.read.is_empty() && !self.has_ended));
        let next = self.input.fill_buf()?.first().copied();
        self.has_ended = next.is_none();
        self.read.extend(next);
        next.as_slice().read(output)
    }
}
