//! Receiving messages, and settling them.
//!
//! A simple consumer names how long a message is invisible, which is its lease. A push consumer names
//! nothing, and the node renews its leases. Each reports a failure by changing the invisible time.

use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use raftlog_broker::types::{Action, Delivery, ROCKETMQ_DEAD_LETTER_PREFIX};
use raftlog_broker::{ReceiveRequest, Settlement, SubscriptionPlan};
use raftlog_runtime::env::Instant;
use tonic::Status;
use tonic::body::Body;

use crate::calls::Response;
use crate::calls::framing::{Framed, streaming_response};
use crate::rocketmq::codes::{RocketMqError, ok};
use crate::rocketmq::headers::Library;
use crate::rocketmq::message::{from_record, timestamp};
use crate::rocketmq::pb::ack_results::AckResult;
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
pub const BACKOFF_SECONDS: [u32; 18] =
    [1, 5, 10, 30, 60, 120, 180, 240, 300, 360, 420, 480, 540, 600, 1200, 1800, 3600, 7200];
/// Digests of more than this are taken on another thread.
const QUICK_BYTES: usize = 64 << 10;

/// A receipt handle is a lease in hexadecimal, after a letter for the kind of its consumer.
struct Handle {
    lease: Bytes,
    is_pushed: bool,
}

impl Handle {
    fn text(lease: &[u8], is_pushed: bool) -> String {
        format!("{}{}", if is_pushed { 'P' } else { 'S' }, hex::encode_upper(lease))
    }

    /// One that is not ours has a lease that names nothing.
    fn parse(text: &str) -> Self {
        let lease = text.strip_prefix(['P', 'S']).and_then(|it| hex::decode(it).ok());
        Self { lease: lease.unwrap_or_default().into(), is_pushed: text.starts_with('P') }
    }

    fn settlement(self, action: Action, duration_ms: Option<u32>, reason: &str) -> Settlement {
        Settlement { token: self.lease, action, duration_ms, reason: reason.to_owned() }
    }
}

fn stale_handle() -> RocketMqError {
    RocketMqError::new(
        Code::InvalidReceiptHandle,
        "the receipt handle is unknown, or its message has gone to another consumer",
    )
}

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
    let tags = Vec::from_iter(expression.split("||").map(str::trim).filter(|it| !it.is_empty()));
    match tags[..] {
        _ if tags.iter().any(|it| it.contains('|')) => error("tags are parted by ||"),
        [] if !expression.trim().is_empty() => error("the filter names no tag"),
        _ if tags.contains(&"*") => Ok(Vec::new()),
        _ => Ok(tags.into_iter().map(str::to_owned).collect()),
    }
}

fn plan_of(request: &pb::Poll, topic: &pb::Resource) -> Result<SubscriptionPlan, RocketMqError> {
    let mut plan =
        SubscriptionPlan::new(&topic_name(Some(topic))?, &group_name(request.group.as_ref())?);
    (plan.settings.tags, plan.replaces_tags) = (tags_of(request.filter_expression.as_ref())?, true);
    plan.settings.backoff_ms = BACKOFF_SECONDS.map(|seconds| seconds * 1000).into();
    // A group that reads dead letters must not send its own back there.
    if let Some(group) =
        request.group.as_ref().filter(|_| !topic.name.starts_with(ROCKETMQ_DEAD_LETTER_PREFIX))
    {
        let dead_letters = pb::Resource {
            name: format!("{ROCKETMQ_DEAD_LETTER_PREFIX}{}", group.name),
            ..group.clone()
        };
        (plan.settings.dead_letter_topic, plan.is_conventional) =
            (group_name(Some(&dead_letters))?, true);
    }
    Ok(plan)
}

fn invisible_ms(duration: Option<prost_types::Duration>) -> Result<u32, RocketMqError> {
    let duration = Duration::try_from(duration.unwrap_or_default())
        .ok()
        .filter(|it| *it <= LONGEST_INVISIBILITY);
    let error = || {
        RocketMqError::new(
            Code::IllegalInvisibleTime,
            "the invisible time must not be negative, or above 12 h",
        )
    };
    duration.map(|it| it.as_millis() as u32).ok_or_else(error)
}

