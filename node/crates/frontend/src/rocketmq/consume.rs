//! Receiving messages, and settling them.
//!
//! A consumer group is a subscription, which the group's first receive creates. A simple consumer names how
//! long a message is invisible, and that is the message's lease. A push consumer names no time, and the node
//! renews its leases. Both kinds report a failure by changing the invisible time.

use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use raftlog_broker::types::{Action, Delivery, ROCKETMQ_DEAD_LETTER_PREFIX};
use raftlog_broker::{ReceiveRequest, Settlement, SubscriptionPlan};
use raftlog_proto::Failure;
use raftlog_runtime::env::Instant;
use tonic::Status;
use tonic::body::Body;

use crate::calls::Response;
use crate::calls::framing::{Framed, streaming_response};
use crate::rocketmq::codes::{RocketMqError, ok};
use crate::rocketmq::headers::Library;
use crate::rocketmq::message::{Place, from_record, timestamp};
use crate::rocketmq::pb::ack_results::AckResult;
use crate::rocketmq::pb::acks::Ack;
use crate::rocketmq::pb::polled::Content;
use crate::rocketmq::pb::{self, Code, filter};
use crate::rocketmq::retry::retry_until;
use crate::rocketmq::{Context, group_name, topic_name};

pub const POLLING_TIME: Duration = Duration::from_secs(20);
const LONGEST_POLL: Duration = Duration::from_secs(120);
/// A poll with no deadline may take this much longer than it waits.
const LEEWAY: Duration = Duration::from_secs(3);
/// A poll stops waiting this long before its answer is due, so that its last lease can be committed.
const LAST_COMMIT: Duration = Duration::from_millis(50);
const LONGEST_INVISIBILITY: Duration = Duration::from_secs(12 * 3600);
/// How long a connected push consumer may be silent, as in RocketMQ's proxy.
const MAX_SILENCE: Duration = Duration::from_secs(120);
/// The Rust client sends each heartbeat, one in 30 s, to a random one of its addresses. So the node that
/// renews its leases may miss many in a row.
const MAX_SILENCE_OF_RUST: Duration = Duration::from_secs(20 * 60);
/// RocketMQ's own pauses between attempts.
const BACKOFF_SECONDS: [u32; 18] =
    [1, 5, 10, 30, 60, 120, 180, 240, 300, 360, 420, 480, 540, 600, 1200, 1800, 3600, 7200];
/// Messages of more bytes than this are encoded on another thread, since each needs a digest.
const QUICK_BYTES: usize = 64 << 10;

pub fn default_backoff_ms() -> Vec<u32> {
    BACKOFF_SECONDS.map(|seconds| seconds * 1000).into()
}

/// A receipt handle is a lease in hexadecimal, after a letter for the kind of its consumer.
struct Handle {
    lease: Bytes,
    is_pushed: bool,
}

impl Handle {
    fn text(lease: &[u8], is_pushed: bool) -> String {
        format!("{}{}", if is_pushed { 'P' } else { 'S' }, hex::encode_upper(lease))
    }

    /// A handle that no node gave out gets an empty lease, which settles nothing.
    fn parse(text: &str) -> Self {
        let lease = text.strip_prefix(['P', 'S']).and_then(|digits| hex::decode(digits).ok());
        Self { lease: lease.unwrap_or_default().into(), is_pushed: text.starts_with('P') }
    }

    /// With no duration and no reason.
    fn settlement(self, action: Action) -> Settlement {
        Settlement { token: self.lease, action, duration_ms: None, reason: String::new() }
    }
}

fn stale_handle() -> RocketMqError {
    RocketMqError::new(
        Code::InvalidReceiptHandle,
        "the receipt handle is unknown, or its message has gone to another consumer",
    )
}

