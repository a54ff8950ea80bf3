//! The gRPC API as a user's own generated client sees it: no retries, and no checks of its own.

use bytes::Bytes;
use raftlog_proto::v1::log_service_client::LogServiceClient;
use raftlog_proto::v1::{
    AppendRequest, AppendResponse, Producer, ReadRequest, Record, StoredRecord, read_request,
};
use raftlog_proto::{Failure, limits};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;
use tonic::{Status, Streaming};

use crate::Node;

pub type Log = LogServiceClient<Channel>;

pub fn channel(node: &Node) -> Channel {
    Channel::from_shared(format!("http://{}", node.address)).unwrap().connect_lazy()
}

pub fn connect(node: &Node) -> Log {
    LogServiceClient::new(channel(node)).max_decoding_message_size(limits::MESSAGE_BYTES)
}

pub fn record(value: impl Into<Bytes>) -> Record {
    Record { value: value.into(), ..Record::default() }
}

/// A batch with one record for each word.
pub fn batch(topic: &str, words: &str) -> AppendRequest {
    let records = words.split_whitespace().map(|word| record(word.to_owned())).collect();
    AppendRequest { topic: topic.to_owned(), records, ..AppendRequest::default() }
}

pub fn batch_of(topic: &str, values: Vec<Bytes>) -> AppendRequest {
    AppendRequest { records: values.into_iter().map(record).collect(), ..batch(topic, "") }
}

pub fn produced(producer: &str, sequence: u64, batch: AppendRequest) -> AppendRequest {
    AppendRequest { producer: Some(Producer { id: producer.to_owned(), sequence }), ..batch }
}

pub fn from(topic: &str, offset: u64) -> ReadRequest {
    let start = Some(read_request::Start::Offset(offset));
    ReadRequest { topic: topic.to_owned(), start, ..ReadRequest::default() }
}

/// The values, as `batch` takes them.
pub fn words(records: &[StoredRecord]) -> String {
    let values = records.iter().map(|stored| &stored.record.as_ref().unwrap().value);
    values.map(|value| String::from_utf8_lossy(value)).collect::<Vec<_>>().join(" ")
}

pub async fn append(log: &Log, request: AppendRequest) -> Result<AppendResponse, Status> {
    log.clone().append(request).await.map(tonic::Response::into_inner)
}

pub async fn append_stream(log: &Log) -> (mpsc::Sender<AppendRequest>, Streaming<AppendResponse>) {
    let (requests, outgoing) = mpsc::channel(1024);
    (requests, log.clone().append_stream(ReceiverStream::new(outgoing)).await.unwrap().into_inner())
}

/// The details of a call that must have been refused by a node.
#[track_caller]
pub fn failure<T>(result: Result<T, Status>) -> Failure {
    let Err(status) = result else { panic!("the call succeeded") };
    Failure::from_status(&status).unwrap_or_else(|| panic!("no details in {status:?}"))
}

/// Sends just the start of a batch of `length` bytes. Dropping the result cancels the call.
pub async fn begin_append(node: &Node, length: u32) -> impl Sized + use<> {
    use futures_util::{StreamExt, stream};
    use tonic::codegen::{Service, http};

    let prefix = Bytes::from([&[0][..], &length.to_be_bytes()].concat());
    let (keep_open, closed) = tokio::sync::oneshot::channel::<()>();
    let cancel = async { Err(Status::cancelled(closed.await.unwrap_err().to_string())) };
    let frames = stream::iter([Ok(http_body::Frame::data(prefix))]).chain(stream::once(cancel));
    let body = tonic::body::Body::new(http_body_util::StreamBody::new(frames));
    let request = http::Request::post("/raftlog.v1.LogService/AppendStream");
    let request = request.header("content-type", "application/grpc").body(body).unwrap();
    let mut channel = channel(node);
    std::future::poll_fn(|context| channel.poll_ready(context)).await.unwrap();
    (keep_open, channel.call(request), channel)
}

pub fn keyed(key: &str, value: impl ToString) -> Record {
    Record { key: key.to_owned().into(), ..record(value.to_string()) }
}

/// Follows a topic `count` times, and takes no page. Dropping the result closes the connections.
pub async fn stalled_readers(node: &Node, topic: &str, count: usize) -> impl Send + use<> {
    let mut streams = Vec::new();
    while streams.len() < count {
        let endpoint = Channel::from_shared(format!("http://{}", node.address)).unwrap();
        let log = Log::new(endpoint.initial_connection_window_size(64 << 10).connect_lazy());
        let follow = async |_| log.clone().follow(from(topic, 0)).await;
        let on_one_connection = 0..(count - streams.len()).min(500);
        streams.extend(futures_util::future::join_all(on_one_connection.map(follow)).await);
    }
    streams
}
