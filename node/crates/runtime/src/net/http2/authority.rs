//! Lets in the gRPC clients that were given several addresses.
//!
//! Such a client names them all as a call's `:authority`, as in `10.0.0.1:7800;10.0.0.2:7800`. That is no
//! valid authority, so `h2` resets the call, and has no setting to do otherwise.
//!
//! A node ignores the authority. So an invalid one is replaced here, on its way in, by as many `x` as it had
//! bytes. The length matters because headers are compressed (HPACK, RFC 7541): both ends keep a table of
//! recent headers, evict from it by size, and must agree on what is left. Later calls name the authority
//! only by its index in that table, so they get the replacement too.

use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{BufMut, Bytes};
use httlib_huffman::DecoderSpeed;
use tokio::io::{AsyncRead, ReadBuf};

use crate::env::Socket;
use crate::net::http2::frames::{DEFAULT_FRAME_BYTES, FRAME_HEADER_BYTES, FrameHeader, HEADERS};

const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;
const PRIORITY_BYTES: usize = 5;
/// The index of the name `:authority` in HPACK's static table.
const AUTHORITY_INDEX: usize = 1;
/// In place of an index, for a name that is spelt out.
const NO_INDEX: usize = 0;
/// The bit above a string's length.
const HUFFMAN: u8 = 0x80;
const STRING_LENGTH_BITS: u32 = 7;

/// Wraps a client's socket, whose preface has been read.
pub fn lenient(socket: impl Socket) -> impl Socket {
    let (reader, writer) = tokio::io::split(socket);
    tokio::io::join(LenientAuthority::new(reader), writer)
}

struct LenientAuthority<R> {
    inner: R,
    /// How many more bytes belong to a frame that passes unchanged.
    passing: usize,
    /// The start of a frame that cannot be judged yet.
    partial: Vec<u8>,
    /// Output that the caller has yet to read.
    ready: Bytes,
}

impl<R> LenientAuthority<R> {
    fn new(inner: R) -> Self {
        Self { inner, passing: 0, partial: Vec::new(), ready: Bytes::new() }
    }

