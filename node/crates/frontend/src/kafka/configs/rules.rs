//! What a topic's settings ask of the batches that Kafka clients send and fetch.

use std::ops::RangeInclusive;

use raftlog_broker::types::{Codec, Topic};
use raftlog_proto::limits;

use crate::kafka::Call;
use crate::kafka::codes::{Code, KafkaError};
use crate::kafka::configs::table::{
    LOG_APPEND_TIME, MIN_INSYNC_REPLICAS, TIMESTAMP_AFTER_MAX_MS, TIMESTAMP_BEFORE_MAX_MS,
    TIMESTAMP_DIFFERENCE_MAX_MS, TIMESTAMP_TYPE,
};
use crate::kafka::configs::v2;
use crate::kafka::configs::values::retention_of;

pub struct Rules {
    /// For a batch as it was sent, with its header.
    pub max_bytes: usize,
    /// The codec that batches are stored in, whichever they come in. `max_bytes` holds for the result too.
    pub codec: Option<Codec>,
    pub needs_keys: bool,
    /// Records lose their event times.
    pub uses_append_time: bool,
    /// The event times that records may have.
    pub times_ms: RangeInclusive<i64>,
    /// How many nodes must have a batch before `acks=all` is answered.
    pub min_replicas: usize,
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            max_bytes: limits::BATCH_BYTES,
            codec: None,
            needs_keys: false,
            uses_append_time: false,
            times_ms: i64::MIN..=i64::MAX,
            min_replicas: 1,
        }
    }
}

impl Rules {
    pub fn of(call: &Call, topic: &Topic) -> Self {
        let number = |name| value(topic, name)?.parse::<i64>().ok();
        let max_distance_ms = |name| {
            let limit = |name| number(name).filter(|&limit_ms| limit_ms < i64::MAX);
            limit(name).or_else(|| limit(TIMESTAMP_DIFFERENCE_MAX_MS))
        };
        let now_ms = || call.broker.env().unix_ms();
        let earliest_ms = max_distance_ms(TIMESTAMP_BEFORE_MAX_MS)
            .map_or(i64::MIN, |limit_ms| now_ms().saturating_sub(limit_ms));
        let latest_ms = max_distance_ms(TIMESTAMP_AFTER_MAX_MS)
            .map_or(i64::MAX, |limit_ms| now_ms().saturating_add(limit_ms));
        let max_bytes = topic.settings.max_batch_bytes.map_or(usize::MAX, |bytes| bytes as usize);
        Self {
            max_bytes: max_bytes.min(limits::BATCH_BYTES),
            codec: topic.settings.fixed_codec(),
            needs_keys: topic.is_compacted() && !v2::is_active(call),
            uses_append_time: uses_append_time(topic),
            times_ms: earliest_ms..=latest_ms,
            min_replicas: number(MIN_INSYNC_REPLICAS).unwrap_or(1) as usize,
        }
    }

    #[inline]
    pub fn check_record(&self, has_key: bool, time_ms: Option<i64>) -> Result<(), KafkaError> {
        if self.needs_keys && !has_key {
            let message = "a record of a compacted topic must have a key";
            return Err(KafkaError::new(Code::InvalidRecord, message));
        }
        match time_ms {
            Some(time_ms) if !self.uses_append_time && !self.times_ms.contains(&time_ms) => {
                let message = format!("the timestamp {time_ms} is not in {:?}", self.times_ms);
                Err(KafkaError::new(Code::InvalidTimestamp, message))
            }
            _ => Ok(()),
        }
    }
}

fn value<'a>(topic: &'a Topic, name: &str) -> Option<&'a str> {
    topic.configs.as_ref()?.values.get(name).map(String::as_str)
}

pub fn uses_append_time(topic: &Topic) -> bool {
    value(topic, TIMESTAMP_TYPE) == Some(LOG_APPEND_TIME)
}

/// Without `delete` in its policy, a topic's oldest records may be its keys' only values.
pub fn may_be_truncated(call: &Call, topic: &Topic) -> bool {
    retention_of(&topic.settings).deletes || v2::is_active(call)
}
