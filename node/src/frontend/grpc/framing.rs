//! gRPC messages in an HTTP body: a flag byte, a length of four bytes, and the message.
//!
//! tonic would buffer a whole request before we saw its length, and would copy each page into a
//! buffer that no budget knows of. `docs/performance.md` has what that costs.

use std::convert::Infallible;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use futures_util::{Stream, StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use prost::Message;
use raftlog_proto::{Failure, limits};
use tonic::Status;
use tonic::body::Body;

use crate::types::error::Error;

const PREFIX_BYTES: usize = 5;
/// Any request but an append is far smaller than this.
const SMALL_REQUEST_BYTES: usize = 64 << 10;
/// A message that has begun holds its share of the memory budget, so it may not take for ever,
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(30);
/// nor stand still for long.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);

/// The messages of one call, read no further than they are asked for. Until then they wait in the
/// HTTP/2 window, and the sender waits behind it.
pub struct Incoming {
    body: Body,
    chunk: Bytes,
}

fn cut_short() -> Status {
    Failure::invalid("request", "is missing or cut short").into()
}

impl Incoming {
    pub fn new(body: Body) -> Self {
        Self { body, chunk: Bytes::new() }
    }

    /// The length of the next message, or `None` at the end of the call.
    pub async fn next_length(&mut self) -> Result<Option<usize>, Status> {
        if !self.refill().await? {
            return Ok(None);
        }
        let mut prefix = [0; PREFIX_BYTES];
        let mut unfilled = &mut prefix[..];
        self.read(PREFIX_BYTES, |part| unfilled.put_slice(part)).await?;
        let mut prefix = &prefix[..];
        if prefix.get_u8() != 0 {
            return Err(Status::unimplemented("this server takes no compressed messages"));
        }
        match prefix.get_u32() as usize {
            length if length <= limits::MESSAGE_BYTES => Ok(Some(length)),
            length => Err(Status::resource_exhausted(format!(
                "the message has {length} bytes, and the limit is {}",
                limits::MESSAGE_BYTES
            ))),
        }
    }

    /// The length of a message that must be there.
    pub async fn length(&mut self) -> Result<usize, Status> {
        self.next_length().await?.ok_or_else(cut_short)
    }

    /// Passes the next `length` bytes to `sink`, in pieces.
    pub async fn read(
        &mut self,
        mut length: usize,
        mut sink: impl FnMut(&[u8]),
    ) -> Result<(), Status> {
        // Usually all of it has arrived, and needs no timer.
        if length <= self.chunk.len() {
            sink(&self.chunk[..length]);
            self.chunk.advance(length);
            return Ok(());
        }
        let timed_out = |_| Status::deadline_exceeded("the request took too long to arrive");
        let read_all = async {
            while length > 0 {
                if !tokio::time::timeout(STALL_TIMEOUT, self.refill())
                    .await
                    .map_err(timed_out)??
                {
                    return Err(cut_short());
                }
                let part = length.min(self.chunk.len());
                sink(&self.chunk[..part]);
                self.chunk.advance(part);
                length -= part;
            }
            Ok(())
        };
        Box::pin(tokio::time::timeout(MESSAGE_TIMEOUT, read_all)).await.map_err(timed_out)?
    }

    /// Throws a message away and returns `refusal`. Some clients lose an answer that comes sooner.
    pub async fn refuse(&mut self, length: usize, refusal: Error) -> Status {
        self.read(length, |_| ()).await.err().unwrap_or_else(|| refusal.into())
    }

    /// Reads the one small message of a call.
    pub async fn only_message(mut self) -> Result<Framed, Status> {
        let length = self.length().await?;
        if let Err(refusal) = limits::check_size("request", length, SMALL_REQUEST_BYTES, "bytes") {
            return Err(self.refuse(length, refusal.into()).await);
        }
        let mut framed = with_prefix(length);
        self.read(length, |part| framed.extend_from_slice(part)).await?;
        self.end().await?;
        Ok(Framed(framed.into()))
    }

    /// Waits for the end of a call that has one message. Dropping the body sooner would make
    /// HTTP/2 reset the stream.
    pub async fn end(mut self) -> Result<(), Status> {
        match tokio::time::timeout(STALL_TIMEOUT, self.refill()).await {
            Ok(Ok(false)) => Ok(()),
            Ok(Err(status)) => Err(status),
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

/// A message with its prefix, ready for the wire.
pub struct Framed(Bytes);

/// A buffer for a message of this length, with its prefix written.
fn with_prefix(length: usize) -> Vec<u8> {
    let is_compressed = false;
    let mut bytes = Vec::with_capacity(PREFIX_BYTES + length);
    bytes.put_u8(is_compressed.into());
    bytes.put_u32(length as u32);
    bytes
}

pub fn malformed(error: prost::DecodeError) -> Status {
    Failure::invalid("request", format!("is malformed: {error}")).into()
}

impl Framed {
    pub fn new(message: &impl Message) -> Self {
        let mut bytes = with_prefix(message.encoded_len());
        message.encode(&mut bytes).expect("a vector always has room");
        Self(bytes.into())
    }

    pub fn decode<M: Message + Default>(self) -> Result<M, Status> {
        M::decode(self.0.slice(PREFIX_BYTES..)).map_err(malformed)
    }

    pub fn into_request_body(self) -> Body {
        Body::new(Full::new(self.0))
    }

    /// Keeps `guard` until the last byte has gone to the socket.
    pub fn holding(self, guard: impl Send + 'static) -> Self {
        struct Held<T>(Bytes, T);
        impl<T> AsRef<[u8]> for Held<T> {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        Self(Bytes::from_owner(Held(self.0, guard)))
    }
}

pub fn unary_response(Framed(message): Framed) -> http::Response<Body> {
    let ending = std::future::ready(Some(Ok(trailers(&Status::ok("")))));
    response(Body::new(Full::new(message).with_trailers(ending)))
}

/// The first error ends it.
pub fn streaming_response(
    messages: impl Stream<Item = Result<Framed, Status>> + Send + 'static,
) -> http::Response<Body> {
    let frames = stream::unfold(Some(Box::pin(messages)), |messages| async {
        let mut messages = messages?;
        let status = match messages.next().await {
            Some(Ok(Framed(message))) => return Some((Frame::data(message), Some(messages))),
            Some(Err(status)) => status,
            None => Status::ok(""),
        };
        Some((Frame::trailers(trailers(&status)), None))
    });
    response(Body::new(StreamBody::new(frames.map(Ok::<_, Infallible>))))
}

fn response(body: Body) -> http::Response<Body> {
    let mut response = http::Response::new(body);
    response.headers_mut().insert(http::header::CONTENT_TYPE, tonic::metadata::GRPC_CONTENT_TYPE);
    response
}

fn trailers(status: &Status) -> http::HeaderMap {
    let mut trailers = http::HeaderMap::new();
    if status.add_header(&mut trailers).is_err() {
        trailers.insert(Status::GRPC_STATUS, (status.code() as i32).into());
    }
    trailers
}
