//! Sending messages, ending their transactions, and recalling them.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use prost::Message as _;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use raftlog_broker::types::{Due, Ending, Sent, is_held};
use raftlog_proto::limits;
use raftlog_runtime::auth::Access;
use raftlog_runtime::error::Error;
use raftlog_runtime::net::{Charge, Meter};
use tonic::Status;
use tonic::body::Body;

use crate::calls::framing::{Framed, unary_response};
use crate::calls::{Call, Response};
use crate::rocketmq::batching::{Hold, Message, append_all};
use crate::rocketmq::codes::{RocketMqError, ok};
use crate::rocketmq::message::{has_id, to_record};
use crate::rocketmq::pb::receipts::Receipt;
use crate::rocketmq::pb::transaction_end::Resolution;
use crate::rocketmq::pb::{self, Code};
use crate::rocketmq::retry::retry_until;
use crate::rocketmq::{Context, topic_name};

const MAX_MESSAGES: usize = 1000;
/// The most that an encoded message may have beside its body. A message within this is decoded, and then
/// measured exactly.
const MAX_ENVELOPE_BYTES: usize = 2 * limits::HEADERS_BYTES;
/// A request of up to this size is charged even if the memory for clients is short.
const SMALL_BYTES: usize = 64 << 10;
/// The numbers of `Sending.messages` and `Message.body`.
const MESSAGES_FIELD: u32 = 1;
const BODY_FIELD: u32 = 4;

/// A handle names a pending message to any node: in a transaction id, and in front of a recall handle.
pub fn handle_of(due: Due) -> String {
    format!("{:016X}{:016X}", due.at_ms, due.id)
}

/// The reverse of [`handle_of`]. Also returns the text that follows the handle.
fn due_in(handle: &str) -> Option<(Due, &str)> {
    let (numbers, rest) = handle.split_at_checked(32)?;
    let both = u128::from_str_radix(numbers, 16).ok()?;
    Some((Due { at_ms: (both >> 64) as i64, id: both as u64 }, rest))
}

/// The values of one field of bytes. Decoding a whole request could take a hundred times its size.
fn values_of(field: u32, mut rest: Bytes) -> impl Iterator<Item = Result<Bytes, RocketMqError>> {
    // `None` if the request is malformed, and `Some(None)` at its end.
    let mut next = move || {
        while rest.has_remaining() {
            let (number, wire_type) = decode_key(&mut rest).ok()?;
            if (number, wire_type) == (field, WireType::LengthDelimited) {
                let length = usize::try_from(decode_varint(&mut rest).ok()?).ok()?;
                return (length <= rest.len()).then(|| Some(rest.split_to(length)));
            }
            skip_field(wire_type, number, &mut rest, DecodeContext::default()).ok()?;
        }
        Some(None)
    };
    std::iter::from_fn(move || next().ok_or_else(malformed).transpose())
}

pub fn short_of_memory() -> Error {
    Error::Overloaded("clients hold too much memory".into())
}

fn malformed() -> RocketMqError {
    RocketMqError::new(
        Code::BadRequest,
        "the request is not the protobuf message that the protocol describes",
    )
}

/// The messages of one call, which must all be valid before any is sent.
#[derive(Default)]
struct SendRequest {
    /// As the client names it, and as the cluster does.
    topic: Option<(pb::Resource, String)>,
    /// One for each message, valid or not, since each gets a receipt.
    ids: Vec<String>,
    messages: Vec<Message>,
    /// Why no message is sent.
    error: Option<RocketMqError>,
}

impl SendRequest {
    fn decode(encoded: Bytes, sender: Option<&str>) -> Self {
        let mut request = Self::default();
        for message in values_of(MESSAGES_FIELD, encoded) {
            if request.ids.len() == MAX_MESSAGES {
                let problem = format!("a call can have at most {MAX_MESSAGES} messages");
                return Self {
                    error: Some(RocketMqError::new(Code::BadRequest, problem)),
                    ..request
                };
            }
            request.ids.push(String::new());
            match message {
                Ok(message) => request.error = request.add(message, sender).err().or(request.error),
                Err(error) => return Self { error: Some(error), ..request },
            }
        }
        request
    }

    fn add(&mut self, encoded: Bytes, sender: Option<&str>) -> Result<(), RocketMqError> {
        let body_bytes = values_of(BODY_FIELD, encoded.clone())
            .try_fold(0, |_, body| body.map(|body| body.len()))?;
        let too_large =
            |failure| RocketMqError::with_code(Code::MessagePropertiesTooLarge, failure);
        limits::check_size("properties", encoded.len() - body_bytes, MAX_ENVELOPE_BYTES, "bytes")
            .map_err(too_large)?;
        let mut message = pb::Message::decode(encoded).map_err(|_| malformed())?;
        if let Some(id) = self.ids.last_mut()
            && let Some(system) = &message.system_properties
        {
            id.clone_from(&system.message_id);
        }
        let name = topic_name(message.topic.as_ref())?;
        let (_, topic) = self
            .topic
            .get_or_insert_with(|| (message.topic.take().unwrap_or_default(), name.clone()));
        if *topic != name {
            let problem = "the messages of one call must be of one topic";
            return Err(RocketMqError::new(Code::IllegalTopic, problem));
        }
        self.messages.push(to_record(&name, sender, message)?);
        Ok(())
    }
}

/// The charge for a request's memory, and for what the request is decoded into.
fn admit(meter: &Arc<Meter>, length: usize) -> Result<Charge, Error> {
    limits::check_size("batch", length, limits::BATCH_BYTES, "bytes")?;
    if length <= SMALL_BYTES {
        Ok(meter.charge(2 * length))
    } else {
        meter.try_charge(2 * length).ok_or_else(short_of_memory)
    }
}

