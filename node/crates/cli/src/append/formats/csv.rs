//! The rows of a table as a spreadsheet saves it. Each row becomes a JSON object of strings.
//!
//! The separator and the header's place are found in the first rows. Those rows are cut with each
//! possible separator, and the separator with the best [`Score`] wins. In `id;price` above `1;2,5`,
//! the semicolon gives a header and a row of two cells each, and the comma gives no header, so the
//! comma is text.
//!
//! A row above the header is a title if it has one cell filled. Any other row that does not fit the
//! header is an error.

use std::cmp::Reverse;
use std::io::{BufRead, Chain, Cursor, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use raftlog_runtime::format::counted;
use serde_json::{Map, Value};

use crate::append::formats::rows::{Quotes, Row, RowEnd, Rows};
use crate::append::formats::text::Text;
use crate::append::formats::{NOT_UTF8, Piece, Pieces};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// If no header has shown by then, the table has one column.
const SAMPLE_ROWS: usize = 20;
const SAMPLE_BYTES: usize = 256 << 10;

type Cells = Vec<Vec<u8>>;

pub struct Table<'a> {
    rows: Rows<Chain<Cursor<Vec<u8>>, Text<'a>>>,
    layout: Layout,
    header: Option<Vec<String>>,
    header_line: u64,
    line: u64,
}

impl<'a> Table<'a> {
    pub fn new(mut text: Text<'a>, separator: Option<u8>, quotes: Option<Quotes>) -> Result<Self> {
        let separators = if separator.is_some() { separator.as_slice() } else { &SEPARATORS };
        let mut sample = Vec::new();
        let layout = loop {
            let more = text.fill_buf().context("cannot read the input")?;
            let length = more.len().min(SAMPLE_BYTES - sample.len());
            sample.extend_from_slice(&more[..length]);
            text.consume(length);
            let is_whole_input = length == 0;
            if let Some(layout) = Layout::of(&sample, is_whole_input, separators, quotes)? {
                break layout;
            }
        };
        // A table of one column shows no separator, and so may be of either kind.
        let is_known = separator.is_some() || layout.has_columns;
        let quotes = quotes.or(Quotes::implied_by(layout.separator).filter(|_| is_known));
        let rows = Rows::new(Cursor::new(sample).chain(text), layout.separator, quotes);
        Ok(Self { rows, layout, header: None, header_line: 0, line: 1 })
    }

    fn object(&self, header: &[String], row: &Row) -> Result<Vec<u8>> {
        let cells = cells_of(row)?;
        ensure!(
            cells.len() >= header.len() && filled(&row.cells[header.len()..]) == 0,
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

impl Pieces for Table<'_> {
    fn next(&mut self) -> Result<Option<Piece>> {
        loop {
            self.line = self.rows.line();
            let Some(row) = self.rows.next()? else { return Ok(None) };
            self.line = row.first_line;
            if row.ending == RowEnd::InsideQuotes {
                let problem =
                    "a quote is never closed. If the file is still being written, give --growing";
                return Ok(Some(Piece::Unfinished(Err(anyhow!(problem)))));
            }
            if filled(&row.cells) == 0 && row.problem.is_none() {
                return Ok(Some(Piece::Blank));
            }
            let Some(header) = &self.header else {
                if self.layout.titles > 0 {
                    self.layout.titles -= 1;
                    return Ok(Some(Piece::Title));
                }
                self.header = Some(names_in(&row)?);
                self.header_line = self.line;
                self.rows.columns = Some(row.cells.len());
                continue;
            };
            let mut object = self.object(header, &row);
            if row.last_line > row.first_line {
                object =
                    object.with_context(|| format!("in a row that ends on line {}", row.last_line));
            }
            return Ok(Some(match object {
                object if row.ending == RowEnd::Input => Piece::Unfinished(object),
                Ok(object) => Piece::Value(object),
                Err(error) => Piece::Bad(error),
            }));
        }
    }

    fn line(&self) -> u64 {
        self.line
    }
}

fn names_in(header: &Row) -> Result<Vec<String>> {
    let mut names =
        Vec::from_iter(cells_of(header)?.into_iter().map(|cell| cell.trim().to_owned()));
    while names.pop_if(|name| name.is_empty()).is_some() {}
    let mut seen = std::collections::HashSet::new();
    if let Some(name) = names.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
        bail!("the header names two columns {name:?}: rename one");
    }
    Ok(names)
}

fn cells_of(row: &Row) -> Result<Vec<&str>> {
    if let Some(problem) = row.problem {
        bail!(problem);
    }
    let text =
        |cell| str::from_utf8(cell).ok().filter(|text| !text.contains('\0')).context(NOT_UTF8);
    row.cells.iter().map(|cell| text(cell)).collect()
}

fn is_blank(cell: &[u8]) -> bool {
    cell.trim_ascii().is_empty()
}

/// How many cells are not blank.
fn filled(row: &[Vec<u8>]) -> usize {
    row.iter().filter(|cell| !is_blank(cell)).count()
}

#[derive(Clone, Copy)]
struct Layout {
    separator: u8,
    /// The rows above the header, not counting empty ones.
    titles: usize,
    has_columns: bool,
}

/// How well a layout explains the sample. The fields are in order of weight.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Score {
    first_row_fits: bool,
    titles: Reverse<usize>,
    all_rows_fit: bool,
    columns: usize,
}

