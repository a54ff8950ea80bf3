//! One client's connection. Answers go out in the order of the requests.
//!
//! A connection has two halves. The reading half, [`Session`], turns each request into a future of its answer,
//! and queues that future. The writing half awaits the futures in order, and sends what they give.
//!
//! A Produce is submitted while it is read, and its future only waits for the commit. So many can be in
//! flight. Any other request does its work inside its future, and so runs only when its answer is next. The
//! session reads no further request until that work has ended. A request therefore sees the effects of all
//! earlier requests of its connection, as in Kafka.
//!
//! All the memory that the connection holds is on its meter.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::future::{self, BoxFuture};
use futures_util::{FutureExt, TryFutureExt};
use raftlog_broker::Broker;
use raftlog_runtime::auth::Caller;
use raftlog_runtime::budgets::ClientQuota;
use raftlog_runtime::env::Instant;
use raftlog_runtime::net::{Charge, Meter, Metered};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, BufWriter, ReadHalf, WriteHalf};
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::time::{sleep, timeout};

use crate::kafka::Call;
use crate::kafka::apis::{self, Body, Decoded, PRODUCE};
use crate::kafka::closed::Closed;
use crate::kafka::fetch_session::FetchSession;
use crate::kafka::frame::Frame;
use crate::kafka::ordering::Pipeline;
use crate::kafka::sasl::{self, Login};
use crate::kafka::wire::{ITEM_BYTES, Writer};

/// Kafka's own limit, which some clients reach.
const MAX_REQUEST_BYTES: usize = 100 << 20;
const MAX_BYTES_BEFORE_LOGIN: usize = 16 << 10;
/// A larger request is decoded on another thread.
const QUICK_BYTES: usize = 1 << 20;
/// What a decoded request and its answer take, beyond their items.
const REQUEST_BYTES: usize = 1 << 10;
/// With so many answers queued, no further request is read.
const MAX_UNANSWERED: usize = 1024;

const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);
/// Kafka's own timeout, which clients expect.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// How long the queued answers get to go out, once the reading half has ended.
const LINGER: Duration = Duration::from_secs(5);

type Socket = Metered<ClientQuota>;
/// The pieces of an answer. A Produce with `acks=0` has no pieces.
type Answer = BoxFuture<'static, Result<Vec<Bytes>, Closed>>;

pub async fn serve(broker: Arc<Broker>, producer_serial: Arc<AtomicU32>, socket: Socket) {
    let meter = socket.meter().clone();
    let from = meter.client_address();
    let pipeline = Pipeline::start(broker.clone(), socket.quota().clone(), meter.charge(0));
    let (input, output) = tokio::io::split(socket);
    let (to_writer, answers) = mpsc::channel(MAX_UNANSWERED);
    let session = Session {
        call: Call {
            producer_serial,
            broker: broker.clone(),
            caller: Caller::Anonymous,
            meter: meter.clone(),
            client_id: String::new(),
            fetch_session: Arc::new(Mutex::new(FetchSession::new(meter.charge(0)))),
        },
        login: Login::NotBegun,
        login_deadline: Instant::now() + LOGIN_TIMEOUT,
        input: BufReader::new(input),
        pipeline,
        to_writer,
        running: None,
    };
    let mut read_error = None;
    let read = async {
        read_error = session.run().await.err();
        sleep(LINGER).await;
    };
    let write_error = tokio::select! {
        biased;
        () = meter.closed() => None,
        () = read => None,
        written = answer_all(answers, BufWriter::new(output), &meter) => written.err(),
    };
    match write_error.or(read_error) {
        None => {}
        Some(cause @ (Closed::Io(_) | Closed::Idle)) => {
            tracing::debug!(%from, %cause, "a Kafka connection has ended")
        }
        Some(cause) => {
            let closed = broker.node().metrics().counters.kafka_closed_connections.inc();
            // Clients reconnect at once, so the lines thin out.
            if closed < 64 || closed.is_multiple_of(256) {
                tracing::warn!(%from, %cause, "closed a Kafka client's connection");
            }
        }
    }
}

/// The writing half. Answers that are ready together share a write.
async fn answer_all(
    mut answers: mpsc::Receiver<Answer>,
    mut output: BufWriter<WriteHalf<Socket>>,
    meter: &Arc<Meter>,
) -> Result<(), Closed> {
    let mut next = async || Some(answers.recv().await?.await);
    loop {
        let mut answer = std::pin::pin!(next());
        let answer = match answer.as_mut().now_or_never() {
            Some(answer) => answer,
            None => {
                in_time(meter, output.flush()).await?;
                answer.await
            }
        };
        let Some(Ok(pieces)) = answer else {
            in_time(meter, output.shutdown()).await?;
            return answer.transpose().map(drop);
        };
        // All pieces go on the meter before the first is written.
        let pieces = Vec::from_iter(pieces.into_iter().map(|piece| meter.until_sent(piece)));
        for piece in pieces {
            in_time(meter, output.write_all(&piece)).await?;
        }
    }
}

async fn in_time(meter: &Meter, write: impl Future<Output = io::Result<()>>) -> Result<(), Closed> {
    // A consumer that is busy may not read for minutes.
    Ok(meter.sent.timeout_unless_flowing(IDLE_TIMEOUT, write).await.ok_or(Closed::Slow)??)
}

/// The reading half.
struct Session {
    call: Call,
    login: Login,
    login_deadline: Instant,
    input: BufReader<ReadHalf<Socket>>,
    pipeline: Pipeline,
    to_writer: mpsc::Sender<Answer>,
    /// The channel closes when the request that is served alone has ended.
    running: Option<oneshot::Receiver<()>>,
}

