//! The text of a file, however it was packed and encoded.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_rw::DecodingReader;
use flate2::bufread::MultiGzDecoder;

const BUFFER_BYTES: usize = 256 << 10;

const GZIP: &[u8] = b"\x1f\x8b";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
/// A skippable frame, with which the files of pzstd begin.
const ZSTD_SKIPPABLE: &[u8] = b"\x50\x2a\x4d\x18";
/// How packed files begin, and what to say of each. `?` stands for any byte.
const PACKINGS: &[(&[u8], &str)] = &[
    (GZIP, "it is packed twice: unpack it first"),
    (ZSTD, "it is packed twice: unpack it first"),
    (ZSTD_SKIPPABLE, "it is packed twice: unpack it first"),
    (b"BZh?1AY&SY", "it is packed with bzip2: unpack it first"),
    (b"BZh?\x17rE8P\x90", "it is packed with bzip2: unpack it first"),
    (b"\xfd7zXZ\0", "it is packed with xz: unpack it first"),
    (b"]\0\0", "it is packed with lzma: unpack it first"),
    (b"LZIP\x01", "it is packed with lzip: unpack it first"),
    (b"\x04\x22\x4d\x18", "it is packed with lz4: unpack it first"),
    (b"\x02\x21\x4c\x18", "it is packed with lz4: unpack it first"),
    (b"\x89LZO\0", "it is packed with lzop: unpack it first"),
    (b"\xff\x06\0\0sNaPpY", "it is packed with Snappy: unpack it first"),
    (b"\x1f\x9d", "it is packed with compress: unpack it first"),
    (b"x\x01", "it is packed with zlib: unpack it first"),
    (b"7z\xbc\xaf\x27\x1c", "it is a 7z archive: unpack it first"),
    (b"Rar!\x1a\x07", "it is a RAR archive: unpack it first"),
    (b"PK\x03\x04", "it is a zip file or a workbook: unpack it, or save it as CSV"),
    (b"PK\x05\x06", "it is an empty zip file"),
];
/// A tar archive has this mark inside its first block.
const TAR_MARK: &[u8] = b"ustar";
const TAR_MARK_OFFSET: usize = 257;
/// Some packings have no mark. About one in ten of their bytes is a control character that no text
/// has, so a sample is refused if it has more than one control character in so many bytes.
const BYTES_PER_CONTROL: usize = 30;
const SAMPLE_BYTES: usize = 4096;
/// The start of a run of zeros. No text begins so, not even in UTF-16.
const HOLE: &[u8] = b"\0\0";
const BYTE_ORDER_MARKS: &[&[u8]] = &[b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff"];

pub type Text<'a> = Box<dyn BufRead + 'a>;

/// UTF-16 and `encoding` become UTF-8. All other bytes stay as they are, but for a byte-order mark.
pub fn of<'a>(
    input: impl BufRead + 'a,
    encoding: Option<&'static Encoding>,
    is_followed: bool,
) -> io::Result<Text<'a>> {
    let mut input = of_exact_log(input)?;
    let start = peek(&mut input, BYTE_ORDER_MARKS.iter().copied())?;
    let (marked, mark_bytes) = Encoding::for_bom(&start).unzip();
    input.consume(mark_bytes.unwrap_or(0));
    // A followed log is not sampled, since the answer would depend on how much had been written.
    if marked.or(encoding).is_none_or(Encoding::is_ascii_compatible) && !is_followed {
        check_is_text(input.fill_buf()?)?;
    }
    Ok(match marked.or(encoding).filter(|&encoding| encoding != UTF_8) {
        None => input,
        Some(encoding) => {
            let decoded = DecodingReader::new(input, encoding.new_decoder_without_bom_handling());
            Box::new(BufReader::with_capacity(BUFFER_BYTES, decoded))
        }
    })
}

/// For a log whose bytes are all records. Undoes only what rotation has done: packing, and a hole.
pub fn of_exact_log<'a>(input: impl BufRead + 'a) -> io::Result<Text<'a>> {
    without_hole(refusing_packed(unpacked(input)?)?)
}

