//! Sending messages, ending their transactions, and recalling them.

use bytes::{Buf, Bytes};
use prost::Message as _;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use raftlog_broker::types::{Due, Ending, Sent, is_held};
use raftlog_proto::limits;
use raftlog_runtime::auth::Access;
use raftlog_runtime::error::Error;
use raftlog_runtime::net::Charge;
use tonic::Status;
use tonic::body::Body;

use crate::calls::Response;
use crate::calls::framing::{Framed, unary_response};
use crate::rocketmq::batching::{Hold, Message, append_all};
use crate::rocketmq::codes::{RocketMqError, ok};
use crate::rocketmq::message::{has_id, to_record};
use crate::rocketmq::pb::receipts::Receipt;
use crate::rocketmq::pb::transaction_end::Resolution;
use crate::rocketmq::pb::{self, Code};
use crate::rocketmq::retry::retry_until;
use crate::rocketmq::{Context, topic_name};

const MAX_MESSAGES: usize = 1000;
/// Of one message, beside its body. What passes this is then measured exactly.
const MAX_ENVELOPE_BYTES: usize = 2 * limits::HEADERS_BYTES;
/// A request of up to this size is charged even if the memory for clients is short.
const SMALL_BYTES: usize = 64 << 10;
/// The numbers of `Sending.messages` and `Message.body`.
const MESSAGES_FIELD: u32 = 1;
const BODY_FIELD: u32 = 4;

/// It names a pending message to any node: in a transaction id, and in front of a recall handle.
pub fn handle_of(due: Due) -> String {
    format!("{:016X}{:016X}", due.at_ms, due.id)
}

/// With the text that follows it.
fn due_in(handle: &str) -> Option<(Due, &str)> {
    let (numbers, rest) = handle.split_at_checked(32)?;
    let both = u128::from_str_radix(numbers, 16).ok()?;
    Some((Due { at_ms: (both >> 64) as i64, id: both as u64 }, rest))
}

/// The values of one field of bytes. Decoding a whole request could take a hundred times its size.
fn values_of(field: u32, mut rest: Bytes) -> impl Iterator<Item = Result<Bytes, RocketMqError>> {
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

fn malformed() -> RocketMqError {
    RocketMqError::new(
        Code::BadRequest,
        "the request is not the protobuf message that the protocol describes",
    )
}

/// The messages of one call, which must all be fit before any is sent.
#[derive(Default)]
struct Batch {
    topic: Option<(pb::Resource, String)>,
    ids: Vec<String>,
    messages: Vec<Message>,
    error: Option<RocketMqError>,
}

impl Batch {
    fn of(request: Bytes, sender: Option<&str>) -> Self {
        let mut batch = Self::default();
        for encoded in values_of(MESSAGES_FIELD, request) {
            if batch.ids.len() == MAX_MESSAGES {
                let problem = format!("a call can have at most {MAX_MESSAGES} messages");
                return Self {
                    error: Some(RocketMqError::new(Code::BadRequest, problem)),
                    ..batch
                };
            }
            batch.ids.push(String::new());
            match encoded {
                Ok(encoded) => batch.error = batch.add(encoded, sender).err().or(batch.error),
                Err(error) => return Self { error: Some(error), ..batch },
            }
        }
        batch
    }

    fn add(&mut self, encoded: Bytes, sender: Option<&str>) -> Result<(), RocketMqError> {
        let body_bytes = values_of(BODY_FIELD, encoded.clone())
            .try_fold(0, |_, body| body.map(|it| it.len()))?;
        let too_large =
            |failure| RocketMqError::with_code(Code::MessagePropertiesTooLarge, failure);
        limits::check_size("properties", encoded.len() - body_bytes, MAX_ENVELOPE_BYTES, "bytes")
            .map_err(too_large)?;
        let mut message = pb::Message::decode(encoded).map_err(|_| malformed())?;
        if let (Some(id), Some(system)) = (self.ids.last_mut(), &message.system_properties) {
            id.clone_from(&system.message_id);
        }
        let name = topic_name(message.topic.as_ref())?;
        let (_, topic) = self
            .topic
            .get_or_insert_with(|| (message.topic.take().unwrap_or_default(), name.clone()));
        if *topic != name {
            return Err(RocketMqError::new(
                Code::IllegalTopic,
                "the messages of one call must be of one topic",
            ));
        }
        self.messages.push(to_record(&name, sender, message)?);
        Ok(())
    }
}

/// With the charge for its memory, and for what it is decoded into.
async fn read_request(context: &Context, body: Body) -> Result<(Bytes, Charge), Status> {
    let (mut incoming, meter) = (context.call.incoming(body), &context.call.meter);
    context.call.authenticate(&mut incoming).await?;
    let length = incoming.length().await?;
    let charge = || {
        if length <= SMALL_BYTES {
            Some(meter.charge(2 * length))
        } else {
            meter.try_charge(2 * length)
        }
    };
    let admitted =
        limits::check_size("batch", length, limits::BATCH_BYTES, "bytes").map_err(Error::from);
    let charge = match admitted.and_then(|()| {
        charge().ok_or_else(|| Error::Overloaded("clients hold too much memory".into()))
    }) {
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
    let decode = move |request| Batch::of(request, access.as_ref().and_then(Access::token_name));
    let (batch, _charge) = match read_request(&context, body).await {
        Ok((request, charge)) if request.len() <= SMALL_BYTES => (decode(request), Some(charge)),
        Ok((request, charge)) => {
            (context.broker().budgets().work.spawn_cpu(move || decode(request)).await, Some(charge))
        }
        Err(status) => {
            let error = Some(RocketMqError::of_unread_request(status)?);
            (Batch { ids: vec![String::new()], error, ..Batch::default() }, None)
        }
    };
    let Batch { topic, ids, messages, error } = batch;
    let (sent, error) = match (topic, error) {
        (Some((resource, topic)), None) => {
            let call = &context.call;
            let (sent, outcome) = append_all(call, &topic, &messages, context.deadline()).await;
            if !sent.is_empty() && messages.iter().any(|it| matches!(it.hold, Hold::Open(_))) {
                context.streams.learn(&context.consumer(), &topic, resource);
            }
            (sent, outcome.err().map(RocketMqError::from))
        }
        (_, error) => (
            Vec::new(),
            error.or_else(|| Some(RocketMqError::new(Code::BadRequest, "there is no message"))),
        ),
    };
    // A client may look at nothing but the status on top.
    let status = error.map_or_else(ok, |error| error.report(context.broker()));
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
    Ok(unary_response(Framed::new(&pb::Receipts { status, entries })))
}

async fn end_pending(
    context: &Context,
    topic: &str,
    due: Due,
    ending: Ending,
    message_id: &str,
) -> Result<(), Error> {
    let (broker, caller) = (context.broker(), &context.call.caller);
    let attempt = || {
        broker.appender.end_pending(caller, topic, due, ending, |record| has_id(record, message_id))
    };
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
