//! The task behind one partition of a producer: keeps a stream to the leader full, and resends after
//! a failure.
//!
//! Answers come in the order of the batches, so the sender keeps one queue of unanswered batches, and only the
//! first of them has a deadline. A batch leaves the queue when it is acknowledged. Each new stream begins
//! with the whole queue.
//!
//! No timer decides the size of a batch. While few batches are on their way, each goes out at once, however
//! small. Beyond that, a batch waits until it is full or an answer has come, so batches grow with the load.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use raftlog_proto::TOPIC_ID_KEY;
use raftlog_proto::v1::{self, AppendRequest, AppendResponse};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Streaming};

use super::ProducerOptions;
use super::append_stream::append_stream;
use super::cluster_clock::ClusterClock;
use super::outbox::{Batch, Outbox, Ready, Reply};
use crate::endpoints::Node;
use crate::layout::partition_number;
use crate::producer_ids::{new_producer, new_producer_after};
use crate::retry::Retry;
use crate::uploads::Upload;
use crate::{Ack, Appended, Client, Error, Reason, failover, net};

/// Well within the 64 batches that the cluster remembers of a producer.
const MAX_IN_FLIGHT: usize = 32;
/// With this many on their way, a batch that is not full waits for more records.
const MAX_IN_FLIGHT_WHILE_FILLING: usize = 4;

/// A connection carries only so many streams, so an idle producer gives its own up.
const IDLE_STREAM: Duration = Duration::from_secs(2);
/// A delay runs long by the time that it took to ask for the cluster's clock. If that was longer than
/// this, as on a new connection or during an election, the clock is asked for once more.
const SLOW_CLOCK_READING: Duration = Duration::from_millis(50);

pub(super) struct Sender {
    client: Client,
    topic: String,
    /// The expected offset here is that of the next new batch.
    options: ProducerOptions,
    outbox: Arc<Outbox>,
    /// The sequence here is that of the next new batch.
    producer: v1::Producer,
    unanswered: VecDeque<Sent>,
    /// The leader, if the last answer came through another node.
    leader: Option<Arc<Node>>,
}

struct Sent {
    request: Arc<AppendRequest>,
    reply: Reply,
    /// The batch's timeout runs from when the batch before it was answered.
    retry: Option<Retry>,
    /// A delay counts from here.
    enqueued_at: Instant,
    attempts: u32,
    _upload: Upload,
}

impl Sent {
    fn retry(&mut self, client: &Client) -> &mut Retry {
        self.retry.get_or_insert_with(|| client.retry().for_request_of(self.request.encoded_len()))
    }
}

/// Who gave the last answer on a stream, and when.
struct LatestAnswer {
    leader: String,
    at: Instant,
}

struct OpenStream {
    /// Only a producer with a delay asks for the time.
    clock: Option<ClusterClock>,
    /// The id that the stream was opened with.
    topic_id: Option<u32>,
    requests: mpsc::Sender<Arc<AppendRequest>>,
    answers: Streaming<AppendResponse>,
}

impl Sender {
    pub(super) fn new(
        client: Client,
        topic: &str,
        options: ProducerOptions,
        outbox: Arc<Outbox>,
    ) -> Self {
        let named = options.name.clone().map(|id| v1::Producer { id, sequence: options.sequence });
        let producer = named.unwrap_or_else(new_producer);
        Self {
            client,
            topic: topic.to_owned(),
            options,
            outbox,
            producer,
            unanswered: VecDeque::new(),
            leader: None,
        }
    }

    pub(super) fn envelope_bytes(&self) -> usize {
        AppendRequest {
            topic: self.topic.clone(),
            producer: Some(v1::Producer { sequence: u64::MAX, ..self.producer.clone() }),
            expected_offset: self.options.expected_offset.and(Some(u64::MAX)),
            ack: self.client.ack.into(),
            deliver_at_ms: self.options.delay.and(Some(i64::MAX)),
            ..AppendRequest::default()
        }
        .encoded_len()
    }

    pub(super) async fn run(mut self) {
        if let Err(error) = self.deliver_all().await {
            self.outbox.fail(self.unanswered.drain(..).map(|sent| sent.reply), &error);
        }
    }

