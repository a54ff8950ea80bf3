//! Lets in the gRPC clients that were given several addresses.
//!
//! Such a client names them all as a call's `:authority`. That is no valid authority, so the `h2` crate
//! resets the call, and it has no setting to do otherwise. A node ignores the authority. So an invalid one is
//! replaced here, on its way in, by as many `x` as it had bytes. Both ends' tables of headers (RFC 7541)
//! then keep the same sizes.

use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, Bytes};
use httlib_huffman::DecoderSpeed;
use tokio::io::{AsyncRead, ReadBuf};

use crate::net::http2::frames::{DEFAULT_FRAME_BYTES, FRAME_HEADER_BYTES};

const HEADERS: u8 = 0x1;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;
const PRIORITY_BYTES: usize = 5;
/// In the static table.
const AUTHORITY_INDEX: usize = 1;

/// Reads a client's frames, from just after the preface.
pub struct LenientAuthority<R> {
    inner: R,
    /// How much more belongs to a frame that passes unchanged.
    passing: usize,
    /// The start of a frame that cannot be judged yet.
    partial: Vec<u8>,
    ready: Bytes,
}

impl<R> LenientAuthority<R> {
    pub fn new(inner: R) -> Self {
        Self { inner, passing: 0, partial: Vec::new(), ready: Bytes::new() }
    }

    /// Returns what may go on, now that more has arrived.
    fn take_in(&mut self, arrived: &[u8]) -> Vec<u8> {
        let mut input = std::mem::take(&mut self.partial);
        input.extend_from_slice(arrived);
        let (mut rest, mut output) = (&input[..], Vec::with_capacity(input.len()));
        loop {
            let (passed, after) = rest.split_at(self.passing.min(rest.len()));
            output.extend_from_slice(passed);
            (rest, self.passing) = (after, self.passing - passed.len());
            let Some(mut header) = rest.get(..FRAME_HEADER_BYTES) else { break };
            let (length, kind) = (header.get_uint(3) as usize, header.get_u8());
            if kind != HEADERS || length > DEFAULT_FRAME_BYTES {
                self.passing = FRAME_HEADER_BYTES + length;
            } else if let Some(frame) = rest.split_off(..FRAME_HEADER_BYTES + length) {
                output.extend_from_slice(with_valid_authority(frame).as_deref().unwrap_or(frame));
            } else {
                break;
            }
        }
        self.partial = rest.to_vec();
        output
    }
}

impl<R: AsyncRead + Unpin> AsyncRead for LenientAuthority<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.ready.is_empty() {
            let start = buffer.filled().len();
            ready!(Pin::new(&mut self.inner).poll_read(context, buffer))?;
            let arrived = &buffer.filled()[start..];
            if arrived.len() <= self.passing {
                self.passing -= arrived.len();
                return Poll::Ready(Ok(()));
            }
            self.ready = self.take_in(arrived).into();
            buffer.set_filled(start);
        }
        // An empty `Bytes` can still keep its whole buffer alive.
        let mut ready = std::mem::take(&mut self.ready);
        buffer.put_slice(&ready.split_to(ready.len().min(buffer.remaining())));
        if !ready.is_empty() {
            self.ready = ready;
        }
        Poll::Ready(Ok(()))
    }
}

/// `None` if the HEADERS frame needs no change. If it is malformed, the library will say so.
fn with_valid_authority(frame: &[u8]) -> Option<Vec<u8>> {
    let (place, authority) = find_authority(frame)?;
    if authority.is_empty() || http::uri::Authority::try_from(&authority[..]).is_ok() {
        return None;
    }
    let mut changed = frame[..place.start].to_vec();
    put_length(&mut changed, authority.len());
    changed.put_bytes(b'x', authority.len());
    changed.extend_from_slice(&frame[place.end..]);
    let length = changed.len() - FRAME_HEADER_BYTES;
    (&mut changed[..]).put_uint(length as u64, 3);
    Some(changed)
}

