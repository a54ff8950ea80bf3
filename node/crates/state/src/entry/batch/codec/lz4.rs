//! lz4's frame format.
//!
//! The library's frame decoder clears two buffers of the block size that a frame names. Go's clients name 4 MiB
//! however small the batch is. That decoder also takes a frame that has no end mark, which other decoders refuse.
//! So the frame is read here, and only its blocks by the library.

use std::io::{self, Write};

use bytes::Buf;
use lz4_flex::block::{DecompressError, decompress_into, decompress_into_with_dict};
use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};
use twox_hash::XxHash32;

use crate::entry::batch::codec::Outcome;

const MAGIC: &[u8] = b"\x04\x22\x4d\x18";
/// The bits of a frame's first byte. Its others must be version 1, with no dictionary.
const INDEPENDENT_BLOCKS: u8 = 0x20;
const BLOCK_CHECKSUMS: u8 = 0x10;
const CONTENT_SIZE: u8 = 0x08;
const CONTENT_CHECKSUM: u8 = 0x04;
const OPTIONS: u8 = INDEPENDENT_BLOCKS | BLOCK_CHECKSUMS | CONTENT_SIZE | CONTENT_CHECKSUM;
const VERSION_1: u8 = 0x40;
/// In a block's length.
const PLAIN_BLOCK: u32 = 1 << 31;
const END_MARK: u32 = 0;
/// No byte of a block unpacks to more.
const MAX_RATIO: usize = 255;

struct Frame {
    flags: u8,
    max_block_bytes: usize,
    content_bytes: Option<u64>,
}

pub(super) fn pack(plain: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    let frame = FrameInfo::new().block_size(BlockSize::Max64KB);
    let mut encoder = FrameEncoder::with_frame_info(frame, out);
    encoder.write_all(plain)?;
    encoder.finish()?;
    Ok(())
}

/// `packed` must be exactly one frame.
pub(super) fn unpack(mut packed: &[u8], limit: usize, out: &mut Vec<u8>) -> io::Result<Outcome> {
    let frame = Frame::take_header(&mut packed)?;
    // The Java client refuses blocks that refer to each other, and takes an empty block for the end.
    let mut is_portable = frame.has(INDEPENDENT_BLOCKS);
    loop {
        let length = packed.try_get_u32_le()?;
        if length == END_MARK {
            break;
        }
        let block = packed
            .split_off(..(length & !PLAIN_BLOCK) as usize)
            .ok_or(io::ErrorKind::UnexpectedEof)?;
        require(block.len() <= frame.max_block_bytes)?;
        require(!frame.has(BLOCK_CHECKSUMS) || packed.try_get_u32_le()? == checksum_of(block))?;
        let start = out.len();
        let has_fitted = match length & PLAIN_BLOCK {
            0 => frame.unpack_block(block, limit, out)?,
            _ => add_plain_block(block, limit, out),
        };
        if !has_fitted {
            return Ok(Outcome::OverLimit);
        }
        is_portable &= out.len() > start;
    }
    require(!frame.has(CONTENT_CHECKSUM) || packed.try_get_u32_le()? == checksum_of(out))?;
    require(
        packed.is_empty() && frame.content_bytes.is_none_or(|bytes| bytes == out.len() as u64),
    )?;
    Ok(Outcome::Complete { is_portable })
}

impl Frame {
    fn take_header(packed: &mut &[u8]) -> io::Result<Self> {
        require(packed.split_off(..MAGIC.len()) == Some(MAGIC))?;
        let descriptor = *packed;
        let flags = packed.try_get_u8()?;
        require(flags & !OPTIONS == VERSION_1)?;
        let max_block_bytes = match packed.try_get_u8()? {
            0x40 => 64 << 10,
            0x50 => 256 << 10,
            0x60 => 1 << 20,
            0x70 => 4 << 20,
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        let content_bytes =
            (flags & CONTENT_SIZE != 0).then(|| packed.try_get_u64_le()).transpose()?;
        let descriptor = &descriptor[..descriptor.len() - packed.len()];
        require(packed.try_get_u8()? == (checksum_of(descriptor) >> 8) as u8)?;
        Ok(Self { flags, max_block_bytes, content_bytes })
    }

    fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// Returns whether the block has fitted.
    fn unpack_block(&self, block: &[u8], limit: usize, out: &mut Vec<u8>) -> io::Result<bool> {
        let start = out.len();
        let most_bytes = self.max_block_bytes.min(MAX_RATIO * block.len());
        out.resize(limit.min(start + most_bytes), 0);
        let (earlier, room) = out.split_at_mut(start);
        let unpacked = match self.has(INDEPENDENT_BLOCKS) {
            true => decompress_into(block, room),
            false => decompress_into_with_dict(block, room, earlier),
        };
        match unpacked {
            Ok(length) => out.truncate(start + length),
            Err(DecompressError::OutputTooSmall { .. }) if room.len() < most_bytes => {
                return Ok(false);
            }
            Err(error) => return Err(io::Error::other(error)),
        }
        Ok(true)
    }
}

/// Returns whether the block has fitted.
fn add_plain_block(block: &[u8], limit: usize, out: &mut Vec<u8>) -> bool {
    let fits = out.len() + block.len() <= limit;
    if fits {
        out.extend_from_slice(block);
    }
    fits
}

fn checksum_of(bytes: &[u8]) -> u32 {
    let seed = 0;
    XxHash32::oneshot(seed, bytes)
}

fn require(is_valid: bool) -> io::Result<()> {
    if is_valid { Ok(()) } else { Err(io::ErrorKind::InvalidData.into()) }
}
