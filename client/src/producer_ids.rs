//! The ids by which the cluster recognises a batch that is sent again.
//!
//! A producer with no name makes an id up. An atomic write, which is over after one call, borrows an id for
//! each of its batches and then gives it back, because the cluster remembers only so many ids.

use std::collections::VecDeque;
use std::time::SystemTime;

use parking_lot::Mutex;
use raftlog_proto::{made_up_producer_id, v1};

use crate::error::Error;
use crate::millis::epoch_ms;

const MAX_IDLE: usize = 1024;

pub(crate) fn new_producer() -> v1::Producer {
    producer_issued_at(epoch_ms(SystemTime::now()))
}

/// Replaces an id that the cluster has refused as too old. This host's clock may be behind, so the new id
/// is dated after all the ids that the cluster has forgotten.
pub(crate) fn new_producer_after(refusal: &Error) -> v1::Producer {
    let forgotten_until_ms = match refusal {
        Error::Refused(failure) => failure.get("forgotten_until_ms").and_then(|ms| ms.parse().ok()),
        _ => None,
    };
    let earliest_ms = forgotten_until_ms.map_or(0, |ms: i64| ms.saturating_add(1));
    producer_issued_at(epoch_ms(SystemTime::now()).max(earliest_ms))
}

fn producer_issued_at(time_ms: i64) -> v1::Producer {
    v1::Producer { id: made_up_producer_id(time_ms, rand::random()), sequence: 0 }
}

/// The ids that no write is using, each with the name of its partition. The longest idle comes first.
#[derive(Default)]
pub(crate) struct IdleProducers(Mutex<VecDeque<(String, v1::Producer)>>);

impl IdleProducers {
    /// The id that wrote to the partition last, or else a new one.
    pub(crate) fn lend(&self, partition: &str) -> v1::Producer {
        let mut idle = self.0.lock();
        let latest = idle.iter().rposition(|(name, _)| name == partition);
        let lent = latest.and_then(|index| idle.remove(index));
        lent.map_or_else(new_producer, |(_, producer)| producer)
    }

    /// Each id must come with the sequence that the cluster expects next.
    pub(crate) fn take_back(&self, producers: impl Iterator<Item = (String, v1::Producer)>) {
        let mut idle = self.0.lock();
        for returned in producers {
            if idle.len() == MAX_IDLE {
                idle.pop_front();
            }
            idle.push_back(returned);
        }
    }
}
