//! The elements of JSON arrays, and values in a row. Each comes out on one line.

use std::io::{self, BufRead, Read};

use anyhow::{Context, Result, anyhow, bail};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{MAX_SPELLED_BYTES, NOT_UTF8, Piece, Pieces};
use crate::types::json::compact;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Outside,
    AtArraysStart,
    AfterComma,
    AfterElement,
}

pub struct Values<R> {
    input: R,
    place: Place,
    /// Where the input is.
    next_line: u64,
    line: u64,
}

impl<R: BufRead> Values<R> {
    pub fn new(input: R) -> Self {
        Self { input, place: Place::Outside, next_line: 1, line: 1 }
    }

    fn value(&mut self) -> Result<Piece> {
        let mut source = ValueSource { input: &mut self.input, read: Vec::new(), has_ended: false };
        let parsed =
            Box::<RawValue>::deserialize(&mut serde_json::Deserializer::from_reader(&mut source));
        let ValueSource { read, has_ended, .. } = source;
        let value = match parsed {
            Ok(value) => value,
            Err(error) if error.is_eof() => return Ok(self.cut_short()),
            Err(error) if error.is_io() => bail!(io::Error::from(error)),
            Err(_) if read.contains(&0) || !read.is_ascii() && str::from_utf8(&read).is_err() => {
                bail!(NOT_UTF8)
            }
            Err(error) => {
                self.line += error.line().saturating_sub(1) as u64;
                let place = format!(" at line {} column {}", error.line(), error.column());
                let cause = error.to_string().replace(&place, "");
                bail!("it is not JSON: {cause}. JSON has no comments, NaN or trailing commas")
            }
        };
        self.next_line += value.get().matches('\n').count() as u64;
        let compacted = compact(value.get()).into_bytes();
        // Only a number needs a look past its end. That byte stays in the input.
        match (has_ended, self.place) {
            (true, Place::Outside) => return Ok(Piece::Unfinished(Ok(compacted))),
            (true, _) => return Ok(self.cut_short()),
            (false, _) => self.input.consume(usize::from(read.len() == value.get().len())),
        }
        Ok(Piece::Value(compacted))
    }

    fn cut_short(&mut self) -> Piece {
        self.place = Place::Outside;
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
                return Ok((self.place != Place::Outside).then(|| self.cut_short()));
            };
            match (self.place, byte) {
                (_, b'\n') => self.next_line += 1,
                (_, b' ' | b'\t' | b'\r') => {}
                (Place::Outside, b'[') => self.place = Place::AtArraysStart,
                (Place::AtArraysStart | Place::AfterElement, b']') => self.place = Place::Outside,
                (Place::AfterElement, b',') => self.place = Place::AfterComma,
                (Place::AfterElement, _) => bail!("it is not JSON: expected `,` or `]`"),
                (Place::Outside, _) => return self.value().map(Some),
                (Place::AtArraysStart | Place::AfterComma, _) => {
                    self.place = Place::AfterElement;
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

/// Gives the parser one byte at a time, up to the limit, and leaves the last of them in the input.
struct ValueSource<'a, R> {
    input: &'a mut R,
    read: Vec<u8>,
    has_ended: bool,
}

impl<R: BufRead> Read for ValueSource<'_, R> {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        if self.read.len() > MAX_SPELLED_BYTES {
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
