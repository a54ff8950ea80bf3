//! Keeps a retry's payload out of the log.
//!
//! The state recognises a retry when it applies it, so logging it again would be correct. But on a
//! thin link each copy makes the next attempt time out too. So if the leader has the original, applied
//! or still on its way, it logs an empty entry in the retry's place. When that entry has committed and
//! is flushed, so is the original, and the retry gets the original's answer.

use std::sync::Arc;

use raftlog_runtime::error::Error;
use raftlog_state::Applied;
use raftlog_state::entry::request::ProducerView;
use twox_hash::XxHash3_128;

use crate::Shard;
use crate::raft::tracker::ProposalTracker;

/// Which batch of which producer an append is.
pub struct ProducerBatch {
    pub producer: String,
    pub sequence: u64,
    pub epoch: Option<u32>,
    pub fingerprint: u64,
}

/// A hash of a [`ProducerBatch`] and its partition's name.
pub(crate) type BatchKey = u128;

impl ProducerBatch {
    pub(crate) fn key(&self, partition: &str) -> BatchKey {
        let epoch = self.epoch.map_or(u64::MAX, u64::from);
        let numbers = [self.sequence, epoch, self.fingerprint, partition.len() as u64];
        let numbers = numbers.map(u64::to_le_bytes);
        let parts = [numbers.as_flattened(), partition.as_bytes(), self.producer.as_bytes()];
        XxHash3_128::oneshot(&parts.concat())
    }
}

/// The first attempt at a batch.
pub(crate) enum Original {
    /// With the answer that the state gives to a retry.
    Applied(Applied),
    InFlight(Arc<ProposalTracker>),
}

impl Shard {
    pub(crate) fn original_of(
        &self,
        partition: &str,
        batch: &ProducerBatch,
        key: BatchKey,
    ) -> Option<Original> {
        let producer =
            ProducerView { id: &batch.producer, sequence: batch.sequence, epoch: batch.epoch };
        let known = self.state().answer_to_retry(partition, producer, batch.fingerprint);
        known.map(Original::Applied).or_else(|| {
            let original = self.inflight.find(key)?;
            tracing::debug!(producer = batch.producer, "a retry has met its original on the way");
            Some(Original::InFlight(original))
        })
    }
}

impl Original {
    /// Ask only once a later entry has been applied.
    pub(crate) fn answer_to_retry(&self) -> Result<Applied, Error> {
        let applied = match self {
            Self::Applied(answer) => return Ok(answer.clone()),
            Self::InFlight(tracker) => {
                let marks = tracker.marks();
                // Another thread may have proposed the original only just after the empty entry.
                let is_finished = marks.current().is_none();
                marks.applied.filter(|_| is_finished)
            }
        };
        match applied {
            Some(Applied::New(_, batch)) => Ok(Applied::Duplicate(batch.first)),
            Some(Applied::Delayed { .. }) => Ok(Applied::Delayed { is_duplicate: true }),
            Some(duplicate @ Applied::Duplicate(_)) => Ok(duplicate),
            // The original is unfinished, or was refused. Entries in between may have removed the
            // reason for a refusal, so the producer must send the batch again.
            Some(_) | None => Err(Error::Overloaded(
                "an earlier attempt at this batch was still on its way".into(),
            )),
        }
    }
}