async fn read_request(context: &Context, body: Body) -> Result<(Bytes, Charge), Status> {
    let mut incoming = context.call.incoming(body);
    context.call.authenticate(&mut incoming).await?;
    let length = incoming.length().await?;
    let charge = match admit(&context.call.meter, length) {
        Ok(charge) => charge,
        Err(error) => return Err(incoming.refuse(length, error).await),
    };
    let mut request = Vec::with_capacity(length);
    incoming.read(length, |part| request.extend_from_slice(part)).await?;
    incoming.end().await?;
    Ok((request.into(), charge))
}

pub async fn send(context: Context, body: Body) -> Result<Response, Status> {
    // An unknown caller is refused when its request is read.
    let access = context.broker().authenticate(&context.call.caller).ok();
    let decode =
        move |encoded| SendRequest::decode(encoded, access.as_ref().and_then(Access::token_name));
    let (request, _charge) = match read_request(&context, body).await {
        Ok((encoded, charge)) if encoded.len() <= SMALL_BYTES => (decode(encoded), Some(charge)),
        Ok((encoded, charge)) => {
            let request = context.broker().budgets().work.spawn_cpu(move || decode(encoded)).await;
            (request, Some(charge))
        }
        Err(status) => {
            let error = Some(RocketMqError::of_unread_request(status)?);
            (SendRequest { ids: vec![String::new()], error, ..SendRequest::default() }, None)
        }
    };
    let SendRequest { topic, ids, messages, error } = request;
    let (sent, error) = match (topic, error) {
        (Some((resource, topic)), None) => {
            let (sent, outcome) =
                append_all(&context.call, &topic, &messages, context.deadline()).await;
            let is_transactional = |message: &Message| matches!(message.hold, Hold::Open(_));
            if !sent.is_empty() && messages.iter().any(is_transactional) {
                context.streams.learn(&context.consumer(), &topic, resource);
            }
            (sent, outcome.err().map(RocketMqError::from))
        }
        (None, None) => {
            (Vec::new(), Some(RocketMqError::new(Code::BadRequest, "there is no message")))
        }
        (_, Some(error)) => (Vec::new(), Some(error)),
    };
    // A client may look at nothing but the status on top.
    let status = error.map_or_else(ok, |error| error.report(context.broker()));
    Ok(unary_response(Framed::new(&receipts(ids, sent, status))))
}

/// `sent` says where the first of the messages went. Each further message gets the call's `status`.
fn receipts(ids: Vec<String>, sent: Vec<Sent>, status: Option<pb::Status>) -> pb::Receipts {
    let mut sent = sent.into_iter();
    let receipt = |message_id: String| {
        let mut receipt = Receipt { status: ok(), ..Receipt::default() };
        match sent.next() {
            Some(Sent::At(offset)) => receipt.offset = offset.0 as i64,
            Some(Sent::Pending(due)) if is_held(due.at_ms) => {
                receipt.transaction_id = handle_of(due)
            }
            Some(Sent::Pending(due)) => receipt.recall_handle = handle_of(due) + &message_id,
            None => receipt.status.clone_from(&status),
        }
        Receipt { message_id, ..receipt }
    };
    let entries = ids.into_iter().map(receipt).collect();
    pb::Receipts { status, entries }
}

async fn end_pending(
    context: &Context,
    topic: &str,
    due: Due,
    ending: Ending,
    message_id: &str,
) -> Result<(), Error> {
    let Call { broker, caller, .. } = &context.call;
    let is_meant = |record: &[u8]| has_id(record, message_id);
    let attempt = || broker.appender.end_pending(caller, topic, due, ending, is_meant);
    retry_until(context.deadline(), attempt).await
}

pub async fn end_transaction(
    context: Context,
    request: pb::TransactionEnd,
) -> Result<pb::Reply, RocketMqError> {
    context.broker().authenticate(&context.call.caller)?;
    let topic = topic_name(request.topic.as_ref())?;
    let due =
        due_in(&request.transaction_id).filter(|(due, rest)| is_held(due.at_ms) && rest.is_empty());
    let (due, _) = due.ok_or_else(|| {
        RocketMqError::new(Code::InvalidTransactionId, "no node has given out this transaction id")
    })?;
    let ending = match Resolution::try_from(request.resolution) {
        Ok(Resolution::Commit) => Ending::Committed,
        Ok(Resolution::Rollback) => Ending::Cancelled,
        Ok(Resolution::TransactionResolutionUnspecified) => return Ok(pb::Reply { status: ok() }),
        Err(_) => return Err(RocketMqError::new(Code::BadRequest, "the resolution is unknown")),
    };
    let ended = end_pending(&context, &topic, due, ending, &request.message_id).await;
    ended.map_err(RocketMqError::of_transaction_end)?;
    Ok(pb::Reply { status: ok() })
}

pub async fn recall(context: Context, request: pb::Recall) -> Result<pb::Recalled, RocketMqError> {
    context.broker().authenticate(&context.call.caller)?;
    let topic = topic_name(request.topic.as_ref())?;
    let named = due_in(&request.recall_handle).filter(|(due, _)| !is_held(due.at_ms));
    let (due, message_id) = named.ok_or_else(|| {
        RocketMqError::new(Code::BadRequest, "no node has given out this recall handle")
    })?;
    end_pending(&context, &topic, due, Ending::Cancelled, message_id).await?;
    Ok(pb::Recalled { status: ok(), message_id: message_id.to_owned() })
}
