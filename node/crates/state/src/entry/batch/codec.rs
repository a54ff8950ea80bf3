//! Packs and unpacks a payload. A few bytes can unpack to gigabytes, so every codec stops at a limit.

use std::io::{self, Read, Write};

use bytes::{Buf, BufMut};
use lz4_flex::frame::{BlockSize, FrameDecoder, FrameEncoder, FrameInfo};
use zstd::zstd_safe::zstd_sys::ZSTD_ErrorCode;

use crate::stored::Codec;

/// The Java client's snappy has this prefix, two version numbers, and then blocks that each have a length.
const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_VERSIONS: &[u8] = &[0, 0, 0, 1, 0, 0, 0, 1];
const XERIAL_BLOCK_BYTES: usize = 32 << 10;
/// The magic is followed by a byte of flags, and a byte with the size of the blocks.
const LZ4_MAGIC: &[u8] = b"\x04\x22\x4d\x18";
const LZ4_INDEPENDENT_BLOCKS: u8 = 0x20;
/// What setting a decoder up costs, as the bytes that could be unpacked in that time.
const SETUP_BYTES: usize = 4 << 10;

impl Codec {
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    /// The memory that the decoder takes, beside what it unpacks. lz4's has blocks of the size that the batch
    /// names, and clears them however little the batch holds.
    pub fn setup_bytes(self, packed: &[u8]) -> usize {
        match (self, packed.get(LZ4_MAGIC.len() + 1)) {
            (Self::None, _) => 0,
            (Self::Lz4, Some(descriptor)) => SETUP_BYTES.max(512 << (2 * (descriptor >> 4 & 7))),
            _ => SETUP_BYTES,
        }
    }

    /// Kafka's Java client cannot unpack lz4 whose blocks refer to each other.
    pub fn is_read_by_all_clients(self, packed: &[u8]) -> bool {
        let flags = packed.get(LZ4_MAGIC.len());
        self != Self::Lz4 || flags.is_some_and(|flags| flags & LZ4_INDEPENDENT_BLOCKS != 0)
    }

    /// Adds the packed bytes to `out`, in a form that Kafka's clients read, at the codec's usual level.
    pub fn pack(self, plain: &[u8], out: &mut Vec<u8>) {
        self.try_pack(plain, out)
            .expect("a batch is within every codec's limit, and a vector has room");
    }

    fn try_pack(self, plain: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        match self {
            Self::None => out.extend_from_slice(plain),
            Self::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(out, Default::default());
                encoder.write_all(plain)?;
                encoder.finish()?;
            }
            Self::Snappy => {
                out.extend([XERIAL_MAGIC, XERIAL_VERSIONS].concat());
                let mut encoder = snap::raw::Encoder::new();
                for block in plain.chunks(XERIAL_BLOCK_BYTES) {
                    let block = encoder.compress_vec(block)?;
                    out.put_u32(block.len() as u32);
                    out.extend(block);
                }
            }
            Self::Lz4 => {
                let frame = FrameInfo::new().block_size(BlockSize::Max64KB);
                let mut encoder = FrameEncoder::with_frame_info(frame, out);
                encoder.write_all(plain)?;
                encoder.finish()?;
            }
            Self::Zstd => out.extend(zstd::bulk::compress(plain, zstd::DEFAULT_COMPRESSION_LEVEL)?),
        }
        Ok(())
    }

    /// `None` if the bytes unpack to more than `limit`. So much memory is reserved, and no more is taken than
    /// that and [`Self::setup_bytes`].
    pub fn unpack(self, mut packed: &[u8], limit: usize) -> io::Result<Option<Vec<u8>>> {
        let mut out = Vec::with_capacity(limit + 1);
        let mut read = |stream: &mut dyn Read| {
            io::Result::Ok(stream.take(limit as u64 + 1).read_to_end(&mut out)? <= limit)
        };
        let has_fitted = match self {
            Self::None => read(&mut packed)?,
            Self::Gzip => read(&mut flate2::bufread::MultiGzDecoder::new(packed))?,
            // The decoder also takes an older format, which Kafka does not use.
            Self::Lz4 if !packed.starts_with(LZ4_MAGIC) => {
                return Err(io::ErrorKind::InvalidData.into());
            }
            Self::Lz4 => {
                let has_fitted = read(&mut FrameDecoder::new(&mut packed))?;
                // The decoder stops after one frame, and a consumer's may go on.
                if has_fitted && !packed.is_empty() {
                    return Err(io::ErrorKind::InvalidData.into());
                }
                has_fitted
            }
            Self::Zstd => unpack_zstd(packed, limit, &mut out)?,
            Self::Snappy if packed.starts_with(XERIAL_MAGIC) => {
                unpack_xerial(packed, limit, &mut out)?
            }
            Self::Snappy => unpack_snappy(packed, limit, &mut out)?,
        };
        Ok(has_fitted.then_some(out))
    }
}

/// In one step, since a streaming decoder would allocate whatever window the batch names.
fn unpack_zstd(packed: &[u8], limit: usize, out: &mut Vec<u8>) -> io::Result<bool> {
    // zstd returns an error's number negated.
    const HAS_NO_ROOM: usize =
        (ZSTD_ErrorCode::ZSTD_error_dstSize_tooSmall as usize).wrapping_neg();
    match zstd::zstd_safe::decompress(out, packed) {
        Ok(length) => Ok(length <= limit),
        Err(HAS_NO_ROOM) => Ok(false),
        Err(code) => Err(io::Error::other(zstd::zstd_safe::get_error_name(code))),
    }
}

fn unpack_xerial(packed: &[u8], limit: usize, out: &mut Vec<u8>) -> io::Result<bool> {
    let blocks = packed.get(XERIAL_MAGIC.len() + XERIAL_VERSIONS.len()..);
    let mut rest = blocks.ok_or(io::ErrorKind::UnexpectedEof)?;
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
