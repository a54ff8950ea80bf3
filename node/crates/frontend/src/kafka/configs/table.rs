//! Every setting that a Kafka topic has, with the values that Kafka takes for it.

pub use raftlog_broker::kafka_times::{
    LOCAL_RETENTION_MS, MAX_COMPACTION_LAG_MS, REMOTE_COPY_DISABLE, REMOTE_STORAGE_ENABLE,
};

pub const CLEANUP_POLICY: &str = "cleanup.policy";
pub const COMPRESSION_TYPE: &str = "compression.type";
pub const DELETE_RETENTION_MS: &str = "delete.retention.ms";
pub const LOCAL_RETENTION_BYTES: &str = "local.retention.bytes";
pub const MAX_MESSAGE_BYTES: &str = "max.message.bytes";
pub const MIN_COMPACTION_LAG_MS: &str = "min.compaction.lag.ms";
pub const MIN_INSYNC_REPLICAS: &str = "min.insync.replicas";
pub const RETENTION_BYTES: &str = "retention.bytes";
pub const RETENTION_MS: &str = "retention.ms";
pub const TIMESTAMP_AFTER_MAX_MS: &str = "message.timestamp.after.max.ms";
pub const TIMESTAMP_BEFORE_MAX_MS: &str = "message.timestamp.before.max.ms";
pub const TIMESTAMP_DIFFERENCE_MAX_MS: &str = "message.timestamp.difference.max.ms";
pub const TIMESTAMP_TYPE: &str = "message.timestamp.type";

pub const LOG_APPEND_TIME: &str = "LogAppendTime";
const PRODUCERS_CODEC: &str = "producer";
const LARGEST_LONG: &str = "9223372036854775807";
/// The first are in the order of the codecs' numbers.
pub const CODECS: &[&str] = &["uncompressed", "gzip", "snappy", "lz4", "zstd", PRODUCERS_CODEC];

#[derive(Clone, Copy)]
enum Kind {
    /// The lowest and the highest value.
    Integer(i64, i64),
    GzipLevel,
    Ratio,
    Boolean,
    OneOf(&'static [&'static str]),
    Policies,
    Replicas,
    KafkaVersion,
}

pub struct Setting {
    pub name: &'static str,
    kind: Kind,
    /// `None` if the default depends on the cluster.
    pub default: Option<&'static str>,
}

const fn int_from(lowest: i64) -> Kind {
    Kind::Integer(lowest, i32::MAX as i64)
}

const fn long_from(lowest: i64) -> Kind {
    Kind::Integer(lowest, i64::MAX)
}

const fn setting(name: &'static str, kind: Kind, default: &'static str) -> Setting {
    Setting { name, kind, default: Some(default) }
}

