//! Produce and InitProducerId. Whatever `acks` says, a batch is answered only once it is committed.

use bytes::Bytes;

use super::records::Incoming;
use super::wire::{ByTopic, partitions, with_items};
use super::{Call, Code, Context, Malformed, Reader, Refusal, Request, Writer};
use crate::broker::{Answer, EpochProducer, Pipeline};
use crate::state::batch_writer::BatchWriter;
use crate::transport::Charge;
use crate::types::error::Error;

/// Once one request has had so much unpacked and built, its other batches are refused for now.
const MAX_WORK_BYTES: usize = 32 << 20;
/// A plain request of up to this size is converted on the spot.
const QUICK_BYTES: usize = 1 << 20;
const NO_ANSWER: i16 = 0;

pub struct Produce {
    is_transactional: bool,
    acks: i16,
    topics: ByTopic<Bytes>,
}

/// A request whose batches each have their place in the log's order, or have been refused.
pub struct Submitted {
    wants_answer: bool,
    topics: ByTopic<Result<Answer, Refusal>>,
}

type Converted = (Option<EpochProducer>, Result<BatchWriter, Refusal>);

fn convert(batches: Vec<Result<Incoming, Refusal>>) -> Vec<Converted> {
    let mut work_bytes = 0;
    let convert = |batch: Result<Incoming, Refusal>| match batch {
        Err(refusal) => (None, Err(refusal)),
        Ok(batch) if work_bytes >= MAX_WORK_BYTES => {
            let message = "the request unpacks to more than 32 MiB: send this batch again";
            (batch.producer, Err(Refusal::new(Code::NotEnoughReplicas, message)))
        }
        Ok(batch) => (batch.producer, batch.convert(&mut work_bytes)),
    };
    batches.into_iter().map(convert).collect()
}

impl Produce {
    pub fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        let is_transactional = body.since(3, Reader::nullable_string)?.is_some();
        let (acks, _timeout_ms) = (body.i16()?, body.i32()?);
        Ok(Self { is_transactional, acks, topics: body.by_topic(Reader::bytes)? })
    }

    /// `charge` is for the request's bytes, and comes to be for its converted batches.
    pub async fn submit(
        mut self,
        call: &Call,
        pipeline: &mut Pipeline,
        charge: &mut Charge,
    ) -> Submitted {
        let open = |bytes: &mut Bytes| match (std::mem::take(bytes), self.acks) {
            _ if self.is_transactional => Err(Refusal::of_transaction()),
            (bytes, -1..=1) => Incoming::new(bytes),
            _ => Err(Refusal::new(Code::InvalidRequiredAcks, "acks must be 0, 1 or all")),
        };
        let batches = self.topics.iter_mut().flat_map(|(_, partitions)| partitions);
        let batches = Vec::from_iter(batches.map(|(_, bytes)| open(bytes)));
        let is_quick = !batches.iter().flatten().any(Incoming::is_compressed)
            && batches.iter().flatten().map(Incoming::packed_bytes).sum::<usize>() <= QUICK_BYTES;
        let converted = if is_quick {
            convert(batches)
        } else {
            call.broker.compute(|| convert(batches)).await
        };
        charge.resize(
            converted.iter().flat_map(|(_, records)| records).map(BatchWriter::bytes).sum(),
        );

        let mut answers = Vec::with_capacity(converted.len());
        for ((partition, _), (producer, records)) in partitions(&self.topics).zip(converted) {
            answers.push(match records {
                Ok(records) => {
                    let bytes = records.bytes();
                    let answer = pipeline.submit(&call.caller, partition, producer, records).await;
                    charge.shrink(bytes);
                    Ok(answer)
                }
                Err(refusal) => {
                    // The client sends these again, whole or in parts.
                    if let Code::CorruptMessage | Code::NotEnoughReplicas | Code::MessageTooLarge =
                        refusal.code
                    {
                        pipeline.note_refusal(partition, producer).await;
                    }
                    Err(refusal)
                }
            });
        }
        Submitted { wants_answer: self.acks != NO_ANSWER, topics: with_items(self.topics, answers) }
    }
}

impl Submitted {
    /// A client that wants no answer learns of an error by losing its connection.
    pub async fn answer(mut self, call: Call, mut out: Writer) -> Result<Option<Writer>, Refusal> {
        let mut outcomes = Vec::new();
        for (_, answer) in self.topics.iter_mut().flat_map(|(_, partitions)| partitions) {
            outcomes.push(match answer {
                Ok(answer) => match answer.await {
                    Ok(appended) => Ok(appended.first_offset.map_or(-1, |offset| offset.0 as i64)),
                    Err(error) => Err(call.refusal(Context::Produce, error)),
                },
                Err(refusal) => Err(refusal.clone()),
            });
        }
        if !self.wants_answer {
            return outcomes.into_iter().try_for_each(|outcome| outcome.map(drop)).map(|()| None);
        }
        let (log_append_time, log_start_offset) = (-1, -1);
        out.by_topic(with_items(self.topics, outcomes), |out, _, outcome| {
            out.code(outcome.as_ref().err().map_or(Code::None, |refusal| refusal.code));
            out.i64(*outcome.as_ref().unwrap_or(&-1));
            out.since(2, |out| out.i64(log_append_time));
            out.since(5, |out| out.i64(log_start_offset));
            out.since(8, |out| {
                out.empty_array();
                out.message(&outcome);
            });
        });
        out.throttle_time_since(1);
        Ok(Some(out))
    }
}

pub struct InitProducerId {
    is_transactional: bool,
}

impl Request for InitProducerId {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(Self { is_transactional: body.nullable_string()?.is_some() })
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let (code, id, epoch) = match self.is_transactional {
            true => (Refusal::of_transaction().code, -1, -1),
            false => (Code::None, call.broker.new_producer_id(&call.caller)? as i64, 0),
        };
        out.throttle_time_since(0);
        out.code(code);
        out.i64(id);
        out.i16(epoch);
        Ok(())
    }
}
