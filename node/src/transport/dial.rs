//! Opens connections to other nodes, with the certificate that is in force at the time.

use std::io;
use std::sync::Arc;

use hyper_util::rt::TokioIo;
use tokio_rustls::rustls::pki_types::ServerName;
use tonic::transport::{Channel, Endpoint};

use crate::auth::{PEER_NAME, Security};
use crate::env::{Env, Socket};
use crate::types::timing::Timing;
use crate::types::version::SharedVersion;

#[derive(Clone)]
pub struct Dialer {
    pub env: Env,
    pub security: Arc<Security>,
    pub timing: Timing,
    /// Every call names it.
    pub active_version: SharedVersion,
}

impl Dialer {
    /// A channel that connects, and looks the host up, on first use and after each break.
    pub(super) fn channel(&self, address: &str) -> Channel {
        let (dialer, address) = (self.clone(), address.to_owned());
        let connector = tower::service_fn(move |_| {
            let (dialer, address) = (dialer.clone(), address.clone());
            async move { dialer.connect(&address).await.map(TokioIo::new) }
        });
        // The connector has the address. This URI only fills in each call's `:authority`.
        Endpoint::from_static("http://peer")
            .connect_timeout(self.timing.connect)
            .http2_keep_alive_interval(self.timing.ping_interval)
            .keep_alive_timeout(self.timing.ping_timeout)
            .connect_with_connector_lazy(connector)
    }

    async fn connect(&self, address: &str) -> io::Result<Box<dyn Socket>> {
        let socket = self.env.connect(address).await?;
        let Some(tls) = self.security.tls() else { return Ok(socket) };
        let name = ServerName::try_from(PEER_NAME).map_err(io::Error::other)?;
        Ok(Box::new(tls.dialer.connect(name, socket).await?))
    }

    #[cfg(test)]
    pub fn for_test() -> Self {
        Self {
            env: Env::os(),
            security: Arc::default(),
            timing: Timing::default(),
            active_version: SharedVersion::default(),
        }
    }
}
