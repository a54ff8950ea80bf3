//! The second half of a Produce: waits until its batches are committed, and writes the answer.

use raftlog_core::Offset;
use raftlog_runtime::net::Charge;

use crate::kafka::Call;
use crate::kafka::codes::{Code, Context, KafkaError};
use crate::kafka::ordering::Answer;
use crate::kafka::wire::{ByTopic, Writer, partitions, with_items};

const NOT_TOLD: i64 = -1;

/// A batch that has its place in the log's order.
pub struct Accepted {
    pub answer: Answer,
    pub partition_start: Offset,
    pub uses_append_time: bool,
    pub min_replicas: usize,
}

/// A request whose batches each have their place in the log's order, or have been refused.
pub struct Submitted {
    pub wants_answer: bool,
    pub topics: ByTopic<()>,
    /// One outcome for each partition of `topics`, in order.
    pub outcomes: Vec<Result<Accepted, KafkaError>>,
    pub _charge: Charge,
}

/// A batch that is committed.
struct Stored {
    first_offset: Option<Offset>,
    partition_start: Offset,
    uses_append_time: bool,
    append_time_ms: Option<i64>,
    min_replicas: usize,
}

impl Accepted {
    async fn stored(self, call: &Call) -> Result<Stored, KafkaError> {
        let Self { answer, partition_start, uses_append_time, min_replicas } = self;
        let appended = answer.await.map_err(|error| call.kafka_error(Context::Produce, error))?;
        Ok(Stored {
            first_offset: appended.first_offset,
            partition_start,
            uses_append_time,
            append_time_ms: None,
            min_replicas,
        })
    }
}

/// Fails the batches that too few replicas get in time.
async fn wait_for_replicas(call: &Call, outcomes: &mut [Result<Stored, KafkaError>]) {
    let wanted = outcomes.iter().flatten().map(|stored| stored.min_replicas).max();
    let Some(wanted @ 2..) = wanted else { return };
    let reached = call.broker.appender.wait_for_replicas(wanted).await;
    for outcome in outcomes {
        if outcome.as_ref().is_ok_and(|stored| stored.min_replicas > reached) {
            let message = "the batch is committed, but on fewer nodes than min.insync.replicas";
            *outcome = Err(KafkaError::new(Code::NotEnoughReplicasAfterAppend, message));
        }
    }
}

/// For topics with `LogAppendTime`. A time that cannot be found is not told, because failing its batch
/// would have the client store it again.
async fn find_append_times(
    call: &Call,
    topics: &ByTopic<()>,
    outcomes: &mut [Result<Stored, KafkaError>],
) {
    if !outcomes.iter().flatten().any(|stored| stored.uses_append_time) {
        return;
    }
    let Ok(metadata) = call.metadata().await else { return };
    for ((partition, ()), outcome) in partitions(topics).zip(outcomes) {
        if let Ok(stored @ Stored { uses_append_time: true, .. }) = outcome
            && let Some(offset) = stored.first_offset
        {
            let found = call.broker.reader.append_time(&metadata, partition, offset).await;
            stored.append_time_ms = found.ok().flatten();
        }
    }
}

impl Submitted {
    /// A client that wants no answer learns of an error by losing its connection.
    pub async fn answer(self, call: Call, mut out: Writer) -> Result<Option<Writer>, KafkaError> {
        let Self { wants_answer, topics, outcomes: accepted, _charge } = self;
        let mut outcomes = Vec::with_capacity(accepted.len());
        for accepted in accepted {
            outcomes.push(match accepted {
                Ok(accepted) => accepted.stored(&call).await,
                Err(error) => Err(error),
            });
        }
        if !wants_answer {
            let first_error = outcomes.into_iter().find_map(Result::err);
            return first_error.map_or(Ok(None), Err);
        }
        Box::pin(wait_for_replicas(&call, &mut outcomes)).await;
        Box::pin(find_append_times(&call, &topics, &mut outcomes)).await;
        out.by_topic(with_items(topics, outcomes), |out, _, outcome| {
            let stored = outcome.as_ref().ok();
            let told = |offset: Option<Offset>| offset.map_or(NOT_TOLD, |offset| offset.0 as i64);
            let append_time_ms = stored.and_then(|stored| stored.append_time_ms);
            out.error_code(&outcome);
            out.i64(told(stored.and_then(|stored| stored.first_offset)));
            out.since(2, |out| out.i64(append_time_ms.unwrap_or(NOT_TOLD)));
            out.since(5, |out| out.i64(told(stored.map(|stored| stored.partition_start))));
            out.since(8, |out| {
                // The errors of single records.
                out.empty_array();
                out.message(&outcome);
            });
        });
        out.throttle_time_since(1);
        Ok(Some(out))
    }
}