    async fn deliver_all(&mut self) -> Result<(), Error> {
        self.topic = self.client.name_for_calls(&self.topic).await?;
        if self.options.partition > Some(0) {
            // An append to a partition of no topic would create a topic of that name.
            self.client.topic_details(&self.topic).await?;
        }
        loop {
            if self.unanswered.is_empty() {
                let Some(batch) = self.outbox.pop(Ready::ForAny).await else { return Ok(()) };
                self.enqueue(batch.records, batch.reply);
            }
            let node = self.leader.take().unwrap_or_else(|| self.client.endpoints.current());
            let Err(error) = self.deliver_to(&node).await else { continue };
            self.leader = None;
            self.client.endpoints.failed(&node, &error);
            match self.unanswered.front_mut() {
                Some(first)
                    if first.attempts == 1
                        && self.options.name.is_none()
                        && error.reason() == Some(Reason::SequenceTooOld) =>
                {
                    self.start_afresh(&error);
                }
                Some(first) => first.retry(&self.client).after(error).await?,
                None => {}
            }
        }
    }

    /// Sends until the stream fails, the leader turns out to be elsewhere, or nothing is left.
    async fn deliver_to(&mut self, node: &Arc<Node>) -> Result<(), Error> {
        let began = Instant::now();
        let mut stream = self.open_stream(node).await?;
        if self.options.delay.is_some() && began.elapsed() > SLOW_CLOCK_READING {
            stream = self.open_stream(node).await?;
        }
        // How many of the unanswered batches have gone out on this stream.
        let mut sent = 0;
        let mut closed = false;
        let mut latest_answer = None;
        // What the first batch may need because others share its link.
        let mut sharing = Duration::ZERO;
        loop {
            for batch in self.unanswered.iter_mut().skip(sent) {
                batch.attempts += 1;
                if let (Some(delay), Some(clock)) = (self.options.delay, &stream.clock) {
                    let due = clock.ms_after(batch.enqueued_at, delay);
                    Arc::make_mut(&mut batch.request).deliver_at_ms = Some(due);
                }
                // The channel has room for all. If it is closed, the answers will say why.
                stream.requests.try_send(batch.request.clone()).ok();
            }
            sent = self.unanswered.len();
            let leaving = closed
                || self.leader.is_some()
                || stream.topic_id != self.options.topic_id
                || stream.clock.as_ref().is_some_and(ClusterClock::is_stale);
            let first = self.unanswered.front_mut();
            sharing = sharing.max(self.client.uploads.transfer_time());
            let deadline = first.map(|first| first.retry(&self.client).answer_deadline() + sharing);
            if leaving && deadline.is_none() {
                return Ok(());
            }
            let ready =
                if sent < MAX_IN_FLIGHT_WHILE_FILLING { Ready::ForAny } else { Ready::ForFull };
            tokio::select! {
                biased;
                answer = stream.answers.message() => {
                    let answer = answer.map_err(|status| node.error(&status))?;
                    if answer.is_some() {
                        self.learn_topic_id().await;
                    }
                    let leader = self.take_answer(node, answer)?;
                    latest_answer = Some(LatestAnswer { leader, at: Instant::now() });
                    sent -= 1;
                    sharing = Duration::ZERO;
                }
                batch = self.outbox.pop(ready), if !leaving && sent < MAX_IN_FLIGHT => {
                    match batch {
                        Some(Batch { records, reply, .. }) => self.enqueue(records, reply),
                        None => closed = true,
                    }
                }
                Some(()) = self.until_replaced(node, latest_answer.as_ref()) => {
                    return Err(node.silent());
                }
                () = sleep_until(deadline.unwrap_or_else(|| Instant::now() + IDLE_STREAM)) => {
                    if deadline.is_none() {
                        return Ok(());
                    } else if self.client.uploads.transfer_time() <= sharing {
                        return Err(node.silent());
                    }
                }
            }
        }
    }

    /// Returns once the other nodes follow a new leader, or `None` at once if that would change nothing.
    /// Batches with no sequence are not sent again on another node's word, since a leader that has only
    /// stepped down may yet append them.
    async fn until_replaced(&self, node: &Arc<Node>, latest: Option<&LatestAnswer>) -> Option<()> {
        let first = self.unanswered.front().filter(|first| first.request.producer.is_some())?;
        let endpoints = &self.client.endpoints;
        match latest {
            Some(LatestAnswer { leader, at }) => {
                failover::until_replaced(endpoints, node, leader, first.enqueued_at.max(*at)).await;
            }
            None => {
                let upload = net::transfer_time(first.request.encoded_len());
                failover::until_passed_over(endpoints, node, upload).await;
            }
        }
        Some(())
    }