/// The place in the frame of an authority that is spelt out, and its text.
fn find_authority(frame: &[u8]) -> Option<(Range<usize>, Vec<u8>)> {
    let (flags, mut block) = (frame[4], &frame[FRAME_HEADER_BYTES..]);
    let padding = if flags & PADDED == 0 { 0 } else { usize::from(*block.split_off_first()?) };
    let start = if flags & PRIORITY == 0 { 0 } else { PRIORITY_BYTES };
    block = block.get(start..block.len().checked_sub(padding)?)?;
    let position = |block: &[u8]| frame.len() - padding - block.len();
    loop {
        let index = match block.first()? {
            // A whole header by its index, and a new size of the table.
            0x80.. => take_number(&mut block, 7).map(|_| None),
            0x20..0x40 => take_number(&mut block, 5).map(|_| None),
            0x40..0x80 => take_number(&mut block, 6).map(Some),
            ..0x20 => take_number(&mut block, 4).map(Some),
        };
        let is_authority = match index? {
            None => continue,
            Some(0) => take_string(&mut block)? == (false, b":authority"),
            Some(index) => index == AUTHORITY_INDEX,
        };
        let (start, (is_huffman, value)) = (position(block), take_string(&mut block)?);
        if is_authority {
            let mut text = if is_huffman { Vec::new() } else { value.to_vec() };
            if is_huffman {
                httlib_huffman::decode(value, &mut text, DecoderSpeed::FourBits).ok()?;
            }
            return Some((start..position(block), text));
        }
    }
}

/// A number begins in the low bits of a byte. If they are all set, more bytes follow.
fn take_number(block: &mut &[u8], bits: u32) -> Option<usize> {
    let most = (1 << bits) - 1;
    let first = usize::from(*block.split_off_first()?) & most;
    if first < most {
        return Some(first);
    }
    most.checked_add(prost::decode_length_delimiter(block).ok()?)
}

/// With whether it is in the Huffman code.
fn take_string<'a>(block: &mut &'a [u8]) -> Option<(bool, &'a [u8])> {
    let (is_huffman, length) = (*block.first()? >= 0x80, take_number(block, 7)?);
    Some((is_huffman, block.split_off(..length)?))
}

/// That of a string that is not in the Huffman code.
fn put_length(block: &mut Vec<u8>, length: usize) {
    const MOST: usize = 0x7f;
    block.push(length.min(MOST) as u8);
    if let Some(more) = length.checked_sub(MOST) {
        prost::encoding::encode_varint(more as u64, block);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::net::http2::frames::{DATA, frame};

    /// Between `:method: POST` and another header.
    fn headers(name: &[u8], value: &[u8]) -> Vec<u8> {
        frame(HEADERS, &[b"\x83", name, value, b"\x00\x01a\x01b"].concat())
    }

    fn plain(text: &str) -> Vec<u8> {
        let mut string = Vec::new();
        put_length(&mut string, text.len());
        [string, text.into()].concat()
    }

    #[test]
    fn only_an_invalid_authority_is_replaced_however_it_is_written_and_cut() {
        let (list, long) = ("10.0.0.1:1;10.0.0.2:1", "10.0.0.1:7800%2C".repeat(20));
        let mut huffman = vec![0];
        httlib_huffman::encode(list.as_bytes(), &mut huffman).unwrap();
        huffman[0] = 0x80 | (huffman.len() - 1) as u8;
        let blanked = |text: &str| plain(&"x".repeat(text.len()));
        for (name, value, expected) in [
            (&b"\x41"[..], plain("host:1"), plain("host:1")),
            (b"\x44", plain(list), plain(list)),
            (b"\x41", huffman, blanked(list)),
            (b"\x01", plain(list), blanked(list)),
            (b"\x40\x0a:authority", plain(&long), blanked(&long)),
        ] {
            let data = frame(DATA, &headers(name, &value));
            let stream = [&data[..], &headers(name, &value), &data].concat();
            for piece_bytes in [1, 7, 1000] {
                let mut reader = LenientAuthority::new(());
                let output =
                    Vec::from_iter(stream.chunks(piece_bytes).flat_map(|it| reader.take_in(it)));
                assert_eq!(output, [&data[..], &headers(name, &expected), &data].concat());
            }
        }
    }

    proptest! {
        #[test]
        fn any_block_stays_one_whole_frame(flags: u8, block: Vec<u8>) {
            let mut input = frame(HEADERS, &block);
            input[4] = flags;
            let output = LenientAuthority::new(()).take_in(&input);
            prop_assert_eq!((&output[..]).get_uint(3) as usize + FRAME_HEADER_BYTES, output.len());
        }
    }
}
