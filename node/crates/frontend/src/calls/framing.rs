//! gRPC messages in an HTTP body: a flag byte, a length of four bytes, and the message.
//!
//! tonic would buffer a whole request before a handler saw its length, and would copy each page into a
//! buffer that no budget knows of. `docs/performance.md` has what that costs.

use std::convert::Infallible;

use bytes::{BufMut, Bytes};
use futures_util::{Stream, StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use prost::Message;
use raftlog_proto::Failure;
use tonic::Status;
use tonic::body::Body;

pub const PREFIX_BYTES: usize = 5;

/// A message with its prefix, ready for the wire.
pub struct Framed(Bytes);

pub fn malformed(error: prost::DecodeError) -> Status {
    Failure::invalid("request", format!("is malformed: {error}")).into()
}

impl Framed {
    /// A buffer for a message of this length, with its prefix written.
    pub fn buffer_for(length: usize) -> Vec<u8> {
        let is_compressed = false;
        let mut bytes = Vec::with_capacity(PREFIX_BYTES + length);
        bytes.put_u8(is_compressed.into());
        bytes.put_u32(length as u32);
        bytes
    }

    pub fn from_buffer(filled: Vec<u8>) -> Self {
        Self(filled.into())
    }

    /// Several messages as one piece of a stream.
    pub fn joined(messages: Vec<Self>) -> Self {
        let parts = Vec::from_iter(messages.iter().map(|message| &message.0[..]));
        Self(parts.concat().into())
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    pub fn new(message: &impl Message) -> Self {
        let mut bytes = Self::buffer_for(message.encoded_len());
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

/// The first error ends the stream, and becomes the call's status.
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
