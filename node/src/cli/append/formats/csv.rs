//! The rows of a table as a spreadsheet saves it. Each becomes a JSON object of strings.
//!
//! The separator and the header's place are found in the first rows. A row above the header is a
//! title if it has one cell filled. Any other row that does not fit the header is an error.

use std::cmp::Reverse;
use std::io::{self, BufRead, Chain, Cursor, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::{ByteRecord, Reader, ReaderBuilder};
use serde_json::{Map, Value};

use super::text::Text;
use super::{MAX_SPELLED_BYTES, NOT_UTF8, Piece, Pieces};
use crate::types::format::counted;

const SEPARATORS: [u8; 4] = *b",;\t|";
/// If no header has shown by then, the table has one column.
const SAMPLE_ROWS: usize = 20;
const SAMPLE_BYTES: usize = 256 << 10;

pub struct Rows<'a> {
    reader: Reader<RowSource<Chain<Cursor<Vec<u8>>, Text<'a>>>>,
    layout: Layout,
    header: Option<Vec<String>>,
    header_line: u64,
    line: u64,
}

impl<'a> Rows<'a> {
    pub fn new(mut text: Text<'a>, separator: Option<u8>) -> Result<Self> {
        let separators = if separator.is_some() { separator.as_slice() } else { &SEPARATORS };
        let mut sample = Vec::new();
        let layout = loop {
            let more = text.fill_buf().context("cannot read the input")?;
            let length = more.len().min(SAMPLE_BYTES - sample.len());
            sample.extend_from_slice(&more[..length]);
            text.consume(length);
            if let Some(layout) = Layout::of(&sample, length == 0, separators)? {
                break layout;
            }
        };
        let reader = reader(Cursor::new(sample).chain(text), layout.separator);
        Ok(Self { reader, layout, header: None, header_line: 0, line: 1 })
    }

    fn object(&self, header: &[String], row: &ByteRecord) -> Result<Vec<u8>> {
        let cells = cells_of(row)?;
        ensure!(
            cells.len() >= header.len() && row.iter().skip(header.len()).all(is_blank),
            "it has {}, and the header on line {} names {}. Check the quotes and the --delimiter, and \
             remove any notes around the table",
            counted(cells.len() as u64, "cell"),
            self.header_line,
            counted(header.len() as u64, "column"),
        );
        let mut object = Map::new();
        for (column, (name, cell)) in (1..).zip(header.iter().zip(cells)) {
            if name.is_empty() && is_blank(cell.as_bytes()) {
                continue;
            }
            // pandas and R save their index under no name.
            ensure!(
                !name.is_empty() || column == 1,
                "column {column} has no name in the header on line {}: give it one",
                self.header_line
            );
            object.insert(name.clone(), cell.into());
        }
        Ok(Value::Object(object).to_string().into_bytes())
    }
}

impl Pieces for Rows<'_> {
    fn next(&mut self) -> Result<Option<Piece>> {
        loop {
            let mut row = ByteRecord::new();
            let has_row = read_row(&mut self.reader, &mut row);
            let RowSource { ending, row_line, next_line, .. } = *self.reader.get_ref();
            self.line = row_line.unwrap_or(next_line);
            if !has_row? {
                return Ok(None);
            }
            if ending == Ending::InsideQuotes {
                let problem =
                    "a quote is never closed. If the file is still being written, give --growing";
                return Ok(Some(Piece::Unfinished(Err(anyhow!(problem)))));
            }
            if filled(&row) == 0 {
                return Ok(Some(Piece::Blank));
            }
            match &self.header {
                Some(header) if ending == Ending::NotYet => {
                    return Ok(Some(Piece::Value(self.object(header, &row)?)));
                }
                Some(header) => return Ok(Some(Piece::Unfinished(self.object(header, &row)))),
                None if self.layout.titles > 0 => {
                    self.layout.titles -= 1;
                    return Ok(Some(Piece::Title));
                }
                None => {
                    self.header = Some(names_in(&row)?);
                    self.header_line = self.line;
                }
            }
        }
    }

    fn line(&self) -> u64 {
        self.line
    }
}

fn names_in(header: &ByteRecord) -> Result<Vec<String>> {
    let mut names = Vec::from_iter(cells_of(header)?.into_iter().map(|it| it.trim().to_owned()));
    while names.pop_if(|name| name.is_empty()).is_some() {}
    let mut seen = std::collections::HashSet::new();
    if let Some(name) = names.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
        bail!("the header names two columns {name:?}: rename one");
    }
    Ok(names)
}

fn cells_of(row: &ByteRecord) -> Result<Vec<&str>> {
    let text = |cell| str::from_utf8(cell).ok().filter(|it| !it.contains('\0')).context(NOT_UTF8);
    row.iter().map(text).collect()
}

fn is_blank(cell: &[u8]) -> bool {
    cell.trim_ascii().is_empty()
}

fn filled(row: &ByteRecord) -> usize {
    row.iter().filter(|cell| !is_blank(cell)).count()
}

#[derive(Clone, Copy)]
struct Layout {
    separator: u8,
    /// The rows above the header, not counting empty ones.
    titles: usize,
}

