//! Cuts a table into rows and cells, and never drops a quote that may be part of a cell's text.
//!
//! With commas, a cell in quotes may hold separators, line breaks and doubled quotes. With tabs or
//! bars, that is so only if a spreadsheet saved the file. A database's export has no quoting, and
//! its quotes are text. The first row that could come from only one of the two decides for the
//! whole file:
//!
//! | A cell | Shows |
//! | --- | --- |
//! | `12"`, or `"Heroes" is a song` | Quotes are text, since CSV would not write that |
//! | `"12"""` | Quotes enclose cells |
//! | `"Low"` | Nothing, so the row is refused |

use std::collections::VecDeque;
use std::io::{self, BufRead};

use clap::ValueEnum;

use crate::append::formats::MAX_ENCODED_BYTES;

const QUOTE: u8 = b'"';
const MAX_LINES_AHEAD: usize = 100;
const AMBIGUOUS: &str = "a cell begins with a quote, which may be part of its text or not: give \
                         --quotes text to keep the quotes, or --quotes csv if a spreadsheet saved the file";
const STRAY_TEXT: &str = "a cell goes on after its closing quote. Double each quote inside a quoted \
                          cell, or give --quotes text if the file's quotes are all part of its text";
const TOO_LARGE: &str = "the row is too large for a record: is a quote left open?";

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Quotes {
    /// They enclose cells, as in CSV
    Csv,
    /// They are part of the cells' text
    Text,
}

