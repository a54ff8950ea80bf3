//! A client's condition that its topics still have as many partitions as it remembers.
//!
//! Clients choose each key's partition. With this condition they can remember the count, and need
//! not ask for it before every append.

use std::str::FromStr;

use raftlog_cluster::router::Target;
use raftlog_proto::{Failure, PARTITION_COUNTS_KEY};
use raftlog_runtime::error::Error;
use raftlog_state::{Refusal, ShardState};

use crate::produce::Appender;

/// Pairs of a batch's number in the request, and the count of partitions that its topic must have.
/// As text, `0:4,2:1` says that the first batch's topic has four, and the third's has one.
#[derive(Default)]
pub struct PartitionCounts(Vec<(usize, u32)>);

impl FromStr for PartitionCounts {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let pair = |item: &str| {
            let (batch, count) = item.split_once(':')?;
            Some((batch.parse().ok()?, count.parse().ok()?))
        };
        let pairs = text.split(',').map(pair).collect::<Option<_>>();
        Ok(Self(pairs.ok_or_else(|| malformed("must list BATCH:COUNT, with commas between"))?))
    }
}

fn malformed(problem: &str) -> Failure {
    Failure::invalid(PARTITION_COUNTS_KEY, problem)
}

impl Appender {
    /// `partitions` names the partition of each of the request's batches.
    pub(crate) async fn check_partition_counts(
        &self,
        PartitionCounts(counts): &PartitionCounts,
        partitions: &[&str],
    ) -> Result<(), Error> {
        for &(batch, count) in counts {
            let name = *partitions.get(batch).ok_or_else(|| malformed("names no batch"))?;
            let has_count = |state: &ShardState| {
                (state.partition(name)?.topic.settings.partitions == count).then_some(())
            };
            if self.router.look_up(Target::Partition(name), has_count).await?.is_none() {
                return Err(Error::Refused { refusal: Refusal::TopicChanged, topic: name.into() });
            }
        }
        Ok(())
    }
}
