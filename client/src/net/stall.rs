//! Ends a connection on which nothing moves, however slowly it moved before.
//!
//! HTTP/2's own check is a ping that must be answered in time. On a thin link the ping waits behind
//! megabytes, so that check would end a transfer which is going well. Here the pings have no
//! timeout. They only make sure that there is something to wait for, and any sign of life will do.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep};

use super::Traffic;

/// For HTTP/2's pings on a guarded socket.
pub const NO_PING_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
/// A link whose answers are slow also takes long to recover from a lost packet.
const WAITS_ALLOWED_FOR: u32 = 4;

pub struct StallGuard<S> {
    socket: S,
    received: Arc<Traffic>,
    limit: Duration,
    /// The longest recent wait for a sign of life. It fades with each shorter wait.
    recent_wait: Duration,
    /// The first write since the last sign of life. Without a write, silence means nothing.
    waiting_since: Option<Instant>,
    is_write_blocked: bool,
    /// Never later than the deadline. The alarm is moved only when it fires, so most calls leave it alone.
    alarm: Pin<Box<Sleep>>,
}

impl<S> StallGuard<S> {
    pub fn new(socket: S, limit: Duration, received: Arc<Traffic>) -> Self {
        Self {
            socket,
            received,
            limit,
            recent_wait: Duration::ZERO,
            waiting_since: None,
            is_write_blocked: false,
            alarm: Box::pin(sleep(limit)),
        }
    }

    fn note_life(&mut self) {
        if let Some(since) = self.waiting_since.take() {
            self.recent_wait = since.elapsed().min(self.limit).max(self.recent_wait * 3 / 4);
        }
    }

    /// A write that had to wait and then goes on shows that the other end has taken bytes.
    fn note_write(
        &mut self,
        context: &mut Context<'_>,
        written: Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let was_blocked = std::mem::replace(&mut self.is_write_blocked, written.is_pending());
        if was_blocked && written.is_ready() {
            self.note_life();
        }
        self.waiting_since.get_or_insert_with(Instant::now);
        // HTTP/2 may read nothing while it cannot write.
        if written.is_pending() { self.poll_stalled(context).map(Err) } else { written }
    }

    fn poll_stalled(&mut self, context: &mut Context<'_>) -> Poll<io::Error> {
        loop {
            ready!(self.alarm.as_mut().poll(context));
            let now = Instant::now();
            let limit = self.limit + WAITS_ALLOWED_FOR * self.recent_wait;
            let deadline = self.waiting_since.unwrap_or(now) + limit;
            if deadline <= now {
                let problem = format!("nothing has moved for {} s", limit.as_secs());
                return Poll::Ready(io::Error::new(ErrorKind::TimedOut, problem));
            }
            let next_look = deadline.min(now + self.limit);
            self.alarm.as_mut().reset(next_look);
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for StallGuard<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let filled = buffer.filled().len();
        let read = Pin::new(&mut self.socket).poll_read(context, buffer);
        if read.is_pending() {
            return self.poll_stalled(context).map(Err);
        }
        self.received.count(buffer.filled().len() - filled);
        self.note_life();
        read
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for StallGuard<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.socket).poll_write(context, bytes);
        self.note_write(context, written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.socket).poll_write_vectored(context, parts);
        self.note_write(context, written)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

    use super::*;

    const LIMIT: Duration = Duration::from_secs(4);

    fn guarded() -> (StallGuard<DuplexStream>, DuplexStream) {
        let (near, far) = tokio::io::duplex(16);
        (StallGuard::new(near, LIMIT, Arc::default()), far)
    }

    #[tokio::test(start_paused = true)]
    async fn silence_counts_only_from_the_first_unanswered_write() {
        let (mut near, _far) = guarded();
        assert!(tokio::time::timeout(10 * LIMIT, near.read_u8()).await.is_err());
        let began = Instant::now();
        near.write_u8(1).await.unwrap();
        assert_eq!(near.read_u8().await.unwrap_err().kind(), ErrorKind::TimedOut);
        assert_eq!(began.elapsed(), LIMIT);
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_transfer_outlasts_the_limit() {
        let (near, mut far) = guarded();
        let (mut answers, mut requests) = tokio::io::split(near);
        let take_slowly = async {
            for _ in 0..20 {
                sleep(LIMIT / 3).await;
                far.read_exact(&mut [0; 16]).await.unwrap();
            }
            far.write_u8(7).await
        };
        let (answer, ..) =
            tokio::join!(answers.read_u8(), requests.write_all(&[0; 320]), take_slowly);
        assert_eq!(answer.unwrap(), 7);
    }
}