impl Quotes {
    /// Commas and semicolons come only from programs that quote.
    pub fn implied_by(separator: u8) -> Option<Self> {
        (!b"\t|".contains(&separator)).then_some(Self::Csv)
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum RowEnd {
    #[default]
    LineBreak,
    /// The input has ended before any line break.
    Input,
    InsideQuotes,
}

#[derive(Default)]
pub struct Row {
    pub cells: Vec<Vec<u8>>,
    pub first_line: u64,
    pub last_line: u64,
    pub ending: RowEnd,
    pub problem: Option<&'static str>,
}

struct Line {
    /// They include the line break, if there is one. A line that is too large is cut off at the limit.
    bytes: Vec<u8>,
    number: u64,
    /// The line before ended in CR LF, of which only the CR had been read.
    follows_lf: bool,
}

impl Line {
    fn text(&self) -> &[u8] {
        &self.bytes[..self.bytes.len() - usize::from(self.has_break())]
    }

    fn is_blank(&self) -> bool {
        self.bytes.trim_ascii().is_empty()
    }

    fn ending(&self) -> RowEnd {
        if self.has_break() { RowEnd::LineBreak } else { RowEnd::Input }
    }

    fn has_break(&self) -> bool {
        matches!(self.bytes.last(), Some(b'\n' | b'\r'))
    }
}

/// A row read as CSV, and what its quotes have shown.
#[derive(Default)]
struct QuoteParser {
    cells: Vec<Vec<u8>>,
    cell: Vec<u8>,
    state: State,
    has_quoted_cell: bool,
    has_doubled_quote: bool,
    /// A quote in a cell that does not begin with one.
    has_bare_quote: bool,
    has_stray_text: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Unquoted,
    InsideQuotes,
    AfterQuote,
    /// There has been a space since the closing quote.
    AfterCell,
}

impl QuoteParser {
    fn read(&mut self, text: &[u8], separator: u8) {
        for &byte in text {
            match (self.state, byte) {
                (State::InsideQuotes, QUOTE) => self.state = State::AfterQuote,
                (State::InsideQuotes, _) => self.cell.push(byte),
                (_, _) if byte == separator => {
                    self.cells.push(std::mem::take(&mut self.cell));
                    self.state = State::Unquoted;
                }
                (State::Unquoted, QUOTE) if self.cell.is_empty() => {
                    self.state = State::InsideQuotes;
                    self.has_quoted_cell = true;
                }
                (State::Unquoted, _) => {
                    self.has_bare_quote |= byte == QUOTE;
                    self.cell.push(byte);
                }
                (State::AfterQuote, QUOTE) => {
                    self.state = State::InsideQuotes;
                    self.has_doubled_quote = true;
                    self.cell.push(QUOTE);
                }
                (State::AfterQuote | State::AfterCell, _) => {
                    self.state = State::AfterCell;
                    self.has_stray_text |= byte != b' ';
                    self.cell.push(byte);
                }
            }
        }
    }
}

pub struct Rows<R> {
    input: R,
    separator: u8,
    /// `None` until a row has shown what quotes mean.
    quotes: Option<Quotes>,
    /// How many cells a row has, once the header is known.
    pub columns: Option<usize>,
    /// Lines that were read only to tell what the line before them means.
    lines_ahead: VecDeque<Line>,
    lines: u64,
    /// A line is returned as soon as its CR is read, so an LF may be left to skip.
    is_after_cr: bool,
    /// The rest of a line that was too large has yet to be skipped.
    is_in_long_line: bool,
}

impl<R: BufRead> Rows<R> {
    /// With no `quotes`, the rows decide.
    pub fn new(input: R, separator: u8, quotes: Option<Quotes>) -> Self {
        Self {
            input,
            separator,
            quotes,
            columns: None,
            lines_ahead: VecDeque::new(),
            lines: 0,
            is_after_cr: false,
            is_in_long_line: false,
        }
    }

    /// The line that is to be read next.
    pub fn line(&self) -> u64 {
        self.lines + 1
    }

    /// Reads no further than the row's end, unless only the next line can tell where that is.
    pub fn next(&mut self) -> io::Result<Option<Row>> {
        let line = loop {
            match self.read_line()? {
                Some(line) if line.text().is_empty() => {}
                Some(line) => break line,
                None => return Ok(None),
            }
        };
        let mut row = Row { first_line: line.number, last_line: line.number, ..Row::default() };
        if self.is_in_long_line {
            return Ok(Some(Row { problem: Some(TOO_LARGE), ..row }));
        }
        row.ending = line.ending();
        // That is how a table of one column spells an empty row.
        if line.text() == b"\"\"" && self.quotes != Some(Quotes::Text) && self.separator != b'\t' {
            return Ok(Some(row));
        }
        if self.quotes != Some(Quotes::Text) && line.bytes.contains(&QUOTE) {
            let mut parser = QuoteParser::default();
            parser.read(line.text(), self.separator);
            if self.quotes.is_none() {
                self.quotes = self.quotes_shown_by(&line, &parser)?;
            }
            match self.quotes {
                Some(Quotes::Csv) => return self.finish_quoted(line, parser, row).map(Some),
                Some(Quotes::Text) => {}
                None => row.problem = Some(AMBIGUOUS),
            }
        }
        row.cells = line.text().split(|&byte| byte == self.separator).map(Vec::from).collect();
        Ok(Some(row))
    }

    /// What a line with quotes shows them to be. `None` if they could be either.
    fn quotes_shown_by(&mut self, line: &Line, parsed: &QuoteParser) -> io::Result<Option<Quotes>> {
        if parsed.has_stray_text || parsed.has_bare_quote || !parsed.has_quoted_cell {
            return Ok(Some(Quotes::Text));
        }
        let is_quoted = if parsed.state != State::InsideQuotes {
            parsed.has_doubled_quote || !self.fits_as_text(line)
        } else if self.fits_as_text(line) {
            self.read_ahead()?;
            self.lines_ahead.back().is_some_and(|next| !next.is_blank() && !self.fits_as_text(next))
        } else {
            true
        };
        Ok(is_quoted.then_some(Quotes::Csv))
    }

    /// Whether the line is a whole row if its quotes are text. Empty cells may follow the last column.
    fn fits_as_text(&self, line: &Line) -> bool {
        let cells = Vec::from_iter(line.text().split(|&byte| byte == self.separator));
        let extra = self.columns.and_then(|columns| cells.get(columns..));
        extra.is_some_and(|extra| extra.iter().all(|cell| cell.trim_ascii().is_empty()))
    }

    /// Reads up to the next line that is not blank.
    fn read_ahead(&mut self) -> io::Result<()> {
        while self.lines_ahead.back().is_none_or(Line::is_blank)
            && self.lines_ahead.len() < MAX_LINES_AHEAD
            && let Some(line) = self.read_from_input()?
        {
            self.lines_ahead.push_back(line);
        }
        Ok(())
    }

    /// Reads on for as long as a quoted cell is open, and completes the row.
    fn finish_quoted(
        &mut self,
        mut line: Line,
        mut parser: QuoteParser,
        mut row: Row,
    ) -> io::Result<Row> {
        let mut bytes = line.bytes.len();
        while parser.state == State::InsideQuotes {
            parser.cell.extend(line.bytes.last().filter(|_| line.has_break()));
            let Some(next) = self.read_line()? else {
                row.ending = RowEnd::InsideQuotes;
                break;
            };
            line = next;
            parser.cell.extend(line.follows_lf.then_some(b'\n'));
            parser.read(line.text(), self.separator);
            row.last_line = line.number;
            row.ending = line.ending();
            bytes += line.bytes.len();
            if bytes > MAX_ENCODED_BYTES {
                return Ok(Row { problem: Some(TOO_LARGE), ending: RowEnd::LineBreak, ..row });
            }
        }
        parser.cells.push(parser.cell);
        Ok(Row { cells: parser.cells, problem: parser.has_stray_text.then_some(STRAY_TEXT), ..row })
    }

    fn read_line(&mut self) -> io::Result<Option<Line>> {
        self.lines_ahead.pop_front().map_or_else(|| self.read_from_input(), |line| Ok(Some(line)))
    }

    fn read_from_input(&mut self) -> io::Result<Option<Line>> {
        let mut bytes = Vec::new();
        let mut follows_lf = false;
        loop {
            let buffer = self.input.fill_buf()?;
            let Some(&first) = buffer.first() else { break };
            if std::mem::take(&mut self.is_after_cr) && first == b'\n' {
                follows_lf = true;
                self.input.consume(1);
                continue;
            }
            let ending = memchr::memchr2(b'\n', b'\r', buffer);
            let length = ending.map_or(buffer.len(), |index| index + 1);
            if !self.is_in_long_line {
                bytes.extend_from_slice(&buffer[..length]);
            }
            self.is_after_cr = buffer[length - 1] == b'\r';
            self.input.consume(length);
            if ending.is_some() && !std::mem::take(&mut self.is_in_long_line) {
                break;
            } else if bytes.len() > MAX_ENCODED_BYTES {
                self.is_in_long_line = true;
                break;
            }
        }
        self.lines += u64::from(!bytes.is_empty());
        Ok((!bytes.is_empty()).then_some(Line { bytes, number: self.lines, follows_lf }))
    }
}
