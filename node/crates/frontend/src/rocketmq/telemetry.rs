//! The stream that each client keeps open. The node answers the client's settings with the settings to use, and
//! sends producers its questions about open transactions.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use raftlog_proto::{Failure, limits};
use raftlog_runtime::auth::{Access, Caller, Right};
use raftlog_runtime::error::Error;
use raftlog_runtime::net::{Charge, Meter};
use tokio::sync::mpsc;
use tonic::Status;
use tonic::body::Body;

use crate::calls::Response;
use crate::calls::framing::{Framed, streaming_response};
use crate::calls::incoming::{Incoming, SMALL_REQUEST_BYTES};
use crate::rocketmq::codes::{RocketMqError, ok};
use crate::rocketmq::consume::{POLLING_TIME, default_backoff_ms};
use crate::rocketmq::lease_renewer::ConsumerId;
use crate::rocketmq::pb::retry_policy::{Customized, Exponential, Strategy};
use crate::rocketmq::pb::settings::{Metric, PubSub, Publishing, Subscription};
use crate::rocketmq::pb::{self, Code, command};
use crate::rocketmq::{Context, group_name, topic_name};

const MAX_STREAMS: usize = 10_000;
const MAX_TOPICS_PER_STREAM: usize = 1000;
/// What it takes to remember a topic, beyond its names.
const TOPIC_BYTES: usize = 256;
const MAX_UNTAKEN_CHECKS: usize = 64;
const RECEIVE_BATCH_SIZE: i32 = 32;
const SEND_ATTEMPTS: i32 = 3;
const CONSUME_ATTEMPTS: u32 = 17;

/// A client, and a number that tells its streams apart.
type StreamId = (ConsumerId, u64);

struct OpenStream {
    /// The topics that the client produces to: by their names in the cluster, each as the client names it.
    topics: BTreeMap<String, pb::Resource>,
    checks: mpsc::Sender<Framed>,
    meter: Arc<Meter>,
    charge: Charge,
}

/// A producer's stream, on which the node can ask about one topic's open transactions.
#[derive(Clone)]
pub struct Producer {
    pub caller: Caller,
    pub topic: pb::Resource,
    pub checks: mpsc::Sender<Framed>,
    pub meter: Arc<Meter>,
}

/// The streams that end at this node.
#[derive(Default)]
pub struct Streams {
    open: Mutex<BTreeMap<StreamId, OpenStream>>,
    numbers: AtomicU64,
}

impl Streams {
    /// Notes that a client produces to a topic, which it may not have named in its settings.
    pub fn learn(&self, client: &ConsumerId, topic: &str, resource: pb::Resource) {
        let streams_of_client = (client.clone(), u64::MIN)..=(client.clone(), u64::MAX);
        for (_, stream) in self.open.lock().range_mut(streams_of_client) {
            if stream.topics.len() < MAX_TOPICS_PER_STREAM && !stream.topics.contains_key(topic) {
                stream.topics.insert(topic.to_owned(), resource.clone());
                stream.charge.grow(TOPIC_BYTES + 2 * topic.len());
            }
        }
    }

    /// The producers of each of these topics. Every topic has an entry, even if it has no producer.
    pub fn producers_of<'a>(
        &self,
        topics: impl Iterator<Item = &'a str>,
    ) -> BTreeMap<&'a str, Vec<Producer>> {
        let mut producers = BTreeMap::from_iter(topics.map(|topic| (topic, Vec::new())));
        for ((client, _), OpenStream { topics, checks, meter, .. }) in self.open.lock().iter() {
            for (name, topic) in topics {
                if let Some(of_topic) = producers.get_mut(name.as_str()) {
                    of_topic.push(Producer {
                        caller: client.caller,
                        topic: topic.clone(),
                        checks: checks.clone(),
                        meter: meter.clone(),
                    });
                }
            }
        }
        producers
    }
}

/// Dropping the session takes its stream out of [`Streams`].
struct Session {
    context: Context,
    id: StreamId,
}

impl Drop for Session {
    fn drop(&mut self) {
        self.context.streams.open.lock().remove(&self.id);
    }
}

pub async fn open(context: Context, body: Body) -> Result<Response, Status> {
    let incoming = context.call.incoming(body);
    let broker = context.call.broker.clone();
    let (checks, mut to_send) = mpsc::channel(MAX_UNTAKEN_CHECKS);
    let session = match Session::begin(context, checks) {
        Ok(session) => session,
        Err(error) => {
            let answer =
                pb::Command { status: RocketMqError::from(error).report(&broker), command: None };
            return Ok(streaming_response(stream::iter([Ok(Framed::new(&answer))])));
        }
    };
    let answers = stream::try_unfold((session, incoming), |(session, mut incoming)| async {
        let Context { call, .. } = &session.context;
        let answer = tokio::select! {
            biased;
            error = call.broker.node().security().revocation(&call.caller, |_| Ok(())) => {
                return Err(Status::from(error));
            }
            answer = session.next_answer(&mut incoming) => answer?,
        };
        Ok(answer.map(|answer| (answer, (session, incoming))))
    });
    // The channel's sender goes with the session, so both streams end when the client has closed its side.
    let checks = stream::poll_fn(move |task| to_send.poll_recv(task)).map(Ok);
    Ok(streaming_response(stream::select(answers, checks)))
}

