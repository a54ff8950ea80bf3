//! The little of HTTP/2's wire format, from RFC 9113, that the workarounds share.
//!
//! A client begins with a fixed preface. After that, both sides send only frames:
//!
//! ```text
//! length of the payload (3 bytes) | kind (1) | flags (1) | stream (4) | payload
//! ```

use bytes::{Buf, BufMut};

pub const PREFACE_BYTES: usize = 24;
pub const FRAME_HEADER_BYTES: usize = 9;
/// Every implementation must take frames of this size.
pub const DEFAULT_FRAME_BYTES: usize = 16 << 10;
const LENGTH_BYTES: usize = 3;

pub const DATA: u8 = 0x0;
pub const HEADERS: u8 = 0x1;
pub const SETTINGS: u8 = 0x4;
pub const GOAWAY: u8 = 0x7;
pub const WINDOW_UPDATE: u8 = 0x8;

/// The stream of the frames that concern the connection as a whole.
const CONNECTION_STREAM: u32 = 0;
const NO_FLAGS: u8 = 0;

#[derive(Clone, Copy)]
pub struct FrameHeader {
    pub payload_bytes: usize,
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
}

impl FrameHeader {
    /// `None` if `bytes` end before the header does.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut header = bytes.get(..FRAME_HEADER_BYTES)?;
        Some(Self {
            payload_bytes: header.get_uint(LENGTH_BYTES) as usize,
            kind: header.get_u8(),
            flags: header.get_u8(),
            stream: header.get_u32(),
        })
    }

    pub fn write(self, mut output: impl BufMut) {
        output.put_uint(self.payload_bytes as u64, LENGTH_BYTES);
        output.put_u8(self.kind);
        output.put_u8(self.flags);
        output.put_u32(self.stream);
    }

    /// The size of the header and the payload together.
    pub fn frame_bytes(self) -> usize {
        FRAME_HEADER_BYTES + self.payload_bytes
    }
}

/// A frame for the connection as a whole.
pub fn frame(kind: u8, payload: &[u8]) -> Vec<u8> {
    let payload_bytes = payload.len();
    let mut frame = Vec::new();
    FrameHeader { payload_bytes, kind, flags: NO_FLAGS, stream: CONNECTION_STREAM }
        .write(&mut frame);
    frame.put_slice(payload);
    frame
}
