//! The connection to one node, and what it shows of why an answer is late.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, timeout_at};
use tonic::transport::{Channel, Endpoint};

#[cfg(not(feature = "unstable-simulation"))]
use crate::net::connect;
#[cfg(feature = "unstable-simulation")]
use crate::net::simulation::connect;
use crate::net::{NO_PING_TIMEOUT, StallGuard, Traffic};

/// Far above any one stream's window, so that a stream that is not read does not stall the others.
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;
const MAX_FRAME_BYTES: u32 = 1 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A frozen node keeps its sockets open, and so does a firewall that has forgotten them. Only
/// silence after a ping gives either away.
pub(crate) const PING_INTERVAL: Duration = Duration::from_secs(1);
const STALL_TIMEOUT: Duration = Duration::from_secs(3);
/// A resolver tries its second server after 5 s. A name that takes longer than this is a failure.
const MAX_LOOKUP_ALLOWANCE: Duration = Duration::from_secs(12);
const LOOKUP_POLL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(crate) struct Connection {
    received: Arc<Traffic>,
    latest_lookup: Mutex<Option<Lookup>>,
}

#[derive(Clone, Copy)]
struct Lookup {
    began: Instant,
    ended: Option<Instant>,
}

impl Connection {
    /// A channel that connects, and looks the host up, on first use and after each break.
    pub(crate) fn channel(self: &Arc<Self>, endpoint: Endpoint, address: &str) -> Channel {
        let connection = self.clone();
        let address = address.to_owned();
        let connector = tower::service_fn(move |_| {
            let connection = connection.clone();
            let address = address.clone();
            async move { connection.connect(&address).await.map(TokioIo::new) }
        });
        endpoint
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_while_idle(true)
            .keep_alive_timeout(NO_PING_TIMEOUT)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_frame_size(MAX_FRAME_BYTES)
            // Late answers to calls that were given up on must not end the connection.
            .http2_max_local_error_reset_streams(None)
            .connect_with_connector_lazy(connector)
    }

    async fn connect(&self, address: &str) -> io::Result<impl AsyncRead + AsyncWrite + use<>> {
        let began = Instant::now();
        *self.latest_lookup.lock() = Some(Lookup { began, ended: None });
        let addresses = tokio::net::lookup_host(address).await;
        *self.latest_lookup.lock() = Some(Lookup { began, ended: Some(Instant::now()) });
        let stream = connect(addresses?, CONNECT_TIMEOUT).await?;
        Ok(StallGuard::new(stream, STALL_TIMEOUT, self.received.clone()))
    }

    /// What all the sockets to this node have received so far, the answers to pings included.
    pub(crate) fn received_bytes(&self) -> u64 {
        self.received.total_bytes()
    }

    /// When the latest of those bytes came.
    pub(crate) fn heard_at(&self) -> Option<Instant> {
        self.received.counted_at()
    }

    /// Waits for an answer until `deadline`, plus the time that it takes to look the host up.
    pub(crate) async fn wait_for<T>(
        &self,
        deadline: Instant,
        answer: impl Future<Output = T>,
    ) -> Option<T> {
        let began = Instant::now();
        let mut answer = std::pin::pin!(answer);
        let mut allowance = Duration::ZERO;
        loop {
            if let Ok(answer) = timeout_at(deadline + allowance, &mut answer).await {
                return Some(answer);
            }
            allowance = Some(self.lookup_time_since(began)).filter(|&time| time > allowance)?;
        }
    }

    /// How much of the time since `start` went to looking the host up. A look-up that is still
    /// running is taken to last a little longer.
    pub(crate) fn lookup_time_since(&self, start: Instant) -> Duration {
        self.latest_lookup.lock().map_or(Duration::ZERO, |Lookup { began, ended }| {
            let ended = ended.unwrap_or_else(|| Instant::now() + LOOKUP_POLL);
            ended.min(began + MAX_LOOKUP_ALLOWANCE) - began.max(start)
        })
    }

    /// Waits for an answer for as long as the node gives a sign of life within each `max_silence`, which
    /// must be longer than the time between two pings.
    pub(crate) async fn wait_while_alive<T>(
        &self,
        max_silence: Duration,
        answer: impl Future<Output = T>,
    ) -> Option<T> {
        let mut answer = std::pin::pin!(answer);
        loop {
            let before = self.received.total_bytes();
            let answer = self.wait_for(Instant::now() + max_silence, &mut answer).await;
            if answer.is_some() || self.received.total_bytes() == before {
                return answer;
            }
        }
    }

    /// As [`Self::wait_for`], for an answer that may be large. The answer is waited for as long as
    /// bytes keep arriving.
    pub(crate) async fn wait_for_page<T>(
        &self,
        deadline: Instant,
        page: impl Future<Output = T>,
    ) -> Option<T> {
        let began = Instant::now();
        let mut page = std::pin::pin!(page);
        if let Some(page) = self.wait_for(deadline, &mut page).await {
            return Some(page);
        }
        self.received.wait_while_flowing(began, page).await
    }
}