/// An empty list lets every message pass.
fn tags_of(filter: Option<&pb::Filter>) -> Result<Vec<String>, RocketMqError> {
    let Some(pb::Filter { r#type, expression }) = filter else { return Ok(Vec::new()) };
    let error = |problem| Err(RocketMqError::new(Code::IllegalFilterExpression, problem));
    if !matches!(
        filter::Type::try_from(*r#type),
        Ok(filter::Type::Tag | filter::Type::FilterTypeUnspecified)
    ) {
        return error(
            "raftlog has no SQL filters: filter by tag, as in \"paid || shipped\", or in the consumer",
        );
    }
    let tags = Vec::from_iter(expression.split("||").map(str::trim).filter(|tag| !tag.is_empty()));
    match tags[..] {
        _ if tags.iter().any(|tag| tag.contains('|')) => error("tags are parted by ||"),
        [] if !expression.trim().is_empty() => error("the filter names no tag"),
        _ if tags.contains(&"*") => Ok(Vec::new()),
        _ => Ok(tags.into_iter().map(str::to_owned).collect()),
    }
}

/// The subscription that stands for the request's consumer group.
fn plan_of(request: &pb::Poll, topic: &pb::Resource) -> Result<SubscriptionPlan, RocketMqError> {
    let mut plan =
        SubscriptionPlan::new(&topic_name(Some(topic))?, &group_name(request.group.as_ref())?);
    plan.settings.tags = tags_of(request.filter_expression.as_ref())?;
    plan.replaces_tags = true;
    plan.settings.backoff_ms = default_backoff_ms();
    // A group that reads dead letters must not send its own back there.
    if let Some(group) = &request.group
        && !topic.name.starts_with(ROCKETMQ_DEAD_LETTER_PREFIX)
    {
        let dead_letters = pb::Resource {
            name: format!("{ROCKETMQ_DEAD_LETTER_PREFIX}{}", group.name),
            ..group.clone()
        };
        plan.settings.dead_letter_topic = group_name(Some(&dead_letters))?;
        plan.is_conventional = true;
    }
    Ok(plan)
}

fn invisible_ms(duration: Option<prost_types::Duration>) -> Result<u32, RocketMqError> {
    match Duration::try_from(duration.unwrap_or_default()) {
        Ok(duration) if duration <= LONGEST_INVISIBILITY => Ok(duration.as_millis() as u32),
        _ => {
            let problem = "the invisible time must not be negative, or above 12 h";
            Err(RocketMqError::new(Code::IllegalInvisibleTime, problem))
        }
    }
}

async fn lease(
    context: &Context,
    request: &pb::Poll,
    topic: &pb::Resource,
) -> Result<Vec<Delivery>, RocketMqError> {
    let broker = context.broker();
    let consumer = context.consumer();
    broker.authenticate(&consumer.caller)?;
    let plan = plan_of(request, topic)?;
    let lease_ms = invisible_ms(request.invisible_duration)?;
    let max_records = u32::try_from(request.batch_size)
        .map_err(|_| RocketMqError::new(Code::BadRequest, "the batch size is negative"))?;
    let polling_time = request
        .long_polling_timeout
        .map_or(POLLING_TIME, |timeout| Duration::try_from(timeout).unwrap_or_default());
    let polls_until = Instant::now() + polling_time.min(LONGEST_POLL);
    let deadline = context.deadline.unwrap_or(polls_until + LEEWAY);
    // A receive that is repeated with the same id gets the same leases. A push consumer repeats its attempt id
    // after a time-out, and this node repeats any receive after a failover.
    let id = match request.attempt_id() {
        "" => broker.env().random(),
        id => twox_hash::XxHash3_64::oneshot([&consumer.name, id].join("\n").as_bytes()),
    };
    let max_silence =
        if context.library == Library::Rust { MAX_SILENCE_OF_RUST } else { MAX_SILENCE };
    let attempt = || async {
        let polling_left = polls_until - Instant::now();
        let call_left = deadline - Instant::now();
        let wait = polling_left.min(call_left.saturating_sub(LAST_COMMIT));
        let asked = ReceiveRequest {
            plan: &plan,
            max_records,
            wait,
            lease_ms,
            is_concurrent: request.auto_renew,
            id,
        };
        if request.auto_renew {
            context.renewer.receive(&consumer, &context.call.meter, max_silence, asked).await
        } else {
            broker.subscriptions.receive(&consumer.caller, asked).await
        }
    };
    Ok(retry_until(deadline, attempt).await?)
}

fn framed(content: Content) -> Framed {
    Framed::new(&pb::Polled { content: Some(content) })
}

fn framed_status(status: Option<pb::Status>) -> Framed {
    framed(Content::Status(status.unwrap_or_default()))
}

/// The answer is a stream: a status, and if there are messages, each of them and then the time of delivery.
pub async fn receive(context: Context, body: Body) -> Result<Response, Status> {
    let read = context.read::<pb::Poll>(body).await?;
    let broker = context.broker();
    let answered = async {
        let (request, _charge) = read?;
        let queue = request.message_queue.as_ref();
        let topic = queue.and_then(|queue| queue.topic.clone()).unwrap_or_default();
        let deliveries = lease(&context, &request, &topic).await?;
        if deliveries.is_empty() {
            let no_message = RocketMqError::new(Code::MessageNotFound, "no new message");
            return Ok(vec![framed_status(no_message.status())]);
        }
        let bytes: usize = deliveries.iter().map(|delivery| delivery.record.len()).sum();
        let now = framed(Content::DeliveryTimestamp(timestamp(broker.env().unix_ms())));
        let encode = move || {
            let message =
                |delivery| framed(Content::Message(message_of(delivery, &topic, &request)));
            let messages = deliveries.into_iter().map(message);
            Vec::from_iter([framed_status(ok())].into_iter().chain(messages).chain([now]))
        };
        Ok(if bytes <= QUICK_BYTES {
            encode()
        } else {
            broker.budgets().work.spawn_cpu(encode).await
        })
    };
    let as_status = |error: RocketMqError| vec![framed_status(error.report(broker))];
    let answer = answered.await.unwrap_or_else(as_status);
    // As one piece, the whole answer is on the connection's meter until the socket has taken it.
    Ok(streaming_response(stream::iter([Ok(Framed::joined(answer))])))
}

fn message_of(delivery: Delivery, topic: &pb::Resource, request: &pb::Poll) -> pb::Message {
    let Delivery {
        lease,
        partition,
        offset,
        timestamp_ms,
        record,
        attempt,
        has_system_headers,
        ..
    } = delivery;
    let place = Place { partition, offset };
    let mut message = from_record(topic.clone(), &record, has_system_headers, place);
    let system = message.system_properties.get_or_insert_default();
    system.store_timestamp = Some(timestamp(timestamp_ms));
    system.born_timestamp = system.born_timestamp.or(system.store_timestamp);
    system.receipt_handle = Some(Handle::text(&lease, request.auto_renew));
    system.invisible_duration = request.invisible_duration;
    system.queue_offset = Some(offset as i64);
    system.delivery_attempt = Some(attempt.try_into().unwrap_or(i32::MAX));
    message
}

/// Returns whether each settlement has counted. One with a stale lease does not.
async fn settle(
    context: &Context,
    settlements: Vec<Settlement>,
) -> Result<Vec<bool>, RocketMqError> {
    let consumer = context.consumer();
    context.renewer.note_alive(&consumer, &context.call.meter);
    let attempt = || context.broker().subscriptions.settle(&consumer.caller, settlements.clone());
    let settled = retry_until(context.deadline(), attempt).await?;
    context.renewer.forget(&consumer, settlements.iter().map(|settlement| &settlement.token));
    Ok(settled)
}

pub async fn acknowledge(
    context: Context,
    request: pb::Acks,
) -> Result<pb::AckResults, RocketMqError> {
    let settlement = |ack: &Ack| Handle::parse(&ack.receipt_handle).settlement(Action::Ack);
    let settled = settle(&context, request.entries.iter().map(settlement).collect()).await;
    let error = match &settled {
        Ok(have_counted) => have_counted.contains(&false).then(stale_handle),
        Err(error) => Some(error.clone()),
    };
    let status = error.map_or_else(ok, |error| error.report(context.broker()));
    let result = |(index, Ack { message_id, receipt_handle }): (usize, Ack)| {
        let has_counted = settled.as_ref().is_ok_and(|have_counted| have_counted[index]);
        let status = if has_counted { ok() } else { status.clone() };
        AckResult { message_id, receipt_handle, status }
    };
    let entries = request.entries.into_iter().enumerate().map(result).collect();
    Ok(pb::AckResults { status, entries })
}

/// The answer always has the handle, since clients take it before they look at the status.
pub async fn postpone(
    context: Context,
    request: pb::Postponement,
) -> Result<pb::Postponed, RocketMqError> {
    let postponed = async {
        let handle = Handle::parse(&request.receipt_handle);
        let duration_ms = Some(invisible_ms(request.invisible_duration)?);
        let settlement = if handle.is_pushed {
            // The message has failed, and no node may go on renewing its lease.
            let reason = "the listener failed".to_owned();
            Settlement { duration_ms, reason, ..handle.settlement(Action::Retry) }
        } else {
            // A simple consumer may still acknowledge the message, or change the time again.
            Settlement { duration_ms, ..handle.settlement(Action::Postpone) }
        };
        let settled = settle(&context, vec![settlement]).await?;
        if settled == [true] { Ok(()) } else { Err(stale_handle()) }
    };
    let status = postponed.await.map_or_else(|error| error.report(context.broker()), |()| ok());
    Ok(pb::Postponed { status, receipt_handle: request.receipt_handle })
}

/// A stale handle is no error, since a client would repeat the call without end.
pub async fn reject(context: Context, request: pb::Rejection) -> Result<pb::Reply, RocketMqError> {
    let handle = Handle::parse(&request.receipt_handle);
    let reason = "the consumer gave up".to_owned();
    let settlement = Settlement { reason, ..handle.settlement(Action::Reject) };
    settle(&context, vec![settlement]).await.map(|_| pb::Reply { status: ok() })
}

pub async fn heartbeat(context: Context, _: pb::Presence) -> Result<pb::Reply, RocketMqError> {
    context.broker().authenticate(&context.call.caller)?;
    context.renewer.note_alive(&context.consumer(), &context.call.meter);
    Ok(pb::Reply { status: ok() })
}

pub async fn terminate(context: Context, _: pb::Presence) -> Result<pb::Reply, RocketMqError> {
    let consumer = context.consumer();
    context.broker().authenticate(&consumer.caller)?;
    // A lease that is not released runs out by itself.
    if let Err(error) = context.renewer.release_all(&consumer, context.deadline()).await {
        tracing::debug!(error = %Failure::from(error), "cannot release a consumer's leases");
    }
    Ok(pb::Reply { status: ok() })
}
