//! Unpacks a batch's records. A few bytes can unpack to gigabytes, so every codec stops at a limit.

use std::io::{self, Read};

use bytes::Buf;

/// The Java client's snappy has this prefix, two version numbers, and then blocks that each have a length.
const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_HEADER_BYTES: usize = 16;
const LZ4_MAGIC: &[u8] = b"\x04\x22\x4d\x18";
/// What setting a decoder up costs, as the bytes that could be unpacked in that time.
const SETUP_BYTES: usize = 4 << 10;

#[derive(Clone, Copy, Debug)]
pub enum Codec {
    Gzip,
    Snappy,
    Lz4,
    Zstd,
}

impl Codec {
    /// In the order of their numbers, which begin at 1.
    pub const ALL: [Self; 4] = [Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    /// The work that even an empty batch takes. lz4 clears a block of the size that the batch names.
    pub fn setup_bytes(self, packed: &[u8]) -> usize {
        match (self, packed.get(LZ4_MAGIC.len() + 1)) {
            (Self::Lz4, Some(descriptor)) => SETUP_BYTES.max(16 << (2 * (descriptor >> 4 & 7))),
            _ => SETUP_BYTES,
        }
    }

    /// Returns whether the unpacked records fitted in `limit` bytes.
    pub fn unpack(self, packed: &[u8], limit: usize, out: &mut Vec<u8>) -> io::Result<bool> {
        let mut read =
            |stream: &mut dyn Read| Ok(stream.take(limit as u64 + 1).read_to_end(out)? <= limit);
        match self {
            Self::Gzip => read(&mut flate2::bufread::MultiGzDecoder::new(packed)),
            // The decoder also takes an older format, which Kafka does not use.
            Self::Lz4 if !packed.starts_with(LZ4_MAGIC) => Err(io::ErrorKind::InvalidData.into()),
            Self::Lz4 => read(&mut lz4_flex::frame::FrameDecoder::new(packed)),
            Self::Zstd => read(&mut zstd::Decoder::with_buffer(packed)?),
            Self::Snappy if packed.starts_with(XERIAL_MAGIC) => unpack_xerial(packed, limit, out),
            Self::Snappy => unpack_snappy(packed, limit, out),
        }
    }
}

fn unpack_xerial(packed: &[u8], limit: usize, out: &mut Vec<u8>) -> io::Result<bool> {
    let mut rest = packed.get(XERIAL_HEADER_BYTES..).ok_or(io::ErrorKind::UnexpectedEof)?;
    while !rest.is_empty() {
        let length = rest.try_get_u32()? as usize;
        let block = rest.split_off(..length).ok_or(io::ErrorKind::UnexpectedEof)?;
        if !unpack_snappy(block, limit, out)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn unpack_snappy(block: &[u8], limit: usize, out: &mut Vec<u8>) -> io::Result<bool> {
    let start = out.len();
    let length = snap::raw::decompress_len(block)?;
    if start + length > limit {
        return Ok(false);
    }
    out.resize(start + length, 0);
    snap::raw::Decoder::new().decompress(block, &mut out[start..])?;
    Ok(true)
}
