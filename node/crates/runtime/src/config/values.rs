//! Sizes, durations, addresses and names, as people write them. An error says what would do.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

/// Longer than anyone means, and short enough to add to a clock.
const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

pub fn size(text: &str) -> Result<u64, String> {
    let size = text.trim().parse::<bytesize::ByteSize>();
    size.map(|size| size.0).map_err(|_| "write a size such as 16KiB or 256MiB".to_owned())
}

pub fn duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text.trim()) {
        Ok(Duration::ZERO) => Err("it must be above zero".into()),
        Ok(duration) => Ok(duration.min(MAX_DURATION)),
        Err(_) => Err("write a duration with its unit, such as 500ms, 5s or 72h".into()),
    }
}

pub(super) fn one_of<T: Copy>(choices: &'static [(&str, T)]) -> impl Fn(&str) -> Result<T, String> {
    move |text| {
        let choice = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        choice.map(|(_, value)| *value).ok_or_else(|| {
            let names: Vec<&str> = choices.iter().map(|(name, _)| *name).collect();
            format!("write one of {}", names.join(", "))
        })
    }
}

/// `HOST:PORT`. The host need not resolve yet.
pub fn address(text: &str) -> Result<String, String> {
    let authority = text.trim().parse::<http::uri::Authority>().ok();
    let complete = authority.filter(|parsed| parsed.port().is_some() && !parsed.host().is_empty());
    let address =
        complete.map(|parsed| parsed.to_string()).filter(|address| !address.contains('@'));
    address.ok_or_else(|| "write an address as HOST:PORT, such as 127.0.0.1:7400".to_owned())
}

/// The host of a `HOST:PORT`.
pub fn host_of(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(host, _)| host)
}

/// Whether a `HOST:PORT` stands for every interface.
pub fn is_wildcard(address: &str) -> bool {
    // The resolver also takes `0` and `0.0` for 0.0.0.0.
    let is_short_form = host_of(address).split('.').all(|part| part.parse() == Ok(0_u32));
    let is_unspecified = |parsed: SocketAddr| parsed.ip().to_canonical().is_unspecified();
    is_short_form || address.parse().is_ok_and(is_unspecified)
}

pub fn node_name(text: &str) -> Result<String, String> {
    let is_allowed = |letter: char| !letter.is_control() && !matches!(letter, ',' | '=');
    if (1..=255).contains(&text.len()) && text.chars().all(is_allowed) && text == text.trim() {
        Ok(text.to_owned())
    } else {
        Err("a name has 1 to 255 bytes, with no comma, equals sign or control character".into())
    }
}

/// `NAME=HOST:PORT,...`
pub(super) fn cluster(text: &str) -> Result<BTreeMap<String, String>, String> {
    let mut founders = BTreeMap::new();
    for founder in text.split(',').filter(|founder| !founder.trim().is_empty()) {
        let (name, peer_address) =
            founder.split_once('=').ok_or("write each node as NAME=HOST:PORT")?;
        let name = node_name(name.trim())?;
        let peer_address = address(peer_address)?;
        if founders.contains_key(&name) || founders.values().any(|other| *other == peer_address) {
            return Err(format!("{name}={peer_address} repeats a name or an address"));
        }
        founders.insert(name, peer_address);
    }
    // An empty variable must not quietly found a cluster of one.
    if founders.is_empty() { Err("it lists no node".into()) } else { Ok(founders) }
}

/// `HOST:PORT,...`
pub(super) fn addresses(text: &str) -> Result<Vec<String>, String> {
    text.split(',').map(address).collect()
}

/// `NAME,...`
pub(super) fn node_names(text: &str) -> Result<Vec<String>, String> {
    text.split(',').map(|name| node_name(name.trim())).collect()
}

/// Lets a flag or a variable take back what the file has set.
pub fn or_none<T>(text: &str, parse: fn(&str) -> Result<T, String>) -> Result<Option<T>, String> {
    if matches!(text.trim(), "" | "none") { Ok(None) } else { parse(text).map(Some) }
}

/// An empty variable must not quietly turn TLS or tokens off.
pub(super) fn path(text: &str) -> Result<PathBuf, String> {
    if text.is_empty() { Err("it names no file".into()) } else { Ok(text.into()) }
}

pub(super) fn count(text: &str) -> Result<usize, String> {
    let count = text.trim().parse().ok().filter(|count| (8..=1_000_000).contains(count));
    count.ok_or_else(|| "write a number from 8 to 1000000".to_owned())
}

pub(super) fn threads(text: &str) -> Result<usize, String> {
    let count = text.trim().parse().ok().filter(|count| *count <= 256);
    count.ok_or_else(|| "write a number from 0 to 256".to_owned())
}
