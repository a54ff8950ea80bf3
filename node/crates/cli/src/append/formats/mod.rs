//! Cuts `append`'s input into values, holding no more of the input than one value.
//!
//! The same data reaches users in many shapes: packed with gzip, saved as UTF-16, with CR LF, with
//! semicolons for commas. The rule is that the shape does not show in the records. So reading has
//! two layers. `text` undoes how the file was saved, and gives plain bytes. A cutter for the
//! [`Format`] then turns those bytes into [`Piece`]s. This table, packed or not, gives five pieces:
//!
//! ```text
//! Sales          Title
//! id;price       (the header, which is no piece)
//! 1;2,5          Value       {"id":"1","price":"2,5"}
//! ;              Blank
//! oops           Bad         it has 1 cell, and the header names 2 columns
//! 2;3            Unfinished  if the input ends here with no newline
//! ```
//!
//! A cutter only says what it has found. Whether a bad value stops the load, and whether an unfinished
//! value is sent or left for the next run, is for the caller to decide. Every cutter keeps three rules:
//!
//! - It returns a piece as soon as the piece is whole, since a pipe may then be silent for hours.
//! - It guesses only where the input leaves one answer. If two separators fit equally well, it fails and
//!   names the flag that decides, since a wrong guess would store wrong records for good.
//! - It can go on after a bad piece, so that one bad line does not stop a followed log.

mod csv;
mod json;
mod lines;
mod rows;
#[cfg(test)]
mod tests;
mod text;

use std::io::{self, BufRead};

use anyhow::{Context, Result};
use clap::ValueEnum;
use encoding_rs::Encoding;
pub use rows::Quotes;
use text::Text;

/// The most text that one value may take. JSON may take six bytes for one of a record's.
const MAX_ENCODED_BYTES: usize = 32 << 20;

pub const NOT_UTF8: &str = "it is not UTF-8 text: save the file as UTF-8, or as UTF-16 with its \
                            byte-order mark, or name its --encoding, such as windows-1252";

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// Each line that is not blank, without its ending
    #[default]
    Lines,
    /// The same, but each must be JSON
    Jsonl,
    /// Each element of a JSON array, or each of several values in a row
    Json,
    /// Each row under a header, as a JSON object of strings
    Csv,
    /// The bytes between two line feeds, with nothing skipped or changed
    Exact,
    /// The whole input
    Whole,
    /// A line as `read --format records` prints it
    Records,
}

impl Format {
    /// Whether the way in which a file was saved must not show in its records.
    pub fn is_text(self) -> bool {
        !matches!(self, Self::Exact | Self::Whole)
    }
}

/// How the input is to be read.
#[derive(Clone, Copy, Default)]
pub struct Syntax {
    pub format: Format,
    /// For text that has no byte-order mark.
    pub encoding: Option<&'static Encoding>,
    pub delimiter: Option<u8>,
    pub quotes: Option<Quotes>,
    /// The input is a file of a followed log. Such a file is read many times while it grows, and must give
    /// the same records each time.
    pub is_followed: bool,
}

/// A line that no record could hold.
#[derive(Debug, thiserror::Error)]
#[error(
    "too large for a record: the limit is {} MiB ({limit} bytes){}",
    limit >> 20,
    if *is_array { ". For a JSON array, give --format json" } else { "" }
)]
pub struct TooLarge {
    limit: usize,
    is_array: bool,
}

pub enum Piece {
    Value(Vec<u8>),
    /// Text that makes no value. The next piece begins after that text.
    Bad(anyhow::Error),
    /// A blank line, or an empty row.
    Blank,
    /// A row above the header.
    Title,
    /// The input has ended inside a value. This is what the value comes to if nothing more is written.
    Unfinished(Result<Vec<u8>>),
}

pub trait Pieces {
    /// Reads no further than the piece's end, since the input may be a pipe that is silent for hours.
    fn next(&mut self) -> Result<Option<Piece>>;

    /// The line on which the last piece began, or the last error was.
    fn line(&self) -> u64;
}

impl Syntax {
    /// The bytes that are to be cut. May wait for the first of them.
    pub fn text<'a>(self, input: impl BufRead + 'a) -> io::Result<Text<'a>> {
        match (self.format.is_text(), self.is_followed) {
            (true, is_followed) => text::of(input, self.encoding, is_followed),
            (false, true) => text::of_exact_log(input),
            (false, false) => Ok(Box::new(input)),
        }
    }

    /// May wait for the first bytes of the input.
    pub fn cut<'a>(self, input: impl BufRead + 'a) -> Result<Box<dyn Pieces + 'a>> {
        let text = self.text(input).context("cannot read the input")?;
        Ok(match self.format {
            Format::Json => Box::new(json::Values::new(text)),
            Format::Csv => Box::new(csv::Table::new(text, self.delimiter, self.quotes)?),
            format => Box::new(lines::Lines::new(text, format)),
        })
    }
}
