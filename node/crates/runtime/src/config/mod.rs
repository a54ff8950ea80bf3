//! A node's configuration: every key, its default, and the checks between keys.
//!
//! A setting can come from the TOML file, a variable or a flag. These three mean the same:
//!
//! ```text
//! [timeouts]
//! flush = "2s"        RAFTLOG_TIMEOUTS_FLUSH=2s        --set timeouts.flush=2s
//! ```
//!
//! [`sources`] turns them all into one list of keys and texts, and the table in this file turns that list
//! into a [`Config`], with the parsers of [`values`]. So each setting is parsed in one way, and a mistake
//! gets the same advice wherever it was made. To add a setting, add a field, its default, and a line of
//! the table.

mod bucket;
pub mod sources;
#[cfg(test)]
mod tests;
pub mod values;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

pub use bucket::{BucketConfig, BucketUrl, Endpoint};
use raftlog_core::{LazyFlush, Options, WritePath};
use raftlog_state::limits::MIN_RETAINED_BYTES;
use tracing::level_filters::LevelFilter;
use values::{
    address, addresses, cluster, count, duration, node_name, node_names, one_of, or_none, path,
    size,
};

use crate::stage::Timeouts;
use crate::timing::Timing;

/// A mistake in how the command was called. The process exits with status 2.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(pub String);

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub name: String,
    pub data_dir: PathBuf,
    pub listen: String,
    pub peer_listen: String,
    pub http_listen: String,
    pub kafka_listen: Option<String>,
    pub rocketmq_listen: Option<String>,
    /// The founders' peer addresses, by name. Empty if none were given.
    pub cluster: BTreeMap<String, String>,
    /// Peer addresses of a cluster to join. Empty if none were given.
    pub join: Vec<String>,
    pub advertise: Option<String>,
    pub peer_advertise: Option<String>,
    pub kafka_advertise: Option<String>,
    pub rocketmq_advertise: Option<String>,
    pub insecure: bool,
    pub secrets: Secrets,
    pub connections: ConnectionLimits,
    /// `None` leaves it to the number of cores.
    pub client_threads: Option<usize>,
    pub log_level: LevelFilter,
    pub log_json: bool,
    pub summary_interval: Duration,
    pub in_memory: bool,
    pub segment_bytes: u32,
    pub write_path: WritePath,
    pub keep_cached_bytes: u64,
    pub min_free_bytes: u64,
    pub scrub: Scrub,
    pub bucket: BucketConfig,
    pub timing: Timing,
    pub dynamic: DynamicConfig,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scrub {
    pub bytes_per_second: u64,
    /// Between the end of one pass and the start of the next.
    pub interval: Duration,
}

/// Files that the node reads again when they change.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Secrets {
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub(crate) peer_cert: Option<PathBuf>,
    pub(crate) peer_key: Option<PathBuf>,
    pub tokens: Option<PathBuf>,
}

/// The limits on the connections to each port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectionLimits {
    pub in_all: usize,
    pub per_client: usize,
}

