//! Cuts `append`'s input into lines, holding no more of it than one line.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Result, bail};
use clap::ValueEnum;
use encoding_rs::{Encoding, UTF_8};
use encoding_rs_rw::DecodingReader;
use raftlog_proto::limits::VALUE_BYTES;

const BUFFER_BYTES: usize = 256 << 10;
/// JSON may take six bytes for one of a record's.
const RECORDS_LINE_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// Each line that is not blank, without its ending
    Lines,
    /// The same, but each must be JSON
    Jsonl,
    /// The bytes between two line feeds, with nothing skipped or changed
    Exact,
    /// The whole input
    Whole,
    /// A line as `read --format records` prints it
    Records,
}

impl Format {
    /// Whether the way in which a file was saved must not show in its records.
    fn is_text(self) -> bool {
        !matches!(self, Self::Exact | Self::Whole)
    }
}

pub struct Values {
    input: BufReader<Box<dyn Read + Send>>,
    format: Format,
    /// How many have been read, blank ones included.
    pub lines: u64,
    pub blank_lines: u64,
    /// The input has ended in the middle of a line.
    pub is_cut_short: bool,
    /// A line is handed over as soon as its CR is read, so an LF may be left to skip.
    after_cr: bool,
}

impl Values {
    /// May wait for the first bytes of the input.
    pub fn new(input: impl Read + Send + 'static, format: Format) -> io::Result<Self> {
        let input = if format.is_text() { without_mark(input)? } else { Box::new(input) };
        let input = BufReader::with_capacity(BUFFER_BYTES, input);
        Ok(Self { input, format, lines: 0, blank_lines: 0, is_cut_short: false, after_cr: false })
    }

    pub fn next(&mut self) -> Result<Option<Vec<u8>>> {
        while let Some(line) = self.next_line()? {
            if !self.format.is_text() || line.iter().any(|byte| !b" \t".contains(byte)) {
                return Ok(Some(line));
            }
            self.blank_lines += 1;
        }
        Ok(None)
    }

    /// Whether [`Values::next`] can return without waiting for the input.
    pub fn is_ready(&self) -> bool {
        let buffer = self.input.buffer();
        if !self.format.is_text() {
            return self.format == Format::Exact && buffer.contains(&b'\n');
        }
        let start = buffer.iter().position(|byte| !b" \t\r\n".contains(byte));
        start.is_some_and(|start| memchr::memchr2(b'\n', b'\r', &buffer[start..]).is_some())
    }

    fn next_line(&mut self) -> Result<Option<Vec<u8>>> {
        let (mut line, number) = (Vec::new(), self.lines + 1);
        loop {
            let buffer = match self.input.fill_buf() {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => bail!("cannot read line {number}: {error}"),
                Ok([]) if line.is_empty() && (self.format != Format::Whole || number > 1) => {
                    return Ok(None);
                }
                Ok([]) => {
                    self.is_cut_short = self.format != Format::Whole;
                    break;
                }
                Ok(buffer) => buffer,
            };
            if std::mem::take(&mut self.after_cr) && buffer[0] == b'\n' {
                self.input.consume(1);
                continue;
            }
            let ending = match self.format {
                Format::Lines | Format::Jsonl | Format::Records => {
                    memchr::memchr2(b'\n', b'\r', buffer)
                }
                Format::Exact => memchr::memchr(b'\n', buffer),
                Format::Whole => None,
            };
            let length = ending.unwrap_or(buffer.len());
            let limit =
                if self.format == Format::Records { RECORDS_LINE_BYTES } else { VALUE_BYTES };
            if line.len() + length > limit {
                let what = if self.format == Format::Whole {
                    "the input".into()
                } else {
                    format!("line {number}")
                };
                bail!(
                    "{what} is too large for a record: the limit is {} MiB ({limit} bytes)",
                    limit >> 20
                );
            }
            line.extend_from_slice(&buffer[..length]);
            self.after_cr = ending.is_some_and(|at| buffer[at] == b'\r');
            self.input.consume(length + usize::from(ending.is_some()));
            if ending.is_some() {
                break;
            }
        }
        self.lines = number;
        Ok(Some(line))
    }
}

