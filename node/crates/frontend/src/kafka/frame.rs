//! One request's bytes, as they come off the socket.
//!
//! A request begins with its length, which is not trusted. The buffer grows with the bytes that arrive, so a
//! client that announces 100 MiB and sends nothing holds 64 KiB. All of the buffer is on the connection's meter.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use raftlog_runtime::net::{Charge, Meter};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::kafka::closed::Closed;

/// A buffer begins no larger, and grows fourfold.
const FIRST_BUFFER_BYTES: usize = 64 << 10;
/// For a read that is under way, unless its bytes keep moving.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Frame<'a> {
    input: &'a mut (dyn AsyncRead + Send + Unpin),
    meter: Arc<Meter>,
    /// What has arrived and has not been taken.
    pub buffer: Bytes,
    /// For all the memory that `buffer` is a part of.
    charge: Charge,
    length: usize,
    unread: usize,
}

async fn in_time<T>(meter: &Meter, read: impl Future<Output = io::Result<T>>) -> Result<T, Closed> {
    let outcome = meter.received.timeout_unless_flowing(TRANSFER_TIMEOUT, read).await;
    Ok(outcome.ok_or(Closed::Slow)??)
}

impl<'a> Frame<'a> {
    /// Reads the request's length, and its first bytes.
    pub async fn begin(
        input: &'a mut (dyn AsyncRead + Send + Unpin),
        meter: Arc<Meter>,
        max_length: usize,
    ) -> Result<Self, Closed> {
        let length = in_time(&meter, input.read_u32()).await? as usize;
        if length > max_length {
            return Err(Closed::TooLarge(length, max_length));
        }
        let charge = meter.charge(0);
        let mut frame = Self { input, meter, buffer: Bytes::new(), charge, length, unread: length };
        frame.fill(FIRST_BUFFER_BYTES).await?;
        Ok(frame)
    }

    pub fn length(&self) -> usize {
        self.length
    }

    /// The bytes that have not been taken, in the buffer and still to come.
    pub fn remaining(&self) -> usize {
        self.buffer.len() + self.unread
    }

    /// Reads until the buffer has `wanted` bytes, or the rest of the request.
    pub async fn fill(&mut self, wanted: usize) -> Result<(), Closed> {
        let wanted = wanted.min(self.remaining());
        if self.buffer.len() >= wanted {
            return Ok(());
        }
        self.unread = self.remaining() - wanted;
        let mut buffer = std::mem::take(&mut self.buffer).to_vec();
        let read = async {
            while buffer.len() < wanted {
                if buffer.len() == buffer.capacity() {
                    let more = FIRST_BUFFER_BYTES.max(3 * buffer.len()).min(wanted - buffer.len());
                    self.charge.resize(buffer.len() + more);
                    buffer.reserve_exact(more);
                }
                let room = buffer.capacity().min(wanted) - buffer.len();
                if self.input.read_buf(&mut (&mut buffer).limit(room)).await? == 0 {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
            Ok(())
        };
        in_time(&self.meter, read).await?;
        self.buffer = buffer.into();
        Ok(())
    }

    /// Lets go of the memory of the bytes that have been taken.
    pub fn shrink(&mut self) {
        self.buffer = Bytes::copy_from_slice(&self.buffer);
        self.charge.resize(self.buffer.len());
    }

    /// Drops so many bytes, or the rest of the request.
    pub async fn skip(&mut self, count: usize) -> Result<(), Closed> {
        let mut left = count.min(self.remaining());
        while left > 0 {
            self.fill(left.min(FIRST_BUFFER_BYTES)).await?;
            let skipped = left.min(self.buffer.len());
            self.buffer.advance(skipped);
            left -= skipped;
        }
        Ok(())
    }
}