impl Layout {
    /// `None` if it takes more of the input to tell.
    fn of(
        sample: &[u8],
        is_whole_input: bool,
        separators: &[u8],
        quotes: Option<Quotes>,
    ) -> Result<Option<Self>> {
        let mut can_tell = is_whole_input;
        let mut candidates = Vec::new();
        for &separator in separators {
            let quotes = quotes.or(Quotes::implied_by(separator));
            let rows = rows_in(Rows::new(sample, separator, quotes), is_whole_input)?;
            can_tell |= rows.len() == SAMPLE_ROWS;
            candidates.extend(Score::of(&rows).map(|score| (score, separator)));
        }
        candidates.sort_by_key(|(score, _)| Reverse(*score));
        match candidates[..] {
            [(best, one), (next, other), ..] if best == next && best.first_row_fits => bail!(
                "both {:?} and {:?} could part the cells: say which with --delimiter",
                char::from(one),
                char::from(other)
            ),
            [(best, separator), ..] if can_tell || best.first_row_fits => {
                Ok(Some(Self { separator, titles: best.titles.0, has_columns: true }))
            }
            _ => Ok(can_tell.then_some(Self {
                separator: separators[0],
                titles: 0,
                has_columns: false,
            })),
        }
    }
}

impl Score {
    /// `None` if these rows are no table of several columns.
    fn of(rows: &[Cells]) -> Option<Self> {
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
        let rows_with_cells = body.iter().filter(|row| row.len() > 1).count();
        let is_number = |cell: &Vec<u8>| cell.iter().all(|byte| b"0123456789.- ".contains(byte));
        if rows[0].len() == 1 && (2 * rows_with_cells <= body.len() || header.iter().all(is_number))
        {
            return None;
        }
        let fits = |row: &Cells| row.len() == header.len();
        Some(Self {
            first_row_fits: body.first().is_some_and(fits),
            titles: Reverse(titles),
            all_rows_fit: body.iter().all(fits),
            columns: header.len(),
        })
    }
}

/// The first whole rows that are not empty.
fn rows_in(mut sample: Rows<&[u8]>, is_whole_input: bool) -> Result<Vec<Cells>> {
    let mut rows = Vec::new();
    while rows.len() < SAMPLE_ROWS
        && let Some(Row { cells, ending, .. }) = sample.next()?
    {
        if filled(&cells) > 0 && (is_whole_input || ending == RowEnd::LineBreak) {
            rows.push(cells);
        }
    }
    Ok(rows)
}