    /// Opens a stream. Nothing is sent until the node has shown that it is of the right cluster.
    async fn open_stream(&mut self, node: &Arc<Node>) -> Result<OpenStream, Error> {
        let (requests, outgoing) = mpsc::channel(MAX_IN_FLIGHT);
        let mut call = Request::new(ReceiverStream::new(outgoing));
        if self.options.delay.is_some() {
            ClusterClock::ask_in(call.metadata_mut());
        }
        if let Some(id) = self.options.topic_id {
            call.metadata_mut().insert(TOPIC_ID_KEY, id.into());
        }
        let retry = self.unanswered[0].retry(&self.client);
        let asked_at = Instant::now();
        let opened = node.connection.wait_for(retry.attempt_deadline(), append_stream(node, call));
        let opened =
            failover::unless_passed_over(&self.client.endpoints, node, Duration::ZERO, opened);
        let opened = opened.await.ok_or_else(|| node.silent())?;
        let headers = opened.as_ref().map(|opened| opened.metadata().clone()).unwrap_or_default();
        let answers = self.client.endpoints.accept(node, opened)?;
        retry.extend(node.connection.lookup_time_since(asked_at));
        self.client.endpoints.prefer(node);
        let read_clock = |_| ClusterClock::from_headers(node, &headers, asked_at);
        let clock = self.options.delay.map(read_clock).transpose()?;
        Ok(OpenStream { clock, topic_id: self.options.topic_id, requests, answers })
    }

    /// Called once a batch has been appended. A failed look-up must not fail that batch, so it is only tried
    /// again at the next answer.
    async fn learn_topic_id(&mut self) {
        let options = &mut self.options;
        if options.learns_topic_id
            && options.topic_id.is_none()
            && self.client.ack != Ack::PageCache
            && let Ok(layout) = self.client.layout(&self.topic).await
        {
            options.topic_id = layout.topic_id;
            options.learns_topic_id = false;
        }
    }

    fn enqueue(&mut self, records: Vec<v1::Record>, reply: Reply) {
        // After a batch that was acknowledged and then lost, the cluster would find every later
        // sequence wrong, and would not say so. So batches that can be lost carry none.
        let producer = (self.client.ack != Ack::PageCache).then(|| self.producer.clone());
        self.producer.sequence += records.len() as u64;
        let expected_offset = self.options.expected_offset;
        self.options.expected_offset =
            expected_offset.map(|offset| offset.saturating_add(records.len() as u64));
        let request = Arc::new(AppendRequest {
            topic: self.topic.clone(),
            records,
            producer,
            expected_offset,
            ack: self.client.ack.into(),
            deliver_at_ms: None,
        });
        let enqueued_at = Instant::now();
        let _upload = self.client.uploads.begin(reply.bytes());
        self.unanswered.push_back(Sent {
            request,
            reply,
            retry: None,
            enqueued_at,
            attempts: 0,
            _upload,
        });
    }

    /// Returns the address of the leader that answered.
    fn take_answer(
        &mut self,
        node: &Node,
        answer: Option<AppendResponse>,
    ) -> Result<String, Error> {
        let broken = |problem| Error::unavailable(&node.address, problem);
        let answer = answer.ok_or_else(|| broken("the stream ended"))?;

        let sent =
            self.unanswered.pop_front().ok_or_else(|| broken("an answer was not asked for"))?;
        self.outbox.acknowledge(sent.reply, Appended::new(&answer, partition_number(&self.topic)));
        if answer.leader != node.address {
            self.leader = self.client.endpoints.leader(&answer.leader);
        }
        Ok(answer.leader)
    }

    /// The cluster has forgotten this producer, which was idle for long. The first unanswered
    /// batch was refused at its only attempt, and the others cannot overtake it, so none of them
    /// has been appended. They go again under a new id.
    fn start_afresh(&mut self, refusal: &Error) {
        self.producer = new_producer_after(refusal);
        for sent in &mut self.unanswered {
            Arc::make_mut(&mut sent.request).producer = Some(self.producer.clone());
            sent.attempts = 0;
            self.producer.sequence += sent.request.records.len() as u64;
        }
    }
}
