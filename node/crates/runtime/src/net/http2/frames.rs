//! The little of HTTP/2's wire format, from RFC 9113, that is handled below the library.

use bytes::BufMut;

pub const PREFACE_BYTES: usize = 24;
pub const FRAME_HEADER_BYTES: usize = 9;

pub const DATA: u8 = 0x0;
pub const SETTINGS: u8 = 0x4;
const GOAWAY: u8 = 0x7;
const WINDOW_UPDATE: u8 = 0x8;

/// Every implementation must take frames of this size.
pub const DEFAULT_FRAME_BYTES: usize = 16 << 10;

const INADEQUATE_SECURITY: u32 = 0xc;

/// The empty SETTINGS frame with which a server must begin, and then a GOAWAY.
pub fn refusal(cause: &str) -> Vec<u8> {
    let last_stream = 0_u32.to_be_bytes();
    let goaway = [&last_stream, &INADEQUATE_SECURITY.to_be_bytes(), cause.as_bytes()].concat();
    [frame(SETTINGS, &[]), frame(GOAWAY, &goaway)].concat()
}

/// A sign of life that every implementation takes, and none answers: one more byte of window.
pub fn receipt() -> Vec<u8> {
    frame(WINDOW_UPDATE, &1_u32.to_be_bytes())
}

/// A frame for the connection as a whole.
pub fn frame(kind: u8, payload: &[u8]) -> Vec<u8> {
    let (length_bytes, flags, stream) = (3, 0, 0);
    let mut frame = Vec::new();
    frame.put_uint(payload.len() as u64, length_bytes);
    frame.put_u8(kind);
    frame.put_u8(flags);
    frame.put_u32(stream);
    frame.put_slice(payload);
    frame
}