/// How well a layout explains the sample. The fields are in order of weight.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Fit {
    first_row_fits: bool,
    titles: Reverse<usize>,
    all_rows_fit: bool,
    columns: usize,
}

impl Layout {
    /// `None` if it takes more of the input to tell.
    fn of(sample: &[u8], is_all: bool, separators: &[u8]) -> Result<Option<Self>> {
        let mut can_tell = is_all;
        let mut candidates = Vec::new();
        for &separator in separators {
            let rows = rows_in(sample, separator, is_all)?;
            can_tell |= rows.len() == SAMPLE_ROWS;
            candidates.extend(Fit::of(&rows).map(|fit| (fit, separator)));
        }
        candidates.sort_by_key(|(fit, _)| Reverse(*fit));
        match candidates[..] {
            [(best, one), (next, other), ..] if best == next && best.first_row_fits => bail!(
                "both {:?} and {:?} could part the cells: say which with --delimiter",
                char::from(one),
                char::from(other)
            ),
            [(best, separator), ..] if can_tell || best.first_row_fits => {
                Ok(Some(Self { separator, titles: best.titles.0 }))
            }
            _ => Ok(can_tell.then_some(Self { separator: separators[0], titles: 0 })),
        }
    }
}

impl Fit {
    /// `None` if these rows are no table of several columns.
    fn of(rows: &[ByteRecord]) -> Option<Self> {
        let mut titles = rows.iter().position(|row| filled(row) > 1)?;
        // pandas and R save one column beside an index that has no name.
        if let [.., above, first] = &rows[..=titles]
            && (above.len(), first.len()) == (2, 2)
            && is_blank(&above[0])
        {
            titles -= 1;
        }
        let (header, body) = rows[titles..].split_first()?;
        // A table of one column may have the separator in some of its cells, or as its decimal mark.
        let parted = body.iter().filter(|row| row.len() > 1).count();
        let is_number = |cell: &[u8]| cell.iter().all(|it| b"0123456789.- ".contains(it));
        if rows[0].len() == 1 && (2 * parted <= body.len() || header.iter().all(is_number)) {
            return None;
        }
        let fits = |row: &ByteRecord| row.len() == header.len();
        Some(Self {
            first_row_fits: body.first().is_some_and(fits),
            titles: Reverse(titles),
            all_rows_fit: body.iter().all(fits),
            columns: header.len(),
        })
    }
}

/// The first whole rows that are not empty.
fn rows_in(sample: &[u8], separator: u8, is_all: bool) -> Result<Vec<ByteRecord>> {
    let mut reader = reader(sample, separator);
    let mut rows = Vec::new();
    let mut row = ByteRecord::new();
    while rows.len() < SAMPLE_ROWS && read_row(&mut reader, &mut row)? {
        if filled(&row) > 0 && (is_all || reader.get_ref().ending == Ending::NotYet) {
            rows.push(row.clone());
        }
    }
    Ok(rows)
}

fn reader<R: BufRead>(input: R, separator: u8) -> Reader<RowSource<R>> {
    let source = RowSource {
        input,
        ending: Ending::NotYet,
        row_bytes: 0,
        row_line: None,
        next_line: 1,
        is_after_cr: false,
    };
    ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(source)
}

fn read_row<R: BufRead>(reader: &mut Reader<RowSource<R>>, row: &mut ByteRecord) -> Result<bool> {
    let source = reader.get_mut();
    source.row_bytes = 0;
    source.row_line = None;
    Ok(reader.read_byte_record(row)?)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    NotYet,
    /// The parser has been given a line feed of ours, which ends a last row that has none.
    Reached,
    /// That did not end the row.
    InsideQuotes,
}

/// Gives the parser one line at a time. The parser itself would take a row that is cut short for a
/// whole one, and a quote that is never closed for one long cell.
struct RowSource<R> {
    input: R,
    ending: Ending,
    row_bytes: usize,
    row_line: Option<u64>,
    next_line: u64,
    is_after_cr: bool,
}

impl<R: BufRead> Read for RowSource<R> {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        if self.ending != Ending::NotYet {
            self.ending = Ending::InsideQuotes;
            return Ok(0);
        }
        if self.row_bytes > MAX_SPELLED_BYTES {
            return Err(io::Error::other(
                "the row is too large for a record: is a quote left open?",
            ));
        }
        let buffer = self.input.fill_buf()?;
        if buffer.is_empty() {
            self.ending = Ending::Reached;
            return b"\n".as_slice().read(output);
        }
        let line =
            &buffer[..memchr::memchr2(b'\n', b'\r', buffer).map_or(buffer.len(), |at| at + 1)];
        let length = (&line[..]).read(output)?;
        if !matches!(line, b"\n" | b"\r") {
            self.row_line.get_or_insert(self.next_line);
        }
        let last = line[length - 1];
        let ends_crlf = self.is_after_cr && line == b"\n";
        self.next_line += u64::from(matches!(last, b'\n' | b'\r') && !ends_crlf);
        self.is_after_cr = last == b'\r';
        self.row_bytes += if self.row_line.is_some() { length } else { 0 };
        self.input.consume(length);
        Ok(length)
    }
}
