//! Reads a call's messages, no further than they are asked for. Until then they wait in the HTTP/2
//! window, and the sender waits behind it.
//!
//! A message may take any time to arrive, as long as its connection keeps moving.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use flate2::read::MultiGzDecoder;
use http_body_util::BodyExt;
use raftlog_broker::Broker;
use raftlog_proto::{Failure, limits};
use raftlog_runtime::error::Error;
use raftlog_runtime::net::{Charge, Meter};
use tonic::Status;
use tonic::body::Body;

use crate::calls::framing::{Framed, PREFIX_BYTES};
use crate::calls::headers::Encoding;

/// Any request but an append is far smaller than this.
pub const SMALL_REQUEST_BYTES: usize = 64 << 10;
/// On a connection that has stopped moving, a message that has begun may not take longer than this.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(30);
/// On such a connection, a message that has begun may not stand still for longer than this.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Incoming {
    body: Body,
    /// The unread part of the body's latest frame.
    chunk: Bytes,
    encoding: Encoding,
    /// A compressed message that has been unpacked to learn its length. It is read before the body.
    unpacked: Option<(Bytes, Charge)>,
    broker: Arc<Broker>,
    meter: Arc<Meter>,
}

struct Prefix {
    is_compressed: bool,
    length: usize,
}

fn cut_short() -> Status {
    Failure::invalid("request", "is missing or cut short").into()
}

pub fn too_slow() -> Status {
    Status::deadline_exceeded("the request took too long to arrive")
}

impl Incoming {
    pub fn new(body: Body, encoding: Encoding, broker: Arc<Broker>, meter: Arc<Meter>) -> Self {
        Self { body, chunk: Bytes::new(), encoding, unpacked: None, broker, meter }
    }

    /// The length of the next message once it is unpacked, or `None` at the end of the call.
    pub async fn next_length(&mut self) -> Result<Option<usize>, Status> {
        self.next_length_within(limits::MESSAGE_BYTES).await
    }

    /// The length of a message that must be there.
    pub async fn length(&mut self) -> Result<usize, Status> {
        self.next_length().await?.ok_or_else(cut_short)
    }

    async fn next_length_within(
        &mut self,
        max_unpacked_bytes: usize,
    ) -> Result<Option<usize>, Status> {
        match self.next_prefix().await? {
            Some(Prefix { is_compressed: true, length }) => {
                Box::pin(self.unpack(length, max_unpacked_bytes)).await.map(Some)
            }
            prefix => Ok(prefix.map(|prefix| prefix.length)),
        }
    }

    async fn next_prefix(&mut self) -> Result<Option<Prefix>, Status> {
        if !self.refill().await? {
            return Ok(None);
        }
        let mut prefix = [0; PREFIX_BYTES];
        let mut unfilled = &mut prefix[..];
        self.read(PREFIX_BYTES, |part| unfilled.put_slice(part)).await?;
        let mut prefix = &prefix[..];
        let is_compressed = match (prefix.get_u8(), self.encoding) {
            (0, _) => false,
            (1, Encoding::Gzip) => true,
            (1, Encoding::Identity) => {
                return Err(Status::internal(
                    "the message is compressed, and its call names no grpc-encoding",
                ));
            }
            (flag, _) => {
                return Err(Status::internal(format!("the message's compressed flag is {flag}")));
            }
        };
        match prefix.get_u32() as usize {
            length if length <= limits::MESSAGE_BYTES => Ok(Some(Prefix { is_compressed, length })),
            length => Err(Status::resource_exhausted(format!(
                "the message has {length} bytes, and the limit is {}",
                limits::MESSAGE_BYTES
            ))),
        }
    }

    /// Reads a compressed message, and returns how long it is unpacked.
    async fn unpack(&mut self, length: usize, limit: usize) -> Result<usize, Status> {
        let charge = match length {
            ..=SMALL_REQUEST_BYTES => Some(self.meter.charge(length)),
            _ => self.meter.try_charge(length),
        };
        let Some(_while_packed) = charge else {
            let error = Error::Overloaded(
                "clients hold too much memory for a large compressed request".into(),
            );
            return Err(self.refuse(length, error).await);
        };
        let mut packed = Vec::with_capacity(length);
        self.read(length, |part| packed.extend_from_slice(part)).await?;
        let meter = self.meter.clone();
        let unpack = move || {
            let mut message = Vec::new();
            let unpacked =
                MultiGzDecoder::new(&packed[..]).take(limit as u64 + 1).read_to_end(&mut message);
            unpacked
                .map_err(|error| Status::internal(format!("the message is not gzip: {error}")))?;
            if message.len() > limit {
                return Err(Status::resource_exhausted(format!(
                    "the message unpacks to more than the limit of {limit} bytes"
                )));
            }
            Ok((meter.charge(message.capacity()), message))
        };
        let (charge, message) = self.broker.budgets().work.spawn_cpu(unpack).await?;
        let unpacked_length = message.len();
        self.unpacked = Some((message.into(), charge));
        Ok(unpacked_length)
    }

