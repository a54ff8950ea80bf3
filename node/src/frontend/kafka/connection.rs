//! One client's connection. Answers go out in the order of the requests.
//!
//! One half reads and the other answers. A produce request is submitted as soon as it is read, so many can be
//! in flight. Any other request runs only when its answer is next, and the one behind it waits for that.
//!
//! A request's buffer grows with the bytes that arrive, and all that the connection holds is on its meter.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use futures_util::future::{self, BoxFuture};
use futures_util::{FutureExt, TryFutureExt};
use tokio::io::{
    AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, BufWriter, ReadHalf, WriteHalf,
};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use super::apis::{self, Body, Decoded, PRODUCE, Undecodable};
use super::sasl::{self, Login};
use super::{Call, Writer};
use crate::auth::Caller;
use crate::broker::{Broker, ClientQuota, Pipeline};
use crate::env::Instant;
use crate::transport::{Charge, Meter, Metered};
use crate::types::error::Error;

const MAX_PRODUCE_BYTES: usize = 16 << 20;
const MAX_REQUEST_BYTES: usize = 4 << 20;
const MAX_BYTES_BEFORE_LOGIN: usize = 16 << 10;
/// A request's buffer begins no larger, and grows fourfold.
const FIRST_BUFFER_BYTES: usize = 64 << 10;
/// What a decoded request and its answer take: in all, and for each item of an array.
const REQUEST_BYTES: usize = 1 << 10;
const ITEM_BYTES: usize = 384;
/// With so many answers owed, no further request is read.
const MAX_UNANSWERED: usize = 1024;

const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);
/// Kafka's own, which clients expect.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// For a request or an answer that is under way, unless its bytes keep moving.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(30);
/// For the answers that are owed when no more is read.
const LINGER: Duration = Duration::from_secs(5);

type Socket = Metered<ClientQuota>;
/// The pieces of an answer. There are none for a request that wants none.
type Answer = BoxFuture<'static, Result<Vec<Bytes>, Closed>>;

/// Why a connection ends.
#[derive(Debug, thiserror::Error)]
enum Closed {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it has been idle")]
    Idle,
    #[error("it took too long to send a request or to take an answer")]
    Slow,
    #[error(
        "its request has {0} bytes, and the limit is {1}: is it set up for TLS, or another protocol?"
    )]
    TooLarge(u32, usize),
    #[error(transparent)]
    Undecodable(#[from] Undecodable),
    #[error("it needs to log in with SASL/PLAIN, and a token as its password")]
    NotLoggedIn,
    #[error("a batch with acks=0 was refused: {0}")]
    Unacknowledged(String),
    #[error("{0}")]
    Failed(Error),
}

pub async fn serve(broker: Arc<Broker>, socket: Socket) {
    let (meter, from) = (socket.meter().clone(), socket.meter().client_address());
    let pipeline = broker.pipeline(socket.quota().clone(), meter.charge(0));
    let (input, output) = tokio::io::split(socket);
    let (owed, answers) = mpsc::channel(MAX_UNANSWERED);
    let session = Session {
        call: Call {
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
        owed,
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
    owed: mpsc::Sender<Answer>,
    /// It closes when the request that runs on its own has ended.
    running: Option<oneshot::Receiver<()>>,
}

impl Session {
    async fn run(mut self) -> Result<(), Closed> {
        while self.has_next().await? {
            let mut charge = self.call.meter.charge(REQUEST_BYTES);
            let meter = self.call.meter.clone();
            let read = meter
                .received
                .timeout_unless_flowing(TRANSFER_TIMEOUT, self.read_frame(&mut charge));
            let frame = read.await.ok_or(Closed::Slow)??;
            if self.login == Login::AwaitsBareCredentials {
                self.call.caller = self
                    .login
                    .finish(&self.call.broker, &frame)
                    .map_err(|_| Closed::NotLoggedIn)?;
                let no_challenge = Bytes::from_static(&[0; 4]);
                self.owe(future::ok(vec![no_challenge]).boxed()).await;
            } else {
                self.dispatch(frame, charge).await?;
            }
        }
        Ok(())
    }

    /// By the tokens that are in force now.
    fn is_let_in(&self) -> bool {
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
        let (patience, cause) = match self.login == Login::Done || self.is_let_in() {
            true => (IDLE_TIMEOUT, Closed::Idle),
            false if Instant::now() >= self.login_deadline => return Err(Closed::NotLoggedIn),
            false => (self.login_deadline - Instant::now(), Closed::NotLoggedIn),
        };
        Ok(!timeout(patience, self.input.fill_buf()).await.map_err(|_| cause)??.is_empty())
    }

    async fn read_frame(&mut self, charge: &mut Charge) -> Result<Bytes, Closed> {
        let announced = self.input.read_u32().await?;
        let length = announced as usize;
        let check =
            |limit| if length > limit { Err(Closed::TooLarge(announced, limit)) } else { Ok(()) };
        check(if self.is_let_in() { MAX_PRODUCE_BYTES } else { MAX_BYTES_BEFORE_LOGIN })?;
        let mut frame = Vec::new();
        while frame.len() < length {
            if frame.len() == frame.capacity() {
                if !frame.is_empty() && !frame.starts_with(&PRODUCE.to_be_bytes()) {
                    check(MAX_REQUEST_BYTES)?;
                }
                let more = FIRST_BUFFER_BYTES.max(3 * frame.len()).min(length - frame.len());
                charge.grow(more);
                frame.reserve_exact(more);
            }
            let room = frame.capacity().min(length) - frame.len();
            if self.input.read_buf(&mut (&mut frame).limit(room)).await? == 0 {
                return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
            }
        }
        Ok(frame.into())
    }

    async fn dispatch(&mut self, frame: Bytes, mut charge: Charge) -> Result<(), Closed> {
        let Decoded { name, client_id, body, mut out, items } = apis::decode(&frame)?;
        drop(frame);
        self.call.broker.node().metrics().counters.kafka_request(name);
        (self.call.client_id, self.call.number) = (client_id, self.call.number.wrapping_add(1));
        let decoded_charge = self.call.meter.charge(REQUEST_BYTES + items * ITEM_BYTES);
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
            _ if !self.is_let_in() => return Err(Closed::NotLoggedIn),
            Body::Produce(produce) => {
                let submitted = produce.submit(&self.call, &mut self.pipeline, &mut charge).await;
                submitted
                    .answer(self.call.clone(), out)
                    .map_err(|refusal| Closed::Unacknowledged(refusal.message))
                    .boxed()
            }
            Body::Other(answerer) => {
                let (is_running, running) = oneshot::channel();
                self.running = Some(running);
                let answer = answerer(self.call.clone(), out);
                Box::pin(async move {
                    let _until_it_has_ended = (is_running, charge);
                    answer.await.map(Some).map_err(Closed::Failed)
                })
            }
        };
        self.owe(Box::pin(async move {
            let _until_it_is_answered = decoded_charge;
            Ok(answer.await?.map(Writer::finish).unwrap_or_default())
        }))
        .await;
        if has_failed_to_log_in { Err(Closed::NotLoggedIn) } else { Ok(()) }
    }

    async fn owe(&mut self, answer: Answer) {
        // The other half ends this one when it ends.
        self.owed.send(answer).await.ok();
    }
}
