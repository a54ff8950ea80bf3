//! An accepted connection as the servers take it: counted, and closed when its memory is needed.
//!
//! Every read and write first asks the connection's [`Meter`] whether the pool has closed it. The server
//! then sees an ordinary I/O error, and drops the connection with all that the connection holds.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::transport::server::Connected;

use crate::net::connection::Connection;
use crate::net::http2::frame_size::{ChangedSettings, added_buffer_bytes};
use crate::net::http2::receipts::WithReceipts;
use crate::net::http2::windows::{FrameScanner, Windows};
use crate::net::memory::{Charge, Meter};
use crate::net::port::Port;
use crate::net::slots::ClientSlot;

/// What an idle connection takes, with TLS.
const CONNECTION_BYTES: usize = 48 << 10;

/// What each call learns of the connection that it came on.
#[derive(Clone)]
pub struct Origin<Q> {
    /// Shared by all the connections from one address.
    pub quota: Q,
    pub meter: Arc<Meter>,
    pub windows: Arc<Windows>,
}

pub struct Metered<Q> {
    connection: WithReceipts<Connection>,
    origin: Origin<Q>,
    /// These two only on a port that serves gRPC to clients.
    frames: Option<FrameScanner>,
    settings: Option<ChangedSettings>,
    has_yielded: bool,
    /// For the connection itself, and its read buffer.
    charge: Charge,
    _slot: ClientSlot<Q>,
}

impl<Q: Clone> Metered<Q> {
    pub(super) fn new(
        connection: Connection,
        port: Port,
        slot: ClientSlot<Q>,
        meter: Arc<Meter>,
    ) -> Self {
        let charge = meter.charge(CONNECTION_BYTES);
        let to_acknowledge = port.speaks_http2().then(|| meter.received.clone());
        Self {
            connection: WithReceipts::new(connection, to_acknowledge),
            origin: Origin { quota: slot.quota().clone(), windows: Windows::new(&meter), meter },
            frames: port.serves_clients_calls().then(FrameScanner::new),
            settings: port.serves_clients_calls().then(ChangedSettings::default),
            has_yielded: false,
            charge,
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
        // An overdrawn pool makes each read yield first. Otherwise many connections could each read
        // megabytes before the closed ones are dropped.
        self.has_yielded = !self.has_yielded && self.meter().is_pool_overdrawn();
        if self.has_yielded {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let filled = buffer.filled().len();
        ready!(Pin::new(&mut self.connection).poll_read(context, buffer))?;
        let read = &buffer.filled()[filled..];
        self.meter().received.count(read.len());
        if let Some(frames) = &mut self.frames {
            let cost = frames.scan(read);
            let bytes = CONNECTION_BYTES + added_buffer_bytes(frames.largest_frame_bytes);
            self.origin.windows.arrived(cost);
            if bytes > self.charge.bytes() {
                self.charge.resize(bytes);
            }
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
        self.meter().check_open(context)?;
        let changed = self.settings.as_mut().and_then(|settings| settings.in_place_of(&parts[0]));
        let connection = Pin::new(&mut self.connection);
        let written = ready!(match changed {
            Some(settings) => connection.poll_write(context, &settings),
            None => connection.poll_write_vectored(context, parts),
        })?;
        self.settings.iter_mut().for_each(|settings| settings.note_written(written));
        self.meter().sent.count(written);
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        self.connection.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.meter().check_open(context)?;
        Pin::new(&mut self.connection).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.meter().check_open(context)?;
        Pin::new(&mut self.connection).poll_shutdown(context)
    }
}