    /// Returns the bytes that may go on to `h2`, now that more have arrived.
    fn take_in(&mut self, arrived: &[u8]) -> Vec<u8> {
        let mut input = std::mem::take(&mut self.partial);
        input.extend_from_slice(arrived);
        let mut rest = &input[..];
        let mut output = Vec::with_capacity(input.len());
        loop {
            let (passed, after) = rest.split_at(self.passing.min(rest.len()));
            output.extend_from_slice(passed);
            rest = after;
            self.passing -= passed.len();
            let Some(header) = FrameHeader::parse(rest) else { break };
            if header.kind != HEADERS || header.payload_bytes > DEFAULT_FRAME_BYTES {
                self.passing = header.frame_bytes();
            } else if let Some(frame) = rest.split_off(..header.frame_bytes()) {
                let changed = with_valid_authority(header, frame);
                output.extend_from_slice(changed.as_deref().unwrap_or(frame));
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

/// `None` if the HEADERS frame needs no change. A malformed frame passes too, for `h2` to refuse.
fn with_valid_authority(header: FrameHeader, frame: &[u8]) -> Option<Vec<u8>> {
    let (place, authority) = find_authority(header.flags, frame)?;
    if authority.is_empty() || http::uri::Authority::try_from(&authority[..]).is_ok() {
        return None;
    }
    let mut changed = frame[..place.start].to_vec();
    put_length(&mut changed, authority.len());
    changed.put_bytes(b'x', authority.len());
    changed.extend_from_slice(&frame[place.end..]);
    let payload_bytes = changed.len() - FRAME_HEADER_BYTES;
    FrameHeader { payload_bytes, ..header }.write(&mut changed[..]);
    Some(changed)
}

/// The place in the frame of an authority that is spelt out, and its text.
fn find_authority(flags: u8, frame: &[u8]) -> Option<(Range<usize>, Vec<u8>)> {
    let mut block = &frame[FRAME_HEADER_BYTES..];
    let padding = if flags & PADDED == 0 { 0 } else { usize::from(*block.split_off_first()?) };
    let priority_bytes = if flags & PRIORITY == 0 { 0 } else { PRIORITY_BYTES };
    block = block.get(priority_bytes..block.len().checked_sub(padding)?)?;
    let position = |block: &[u8]| frame.len() - padding - block.len();
    loop {
        // The high bits of a field's first byte say what kind it is, and the others begin a number.
        let name_index = match block.first()? {
            // A whole header, by its index.
            0x80.. => take_number(&mut block, 7).map(|_| None),
            // A name and a value, which enter the table.
            0x40..0x80 => take_number(&mut block, 6).map(Some),
            // A new size of the table.
            0x20..0x40 => take_number(&mut block, 5).map(|_| None),
            // A name and a value, which stay out of the table.
            ..0x20 => take_number(&mut block, 4).map(Some),
        };
        let is_authority = match name_index? {
            None => continue,
            Some(NO_INDEX) => take_string(&mut block)? == HpackString::Plain(b":authority"),
            Some(index) => index == AUTHORITY_INDEX,
        };
        let start = position(block);
        let value = take_string(&mut block)?;
        if is_authority {
            return Some((start..position(block), value.decode()?));
        }
    }
}

/// A number begins in the low `bits` of a byte. If they are all set, more bytes follow.
fn take_number(block: &mut &[u8], bits: u32) -> Option<usize> {
    let most = (1 << bits) - 1;
    let first = usize::from(*block.split_off_first()?) & most;
    if first < most {
        return Some(first);
    }
    most.checked_add(prost::decode_length_delimiter(block).ok()?)
}

#[derive(PartialEq)]
enum HpackString<'a> {
    Plain(&'a [u8]),
    Huffman(&'a [u8]),
}

impl HpackString<'_> {
    fn decode(self) -> Option<Vec<u8>> {
        match self {
            Self::Plain(text) => Some(text.to_vec()),
            Self::Huffman(code) => {
                let mut text = Vec::new();
                httlib_huffman::decode(code, &mut text, DecoderSpeed::FourBits).ok()?;
                Some(text)
            }
        }
    }
}

fn take_string<'a>(block: &mut &'a [u8]) -> Option<HpackString<'a>> {
    let is_huffman = block.first()? & HUFFMAN != 0;
    let length = take_number(block, STRING_LENGTH_BITS)?;
    let bytes = block.split_off(..length)?;
    Some(if is_huffman { HpackString::Huffman(bytes) } else { HpackString::Plain(bytes) })
}

/// Writes the length of a plain string.
fn put_length(block: &mut Vec<u8>, length: usize) {
    const MOST: usize = (1 << STRING_LENGTH_BITS) - 1;
    block.push(length.min(MOST) as u8);
    if let Some(more) = length.checked_sub(MOST) {
        prost::encoding::encode_varint(more as u64, block);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;
    use tokio::io::{AsyncWriteExt, DuplexStream, duplex};
    use tokio::time::timeout;

    use super::*;
    use crate::net::connection::Connection;
    use crate::net::http2::frames::{DATA, SETTINGS, frame};
    use crate::net::http2::preface;
    use crate::net::http2::testing::WIDE_BYTES;

    const LIST: &str = "10.0.0.1:1;10.0.0.2:1";
    /// Precedes a value of `:authority` that enters the table.
    const NEW_AUTHORITY: &[u8] = b"\x41";
    /// Stands for the header that entered the table last.
    const LATEST_ENTRY: &[u8] = b"\xbe";

    /// Puts the header between `:method: POST` and another one.
    fn headers(name: &[u8], value: &[u8]) -> Vec<u8> {
        frame(HEADERS, &[b"\x83", name, value, b"\x00\x01a\x01b"].concat())
    }

    fn plain(text: &str) -> Vec<u8> {
        let mut string = Vec::new();
        put_length(&mut string, text.len());
        [string, text.into()].concat()
    }

    fn huffman(text: &str) -> Vec<u8> {
        let mut code = Vec::new();
        httlib_huffman::encode(text.as_bytes(), &mut code).unwrap();
        [vec![HUFFMAN | code.len() as u8], code].concat()
    }

    #[test]
    fn only_an_invalid_authority_is_replaced_however_it_is_written_and_cut() {
        let long = "10.0.0.1:7800%2C".repeat(20);
        let blanked = |text: &str| plain(&"x".repeat(text.len()));
        for (name, value, expected) in [
            (NEW_AUTHORITY, plain("host:1"), plain("host:1")),
            (b"\x44", plain(LIST), plain(LIST)),
            (NEW_AUTHORITY, huffman(LIST), blanked(LIST)),
            (b"\x01", plain(LIST), blanked(LIST)),
            (b"\x40\x0a:authority", plain(&long), blanked(&long)),
        ] {
            let data = frame(DATA, &headers(name, &value));
            let stream = [&data[..], &headers(name, &value), &data].concat();
            for piece_bytes in [1, 7, 1000] {
                let mut reader = LenientAuthority::new(());
                let pieces = stream.chunks(piece_bytes);
                let output = Vec::from_iter(pieces.flat_map(|piece| reader.take_in(piece)));
                assert_eq!(output, [&data[..], &headers(name, &expected), &data].concat());
            }
        }
    }

    proptest! {
        #[test]
        fn any_block_stays_one_whole_frame(flags: u8, block: Vec<u8>) {
            let mut input = Vec::new();
            FrameHeader { payload_bytes: block.len(), kind: HEADERS, flags, stream: 1 }.write(&mut input);
            input.extend(block);
            let output = LenientAuthority::new(()).take_in(&input);
            prop_assert_eq!(FrameHeader::parse(&output).unwrap().frame_bytes(), output.len());
        }
    }

    /// The two ends of a connection on which a client has made three calls: with the list of addresses,
    /// with the same by its index, and with one host. An `h2` client could not, so the bytes are put
    /// together here.
    async fn three_calls() -> (DuplexStream, DuplexStream) {
        const END_STREAM_AND_HEADERS: u8 = 0x5;
        const POST_TO_HTTP_ROOT: &[u8] = b"\x83\x86\x84";
        let mut bytes = [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", &frame(SETTINGS, &[])[..]].concat();
        for (stream, authority) in [
            (1, [NEW_AUTHORITY, &huffman(LIST)].concat()),
            (3, LATEST_ENTRY.to_vec()),
            (5, [NEW_AUTHORITY, &plain("host:1")].concat()),
        ] {
            let block = [POST_TO_HTTP_ROOT, &authority].concat();
            let flags = END_STREAM_AND_HEADERS;
            FrameHeader { payload_bytes: block.len(), kind: HEADERS, flags, stream }
                .write(&mut bytes);
            bytes.extend(block);
        }
        let (mut client, server) = duplex(WIDE_BYTES);
        client.write_all(&bytes).await.unwrap();
        (client, server)
    }

    async fn authorities_that_h2_accepts(socket: impl Socket) -> Vec<String> {
        let mut server = h2::server::handshake(socket).await.unwrap();
        let mut authorities = Vec::new();
        while let Ok(Some(call)) = timeout(Duration::from_secs(1), server.accept()).await {
            let (request, _) = call.unwrap();
            authorities.push(request.uri().authority().unwrap().to_string());
        }
        authorities
    }

    #[tokio::test(start_paused = true)]
    async fn h2_alone_refuses_a_list_of_addresses() {
        let (_client, server) = three_calls().await;
        assert_eq!(authorities_that_h2_accepts(server).await, ["host:1"]);
    }

    #[tokio::test(start_paused = true)]
    async fn h2_accepts_a_list_of_addresses_through_the_wrapper() {
        let (_client, mut server) = three_calls().await;
        let preface = preface::read(&mut server).await.unwrap();
        let wrapped = Connection::new(Box::new(lenient(server))).starting_with(preface);
        let blanked = "x".repeat(LIST.len());
        assert_eq!(authorities_that_h2_accepts(wrapped).await, [&blanked, &blanked, "host:1"]);
    }
}
