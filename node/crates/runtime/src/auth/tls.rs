//! The TLS settings of the ports, and of calls to other nodes.
//!
//! Between nodes, both ends must show a certificate from the CA that is valid for [`PEER_NAME`]. So
//! any other certificate from the same CA, such as a client's, does not pass. The certificate
//! does not say which node its holder is, because each call says that. So a node needs no new certificate
//! when it moves.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::{PrivateKeyDer, UnixTime};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::rustls::{CertificateError, ClientConfig, Error, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::auth::certificates::{ADVICE, Credential, PEER_NAME, Use, certificates, is_peer};
use crate::config::Secrets;

pub struct Tls {
    pub(crate) clients: TlsAcceptor,
    pub(crate) http: TlsAcceptor,
    pub(crate) kafka: TlsAcceptor,
    /// Checks only the caller's chain. The name is left to [`is_peer`].
    pub(crate) peers: TlsAcceptor,
    pub dialer: TlsConnector,
    /// When the first of this node's certificates expires, in seconds since the Unix epoch.
    pub expires_at: i64,
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but is small and quick to build"
)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

/// For gRPC, with a new certificate that nobody has a reason to trust.
pub(super) fn throwaway() -> Result<TlsAcceptor> {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
    let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
    let config =
        ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let mut config =
        config.with_no_client_auth().with_single_cert(vec![made.cert.der().clone()], key)?;
    config.alpn_protocols = vec![b"h2".into()];
    Ok(Arc::new(config).into())
}

impl Tls {
    /// `None` if the node has no TLS. Blocks.
    pub(super) fn load(secrets: &Secrets) -> Result<Option<Self>> {
        let Secrets { ca: Some(ca), cert: Some(cert), key: Some(key), .. } = secrets else {
            return Ok(None);
        };
        let peer_cert = secrets.peer_cert.as_ref().unwrap_or(cert);
        let peer_key = secrets.peer_key.as_ref().unwrap_or(key);

        let mut roots = RootCertStore::empty();
        for authority in certificates(ca)? {
            roots
                .add(authority)
                .with_context(|| format!("{} is not a CA's certificate", ca.display()))?;
        }
        let provider = provider();
        let server = || {
            ServerConfig::builder_with_provider(provider.clone())
                .with_safe_default_protocol_versions()
        };
        let client = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?;
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.clone().into(), provider.clone())
                .build()?;
        let peer = Credential::load(peer_cert, peer_key, Use::Peer, &provider)?;
        let public = Credential::load(cert, key, Use::Server, &provider)?;
        check_peers_would_accept(&peer, &*verifier, peer_cert, ca)?;

        let expires_at = peer.expires_at.min(public.expires_at);
        let peers =
            server()?.with_client_cert_verifier(verifier).with_cert_resolver(peer.signer.clone());
        let mut dialer =
            client.with_root_certificates(roots).with_client_cert_resolver(peer.signer);
        dialer.alpn_protocols = vec![b"h2".into()];
        let public = server()?.with_no_client_auth().with_cert_resolver(public.signer);
        let speaking = |protocol: &[u8], mut config: ServerConfig| {
            config.alpn_protocols = vec![protocol.into()];
            TlsAcceptor::from(Arc::new(config))
        };
        Ok(Some(Self {
            clients: speaking(b"h2", public.clone()),
            http: speaking(b"http/1.1", public.clone()),
            kafka: TlsAcceptor::from(Arc::new(public)),
            peers: speaking(b"h2", peers),
            dialer: Arc::new(dialer).into(),
            expires_at,
        }))
    }
}

/// Runs the check that the other nodes will run, so that a mistake shows here and not in their logs.
fn check_peers_would_accept(
    peer: &Credential,
    verifier: &dyn ClientCertVerifier,
    peer_cert: &Path,
    ca: &Path,
) -> Result<()> {
    let unfit = format!("the other nodes would refuse {}", peer_cert.display());
    match verifier.verify_client_cert(&peer.chain[0], &peer.chain[1..], UnixTime::now()) {
        Ok(_) => {}
        Err(Error::InvalidCertificate(
            CertificateError::UnknownIssuer | CertificateError::BadSignature,
        )) => bail!(
            "{unfit}: {} did not issue it; give its own authority as tls.ca, and put any intermediate certificate after it in its file",
            ca.display()
        ),
        Err(error) => bail!("{unfit}: {error}; {ADVICE}"),
    }
    ensure!(is_peer(&peer.chain[0]), "{unfit}: it lacks the DNS name {PEER_NAME}; {ADVICE}");
    Ok(())
}
