//! Why a request failed, and one line that tells an operator the cause and the cure.
//!
//! A store's own message may quote the request, with its key id and session token. So a line repeats
//! only the store's error code and region, and of the request only the scheme, host and port.

use std::error::Error;
use std::{fmt, io, iter};

use bytes::Bytes;
use http::{Response, StatusCode, Uri};
use serde::Deserialize;
use tokio_rustls::rustls;

const MAX_LINE_CHARS: usize = 300;
const MAX_WORD_BYTES: usize = 64;

#[derive(Debug)]
pub(super) struct Failure {
    origin: String,
    /// `false` if the request was to a service that hands out keys.
    is_for_store: bool,
    cause: Cause,
}

#[derive(Debug)]
pub(super) enum Cause {
    BadAddress,
    Lookup(io::Error),
    Connect(io::Error),
    Handshake(io::Error),
    NotHttp,
    /// The connection ended before the answer did.
    Broken(Box<dyn Error + Send + Sync>),
    /// An answer that S3 would not give.
    Foreign(StatusCode),
    Refused(Refusal),
}

/// An error in S3's own form.
#[derive(Debug)]
pub(super) struct Refusal {
    status: StatusCode,
    code: String,
    /// Where the store says that the bucket is.
    region: Option<String>,
}

/// A refusal that is an answer about an object, and no fault.
#[derive(PartialEq, Eq)]
pub(super) enum Meaning {
    NoSuchObject,
    PastTheEnd,
}

pub(super) fn meaning(error: &object_store::Error) -> Option<Meaning> {
    match find(error)? {
        Failure { is_for_store: true, cause: Cause::Refused(refusal), .. } => {
            match refusal.code.as_str() {
                "NoSuchKey" => Some(Meaning::NoSuchObject),
                "InvalidRange" => Some(Meaning::PastTheEnd),
                _ => None,
            }
        }
        _ => None,
    }
}

pub(super) fn describe(error: &object_store::Error) -> String {
    let text = find(error).map_or_else(|| innermost(error).to_string(), Failure::to_string);
    text.chars().filter(|letter| !letter.is_control()).take(MAX_LINE_CHARS).collect()
}

fn find(error: &object_store::Error) -> Option<&Failure> {
    innermost(error).downcast_ref()
}

fn innermost<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    iter::successors(Some(error), |&outer| outer.source()).last().unwrap_or(error)
}

impl Failure {
    pub(super) fn new(uri: &Uri, is_for_store: bool, cause: Cause) -> Self {
        let scheme = uri.scheme_str().unwrap_or_default();
        let port = uri.port().map(|port| format!(":{port}")).unwrap_or_default();
        let origin = format!("{scheme}://{}{port}", uri.host().unwrap_or_default());
        Self { origin, is_for_store, cause }
    }
}

impl Error for Failure {}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { origin, cause, .. } = self;
        let problem = cause.problem();
        if self.is_for_store {
            write!(out, "{origin} {problem}: {}", cause.cure())
        } else {
            let cure = "check the web identity or the machine's role, or set AWS_ACCESS_KEY_ID";
            write!(out, "cannot get keys, since {origin} {problem}: {cure}")
        }
    }
}

impl From<hyper::Error> for Cause {
    fn from(error: hyper::Error) -> Self {
        if error.is_parse() { Self::NotHttp } else { Self::Broken(error.into()) }
    }
}

impl Cause {
    /// Whether the same request might succeed a moment later.
    pub(super) fn may_pass(&self) -> bool {
        match self {
            Self::Connect(_) | Self::Broken(_) => true,
            Self::Handshake(error) => tls_error(error).is_none(),
            Self::Foreign(status) | Self::Refused(Refusal { status, .. }) => is_overload(*status),
            Self::BadAddress | Self::Lookup(_) | Self::NotHttp => false,
        }
    }

    /// Follows the server's address.
    fn problem(&self) -> String {
        match self {
            Self::BadAddress => "is not a valid address".into(),
            Self::Lookup(error) => format!("has a name that does not resolve ({error})"),
            Self::Connect(error) => match error.kind() {
                io::ErrorKind::ConnectionRefused => "refuses connections".into(),
                io::ErrorKind::TimedOut => "does not answer".into(),
                _ => format!("cannot be reached ({error})"),
            },
            Self::Handshake(error) => match tls_error(error) {
                Some(rustls::Error::InvalidMessage(_)) => "does not speak TLS".into(),
                _ => format!("failed the TLS handshake ({error})"),
            },
            Self::NotHttp => "does not speak plain HTTP".into(),
            Self::Broken(error) => format!("broke the connection ({})", innermost(&**error)),
            Self::Foreign(status) if is_overload(*status) => format!("answers {status}"),
            Self::Foreign(status) => format!("answers {status}, and not as S3 would"),
            Self::Refused(refusal) => format!("{} ({})", refusal.explain().0, refusal.code),
        }
    }

