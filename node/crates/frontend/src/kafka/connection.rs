//! One client's connection. Answers go out in the order of the requests.
//!
//! One half reads and the other answers. A produce request is submitted while it is read, so many can be
//! in flight. Any other request runs only when its answer is next, and the one behind it waits for that.
//!
//! All that the connection holds is on its meter.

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
use raftlog_runtime::net::{Meter, Metered};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, BufWriter, ReadHalf, WriteHalf};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use crate::kafka::Call;
use crate::kafka::apis::{self, Body, Decoded, PRODUCE};
use crate::kafka::closed::Closed;
use crate::kafka::frame::Frame;
use crate::kafka::ordering::Pipeline;
use crate::kafka::sasl::{self, Login};
use crate::kafka::wire::{ITEM_BYTES, Writer};

/// Kafka's own, which some clients fill.
const MAX_REQUEST_BYTES: usize = 100 << 20;
const MAX_BYTES_BEFORE_LOGIN: usize = 16 << 10;
/// A larger request is decoded on another thread.
const QUICK_BYTES: usize = 1 << 20;
/// What a decoded request and its answer take, beyond their items.
const REQUEST_BYTES: usize = 1 << 10;
/// With so many answers owed, no further request is read.
const MAX_UNANSWERED: usize = 1024;

const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);
/// Kafka's own, which clients expect.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// For the answers that are owed when no more is read.
const LINGER: Duration = Duration::from_secs(5);

type Socket = Metered<ClientQuota>;
/// The pieces of an answer. There are none for a request that wants none.
type Answer = BoxFuture<'static, Result<Vec<Bytes>, Closed>>;

pub async fn serve(broker: Arc<Broker>, producer_serial: Arc<AtomicU32>, socket: Socket) {
    let (meter, from) = (socket.meter().clone(), socket.meter().client_address());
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
            number: 0,
        },
        login: Login::NotBegun,
        login_deadline: Instant::now() + LOGIN_TIMEOUT,
        input: BufReader::new(input),
        pipeline,
        to_writer,
        running: None,
    };
    let mut cause = None;
    let read = async {
        cause = session.run().await.err();
        sleep(LINGER).await;
    };
    let unanswered = tokio::select! {
        biased;
        () = meter.closed() => None,
        () = read => None,
        written = answer_all(answers, BufWriter::new(output), &meter) => written.err(),
    };
    match unanswered.or(cause) {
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

/// Answers that are ready together share a write.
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
        for piece in Vec::from_iter(pieces.into_iter().map(|piece| meter.until_sent(piece))) {
            in_time(meter, output.write_all(&piece)).await?;
        }
    }
}

async fn in_time(meter: &Meter, write: impl Future<Output = io::Result<()>>) -> Result<(), Closed> {
    // A consumer that is busy may not read for minutes.
    Ok(meter.sent.timeout_unless_flowing(IDLE_TIMEOUT, write).await.ok_or(Closed::Slow)??)
}

/// The half that reads.
struct Session {
    call: Call,
    login: Login,
    login_deadline: Instant,
    input: BufReader<ReadHalf<Socket>>,
    pipeline: Pipeline,
    to_writer: mpsc::Sender<Answer>,
    /// It closes when the request that runs on its own has ended.
    running: Option<oneshot::Receiver<()>>,
}

impl Session {
    async fn run(mut self) -> Result<(), Closed> {
        while self.has_next().await? {
            if self.login == Login::AwaitsBareCredentials {
                let meter = self.call.meter.clone();
                let frame = Frame::begin(&mut self.input, meter, MAX_BYTES_BEFORE_LOGIN).await?;
                self.call.caller = self
                    .login
                    .finish(&self.call.broker, &frame.buffer)
                    .map_err(|_| Closed::NotLoggedIn)?;
                drop(frame);
                let no_challenge = Bytes::from_static(&[0; 4]);
                self.queue_answer(future::ok(vec![no_challenge]).boxed()).await;
            } else {
                self.dispatch().await?;
            }
        }
        Ok(())
    }

    /// By the tokens that are in force now.
    fn is_authenticated(&self) -> bool {
        self.call.broker.authenticate(&self.call.caller).is_ok()
    }

    /// Returns once the next request has begun to arrive and may be served, or the client has hung up.
    async fn has_next(&mut self) -> Result<bool, Closed> {
        if let Some(mut running) = self.running.take() {
            let has_hung_up = tokio::select! {
                biased;
                _ = &mut running => false,
                arrived = self.input.fill_buf() => arrived?.is_empty() || { running.await.ok(); false },
            };
            if has_hung_up {
                return Ok(false);
            }
        }
        let (wait, cause) = match self.login == Login::Done || self.is_authenticated() {
            true => (IDLE_TIMEOUT, Closed::Idle),
            false if Instant::now() >= self.login_deadline => return Err(Closed::NotLoggedIn),
            false => (self.login_deadline - Instant::now(), Closed::NotLoggedIn),
        };
        Ok(!timeout(wait, self.input.fill_buf()).await.map_err(|_| cause)??.is_empty())
    }

    /// Reads the next request, and begins to serve it.
    async fn dispatch(&mut self) -> Result<(), Closed> {
        let max_length =
            if self.is_authenticated() { MAX_REQUEST_BYTES } else { MAX_BYTES_BEFORE_LOGIN };
        let mut frame = Frame::begin(&mut self.input, self.call.meter.clone(), max_length).await?;
        let mut charge = self.call.meter.charge(REQUEST_BYTES);
        let decoded = if frame.buffer.starts_with(&PRODUCE.to_be_bytes()) {
            apis::decode(&frame.buffer)?
        } else {
            frame.fill(frame.length()).await?;
            // What is decoded is a copy.
            charge.grow(frame.length());
            let bytes = std::mem::take(&mut frame.buffer);
            match frame.length() <= QUICK_BYTES {
                true => apis::decode(&bytes)?,
                false => {
                    self.call.broker.budgets().work.spawn_cpu(move || apis::decode(&bytes)).await?
                }
            }
        };
        let Decoded { name, client_id, body, mut out, items, bytes } = decoded;
        self.call.broker.node().metrics().counters.kafka_request(name);
        (self.call.client_id, self.call.number) = (client_id, self.call.number.wrapping_add(1));
        charge.grow(items * ITEM_BYTES);
        let is_authenticated = self.call.broker.authenticate(&self.call.caller).is_ok();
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
        // The other half ends this one when it ends.
        self.to_writer.send(answer).await.ok();
    }
}
