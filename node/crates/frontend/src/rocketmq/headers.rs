//! What a call's headers say: who calls, and how long it will wait.

use std::time::Duration;

use http::HeaderMap;
use raftlog_proto::limits::NAME_BYTES;
use raftlog_runtime::auth::{Caller, Security};
use raftlog_runtime::env::Instant;

/// An answer is due this long before the client's deadline, but never in the first half of the call's time.
const MARGIN: Duration = Duration::from_millis(400);
const LONGEST_CALL: Duration = Duration::from_secs(3600);

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// The header is `MQv2-HMAC-SHA1 Credential=KEY, SignedHeaders=x-mq-date-time, Signature=HEX`.
///
/// Most clients write their local time as if it were UTC, so the date's age says nothing.
pub fn caller(security: &Security, headers: &HeaderMap) -> Caller {
    let signer = || {
        let parts = text(headers, "authorization")?.strip_prefix("MQv2-HMAC-SHA1 ")?;
        let part = |name| parts.split(',').find_map(|part| part.trim().strip_prefix(name));
        // One client adds more after a slash.
        let key = part("Credential=")?.split('/').next().filter(|key| !key.is_empty())?;
        let signature = hex::decode(part("Signature=")?).ok()?;
        Some(security.signer(key, text(headers, "x-mq-date-time")?.as_bytes(), &signature))
    };
    signer().unwrap_or(Caller::Anonymous)
}

/// An id begins with its host's name, so an overlong id keeps its end, which tells a host's clients apart.
pub fn client_id(headers: &HeaderMap) -> String {
    let id = text(headers, "x-mq-client-id").unwrap_or_default();
    id[id.len().saturating_sub(NAME_BYTES)..].to_owned()
}

/// The client libraries that need something of their own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Library {
    CSharp,
    Node,
    Python,
    Rust,
    Other,
}

pub fn library(headers: &HeaderMap) -> Library {
    match text(headers, "x-mq-language").unwrap_or_default() {
        "DOTNET" | "DOT_NET" => Library::CSharp,
        // The Node client calls itself HTTP.
        "HTTP" | "NODEJS" | "NODE_JS" => Library::Node,
        "PYTHON" => Library::Python,
        "RUST" => Library::Rust,
        _ => Library::Other,
    }
}

/// By when to answer, if the client has a deadline.
pub fn deadline(headers: &HeaderMap) -> Option<Instant> {
    let timeout = text(headers, "grpc-timeout")?;
    let (count, unit) = timeout.split_at(timeout.len().checked_sub(1)?);
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    let timeout = LONGEST_CALL.min(unit * count.parse().ok()?);
    Some(Instant::now() + timeout - MARGIN.min(timeout / 2))
}