    fn cure(&self) -> String {
        let cure = match self {
            Self::BadAddress | Self::Lookup(_) => "check bucket.endpoint and bucket.region",
            Self::Connect(_) => "start the store, or check bucket.endpoint and the network",
            Self::Handshake(error) => match tls_error(error) {
                Some(rustls::Error::InvalidCertificate(_)) => {
                    "check the host in bucket.endpoint, or name its authority in SSL_CERT_FILE"
                }
                _ => "if the store has no TLS, write http:// in bucket.endpoint",
            },
            Self::Broken(_) => "check the store and the network",
            Self::Foreign(status) if is_overload(*status) => "check the store",
            Self::NotHttp | Self::Foreign(_) => {
                "check that bucket.endpoint has the port of the S3 API, and https:// if that has TLS"
            }
            Self::Refused(refusal) => return refusal.explain().1,
        };
        cure.to_owned()
    }
}

fn is_overload(status: StatusCode) -> bool {
    (status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED)
        || status == StatusCode::TOO_MANY_REQUESTS
}

fn tls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

/// S3 answers with an `Error`, and STS wraps one in an `ErrorResponse`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ErrorXml {
    code: Option<String>,
    region: Option<String>,
    error: Option<Box<ErrorXml>>,
}

impl Refusal {
    /// `None` if the answer is not in S3's form.
    pub(super) fn parse(answer: &Response<Bytes>) -> Option<Self> {
        let is_word = |text: &String| {
            let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
            (1..=MAX_WORD_BYTES).contains(&text.len()) && text.bytes().all(is_allowed)
        };
        let mut xml: ErrorXml = quick_xml::de::from_reader(&answer.body()[..]).ok()?;
        if let Some(inner) = xml.error.take() {
            xml = *inner;
        }
        let header = answer.headers().get("x-amz-bucket-region");
        let in_header = header.and_then(|region| region.to_str().ok()).map(str::to_owned);
        let region = xml.region.or(in_header).filter(is_word);
        Some(Self { status: answer.status(), code: xml.code.filter(is_word)?, region })
    }

    /// The problem and its cure.
    fn explain(&self) -> (&'static str, String) {
        const WRONG_REGION: &str = "has the bucket in another region";
        let (problem, cure) = match self.code.as_str() {
            "InvalidAccessKeyId" => ("does not know the key id", "check AWS_ACCESS_KEY_ID"),
            "SignatureDoesNotMatch" => ("refuses the secret key", "check AWS_SECRET_ACCESS_KEY"),
            "ExpiredToken" | "InvalidToken" | "InvalidTokenId" => {
                ("refuses the session token", "renew or unset AWS_SESSION_TOKEN, and restart")
            }
            "AccessDenied" | "AllAccessDisabled" => (
                "denies access",
                "allow these keys s3:GetObject, s3:PutObject, s3:DeleteObject and s3:ListBucket",
            ),
            "NoSuchBucket" => ("has no such bucket", "create it, or fix bucket.url"),
            "InvalidBucketName" => ("allows no bucket of that name", "fix bucket.url"),
            "AuthorizationHeaderMalformed"
            | "PermanentRedirect"
            | "TemporaryRedirect"
            | "IllegalLocationConstraintException"
            | "InvalidRegion" => match &self.region {
                Some(region) => return (WRONG_REGION, format!("set bucket.region to {region}")),
                None => (WRONG_REGION, "check bucket.region"),
            },
            "RequestTimeTooSkewed" => {
                ("finds this machine's clock far from its own", "set both clocks, as with NTP")
            }
            "XAmzContentSHA256Mismatch" | "BadDigest" => {
                ("got a damaged upload", "check the network, and any proxy on the way")
            }
            "XMinioStorageFull" | "QuotaExceeded" => ("is full", "give the bucket more room"),
            _ if is_overload(self.status) => ("is overloaded or failing", "check the store"),
            _ => ("refuses the request", "look that code up in the store's manual"),
        };
        (problem, cure.to_owned())
    }
}
