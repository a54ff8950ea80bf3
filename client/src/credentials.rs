//! How a client checks the nodes, and what it shows them.

use std::fmt;

use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::transport::{Certificate, ClientTlsConfig};
use tonic::{Request, Status};

use crate::Error;

/// Windows editors begin a file with this character.
const BYTE_ORDER_MARK: char = '\u{feff}';

/// For [`Client::with_credentials`](crate::Client::with_credentials). The default has neither TLS
/// nor a token.
#[derive(Clone, Default)]
pub struct Credentials {
    pub(crate) tls: Option<ClientTlsConfig>,
    pub(crate) bearer: Bearer,
}

impl Credentials {
    /// Uses TLS, and trusts the certificate authorities in `pem` and no others.
    pub fn with_ca(self, pem: impl AsRef<[u8]>) -> Result<Self, Error> {
        // Files that were joined have a mark at the start of each.
        let pem = String::from_utf8_lossy(pem.as_ref()).replace(BYTE_ORDER_MARK, "");
        if !pem.contains("-----BEGIN CERTIFICATE-----") {
            return Err(Error::BadCredentials {
                problem: "the CA's file holds no certificate in PEM".into(),
            });
        }
        Ok(Self {
            tls: Some(ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem))),
            ..self
        })
    }

    /// Sends a bearer token with every call. Space around it is ignored.
    pub fn with_token(self, token: &str) -> Result<Self, Error> {
        let token = token.trim_start_matches(BYTE_ORDER_MARK).trim();
        let is_fit = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        let header =
            AsciiMetadataValue::try_from(format!("Bearer {token}")).ok().filter(|_| is_fit);
        let mut header = header.ok_or(Error::BadCredentials {
            problem: "a token is one word of ASCII, such as the file admin.token holds".into(),
        })?;
        header.set_sensitive(true);
        Ok(Self { bearer: Bearer(Some(header)), ..self })
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

/// Adds the token, if there is one, to each request.
#[derive(Clone, Default)]
pub(crate) struct Bearer(Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}
