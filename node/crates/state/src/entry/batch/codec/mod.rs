//! Packs and unpacks a payload. A few bytes can unpack to gigabytes, so every codec stops at a limit.
//!
//! A stored batch goes to Kafka's consumers unopened, and their decoders take less than the formats allow. One
//! batch that a consumer cannot read would block its partition. So unpacking also tells whether the bytes are
//! *portable*: in the form that producers usually send, which every client reads.

mod lz4;

use std::io::{self, Read, Write};

use bytes::{Buf, BufMut};
use flate2::bufread::{GzDecoder, MultiGzDecoder};
use zstd::zstd_safe::zstd_sys::ZSTD_ErrorCode;

use crate::stored::Codec;

/// The Java client's snappy has this prefix, two version numbers, and then blocks that each have a length.
const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_VERSIONS: &[u8] = &[0, 0, 0, 1, 0, 0, 0, 1];
const XERIAL_BLOCK_BYTES: usize = 32 << 10;
/// The magic is followed by a byte of flags and, unless the frame is one segment, a byte with its window's size.
const ZSTD_MAGIC: [u8; 4] = *b"\x28\xb5\x2f\xfd";
const ZSTD_ONE_SEGMENT: u8 = 0x20;
/// 128 MiB, above which a streaming decoder refuses a frame.
const ZSTD_MAX_WINDOW: u8 = 17 << 3;
/// What setting a decoder up costs, as the bytes that could be unpacked in that time.
const SETUP_BYTES: usize = 4 << 10;

#[derive(Debug, PartialEq, Eq)]
pub struct Unpacked {
    pub bytes: Vec<u8>,
    pub is_portable: bool,
}

/// How far unpacking has got.
enum Outcome {
    Complete { is_portable: bool },
    OverLimit,
}

impl Codec {
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    /// What unpacking costs, beside what it unpacks.
    pub fn setup_bytes(self) -> usize {
        if self == Self::None { 0 } else { SETUP_BYTES }
    }

    /// Adds the packed bytes to `out`, in a portable form, at the codec's usual level.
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
            Self::Lz4 => lz4::pack(plain, out)?,
            Self::Zstd => out.extend(zstd::bulk::compress(plain, zstd::DEFAULT_COMPRESSION_LEVEL)?),
        }
        Ok(())
    }

    /// `None` if the bytes unpack to more than `limit`. So much memory is reserved, and hardly more is taken.
    pub fn unpack(self, packed: &[u8], limit: usize) -> io::Result<Option<Unpacked>> {
        let mut bytes = Vec::with_capacity(limit + 1);
        let outcome = match self {
            Self::None if packed.len() > limit => Outcome::OverLimit,
            Self::None => {
                bytes.extend_from_slice(packed);
                Outcome::Complete { is_portable: true }
            }
            Self::Gzip => unpack_gzip(packed, limit, &mut bytes)?,
            Self::Lz4 => lz4::unpack(packed, limit, &mut bytes)?,
            Self::Zstd => unpack_zstd(packed, limit, &mut bytes)?,
            Self::Snappy if packed.starts_with(XERIAL_MAGIC) => {
                unpack_xerial(packed, limit, &mut bytes)?
            }
            Self::Snappy => unpack_snappy(packed, limit, &mut bytes)?,
        };
        Ok(match outcome {
            Outcome::Complete { is_portable } => Some(Unpacked { bytes, is_portable }),
            Outcome::OverLimit => None,
        })
    }
}

/// librdkafka reads only the first member, and skips the records of the others without a word.
fn unpack_gzip(mut packed: &[u8], limit: usize, out: &mut Vec<u8>) -> io::Result<Outcome> {
    GzDecoder::new(&mut packed).take(limit as u64 + 1).read_to_end(out)?;
    let is_portable = packed.is_empty();
    if !is_portable && out.len() <= limit {
        MultiGzDecoder::new(packed).take((limit + 1 - out.len()) as u64).read_to_end(out)?;
    }
    Ok(if out.len() > limit { Outcome::OverLimit } else { Outcome::Complete { is_portable } })
}

/// In one step, since a streaming decoder would allocate whatever window the batch names.
fn unpack_zstd(packed: &[u8], limit: usize, out: &mut Vec<u8>) -> io::Result<Outcome> {
    // zstd returns an error's number negated.
    const HAS_NO_ROOM: usize =
        (ZSTD_ErrorCode::ZSTD_error_dstSize_tooSmall as usize).wrapping_neg();
    match zstd::zstd_safe::decompress(out, packed) {
        Ok(length) if length <= limit => {
            Ok(Outcome::Complete { is_portable: is_portable_zstd(packed) })
        }
        Ok(_) | Err(HAS_NO_ROOM) => Ok(Outcome::OverLimit),
        Err(code) => Err(io::Error::other(zstd::zstd_safe::get_error_name(code))),
    }
}

fn is_portable_zstd(packed: &[u8]) -> bool {
    let Some([flags, window, ..]) = packed.strip_prefix(&ZSTD_MAGIC) else { return false };
    let is_one_frame = zstd::zstd_safe::find_frame_compressed_size(packed) == Ok(packed.len());
    is_one_frame && (flags & ZSTD_ONE_SEGMENT != 0 || *window <= ZSTD_MAX_WINDOW)
}

/// The Python clients take blocks with other version numbers for plain snappy.
fn unpack_xerial(packed: &[u8], limit: usize, out: &mut Vec<u8>) -> io::Result<Outcome> {
    let mut rest = &packed[XERIAL_MAGIC.len()..];
    let versions = rest.split_off(..XERIAL_VERSIONS.len()).ok_or(io::ErrorKind::UnexpectedEof)?;
    while !rest.is_empty() {
        let length = rest.try_get_u32()? as usize;
        let block = rest.split_off(..length).ok_or(io::ErrorKind::UnexpectedEof)?;
        if let Outcome::OverLimit = unpack_snappy(block, limit, out)? {
            return Ok(Outcome::OverLimit);
        }
    }
    Ok(Outcome::Complete { is_portable: versions == XERIAL_VERSIONS })
}

fn unpack_snappy(block: &[u8], limit: usize, out: &mut Vec<u8>) -> io::Result<Outcome> {
    let start = out.len();
    let length = snap::raw::decompress_len(block)?;
    if start + length > limit {
        return Ok(Outcome::OverLimit);
    }
    out.resize(start + length, 0);
    snap::raw::Decoder::new().decompress(block, &mut out[start..])?;
    Ok(Outcome::Complete { is_portable: true })
}
