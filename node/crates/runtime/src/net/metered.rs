//! An accepted connection as the servers take it: counted, and closed when its memory is needed.
//!
//! It also sends *receipts*. On a thin link a caller's pings wait behind its own upload, and HTTP/2
//! says nothing until half a window has arrived. The caller would take that silence for a dead
//! node, so while data keeps arriving, a small frame goes back twice a second.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::transport::server::Connected;

use crate::env::Instant;
use crate::net::Port;
use crate::net::connection::{ClientSlot, Connection};
use crate::net::http2::frames;
use crate::net::http2::windows::{FrameScanner, Windows};
use crate::net::memory::{Charge, Meter};

/// What an idle connection takes, with TLS.
const CONNECTION_BYTES: usize = 48 << 10;
const RECEIPT_INTERVAL: Duration = Duration::from_millis(500);

/// What each call learns of the connection that it came on.
#[derive(Clone)]
pub struct Origin<Q> {
    /// Shared by all the connections from one address.
    pub quota: Q,
    pub meter: Arc<Meter>,
    pub windows: Arc<Windows>,
}

pub struct Metered<Q> {
    connection: Connection,
    port: Port,
    origin: Origin<Q>,
    frames: FrameScanner,
    has_yielded: bool,
    /// `None` until the server has sent its settings, which must come first.
    wrote_at: Option<Instant>,
    /// What is left of a receipt.
    unsent_frame: Bytes,
    /// For the connection itself.
    _charge: Charge,
    _slot: ClientSlot<Q>,
}

impl<Q: Clone> Metered<Q> {
    pub(crate) fn new(
        connection: Connection,
        port: Port,
        slot: ClientSlot<Q>,
        meter: Arc<Meter>,
    ) -> Self {
        let _charge = meter.charge(CONNECTION_BYTES);
        Self {
            connection,
            port,
            origin: Origin {
                quota: slot.client.quota.clone(),
                windows: Windows::new(&meter),
                meter,
            },
            frames: FrameScanner::default(),
            has_yielded: false,
            wrote_at: None,
            unsent_frame: Bytes::new(),
            _charge,
            _slot: slot,
        }
    }
}

impl<Q> Metered<Q> {
    pub fn meter(&self) -> &Arc<Meter> {
        &self.origin.meter
    }

    pub fn quota(&self) -> &Q {
        &self.origin.quota
    }

    fn is_receipt_due(&self) -> bool {
        let times = self.wrote_at.zip(self.meter().received.progressed_at());
        self.port.speaks_http2()
            && times.is_some_and(|(wrote_at, read_at)| read_at > wrote_at + RECEIPT_INTERVAL)
    }

    /// Nothing else may be written until a frame that has been begun is complete.
    fn poll_ready_to_write(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.meter().check_open(context)?;
        while !self.unsent_frame.is_empty() {
            match ready!(Pin::new(&mut self.connection).poll_write(context, &self.unsent_frame))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.unsent_frame.advance(written),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<Q: Clone + Send + Sync + 'static> Connected for Metered<Q> {
    type ConnectInfo = Origin<Q>;

    fn connect_info(&self) -> Origin<Q> {
        self.origin.clone()
    }
}

impl<Q: Unpin> AsyncRead for Metered<Q> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.meter().check_open(context)?;
        // Otherwise many connections could each read megabytes before the closed ones are dropped.
        self.has_yielded = !self.has_yielded && self.meter().is_pool_overdrawn();
        if self.has_yielded {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let is_preface = !self.connection.unread.is_empty();
        let filled = buffer.filled().len();
        ready!(Pin::new(&mut self.connection).poll_read(context, buffer))?;
        let read = &buffer.filled()[filled..];
        self.meter().received.count(read.len());
        if self.port.serves_clients_calls() && !is_preface {
            let data_bytes = self.frames.scan(read);
            self.origin.windows.arrived(data_bytes);
        }
        Poll::Ready(Ok(()))
    }
}

impl<Q: Unpin> AsyncWrite for Metered<Q> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_ready_to_write(context))?;
        let written = ready!(Pin::new(&mut self.connection).poll_write_vectored(context, parts))?;
        self.meter().sent.count(written);
        self.wrote_at = Some(Instant::now());
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        self.connection.is_write_vectored()
    }

    /// HTTP/2 flushes after each round of reading, and only between frames.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.unsent_frame.is_empty() && self.is_receipt_due() {
            self.unsent_frame = frames::receipt().into();
            self.wrote_at = Some(Instant::now());
        }
        ready!(self.poll_ready_to_write(context))?;
        Pin::new(&mut self.connection).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.meter().check_open(context)?;
        Pin::new(&mut self.connection).poll_shutdown(context)
    }
}
