//! Counts the data that waits in a connection's HTTP/2 windows.
//!
//! HTTP/2 reads whatever a stream's window allows, whether or not the call is ready for it, and
//! tells nobody how much it holds. That amount is what has come off the socket in DATA frames, less
//! what the calls have taken out of their bodies.

use std::sync::Arc;

use bytes::Buf;
use parking_lot::Mutex;

use crate::net::http2::frames::{DATA, DEFAULT_FRAME_BYTES, FRAME_HEADER_BYTES};
use crate::net::memory::{Charge, Meter};

/// How much a client may send on one call before the call takes any of it.
pub const STREAM_WINDOW_BYTES: u32 = 1 << 20;
/// What it takes to keep one frame queued, beyond its data.
const FRAME_OVERHEAD_BYTES: usize = 256;
const FULL_WINDOW_COST: usize =
    STREAM_WINDOW_BYTES as usize / DEFAULT_FRAME_BYTES * cost_of_frame(DEFAULT_FRAME_BYTES);

pub struct Windows(Mutex<Unread>);

struct Unread {
    charge: Charge,
    open_bodies: usize,
}

impl Windows {
    pub(crate) fn new(meter: &Arc<Meter>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Unread { charge: meter.charge(0), open_bodies: 0 })))
    }

    pub(crate) fn arrived(&self, bytes: usize) {
        self.0.lock().charge.grow(bytes);
    }

    /// Call it for each request's body, and keep the result with that.
    pub fn open(self: &Arc<Self>) -> Window {
        self.0.lock().open_bodies += 1;
        Window(self.clone())
    }
}

pub struct Window(Arc<Windows>);

impl Window {
    /// The call has taken one frame with so much data.
    pub fn taken(&self, data_bytes: usize) {
        self.0.0.lock().charge.shrink(cost_of_frame(data_bytes));
    }
}

impl Drop for Window {
    /// HTTP/2 throws away what was left in it, so no more than the other windows can be held.
    fn drop(&mut self) {
        let Unread { charge, open_bodies } = &mut *self.0.0.lock();
        *open_bodies -= 1;
        charge.resize(charge.bytes().min(*open_bodies * FULL_WINDOW_COST));
    }
}

/// A frame keeps the buffer that it was read into, which has its header too and is rounded up.
const fn cost_of_frame(data_bytes: usize) -> usize {
    if data_bytes == 0 { 0 } else { data_bytes + data_bytes / 2 + FRAME_OVERHEAD_BYTES }
}

/// Follows the frames in the bytes after a connection's preface.
#[derive(Default)]
pub(crate) struct FrameScanner {
    header: [u8; FRAME_HEADER_BYTES],
    header_filled: usize,
    payload_left: usize,
}

impl FrameScanner {
    /// The cost of the DATA frames that begin in these bytes.
    pub(crate) fn scan(&mut self, mut bytes: &[u8]) -> usize {
        let mut cost = 0;
        loop {
            let skipped = self.payload_left.min(bytes.len());
            self.payload_left -= skipped;
            bytes.advance(skipped);

            let copied = (FRAME_HEADER_BYTES - self.header_filled).min(bytes.len());
            bytes.copy_to_slice(&mut self.header[self.header_filled..][..copied]);
            self.header_filled += copied;
            if self.header_filled < FRAME_HEADER_BYTES {
                return cost;
            }
            let mut header = &self.header[..];
            self.header_filled = 0;
            self.payload_left = header.get_uint(3) as usize;
            if header.get_u8() == DATA {
                cost += cost_of_frame(self.payload_left);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::MemoryPool;
    use crate::net::http2::frames::{SETTINGS, frame};

    #[test]
    fn data_frames_are_counted_however_the_reads_cut_them() {
        let bytes = [
            frame(SETTINGS, &[0; 12]),
            frame(DATA, &[0; 700]),
            frame(DATA, &[]),
            frame(DATA, &[0; 5]),
        ]
        .concat();
        for read_bytes in 1..=bytes.len() {
            let mut scanner = FrameScanner::default();
            let cost: usize = bytes.chunks(read_bytes).map(|read| scanner.scan(read)).sum();
            assert_eq!(cost, 1050 + 7 + 2 * FRAME_OVERHEAD_BYTES);
        }
    }

    #[test]
    fn data_counts_until_its_call_takes_it_or_ends() {
        let pool = MemoryPool::unlimited();
        let windows = Windows::new(&pool.meter([127, 0, 0, 1].into()));
        let window = windows.open();
        windows.arrived(cost_of_frame(100) + cost_of_frame(200));
        window.taken(100);
        assert_eq!(pool.used_bytes(), cost_of_frame(200));
        drop(window);
        assert_eq!(pool.used_bytes(), 0);
    }
}