/// The settings that SIGHUP reloads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DynamicConfig {
    pub is_async: bool,
    pub lazy: LazyFlush,
    pub timeouts: Timeouts,
    pub slow_disk: Duration,
    /// Names of the nodes that should lead.
    pub preferred: Vec<String>,
    pub retention: Retention,
    pub auto_create: bool,
    /// By when a hidden record has left the disks and the bucket, unasked.
    pub erase_within: Duration,
    /// With a bucket: older records are kept only there, unless their topic says otherwise.
    pub local_age: Duration,
    /// For how long producers are asked about a held batch.
    pub transaction_max_age: Duration,
    /// For how long a Kafka group must have been idle before its positions may make room.
    pub groups_expire_after: Duration,
    /// `None` if readers are not to make way for appends.
    pub cold_read_rate: Option<ColdReadRate>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ColdReadRate {
    /// What the disk has to spare.
    Auto,
    BytesPerSecond(u64),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retention {
    pub max_age: Option<Duration>,
    pub max_bytes: Option<u64>,
}

impl DynamicConfig {
    pub fn prefers_another_to(&self, name: &str) -> bool {
        !self.preferred.is_empty() && !self.preferred.iter().any(|preferred| preferred == name)
    }
}

impl Default for Config {
    fn default() -> Self {
        let storage = Options::default();
        Self {
            name: "n1".into(),
            data_dir: PathBuf::new(),
            listen: "127.0.0.1:7400".into(),
            peer_listen: "127.0.0.1:7500".into(),
            http_listen: "127.0.0.1:7600".into(),
            kafka_listen: None,
            rocketmq_listen: None,
            cluster: BTreeMap::new(),
            join: Vec::new(),
            advertise: None,
            peer_advertise: None,
            kafka_advertise: None,
            rocketmq_advertise: None,
            insecure: false,
            secrets: Secrets::default(),
            connections: ConnectionLimits { in_all: 4096, per_client: 1024 },
            client_threads: None,
            log_level: LevelFilter::INFO,
            log_json: false,
            summary_interval: Duration::from_secs(60),
            in_memory: false,
            segment_bytes: storage.segment_bytes,
            write_path: storage.write_path,
            keep_cached_bytes: storage.keep_cached_bytes,
            min_free_bytes: 1 << 30,
            scrub: Scrub { bytes_per_second: 16 << 20, interval: Duration::from_secs(24 * 3600) },
            bucket: BucketConfig::default(),
            timing: Timing::default(),
            dynamic: DynamicConfig {
                is_async: false,
                lazy: LazyFlush {
                    interval: Duration::from_millis(500),
                    min_bytes: 16 << 10,
                    max_delay: Duration::from_secs(10),
                },
                timeouts: Timeouts {
                    page_cache: Duration::from_secs(1),
                    flush: Duration::from_secs(5),
                    quorum: Duration::from_millis(2500),
                    apply: Duration::from_secs(5),
                    slow_append: Duration::from_millis(500),
                },
                slow_disk: Duration::from_secs(2),
                preferred: Vec::new(),
                retention: Retention::default(),
                auto_create: true,
                erase_within: Duration::from_secs(7 * 24 * 3600),
                local_age: Duration::from_secs(24 * 3600),
                transaction_max_age: Duration::from_secs(12 * 3600),
                groups_expire_after: Duration::from_secs(7 * 24 * 3600),
                cold_read_rate: Some(ColdReadRate::Auto),
            },
        }
    }
}

type Setter = fn(&mut Config, &str) -> Result<(), String>;

/// Makes `KEYS` from lines of the form `"key" => field = parser;`.
macro_rules! keys {
    ($($key:literal => $($field:ident).+ = $parse:expr;)*) => {
        const KEYS: &[(&str, Setter)] = &[$(
            ($key, |config, text| $parse(text).map(|value| config.$($field).+ = value.into())),
        )*];
    };
}

keys! {
    "name" => name = node_name;
    "data_dir" => data_dir = Ok::<_, String>;
    "listen" => listen = address;
    "peer_listen" => peer_listen = address;
    "http_listen" => http_listen = address;
    "kafka_listen" => kafka_listen = address;
    "rocketmq_listen" => rocketmq_listen = address;
    "cluster" => cluster = cluster;
    "join" => join = addresses;
    "advertise" => advertise = address;
    "peer_advertise" => peer_advertise = address;
    "kafka_advertise" => kafka_advertise = address;
    "rocketmq_advertise" => rocketmq_advertise = address;
    "insecure" => insecure = one_of(SWITCH);
    "tls.ca" => secrets.ca = path;
    "tls.cert" => secrets.cert = path;
    "tls.key" => secrets.key = path;
    "tls.peer_cert" => secrets.peer_cert = path;
    "tls.peer_key" => secrets.peer_key = path;
    "auth.tokens" => secrets.tokens = path;
    "limits.connections" => connections.in_all = count;
    "limits.connections_per_client" => connections.per_client = count;
    "limits.client_threads" => client_threads = values::threads;
    "log.format" => log_json = one_of(&[("text", false), ("json", true)]);
    "log.level" => log_level = one_of(LOG_LEVELS);
    "log.summary_interval" => summary_interval = duration;
    "storage.kind" => in_memory = one_of(&[("file", false), ("memory", true)]);
    "storage.segment_size" => segment_bytes = segment_size;
    "storage.write_path" => write_path = one_of(WRITE_PATHS);
    "storage.keep_cached" => keep_cached_bytes = size;
    "storage.min_free" => min_free_bytes = size;
    "storage.cold_read_rate" => dynamic.cold_read_rate = |text| or_none(text, cold_read_rate);
    "scrub.rate" => scrub.bytes_per_second = rate;
    "scrub.interval" => scrub.interval = duration;
    "flush.mode" => dynamic.is_async = one_of(&[("sync", false), ("async", true)]);
    "flush.interval" => dynamic.lazy.interval = duration;
    "flush.min_size" => dynamic.lazy.min_bytes = size;
    "flush.max_delay" => dynamic.lazy.max_delay = duration;
    "timeouts.page_cache" => dynamic.timeouts.page_cache = duration;
    "timeouts.flush" => dynamic.timeouts.flush = duration;
    "timeouts.quorum" => dynamic.timeouts.quorum = duration;
    "timeouts.apply" => dynamic.timeouts.apply = duration;
    "timeouts.slow_append" => dynamic.timeouts.slow_append = duration;
    "raft.election_timeout" => timing = timing;
    "leader.slow_disk" => dynamic.slow_disk = duration;
    "leader.preferred" => dynamic.preferred = |text| or_none(text, node_names).map(Option::unwrap_or_default);
    "retention.max_age" => dynamic.retention.max_age = |text| or_none(text, duration);
    "retention.max_size" => dynamic.retention.max_bytes = |text| or_none(text, retained_size);
    "topics.auto_create" => dynamic.auto_create = one_of(SWITCH);
    "cleaner.erase_within" => dynamic.erase_within = duration;
    "bucket.url" => bucket.url = |text| or_none(text, str::parse::<BucketUrl>);
    "bucket.endpoint" => bucket.endpoint = |text| or_none(text, str::parse::<Endpoint>);
    "bucket.region" => bucket.region = |text| or_none(text, bucket::region);
    "bucket.instance_credentials" => bucket.instance_credentials = off_unless_set;
    "bucket.local_age" => dynamic.local_age = duration;
    "transactions.max_age" => dynamic.transaction_max_age = duration;
    "groups.expire_after" => dynamic.groups_expire_after = duration;
}

/// A message never repeats the value of one of these, since people put passwords in URLs.
const URL_KEYS: &[&str] = &["bucket.url", "bucket.endpoint"];

const SWITCH: &[(&str, bool)] = &[("true", true), ("false", false), ("1", true), ("0", false)];

const WRITE_PATHS: &[(&str, WritePath)] =
    &[("pwrite", WritePath::Pwrite), ("mmap", WritePath::Mmap)];

const LOG_LEVELS: &[(&str, LevelFilter)] = &[
    ("error", LevelFilter::ERROR),
    ("warn", LevelFilter::WARN),
    ("info", LevelFilter::INFO),
    ("debug", LevelFilter::DEBUG),
];

fn off_unless_set(text: &str) -> Result<bool, String> {
    or_none(text, |text| one_of(SWITCH)(text)).map(Option::unwrap_or_default)
}

fn timing(text: &str) -> Result<Timing, String> {
    let election_timeout = duration(text)?;
    if !Timing::ELECTION_TIMEOUTS.contains(&election_timeout) {
        return Err("it must be from 100ms to 1m".into());
    }
    Ok(Timing::new(election_timeout))
}

fn rate(text: &str) -> Result<u64, String> {
    let bytes = size(text.trim().trim_end_matches("/s"))?;
    if bytes < 1 << 10 { Err("it must be at least 1KiB a second".into()) } else { Ok(bytes) }
}

fn cold_read_rate(text: &str) -> Result<ColdReadRate, String> {
    if text.trim() == "auto" {
        return Ok(ColdReadRate::Auto);
    }
    rate(text).map(ColdReadRate::BytesPerSecond).map_err(|problem| problem + ", or auto or none")
}

/// A bare number is in bytes, and a slip must not delete the whole log.
pub fn retained_size(text: &str) -> Result<u64, String> {
    let bytes = Some(size(text)?).filter(|&bytes| bytes >= MIN_RETAINED_BYTES);
    bytes.ok_or_else(|| "it must be at least 64KiB, or none".to_owned())
}

fn segment_size(text: &str) -> Result<u32, String> {
    let allowed = 16 << 20..=Options::MAX_SEGMENT_BYTES;
    let bytes = u32::try_from(size(text)?).ok().filter(|bytes| allowed.contains(bytes));
    bytes.ok_or_else(|| "it must be from 16MiB to 2GiB".to_owned())
}

impl Config {
    pub fn keys() -> impl Iterator<Item = &'static str> {
        KEYS.iter().map(|(key, _)| *key)
    }

    /// Applies settings to the defaults, in order, so the last one for a key wins.
    pub fn new(settings: &[sources::Setting]) -> Result<Self, UsageError> {
        let mut config = Self::default();
        for sources::Setting { key, text, origin } in settings {
            let Some((_, set)) = KEYS.iter().find(|(known, _)| known == key) else {
                let advice = match nearest_key(key) {
                    Some(nearest) => format!("did you mean {nearest}?"),
                    None => "docs/cli.md lists them all".to_owned(),
                };
                return Err(UsageError(format!("unknown setting {key:?} {origin}: {advice}")));
            };
            let is_url = URL_KEYS.contains(&key.as_str());
            let value = if is_url { "value".to_owned() } else { format!("value {text:?}") };
            let bad = |problem| UsageError(format!("bad {value} for {key} {origin}: {problem}"));
            set(&mut config, text).map_err(bad)?;
        }
        // Under the default name, the node would replace the member of that name if that member were down.
        if !config.join.is_empty() && settings.iter().all(|setting| setting.key != "name") {
            return Err(UsageError("a node with --join needs its own --name".into()));
        }
        config.check().map_err(UsageError)?;
        Ok(config)
    }

    fn check(&self) -> Result<(), String> {
        if self.data_dir.as_os_str().is_empty() && !self.in_memory {
            return Err("no data folder: give one with --data-dir".into());
        }
        let Secrets { ca, cert, key, peer_cert, peer_key, .. } = &self.secrets;
        let wants_tls = [ca, cert, key, peer_cert, peer_key].into_iter().any(Option::is_some);
        if wants_tls && [ca, cert, key].into_iter().any(Option::is_none) {
            return Err(
                "TLS takes all of tls.ca, tls.cert and tls.key: `raftlog certs` makes them".into(),
            );
        } else if peer_cert.is_some() != peer_key.is_some() {
            return Err("tls.peer_cert and tls.peer_key go together".into());
        }
        if self.kafka_advertise.is_some() && self.kafka_listen.is_none() {
            return Err("--kafka-advertise needs --kafka-listen".into());
        } else if self.rocketmq_advertise.is_some() && self.rocketmq_listen.is_none() {
            return Err("--rocketmq-advertise needs --rocketmq-listen".into());
        }
        if !self.cluster.is_empty() && !self.join.is_empty() {
            return Err("--cluster founds a cluster and --join enters one: give only one".into());
        }
        if !self.cluster.is_empty() && !self.cluster.contains_key(&self.name) {
            let name = &self.name;
            return Err(format!(
                "--cluster does not list this node, {name}: add it, or fix --name"
            ));
        }
        self.bucket.check()
    }
}

/// A key that was put in the wrong table counts as nearer than any misspelling.
fn nearest_key(wrong: &str) -> Option<&'static str> {
    let leaf = |key: &str| key.rsplit('.').next().map(str::to_owned);
    let has_other_leaf = |key: &str| leaf(key) != leaf(wrong);
    let edits = |key: &str| strsim::damerau_levenshtein(key, wrong);
    let is_near =
        |key: &str| !has_other_leaf(key) || edits(key) <= key.len().max(wrong.len()) * 2 / 3;
    Config::keys().filter(|key| is_near(key)).min_by_key(|key| (has_other_leaf(key), edits(key)))
}