    /// Passes the `length` bytes that are left of a message to `sink`, in pieces. If the future is
    /// dropped, a later call goes on from where the future had got to.
    pub async fn read(
        &mut self,
        mut length: usize,
        mut sink: impl FnMut(&[u8]),
    ) -> Result<(), Status> {
        if let Some((message, _charge)) = self.unpacked.take() {
            sink(&message);
            return Ok(());
        }
        // Usually the whole message has arrived, and needs no timer.
        if length <= self.chunk.len() {
            sink(&self.chunk[..length]);
            self.chunk.advance(length);
            return Ok(());
        }
        let connection = self.meter.received.clone();
        let read_all = async {
            while length > 0 {
                let refilled =
                    connection.timeout_unless_flowing(STALL_TIMEOUT, self.refill()).await;
                let has_more = refilled.ok_or_else(too_slow)??;
                if !has_more {
                    return Err(cut_short());
                }
                let part = length.min(self.chunk.len());
                sink(&self.chunk[..part]);
                self.chunk.advance(part);
                length -= part;
            }
            Ok(())
        };
        Box::pin(connection.timeout_unless_flowing(MESSAGE_TIMEOUT, read_all))
            .await
            .ok_or_else(too_slow)?
    }

    /// Throws a message away, and then returns `error`. Some clients lose an answer that comes sooner.
    pub async fn refuse(&mut self, length: usize, error: Error) -> Status {
        self.read(length, |_| ()).await.err().unwrap_or_else(|| error.into())
    }

    /// As [`Self::refuse`], for a message whose length has not been read. The message is not even unpacked.
    pub async fn refuse_next(&mut self, error: Error) -> Status {
        let prefix = self.next_prefix().await.ok().flatten();
        self.refuse(prefix.map_or(0, |prefix| prefix.length), error).await
    }

    /// Reads the one small message of a call.
    pub async fn only_message(self) -> Result<Framed, Status> {
        self.only_message_within(SMALL_REQUEST_BYTES).await
    }

    pub async fn only_message_within(mut self, limit: usize) -> Result<Framed, Status> {
        let message = self.next_message_within(limit).await?.ok_or_else(cut_short)?;
        let _until_the_call_has_ended = self.meter.charge(message.bytes());
        self.end().await?;
        Ok(message)
    }

    /// `None` at the end of the call.
    pub async fn next_message_within(&mut self, limit: usize) -> Result<Option<Framed>, Status> {
        let Some(length) = self.next_length_within(limit).await? else { return Ok(None) };
        if let Err(error) = limits::check_size("request", length, limit, "bytes") {
            return Err(self.refuse(length, error.into()).await);
        }
        let _while_it_arrives = self.meter.charge(length);
        let mut framed = Framed::buffer_for(length);
        self.read(length, |part| framed.extend_from_slice(part)).await?;
        Ok(Some(Framed::from_buffer(framed)))
    }

    /// Waits for the end of a call that has one message. Dropping the body sooner would make
    /// HTTP/2 reset the stream.
    pub async fn end(mut self) -> Result<(), Status> {
        let connection = self.meter.received.clone();
        match connection.timeout_unless_flowing(STALL_TIMEOUT, self.refill()).await {
            Some(Ok(false)) => Ok(()),
            Some(Err(status)) => Err(status),
            _ => Err(Failure::invalid("request", "does not end after one message").into()),
        }
    }

    /// Returns whether there are more bytes.
    async fn refill(&mut self) -> Result<bool, Status> {
        while self.chunk.is_empty() {
            // An empty `Bytes` can still keep its whole buffer alive.
            self.chunk = Bytes::new();
            match self.body.frame().await.transpose()? {
                Some(frame) => self.chunk = frame.into_data().unwrap_or_default(),
                None => return Ok(false),
            }
        }
        Ok(true)
    }
}
