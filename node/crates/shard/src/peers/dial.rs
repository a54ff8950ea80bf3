//! Opens connections to other nodes, with the certificate that is in force at the time.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use raftlog_client::net::{NO_PING_TIMEOUT, StallGuard, Traffic};
use raftlog_runtime::auth::{PEER_NAME, Security};
use raftlog_runtime::env::{Env, Socket};
use raftlog_runtime::timing::Timing;
use raftlog_state::version::SharedVersion;
use tokio_rustls::rustls::pki_types::ServerName;
use tonic::transport::{Channel, Endpoint};

#[derive(Clone)]
pub struct Dialer {
    pub env: Env,
    pub security: Arc<Security>,
    pub timing: Timing,
    /// Every call names this version.
    pub active_version: SharedVersion,
}

impl Dialer {
    /// A channel that connects, and looks the host up, on first use and after each break.
    pub(super) fn channel(
        &self,
        address: &str,
        stall_limit: Duration,
        received: Arc<Traffic>,
    ) -> Channel {
        let dialer = self.clone();
        let address = address.to_owned();
        let connector = tower::service_fn(move |_| {
            let dialer = dialer.clone();
            let address = address.clone();
            let received = received.clone();
            async move { dialer.connect(&address, stall_limit, received).await.map(TokioIo::new) }
        });
        // Whichever thread asks first, Raft's thread serves the connection.
        let _entered = self.env.enter();
        // The connector has the address. This URI only fills in each call's `:authority`.
        Endpoint::from_static("http://peer")
            .http2_keep_alive_interval(self.timing.ping_interval)
            .keep_alive_while_idle(true)
            .keep_alive_timeout(NO_PING_TIMEOUT)
            // Late answers to calls that were given up on must not end the connection.
            .http2_max_local_error_reset_streams(None)
            .connect_with_connector_lazy(connector)
    }

    async fn connect(
        &self,
        address: &str,
        stall_limit: Duration,
        received: Arc<Traffic>,
    ) -> io::Result<Box<dyn Socket>> {
        let connected = self.env.connect(address, self.timing.connect).await?;
        let socket = Box::new(StallGuard::new(connected, stall_limit, received));
        let Some(tls) = self.security.tls() else { return Ok(socket) };
        let name = ServerName::try_from(PEER_NAME).map_err(io::Error::other)?;
        Ok(Box::new(tls.dialer.connect(name, socket).await?))
    }

    #[cfg(any(test, feature = "test-support"))]
    pub fn for_test() -> Self {
        Self {
            env: Env::os(),
            security: Arc::default(),
            timing: Timing::default(),
            active_version: SharedVersion::default(),
        }
    }
}
