//! InitProducerId, which gives an idempotent producer its id.
//!
//! Any node makes an id up by itself, with no entry in the log. The state first hears of the producer with
//! its first batch.

use std::sync::atomic::Ordering;

use raftlog_broker::types::kafka_producer_id;
use raftlog_runtime::error::Error;

use crate::kafka::codes::{Code, KafkaError};
use crate::kafka::wire::{Malformed, Reader, Writer};
use crate::kafka::{Call, Request};

const FIRST_EPOCH: i16 = 0;
const NO_ID: i64 = -1;
const NO_EPOCH: i16 = -1;

pub struct InitProducerId {
    is_transactional: bool,
}

impl Request for InitProducerId {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(Self { is_transactional: body.nullable_string()?.is_some() })
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let (code, id, epoch) = match self.is_transactional {
            true => (KafkaError::no_transactions().code, NO_ID, NO_EPOCH),
            false => (Code::None, new_producer_id(call)? as i64, FIRST_EPOCH),
        };
        out.throttle_time_since(0);
        out.code(code);
        out.i64(id);
        out.i16(epoch);
        Ok(())
    }
}

/// An id carries its time of issue. That time is later than any forgotten producer's, so the state does not
/// mistake a new producer for one that it has forgotten.
fn new_producer_id(Call { broker, caller, producer_serial, .. }: &Call) -> Result<u64, Error> {
    broker.authenticate(caller)?;
    // An id tells its time only to the second.
    let forgotten_until_ms = broker.appender.producers_forgotten_until_ms();
    let earliest_ms = forgotten_until_ms.map_or(0, |until_ms| until_ms + 1000);
    let issued_ms = broker.env().unix_ms().max(earliest_ms);
    Ok(kafka_producer_id(issued_ms, producer_serial.fetch_add(1, Ordering::Relaxed)))
}