impl Session {
    async fn run(mut self) -> Result<(), Closed> {
        while self.has_next().await? {
            if self.login == Login::AwaitsBareCredentials {
                let meter = self.call.meter.clone();
                let frame = Frame::begin(&mut self.input, meter, MAX_BYTES_BEFORE_LOGIN).await?;
                let caller = self.login.finish(&self.call.broker, &frame.buffer);
                self.call.caller = caller.map_err(|_| Closed::NotLoggedIn)?;
                drop(frame);
                let no_challenge = Bytes::from_static(&[0; 4]);
                self.queue_answer(future::ok(vec![no_challenge]).boxed()).await;
            } else {
                self.dispatch().await?;
            }
        }
        Ok(())
    }

    /// Returns `true` once the next request has begun to arrive and may be served, or `false` once the client
    /// has hung up.
    async fn has_next(&mut self) -> Result<bool, Closed> {
        if let Some(mut running) = self.running.take() {
            let has_hung_up = tokio::select! {
                biased;
                _ = &mut running => false,
                arrived = self.input.fill_buf() => {
                    let is_at_end = arrived?.is_empty();
                    if !is_at_end {
                        running.await.ok();
                    }
                    is_at_end
                }
            };
            if has_hung_up {
                return Ok(false);
            }
        }
        let (wait, cause) = match self.login == Login::Done || self.call.is_authenticated() {
            true => (IDLE_TIMEOUT, Closed::Idle),
            false if Instant::now() >= self.login_deadline => return Err(Closed::NotLoggedIn),
            false => (self.login_deadline - Instant::now(), Closed::NotLoggedIn),
        };
        let arrived = timeout(wait, self.input.fill_buf()).await.map_err(|_| cause)??;
        Ok(!arrived.is_empty())
    }

    /// Reads the next request, and begins to serve it.
    async fn dispatch(&mut self) -> Result<(), Closed> {
        let max_length =
            if self.call.is_authenticated() { MAX_REQUEST_BYTES } else { MAX_BYTES_BEFORE_LOGIN };
        let mut frame = Frame::begin(&mut self.input, self.call.meter.clone(), max_length).await?;
        let mut charge = self.call.meter.charge(REQUEST_BYTES);
        let Decoded { name, client_id, body, mut out, items, bytes } =
            decode(&self.call.broker, &mut frame, &mut charge).await?;
        self.call.broker.node().metrics().counters.kafka_request(name);
        self.call.client_id = client_id;
        charge.grow(items * ITEM_BYTES);
        let is_authenticated = self.call.is_authenticated();
        let mut has_failed_to_log_in = false;
        let answer: BoxFuture<'static, Result<Option<Writer>, Closed>> = match body {
            Body::ApiVersions => {
                apis::answer_api_versions(&mut out);
                future::ok(Some(out)).boxed()
            }
            Body::SaslHandshake(mechanism) => {
                self.login.handshake(&mechanism, &mut out);
                future::ok(Some(out)).boxed()
            }
            Body::SaslAuthenticate(credentials) => {
                let outcome = self.login.finish(&self.call.broker, &credentials);
                sasl::answer_authenticate(&outcome, &mut out);
                has_failed_to_log_in = outcome.is_err();
                self.call.caller = outcome.unwrap_or(Caller::Anonymous);
                future::ok(Some(out)).boxed()
            }
            _ if !is_authenticated => return Err(Closed::NotLoggedIn),
            Body::Produce(produce) => {
                frame.buffer.advance(bytes);
                let submitted = produce.submit(&self.call, &mut self.pipeline, &mut frame).await?;
                submitted
                    .answer(self.call.clone(), out)
                    .map_err(|error| Closed::Unacknowledged(error.message))
                    .boxed()
            }
            Body::Other(answerer) => {
                let (is_running, running) = oneshot::channel();
                self.running = Some(running);
                let answer = answerer(self.call.clone(), out);
                Box::pin(async move {
                    let _until_it_has_ended = is_running;
                    answer.await.map(Some).map_err(Closed::Failed)
                })
            }
        };
        drop(frame);
        self.queue_answer(Box::pin(async move {
            let _until_it_is_answered = charge;
            Ok(answer.await?.map(Writer::finish).unwrap_or_default())
        }))
        .await;
        if has_failed_to_log_in { Err(Closed::NotLoggedIn) } else { Ok(()) }
    }

    async fn queue_answer(&mut self, answer: Answer) {
        // If the writing half has ended, the connection is about to drop this half too.
        self.to_writer.send(answer).await.ok();
    }
}

/// Reads and decodes the rest of a request. Of a Produce, it decodes only the fields before the topics.
async fn decode(
    broker: &Broker,
    frame: &mut Frame<'_>,
    charge: &mut Charge,
) -> Result<Decoded, Closed> {
    if frame.buffer.starts_with(&PRODUCE.to_be_bytes()) {
        return Ok(apis::decode(&frame.buffer)?);
    }
    frame.fill(frame.length()).await?;
    // The decoded request is a copy of the frame.
    charge.grow(frame.length());
    let bytes = std::mem::take(&mut frame.buffer);
    let decoded = if frame.length() <= QUICK_BYTES {
        apis::decode(&bytes)
    } else {
        broker.budgets().work.spawn_cpu(move || apis::decode(&bytes)).await
    };
    Ok(decoded?)
}