pub const SETTINGS: &[Setting] = &[
    setting(CLEANUP_POLICY, Kind::Policies, "delete"),
    setting("compression.gzip.level", Kind::GzipLevel, "-1"),
    setting("compression.lz4.level", Kind::Integer(1, 17), "9"),
    setting(COMPRESSION_TYPE, Kind::OneOf(CODECS), PRODUCERS_CODEC),
    setting("compression.zstd.level", Kind::Integer(-131_072, 22), "3"),
    setting(DELETE_RETENTION_MS, long_from(0), "86400000"),
    setting("file.delete.delay.ms", long_from(0), "60000"),
    setting("flush.messages", long_from(1), LARGEST_LONG),
    setting("flush.ms", long_from(0), LARGEST_LONG),
    setting("follower.replication.throttled.replicas", Kind::Replicas, ""),
    setting("index.interval.bytes", int_from(0), "4096"),
    setting("leader.replication.throttled.replicas", Kind::Replicas, ""),
    setting(LOCAL_RETENTION_BYTES, long_from(-2), "-2"),
    setting(LOCAL_RETENTION_MS, long_from(-2), "-2"),
    setting(MAX_COMPACTION_LAG_MS, long_from(1), LARGEST_LONG),
    Setting { name: MAX_MESSAGE_BYTES, kind: int_from(0), default: None },
    setting("message.downconversion.enable", Kind::Boolean, "true"),
    setting("message.format.version", Kind::KafkaVersion, "3.0-IV1"),
    setting(TIMESTAMP_AFTER_MAX_MS, long_from(0), LARGEST_LONG),
    setting(TIMESTAMP_BEFORE_MAX_MS, long_from(0), LARGEST_LONG),
    setting(TIMESTAMP_DIFFERENCE_MAX_MS, long_from(0), LARGEST_LONG),
    setting(TIMESTAMP_TYPE, Kind::OneOf(&["CreateTime", LOG_APPEND_TIME]), "CreateTime"),
    setting("min.cleanable.dirty.ratio", Kind::Ratio, "0.5"),
    setting(MIN_COMPACTION_LAG_MS, long_from(0), "0"),
    Setting { name: MIN_INSYNC_REPLICAS, kind: int_from(1), default: None },
    setting("preallocate", Kind::Boolean, "false"),
    setting(REMOTE_COPY_DISABLE, Kind::Boolean, "false"),
    setting("remote.log.delete.on.disable", Kind::Boolean, "false"),
    setting(REMOTE_STORAGE_ENABLE, Kind::Boolean, "false"),
    Setting { name: RETENTION_BYTES, kind: long_from(i64::MIN), default: None },
    Setting { name: RETENTION_MS, kind: long_from(-1), default: None },
    setting("segment.bytes", int_from(14), "1073741824"),
    setting("segment.index.bytes", int_from(4), "10485760"),
    setting("segment.jitter.ms", long_from(0), "0"),
    setting("segment.ms", long_from(1), "604800000"),
    setting("unclean.leader.election.enable", Kind::Boolean, "false"),
];

/// The items of a value that is a list.
pub fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

impl Setting {
    pub fn named(name: &str) -> Option<&'static Self> {
        SETTINGS.iter().find(|setting| setting.name == name)
    }

    pub fn is_list(&self) -> bool {
        matches!(self.kind, Kind::Policies | Kind::Replicas)
    }

    /// The error says what the value must be.
    pub fn check(&self, value: &str) -> Result<(), String> {
        let (is_valid, expected) = match self.kind {
            Kind::Integer(lowest, highest) => (
                value.parse().is_ok_and(|number| (lowest..=highest).contains(&number)),
                format!("a whole number from {lowest} to {highest}"),
            ),
            Kind::GzipLevel => (matches!(value.parse(), Ok(-1 | 1..=9)), "1 to 9, or -1".into()),
            Kind::Ratio => (
                value.parse().is_ok_and(|ratio| (0.0..=1.0).contains(&ratio)),
                "a number from 0 to 1".into(),
            ),
            Kind::Boolean => {
                (value.to_ascii_lowercase().parse::<bool>().is_ok(), "true or false".into())
            }
            Kind::OneOf(words) => (words.contains(&value), format!("one of {}", words.join(", "))),
            Kind::Policies => (
                items(value).all(|policy| matches!(policy, "delete" | "compact")),
                "delete, compact, or both with a comma between".into(),
            ),
            Kind::Replicas => {
                let is_replica = |item: &str| {
                    item.split_once(':').is_some_and(|(partition, broker)| {
                        is_digits(partition) && is_digits(broker)
                    })
                };
                (value == "*" || items(value).all(is_replica), "* or PARTITION:BROKER,...".into())
            }
            Kind::KafkaVersion => {
                let release = value.split_once("-IV").map_or(value, |(release, _)| release);
                let is_release = release.contains('.') && release.split('.').all(is_digits);
                (is_release, "a version of Kafka, such as 3.0".into())
            }
        };
        if is_valid { Ok(()) } else { Err(expected) }
    }
}