impl Session {
    fn begin(context: Context, checks: mpsc::Sender<Framed>) -> Result<Self, Error> {
        context.broker().authenticate(&context.call.caller)?;
        let id = (context.consumer(), context.streams.numbers.fetch_add(1, Ordering::Relaxed));
        let mut open = context.streams.open.lock();
        if open.len() >= MAX_STREAMS {
            return Err(Error::Overloaded(format!(
                "this node has {MAX_STREAMS} telemetry streams"
            )));
        }
        let meter = context.call.meter.clone();
        let stream = OpenStream { topics: BTreeMap::new(), checks, charge: meter.charge(0), meter };
        open.insert(id.clone(), stream);
        drop(open);
        Ok(Self { context, id })
    }

    /// Waits for the client's next settings, for as long as it takes.
    async fn next_answer(&self, incoming: &mut Incoming) -> Result<Option<Framed>, Status> {
        while let Some(message) = incoming.next_message_within(SMALL_REQUEST_BYTES).await? {
            if let Some(command::Command::Settings(settings)) =
                message.decode::<pb::Command>()?.command
            {
                let answer = match self.answer(settings) {
                    Ok(settings) => pb::Command {
                        status: ok(),
                        command: Some(command::Command::Settings(settings)),
                    },
                    Err(error) => {
                        pb::Command { status: error.report(self.context.broker()), command: None }
                    }
                };
                return Ok(Some(Framed::new(&answer)));
            }
        }
        Ok(None)
    }

    fn answer(&self, mut settings: pb::Settings) -> Result<pb::Settings, RocketMqError> {
        let access = self.context.broker().authenticate(&self.context.call.caller)?;
        let retry_policy = match &mut settings.pub_sub {
            Some(PubSub::Publishing(publishing)) => self.set_up_producer(&access, publishing)?,
            Some(PubSub::Subscription(subscription)) => {
                self.set_up_consumer(&access, subscription)?
            }
            None => {
                let failure =
                    Failure::invalid("settings", "are neither a producer's nor a consumer's");
                return Err(RocketMqError::with_code(Code::UnrecognizedClientType, failure));
            }
        };
        let metric = Some(Metric { on: false });
        Ok(pb::Settings { backoff_policy: Some(retry_policy), metric, ..settings })
    }

    /// Notes the producer's topics, fills in its settings, and returns how it is to retry a send.
    fn set_up_producer(
        &self,
        access: &Access,
        publishing: &mut Publishing,
    ) -> Result<pb::RetryPolicy, RocketMqError> {
        let (client, _) = &self.id;
        for resource in &publishing.topics {
            let topic = topic_name(Some(resource))?;
            if access.allows(Right::Append(&topic)) {
                self.context.streams.learn(client, &topic, resource.clone());
            }
        }
        publishing.max_body_size = limits::VALUE_BYTES as i32;
        publishing.validate_message_type = true;
        let backoff = Exponential { initial: duration(10), max: duration(1000), multiplier: 2.0 };
        let strategy = Some(Strategy::ExponentialBackoff(backoff));
        Ok(pb::RetryPolicy { max_attempts: SEND_ATTEMPTS, strategy })
    }

    /// Fills in the consumer's settings, and returns how it is to retry a message. That is as the group's
    /// subscription of one of its topics says, or else by RocketMQ's defaults.
    fn set_up_consumer(
        &self,
        access: &Access,
        subscription: &mut Subscription,
    ) -> Result<pb::RetryPolicy, RocketMqError> {
        // The node leases a message group's messages one at a time, so the client need keep no order.
        subscription.fifo = Some(false);
        subscription.receive_batch_size = Some(RECEIVE_BATCH_SIZE);
        subscription.long_polling_timeout = POLLING_TIME.try_into().ok();

        let group = group_name(subscription.group.as_ref())?;
        let entries = subscription.subscriptions.iter();
        let mut topics = entries.filter_map(|entry| topic_name(entry.topic.as_ref()).ok());
        let subscriptions = &self.context.broker().subscriptions;
        let known = topics.find_map(|topic| subscriptions.known_settings(access, &topic, &group));
        let attempts = known.as_ref().map_or(CONSUME_ATTEMPTS, |settings| settings.max_attempts);
        let pauses_ms =
            known.map_or_else(default_backoff_ms, |settings| settings.backoff_ms.clone());
        let next = pauses_ms.into_iter().filter_map(duration).collect();
        Ok(pb::RetryPolicy {
            max_attempts: attempts.try_into().unwrap_or(i32::MAX),
            strategy: Some(Strategy::CustomizedBackoff(Customized { next })),
        })
    }
}

fn duration(millis: u32) -> Option<prost_types::Duration> {
    Duration::from_millis(millis.into()).try_into().ok()
}
