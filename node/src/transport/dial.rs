//! Opens connections to other nodes, with the certificate that is in force at the time.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio_rustls::rustls::pki_types::ServerName;
use tonic::transport::{Channel, Endpoint};

use crate::auth::{PEER_NAME, Security};
use crate::types::version::SharedVersion;

#[derive(Clone, Default)]
pub struct Dialer {
    pub security: Arc<Security>,
    /// Every call names it.
    pub active_version: SharedVersion,
}

impl Dialer {
    /// A channel that connects, and looks the host up, on first use and after each break.
    pub(super) fn channel(&self, address: &str) -> Channel {
        // Addresses are checked when they are configured. A bad one that got here fails every call.
        let endpoint = Endpoint::from_shared(format!("http://{address}"))
            .unwrap_or_else(|_| Endpoint::from_static("no-such-scheme://invalid"))
            .connect_timeout(Duration::from_secs(1))
            .http2_keep_alive_interval(Duration::from_secs(1))
            .keep_alive_timeout(Duration::from_secs(3));
        if self.security.tls().is_none() {
            return endpoint.connect_lazy();
        }
        let (security, address) = (self.security.clone(), address.to_owned());
        endpoint.connect_with_connector_lazy(tower::service_fn(move |_| {
            let (tls, address) = (security.tls(), address.clone());
            async move {
                let stream = TcpStream::connect(address).await?;
                stream.set_nodelay(true)?;
                let name = ServerName::try_from(PEER_NAME).map_err(io::Error::other)?;
                let tls = tls.ok_or_else(|| io::Error::other("TLS is off"))?;
                tls.dialer.connect(name, stream).await.map(TokioIo::new)
            }
        }))
    }
}
