//! The calls that workers make. They are served by hand, like the calls in `records.rs`.

use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use raftlog_broker::types::{Action, Delivery};
use raftlog_broker::{PartitionCounts, ReceiveRequest, Settlement, SubscriptionPlan};
use raftlog_proto::{Failure, limits, v1};
use raftlog_runtime::error::Error;
use tonic::Status;
use tonic::body::Body;

use crate::calls::framing::{Framed, malformed, unary_response};
use crate::calls::{Call, Response};
use crate::grpc::records::{RawRecord, only_append, only_request};

/// The memory of a decoded settlement, and of its copies on the way to the log.
const SETTLEMENT_BYTES: usize = 256;

/// A `ReceiveResponse` on the wire, with each record still encoded.
#[derive(Message)]
struct RawDeliveries {
    #[prost(message, repeated, tag = 1)]
    deliveries: Vec<RawDelivery>,
}

#[derive(Message)]
struct RawDelivery {
    #[prost(bytes = "bytes", tag = 1)]
    lease: Bytes,
    #[prost(message, optional, tag = 2)]
    record: Option<RawRecord>,
    #[prost(uint32, tag = 3)]
    partition: u32,
    #[prost(uint32, tag = 4)]
    attempt: u32,
    #[prost(bool, tag = 5)]
    is_suspect: bool,
}

impl From<Delivery> for RawDelivery {
    fn from(delivery: Delivery) -> Self {
        let Delivery { offset, timestamp_ms, record, .. } = delivery;
        Self {
            lease: delivery.lease,
            record: Some(RawRecord { offset, timestamp_ms, record: Some(record) }),
            partition: delivery.partition,
            attempt: delivery.attempt,
            is_suspect: delivery.is_suspect,
        }
    }
}

/// A `SettleRequest` whose settlements can be counted before they are decoded.
#[derive(Message)]
struct RawSettlements {
    #[prost(bytes = "bytes", repeated, tag = 1)]
    settlements: Vec<Bytes>,
}

pub(super) async fn receive(call: Call, body: Body) -> Result<Response, Status> {
    let (asked, _charge) = only_request::<v1::ReceiveRequest>(&call, body).await?;
    let request = ReceiveRequest {
        plan: &SubscriptionPlan::new(&asked.topic, &asked.subscription),
        max_records: asked.max_records,
        wait: Duration::from_millis(asked.wait_ms.into()),
        lease_ms: asked.lease_ms,
        is_concurrent: asked.is_concurrent,
        id: asked.id,
    };
    let deliveries = call.broker.subscriptions.receive(&call.caller, request).await?;
    let deliveries = deliveries.into_iter().map(RawDelivery::from).collect();
    Ok(unary_response(Framed::new(&RawDeliveries { deliveries })))
}

pub(super) async fn settle(call: Call, body: Body) -> Result<Response, Status> {
    let mut incoming = call.incoming(body);
    call.authenticate(&mut incoming).await?;
    let request = incoming.only_message_within(limits::SETTLE_BYTES).await?;
    let bytes = request.bytes();
    let RawSettlements { settlements } = request.decode()?;
    limits::check_size("settlements", settlements.len(), limits::SETTLEMENTS, "settlements")?;
    let _charge = call.meter.charge(2 * bytes + settlements.len() * SETTLEMENT_BYTES);
    let settlements = settlements.into_iter().map(decode_settlement).collect::<Result<_, _>>()?;
    let settled = call.broker.subscriptions.settle(&call.caller, settlements).await?;
    Ok(unary_response(Framed::new(&v1::SettleResponse { settled })))
}

fn decode_settlement(encoded: Bytes) -> Result<Settlement, Status> {
    let v1::Settlement { lease, action, duration_ms, reason } =
        Message::decode(encoded).map_err(malformed)?;
    let action = match v1::Action::try_from(action) {
        Ok(v1::Action::Ack) => Action::Ack,
        Ok(v1::Action::Retry) => Action::Retry,
        Ok(v1::Action::Extend) => Action::Extend,
        Ok(v1::Action::Reject) => Action::Reject,
        Ok(v1::Action::Release) => Action::Release,
        Ok(v1::Action::Unspecified) => return Err(Failure::invalid("action", "is missing").into()),
        _ => return Err(Error::unsupported("action").into()),
    };
    Ok(Settlement { token: lease, action, duration_ms, reason })
}

pub(super) async fn transact(
    call: Call,
    body: Body,
    counts: Result<PartitionCounts, Error>,
) -> Result<Response, Status> {
    let request = only_append(&call, body).await?;
    let answer = call.broker.transactions.transact(&call.caller, request, &counts?).await?;
    Ok(unary_response(Framed::new(&answer)))
}