fn unpacked<'a>(input: impl BufRead + 'a) -> io::Result<Text<'a>> {
    let mut input: Text<'a> = Box::new(input);
    let start = peek(&mut input, [GZIP, ZSTD, ZSTD_SKIPPABLE].into_iter())?;
    let (packing, decoder): (_, Box<dyn Read + 'a>) = if start.starts_with(GZIP) {
        ("gzip", Box::new(MultiGzDecoder::new(input)))
    } else if start.starts_with(ZSTD) || start.starts_with(ZSTD_SKIPPABLE) {
        ("zstd", Box::new(zstd::Decoder::with_buffer(input)?))
    } else {
        return Ok(input);
    };
    Ok(Box::new(BufReader::with_capacity(BUFFER_BYTES, Unpacking { packing, decoder })))
}

fn refusing_packed(mut input: Text<'_>) -> io::Result<Text<'_>> {
    let start = peek(&mut input, PACKINGS.iter().map(|(signature, _)| *signature))?;
    let is_whole =
        |signature: &[u8]| signature.len() <= start.len() && may_begin(signature, &start);
    match PACKINGS.iter().find(|(signature, _)| is_whole(signature)) {
        Some((_, problem)) => Err(io::Error::other(*problem)),
        None => Ok(input),
    }
}

/// A program that writes without `O_APPEND` keeps its position when its log is emptied, and so leaves
/// zeros before its next line.
fn without_hole(mut input: Text<'_>) -> io::Result<Text<'_>> {
    if !peek(&mut input, [HOLE].into_iter())?.starts_with(HOLE) {
        return Ok(input);
    }
    loop {
        let zeros = input.fill_buf()?.iter().take_while(|&&byte| byte == 0).count();
        if zeros == 0 {
            return Ok(input);
        }
        input.consume(zeros);
    }
}

fn check_is_text(start: &[u8]) -> io::Result<()> {
    let sample = &start[..start.len().min(SAMPLE_BYTES)];
    if sample.get(TAR_MARK_OFFSET..).is_some_and(|rest| rest.starts_with(TAR_MARK))
        && sample.contains(&0)
    {
        return Err(io::Error::other("it is a tar archive: unpack it first"));
    }
    let is_foreign = |byte: &&u8| matches!(byte, 1..=6 | 14..=26 | 28..=31);
    let is_invalid = str::from_utf8(sample).is_err_and(|error| error.error_len().is_some());
    if is_invalid && sample.iter().filter(is_foreign).count() * BYTES_PER_CONTROL > sample.len() {
        return Err(io::Error::other(
            "it is packed, or is not text: unpack it first, or store its bytes with --format exact or whole",
        ));
    }
    Ok(())
}

fn may_begin(signature: &[u8], start: &[u8]) -> bool {
    signature.iter().zip(start).all(|(expected, found)| expected == found || *expected == b'?')
}

/// The input's first bytes, which stay in the input. Waits for more only while a signature could still
/// match, so that a short line from a pipe is not held up.
fn peek<'a, 'b>(
    input: &mut Text<'a>,
    signatures: impl Iterator<Item = &'b [u8]> + Clone,
) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    let may_still_match = |start: &[u8]| {
        signatures
            .clone()
            .any(|signature| signature.len() > start.len() && may_begin(signature, start))
    };
    loop {
        let buffered = input.fill_buf()?;
        let length = buffered.len().min(SAMPLE_BYTES);
        if start.is_empty() && !(length > 0 && may_still_match(buffered)) {
            return Ok(buffered[..length].to_vec());
        }
        start.extend_from_slice(&buffered[..length]);
        input.consume(length);
        if length == 0 || !may_still_match(&start) {
            let rest = std::mem::replace(input, Box::new(io::empty()));
            *input = Box::new(Cursor::new(start.clone()).chain(rest));
            return Ok(start);
        }
    }
}

/// Names the packing in each error, since "unexpected end of file" alone would puzzle.
struct Unpacking<R> {
    packing: &'static str,
    decoder: R,
}

impl<R: Read> Read for Unpacking<R> {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        self.decoder.read(output).map_err(|error| {
            let problem = format!("the {} data is cut short or damaged ({error})", self.packing);
            io::Error::new(error.kind(), problem)
        })
    }
}
