//! The text of a file, however it was packed and encoded.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_rw::DecodingReader;
use flate2::bufread::MultiGzDecoder;

const BUFFER_BYTES: usize = 256 << 10;

const GZIP: &[u8] = b"\x1f\x8b";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
/// pzstd begins with such a frame.
const ZSTD_SKIPPABLE: &[u8] = b"\x50\x2a\x4d\x18";
const BZIP2: &[u8] = b"BZh91AY&SY";
const XZ: &[u8] = b"\xfd7zXZ\0";
const ZIP: &[u8] = b"PK\x03\x04";
const BYTE_ORDER_MARKS: &[&[u8]] = &[b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff"];

pub type Text<'a> = Box<dyn BufRead + 'a>;

/// UTF-16 and `encoding` become UTF-8. All other bytes stay as they are, but for a byte-order mark.
pub fn of<'a>(
    input: impl BufRead + 'a,
    encoding: Option<&'static Encoding>,
) -> io::Result<Text<'a>> {
    let mut input = unpacked(input)?;
    let mut start = start_of(&mut input, BYTE_ORDER_MARKS)?;
    let marked = Encoding::for_bom(&start).map(|(encoding, _)| encoding);
    if marked.is_some() {
        start.clear();
    }
    let input = Cursor::new(start).chain(input);
    Ok(match marked.or(encoding).filter(|&it| it != UTF_8) {
        None => Box::new(input),
        Some(encoding) => {
            let decoded = DecodingReader::new(input, encoding.new_decoder_without_bom_handling());
            Box::new(BufReader::with_capacity(BUFFER_BYTES, decoded))
        }
    })
}

fn unpacked<'a>(mut input: impl BufRead + 'a) -> io::Result<Text<'a>> {
    let start = start_of(&mut input, &[GZIP, ZSTD, ZSTD_SKIPPABLE, BZIP2, XZ, ZIP])?;
    let input = Cursor::new(start.clone()).chain(input);
    let (packing, decoder): (_, Box<dyn Read + 'a>) = match &start[..] {
        GZIP => ("gzip", Box::new(MultiGzDecoder::new(input))),
        ZSTD | ZSTD_SKIPPABLE => ("zstd", Box::new(zstd::Decoder::with_buffer(input)?)),
        BZIP2 => return Err(io::Error::other("it is packed with bzip2: unpack it first")),
        XZ => return Err(io::Error::other("it is packed with xz: unpack it first")),
        ZIP => {
            return Err(io::Error::other(
                "it is a zip file or a workbook: unpack it, or save it as CSV",
            ));
        }
        _ => return Ok(Box::new(input)),
    };
    Ok(Box::new(BufReader::with_capacity(BUFFER_BYTES, Unpacking { packing, decoder })))
}

/// Reads only as far as a signature could still match, so that a short line from a pipe is not held up.
fn start_of(input: &mut impl Read, signatures: &[&[u8]]) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    while signatures.iter().any(|it| it.len() > start.len() && it.starts_with(&start)) {
        if input.take(1).read_to_end(&mut start)? == 0 {
            break;
        }
    }
    Ok(start)
}

/// Names the packing in each error, since "unexpected end of file" alone would puzzle.
struct Unpacking<R> {
    packing: &'static str,
    decoder: R,
}

impl<R: Read> Read for Unpacking<R> {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        self.decoder.read(output).map_err(|error| {
            io::Error::other(format!("the {} data is cut short or damaged ({error})", self.packing))
        })
    }
}