/// Drops a byte-order mark, and turns UTF-16 into UTF-8. It reads only as far as a mark could
/// still match, so that a short first line from a pipe is not held up.
fn without_mark(mut input: impl Read + Send + 'static) -> io::Result<Box<dyn Read + Send>> {
    let mut start = Vec::new();
    while matches!(start[..], [] | [0xef] | [0xef, 0xbb] | [0xff] | [0xfe]) {
        if input.by_ref().take(1).read_to_end(&mut start)? == 0 {
            break;
        }
    }
    Ok(match Encoding::for_bom(&start) {
        None => Box::new(io::Cursor::new(start).chain(input)),
        Some((encoding, _)) if encoding == UTF_8 => Box::new(input),
        Some((encoding, _)) => {
            let decoder = encoding.new_decoder_without_bom_handling();
            Box::new(DecodingReader::new(BufReader::new(input), decoder))
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Hands over one byte at a time, as the slowest pipe would.
    struct Trickle(std::vec::IntoIter<u8>);

    impl Read for Trickle {
        fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
            Ok(self.0.next().map(|byte| output[0] = byte).map_or(0, |()| 1))
        }
    }

    fn drain(mut values: Values) -> Result<(Vec<Vec<u8>>, u64), String> {
        let all = std::iter::from_fn(|| values.next().transpose()).collect::<Result<_>>();
        Ok((all.map_err(|error| error.to_string())?, values.blank_lines))
    }

    fn cut(input: &[u8], format: Format) -> Result<(Vec<Vec<u8>>, u64), String> {
        let whole = drain(Values::new(io::Cursor::new(input.to_vec()), format).unwrap());
        assert_eq!(
            drain(Values::new(Trickle(Vec::from(input).into_iter()), format).unwrap()),
            whole
        );
        whole
    }

    fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(bytes).collect()
    }

    #[test]
    fn lines_are_the_same_however_the_file_was_saved() {
        let expected = Ok((vec!["a é".into(), " 😀 ".into()], 0));
        for saved in ["a é\n 😀 \n", "a é\r\n 😀 \r\n", "a é\r 😀 \r", "\u{feff}a é\n 😀 "]
        {
            assert_eq!(cut(saved.as_bytes(), Format::Lines), expected);
        }
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            assert_eq!(cut(&utf16("\u{feff}a é\r\n 😀 \r\n", order), Format::Lines), expected);
        }
    }

    #[test]
    fn blank_lines_are_counted_and_other_bytes_are_kept() {
        let expected = (vec![b"\xef\xbb".to_vec(), b"\xff\0".to_vec()], 3);
        assert_eq!(cut(b"\xef\xbb\n\n \t\r\n\r\xff\0\n", Format::Lines), Ok(expected));
        assert_eq!(cut(b"", Format::Lines), Ok((vec![], 0)));
    }

    #[test]
    fn exact_and_whole_change_nothing() {
        let expected = vec!["\u{feff}a\r".into(), "".into(), " ".into()];
        assert_eq!(cut("\u{feff}a\r\n\n \n".as_bytes(), Format::Exact), Ok((expected, 0)));
        assert_eq!(cut(b"a\r\n\n", Format::Whole), Ok((vec!["a\r\n\n".into()], 0)));
        assert_eq!(cut(b"", Format::Whole), Ok((vec![vec![]], 0)));
    }

    #[test]
    fn broken_utf16_names_its_line() {
        let input = [utf16("\u{feff}a\nb", u16::to_le_bytes), vec![0x00, 0xd8, b'\n', 0]].concat();
        assert!(cut(&input, Format::Lines).unwrap_err().starts_with("cannot read line 2: "));
    }

    #[test]
    fn an_endless_line_is_refused_at_the_limit() {
        let input = b"first\n".chain(io::repeat(b'x'));
        let error = drain(Values::new(input, Format::Lines).unwrap()).unwrap_err();
        assert!(error.starts_with("line 2 is too large"), "{error}");
    }
}