async fn lease(
    context: &Context,
    request: &pb::Poll,
    topic: &pb::Resource,
) -> Result<Vec<Delivery>, RocketMqError> {
    let (broker, consumer) = (context.broker(), context.consumer());
    broker.authenticate(&consumer.caller)?;
    let (plan, lease_ms) = (plan_of(request, topic)?, invisible_ms(request.invisible_duration)?);
    let max_records = u32::try_from(request.batch_size)
        .map_err(|_| RocketMqError::new(Code::BadRequest, "the batch size is negative"))?;
    let polling_time = request
        .long_polling_timeout
        .map_or(POLLING_TIME, |it| Duration::try_from(it).unwrap_or_default());
    let polls_until = Instant::now() + polling_time.min(LONGEST_POLL);
    let deadline = context.deadline.unwrap_or(polls_until + LEEWAY);
    // A push consumer repeats its id after a time-out. We repeat any after a failover.
    let id = match request.attempt_id() {
        "" => broker.env().random(),
        id => twox_hash::XxHash3_64::oneshot([&consumer.name, id].join("\n").as_bytes()),
    };
    let max_silence =
        if context.library == Library::Rust { MAX_SILENCE_OF_RUST } else { MAX_SILENCE };
    let attempt = || async {
        let wait = (polls_until - Instant::now())
            .min((deadline - Instant::now()).saturating_sub(LAST_COMMIT));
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

pub async fn receive(context: Context, body: Body) -> Result<Response, Status> {
    let framed = |content| Framed::new(&pb::Polled { content: Some(content) });
    let status =
        move |status: Option<pb::Status>| framed(Content::Status(status.unwrap_or_default()));
    let (read, broker) = (context.read::<pb::Poll>(body).await?, context.broker());
    let answered = async {
        let (request, _charge) = read?;
        let topic =
            request.message_queue.as_ref().and_then(|it| it.topic.clone()).unwrap_or_default();
        let deliveries = lease(&context, &request, &topic).await?;
        if deliveries.is_empty() {
            return Ok(vec![status(
                RocketMqError::new(Code::MessageNotFound, "no new message").status(),
            )]);
        }
        let bytes: usize = deliveries.iter().map(|it| it.record.len()).sum();
        let now = framed(Content::DeliveryTimestamp(timestamp(broker.env().unix_ms())));
        let encode = move || {
            let messages = deliveries
                .into_iter()
                .map(|it| framed(Content::Message(message_of(it, &topic, &request))));
            Vec::from_iter([status(ok())].into_iter().chain(messages).chain([now]))
        };
        Ok(if bytes <= QUICK_BYTES {
            encode()
        } else {
            broker.budgets().work.spawn_cpu(encode).await
        })
    };
    let answer =
        answered.await.unwrap_or_else(|error: RocketMqError| vec![status(error.report(broker))]);
    // As one piece, all of it is counted until it has been taken.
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
    let mut message = from_record(topic.clone(), &record, has_system_headers, (partition, offset));
    let system = message.system_properties.get_or_insert_default();
    system.store_timestamp = Some(timestamp(timestamp_ms));
    system.born_timestamp = system.born_timestamp.or(system.store_timestamp);
    system.receipt_handle = Some(Handle::text(&lease, request.auto_renew));
    system.invisible_duration = request.invisible_duration;
    (system.queue_offset, system.delivery_attempt) =
        (Some(offset as i64), Some(attempt.try_into().unwrap_or(i32::MAX)));
    message
}

async fn settle(
    context: &Context,
    settlements: Vec<Settlement>,
) -> Result<Vec<bool>, RocketMqError> {
    let (broker, consumer) = (context.broker(), context.consumer());
    context.renewer.note_alive(&consumer, &context.call.meter);
    let settled = retry_until(context.deadline(), || {
        broker.subscriptions.settle(&consumer.caller, settlements.clone())
    })
    .await?;
    context.renewer.forget(&consumer, settlements.iter().map(|it| &it.token));
    Ok(settled)
}

pub async fn acknowledge(
    context: Context,
    request: pb::Acks,
) -> Result<pb::AckResults, RocketMqError> {
    let settlements = request
        .entries
        .iter()
        .map(|it| Handle::parse(&it.receipt_handle).settlement(Action::Ack, None, ""));
    let settled = settle(&context, settlements.collect()).await;
    let error = settled
        .as_ref()
        .map_or_else(|it| Some(it.clone()), |it| it.contains(&false).then(stale_handle));
    let status = error.map_or_else(ok, |error| error.report(context.broker()));
    let result = |(place, pb::acks::Ack { message_id, receipt_handle })| {
        let has_counted = settled.as_ref().is_ok_and(|it: &Vec<bool>| it[place]);
        AckResult {
            message_id,
            receipt_handle,
            status: if has_counted { ok() } else { status.clone() },
        }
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
        let (handle, duration_ms) =
            (Handle::parse(&request.receipt_handle), invisible_ms(request.invisible_duration)?);
        // A simple consumer may still acknowledge it, or change the time again. For a push consumer it has
        // failed, and no node may go on renewing it.
        let (action, reason) = if handle.is_pushed {
            (Action::Retry, "the listener failed")
        } else {
            (Action::Postpone, "")
        };
        let settled =
            settle(&context, vec![handle.settlement(action, Some(duration_ms), reason)]).await?;
        if settled == [true] { Ok(()) } else { Err(stale_handle()) }
    };
    let status = postponed.await.map_or_else(|error| error.report(context.broker()), |()| ok());
    Ok(pb::Postponed { status, receipt_handle: request.receipt_handle })
}

/// A stale handle is no error, since a client would repeat the call without end.
pub async fn reject(context: Context, request: pb::Rejection) -> Result<pb::Reply, RocketMqError> {
    let settlement = Handle::parse(&request.receipt_handle).settlement(
        Action::Reject,
        None,
        "the consumer gave up",
    );
    settle(&context, vec![settlement]).await.map(|_| pb::Reply { status: ok() })
}

pub async fn heartbeat(context: Context, _: pb::Presence) -> Result<pb::Reply, RocketMqError> {
    context.broker().authenticate(&context.call.caller)?;
    context.renewer.note_alive(&context.consumer(), &context.call.meter);
    Ok(pb::Reply { status: ok() })
}

pub async fn terminate(context: Context, _: pb::Presence) -> Result<pb::Reply, RocketMqError> {
    let (broker, consumer) = (context.broker(), context.consumer());
    broker.authenticate(&consumer.caller)?;
    // What is not released runs out by itself.
    if let Err(error) =
        retry_until(context.deadline(), || context.renewer.release_all(&consumer)).await
    {
        tracing::debug!(error = %raftlog_proto::Failure::from(error), "cannot release a consumer's leases");
    }
    Ok(pb::Reply { status: ok() })
}
