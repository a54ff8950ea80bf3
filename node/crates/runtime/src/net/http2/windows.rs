//! Counts the data that waits in a connection's HTTP/2 windows.
//!
//! `h2` reads whatever a stream's window allows, whether or not the call is ready for the data, and tells
//! nobody how much it holds. That amount is what has come off the socket in DATA frames, less what the calls
//! have taken out of their bodies. A [`FrameScanner`] finds the first, and each call's [`Window`] reports the
//! second. Both go by [`cost_of_frame`], so a frame is taken off the meter at the cost that it was put on.

use std::sync::Arc;

use bytes::Buf;
use parking_lot::Mutex;

use crate::net::http2::frames::{
    DATA, DEFAULT_FRAME_BYTES, FRAME_HEADER_BYTES, FrameHeader, PREFACE_BYTES,
};
use crate::net::memory::{Charge, Meter};

/// How much a client may send on one call before the call takes any of it.
pub const STREAM_WINDOW_BYTES: u32 = 1 << 20;
/// What it takes to keep one frame queued, beyond its data.
const FRAME_OVERHEAD_BYTES: usize = 256;
const FULL_WINDOW_COST: usize =
    STREAM_WINDOW_BYTES as usize / DEFAULT_FRAME_BYTES * cost_of_frame(DEFAULT_FRAME_BYTES);

/// The unread data of all the calls on one connection.
pub struct Windows(Mutex<Unread>);

struct Unread {
    charge: Charge,
    open_bodies: usize,
}

impl Windows {
    pub(crate) fn new(meter: &Arc<Meter>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Unread { charge: meter.charge(0), open_bodies: 0 })))
    }

    pub(crate) fn arrived(&self, cost: usize) {
        self.0.lock().charge.grow(cost);
    }

    /// Call this for each request, and keep the result for as long as the request's body.
    pub fn open(self: &Arc<Self>) -> Window {
        self.0.lock().open_bodies += 1;
        Window { windows: self.clone() }
    }
}

/// One call's part of the unread data.
pub struct Window {
    windows: Arc<Windows>,
}

impl Window {
    /// The call has taken one frame with so much data.
    pub fn taken(&self, data_bytes: usize) {
        self.windows.0.lock().charge.shrink(cost_of_frame(data_bytes));
    }
}

impl Drop for Window {
    /// `h2` throws away what the call has left unread, and does not say how much. What remains is at
    /// most a full window for each of the other calls.
    fn drop(&mut self) {
        let Unread { charge, open_bodies } = &mut *self.windows.0.lock();
        *open_bodies -= 1;
        charge.resize(charge.bytes().min(*open_bodies * FULL_WINDOW_COST));
    }
}

/// A frame keeps the buffer that it was read into, which has its header too and is rounded up.
const fn cost_of_frame(data_bytes: usize) -> usize {
    if data_bytes == 0 { 0 } else { data_bytes + data_bytes / 2 + FRAME_OVERHEAD_BYTES }
}

/// Follows the frames in all that a client sends.
pub(crate) struct FrameScanner {
    header: [u8; FRAME_HEADER_BYTES],
    header_filled: usize,
    /// What is left of a payload, or of the preface.
    bytes_to_skip: usize,
    pub(crate) largest_frame_bytes: usize,
}

impl FrameScanner {
    pub(crate) fn new() -> Self {
        Self {
            header: [0; FRAME_HEADER_BYTES],
            header_filled: 0,
            bytes_to_skip: PREFACE_BYTES,
            largest_frame_bytes: 0,
        }
    }

    /// The cost of the DATA frames that begin in these bytes.
    pub(crate) fn scan(&mut self, mut bytes: &[u8]) -> usize {
        let mut cost = 0;
        loop {
            let skipped = self.bytes_to_skip.min(bytes.len());
            self.bytes_to_skip -= skipped;
            bytes.advance(skipped);

            let copied = (FRAME_HEADER_BYTES - self.header_filled).min(bytes.len());
            bytes.copy_to_slice(&mut self.header[self.header_filled..][..copied]);
            self.header_filled += copied;
            let Some(header) = FrameHeader::parse(&self.header[..self.header_filled]) else {
                return cost;
            };
            self.header_filled = 0;
            self.bytes_to_skip = header.payload_bytes;
            self.largest_frame_bytes = self.largest_frame_bytes.max(header.payload_bytes);
            if header.kind == DATA {
                cost += cost_of_frame(header.payload_bytes);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::io::duplex;
    use tonic::transport::server::Connected;

    use super::*;
    use crate::net::http2::frames::{SETTINGS, frame};
    use crate::net::http2::testing::{
        LAST, MORE_FOLLOWS, accept_call, begin_call, chunks_of, metered,
    };
    use crate::net::memory::MemoryPool;

    #[test]
    fn data_frames_are_counted_however_the_reads_cut_them() {
        let bytes = [
            vec![0; PREFACE_BYTES],
            frame(SETTINGS, &[0; 12]),
            frame(DATA, &[0; 700]),
            frame(DATA, &[]),
            frame(DATA, &[0; 5]),
        ]
        .concat();
        for read_bytes in 1..=bytes.len() {
            let mut scanner = FrameScanner::new();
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

    #[tokio::test(start_paused = true)]
    async fn the_count_equals_what_h2_holds_for_a_call() {
        let (client, server) = duplex(1000);
        let pool = MemoryPool::unlimited();
        let server = metered(server, &pool);
        let window = server.connect_info().windows.open();
        let idle_bytes = pool.used_bytes();

        let (_response, mut upload) = begin_call(client).await;
        for bytes in [1, 1, 700, DEFAULT_FRAME_BYTES, 10 * DEFAULT_FRAME_BYTES + 5] {
            upload.send_data(vec![0; bytes].into(), MORE_FOLLOWS).unwrap();
        }
        upload.send_data(bytes::Bytes::new(), LAST).unwrap();
        let (body, _responder) = accept_call(server).await;
        // The paused clock moves on only once `h2` has read all that it will.
        tokio::time::sleep(Duration::from_secs(1)).await;
        let counted = pool.used_bytes() - idle_bytes;

        let chunks = chunks_of(body).await;
        assert_eq!(counted, chunks.iter().map(|chunk| cost_of_frame(chunk.len())).sum::<usize>());
        chunks.iter().for_each(|chunk| window.taken(chunk.len()));
        assert_eq!(pool.used_bytes(), idle_bytes);
    }
}
