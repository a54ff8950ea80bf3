//! The calls that move records. They are served by hand, for two reasons.
//!
//! An append is admitted by its length, before it takes any memory, and is logged as the very bytes
//! that arrived. A page carries each record as its producer encoded it, and holds its share of the
//! readers' budget until the socket has taken it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use http::HeaderMap;
use parking_lot::Mutex;
use prost::Message;
use raftlog_broker::types::{Limits, Page, StoredRecord};
use raftlog_broker::{
    AdmittedRequest, Appended, FindRequest, PageFormat, PartitionCounts, ReadRequest, Start,
    TopicPin,
};
use raftlog_client::net::transfer_time;
use raftlog_core::Offset;
use raftlog_proto::v1::{self, AppendResponse, read_request};
use raftlog_proto::{CLUSTER_TIME_KEY, TOPIC_ID_KEY};
use raftlog_runtime::budgets::{PagePermit, WhenFull};
use raftlog_runtime::error::Error;
use raftlog_runtime::net::Charge;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tonic::Status;
use tonic::body::Body;

use crate::calls::framing::{Framed, streaming_response, unary_response};
use crate::calls::incoming::{Incoming, too_slow};
use crate::calls::{Call, Response};
use crate::grpc::request_fields::{consistency, topic_pin};

/// For how long a request that is still arriving keeps its share of the appends' budget.
const SLOW_SENDER_AFTER: Duration = Duration::from_secs(1);
/// What a stream's batch takes from its arrival until its answer goes out, beyond its own bytes.
const UNTAKEN_ANSWER_BYTES: usize = 256;
/// One page on its way, and one ready behind it. HTTP/2 would queue hundreds of small pages.
const MAX_UNTAKEN_PAGES: usize = 2;

pub(super) async fn append(
    call: Call,
    body: Body,
    pin: Result<TopicPin, Error>,
    counts: Result<PartitionCounts, Error>,
) -> Result<Response, Status> {
    let request = only_append(&call, body).await?;
    let appender = &call.broker.appender;
    let batch = appender.validate_pinned(&call.caller, request, pin?, &counts?).await?;
    let appended = appender.append(batch).await?;
    Ok(unary_response(answer(appended)))
}

pub(super) async fn append_stream(
    call: Call,
    body: Body,
    headers: HeaderMap,
) -> Result<Response, Status> {
    let broker = call.broker.clone();
    broker.authenticate(&call.caller)?;
    let pin = topic_pin(&headers)?;
    let wants_time = headers.contains_key(CLUSTER_TIME_KEY);
    let time_ms = if wants_time { Some(broker.cluster.cluster_time_ms().await?) } else { None };

    // The charge for the answers that the client has yet to take.
    let untaken = Arc::new(Mutex::new(call.meter.charge(0)));
    let incoming = call.incoming(body);
    let batches = stream::try_unfold(
        (call, incoming, untaken.clone()),
        move |(call, mut incoming, untaken)| async move {
            let Some(length) = incoming.next_length().await? else { return Ok(None) };
            let request = receive(&call, &mut incoming, length, WhenFull::Wait).await?;
            let any_count = PartitionCounts::default();
            let appender = &call.broker.appender;
            let batch = appender.validate_pinned(&call.caller, request, pin, &any_count).await?;
            untaken.lock().grow(UNTAKEN_ANSWER_BYTES);
            Ok::<_, Status>(Some((batch, (call, incoming, untaken))))
        },
    );
    let answers = broker
        .appender
        .append_in_order(batches)
        .inspect(move |_| untaken.lock().shrink(UNTAKEN_ANSWER_BYTES));
    let mut response = streaming_response(answers.map_ok(answer));
    if let Some(time_ms) = time_ms {
        response.headers_mut().insert(CLUSTER_TIME_KEY, time_ms.into());
    }
    Ok(response)
}

/// Receives the one message of a call that appends.
pub(super) async fn only_append(call: &Call, body: Body) -> Result<AdmittedRequest, Status> {
    let mut incoming = call.incoming(body);
    call.authenticate(&mut incoming).await?;
    let length = incoming.length().await?;
    let request = receive(call, &mut incoming, length, WhenFull::Refuse).await?;
    incoming.end().await?;
    Ok(request)
}

/// Reserves a share of the appends' budget for a message of this length, and then reads the message into it.
async fn receive(
    call: &Call,
    incoming: &mut Incoming,
    length: usize,
    when_full: WhenFull,
) -> Result<AdmittedRequest, Status> {
    let mut request = match call.broker.appender.admit(Some(&call.quota), length, when_full).await {
        Ok(request) => request,
        Err(error) => return Err(incoming.refuse(length, error).await),
    };
    match timeout(SLOW_SENDER_AFTER, incoming.read(length, |part| request.extend(part))).await {
        Ok(read) => read?,
        Err(_) => Box::pin(receive_slowly(call, incoming, length, &mut request)).await?,
    }
    Ok(request)
}

/// A few senders on slow links would hold the whole budget for minutes. So a slow request gives its share back,
/// and is charged to its connection's meter while the rest arrives, if there is room for it there.
async fn receive_slowly(
    call: &Call,
    incoming: &mut Incoming,
    length: usize,
    request: &mut AdmittedRequest,
) -> Result<(), Status> {
    let rest = length - request.filled();
    let Some(_until_it_is_readmitted) = call.meter.try_charge(length) else {
        let read = incoming.read(rest, |part| request.extend(part));
        let limit = SLOW_SENDER_AFTER + 2 * transfer_time(rest);
        return timeout(limit, read).await.map_err(|_| too_slow())?;
    };
    request.release_permit();
    incoming.read(rest, |part| request.extend(part)).await?;
    Ok(call.broker.appender.readmit(&call.quota, request).await?)
}

fn answer(appended: Appended) -> Framed {
    Framed::new(&AppendResponse::from(appended))
}

pub(super) async fn read(call: Call, body: Body) -> Result<Response, Status> {
    let (request, _charge) = only_request(&call, body).await?;
    let request = read_request(request)?;
    let page = call.broker.reader.read::<AsReadResponse>(&call.caller, request).await?;
    Ok(unary_response(page))
}

pub(super) async fn follow(call: Call, body: Body, headers: HeaderMap) -> Result<Response, Status> {
    let (request, charge) = only_request(&call, body).await?;
    let request = read_request(request)?;
    let pin = topic_pin(&headers)?;
    let (partition_id, pages) =
        call.broker.reader.follow::<AsReadResponse>(call.caller, request, pin).await?;
    let mut response = page_stream(pages, charge);
    if let Some(id) = partition_id {
        response.headers_mut().insert(TOPIC_ID_KEY, id.0.into());
    }
    Ok(response)
}

/// The response of a call that follows. The request stays charged for as long as the stream is open.
pub(super) fn page_stream(
    pages: impl Stream<Item = Result<Framed, Error>> + Send + 'static,
    request_charge: Charge,
) -> Response {
    let keep_charge = move |_: &_| {
        let _kept_with_the_stream = &request_charge;
    };
    streaming_response(as_they_are_taken(pages.err_into()).inspect(keep_charge))
}

/// Builds a page only when few earlier pages are waiting for the socket.
fn as_they_are_taken(
    pages: impl Stream<Item = Result<Framed, Status>>,
) -> impl Stream<Item = Result<Framed, Status>> {
    let places = Arc::new(Semaphore::new(MAX_UNTAKEN_PAGES));
    stream::unfold((Box::pin(pages), places), |(mut pages, places)| async {
        let place = places.clone().acquire_owned().await;
        let page = pages.next().await?.map(|page| page.holding(place));
        Some((page, (pages, places)))
    })
}

pub(super) async fn find(call: Call, body: Body) -> Result<Response, Status> {
    let (request, _charge) = only_request::<v1::FindByKeyRequest>(&call, body).await?;
    let default_bytes = 0;
    let request = FindRequest {
        partition: request.topic,
        key: request.key,
        before: request.before_offset.map(Offset),
        limits: Limits::new(request.max_records, default_bytes),
        consistency: consistency(request.consistency)?,
    };
    Ok(unary_response(call.broker.reader.find::<AsFindResponse>(&call.caller, request).await?))
}

/// Reads a call's one small request, and returns it with the charge for its memory.
pub(super) async fn only_request<M: Message + Default>(
    call: &Call,
    body: Body,
) -> Result<(M, Charge), Status> {
    let mut incoming = call.incoming(body);
    call.authenticate(&mut incoming).await?;
    let message = incoming.only_message().await?;
    call.decode(message)
}

fn read_request(request: v1::ReadRequest) -> Result<ReadRequest, Status> {
    Ok(ReadRequest {
        partition: request.topic,
        start: match request.start {
            None => Start::Earliest,
            Some(read_request::Start::Offset(offset)) => Start::Offset(Offset(offset)),
            Some(read_request::Start::Last(count)) => Start::Last(count),
            Some(read_request::Start::TimestampMs(time)) => Start::TimestampMs(time),
        },
        tags: request.tags,
        limits: Limits::new(request.max_records, request.max_bytes),
        consistency: consistency(request.consistency)?,
    })
}

/// A `ReadResponse` or a `FindByKeyResponse` on the wire, with each record still encoded.
#[derive(Message)]
pub(super) struct RawPage {
    #[prost(message, repeated, tag = 1)]
    records: Vec<RawRecord>,
    #[prost(uint64, tag = 2)]
    next_offset: u64,
    #[prost(uint64, tag = 3)]
    end_offset: u64,
}

#[derive(Message)]
pub(super) struct RawRecord {
    #[prost(uint64, tag = 1)]
    pub offset: u64,
    #[prost(int64, tag = 2)]
    pub timestamp_ms: i64,
    /// Optional, so that an empty record is still present.
    #[prost(bytes = "bytes", optional, tag = 3)]
    pub record: Option<Bytes>,
}

fn raw_records(records: Vec<StoredRecord>) -> Vec<RawRecord> {
    let raw = |StoredRecord { offset, timestamp_ms, encoded, .. }| RawRecord {
        offset: offset.0,
        timestamp_ms,
        record: Some(encoded),
    };
    records.into_iter().map(raw).collect()
}

impl From<Page> for RawPage {
    /// Only a Kafka query gives a page whole batches.
    fn from(Page { records, batches: _, next, end }: Page) -> Self {
        Self { records: raw_records(records), next_offset: next.0, end_offset: end.0 }
    }
}

pub(super) struct AsReadResponse;

impl PageFormat for AsReadResponse {
    type Encoded = Framed;

    fn size_of(record: &StoredRecord) -> usize {
        let delimited = |length| 1 + prost::length_delimiter_len(length) + length;
        let numbers =
            RawRecord { offset: record.offset.0, timestamp_ms: record.timestamp_ms, record: None };
        delimited(numbers.encoded_len() + delimited(record.encoded.len()))
    }

    fn encode(page: Page, permit: PagePermit) -> Framed {
        Framed::new(&RawPage::from(page)).holding(permit)
    }
}

struct AsFindResponse;

impl PageFormat for AsFindResponse {
    type Encoded = Framed;

    fn size_of(record: &StoredRecord) -> usize {
        AsReadResponse::size_of(record)
    }

    fn encode(page: Page, permit: PagePermit) -> Framed {
        Framed::new(&RawPage { records: raw_records(page.records), ..RawPage::default() })
            .holding(permit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A record as the broker has it, and as a client decodes it.
    fn sample() -> (StoredRecord, v1::StoredRecord) {
        let record = v1::Record { value: vec![7; 300].into(), ..v1::Record::default() };
        let encoded = record.encode_to_vec().into();
        let stored = StoredRecord {
            offset: Offset(200),
            timestamp_ms: 5,
            encoded,
            has_system_headers: true,
        };
        (stored, v1::StoredRecord { offset: 200, timestamp_ms: 5, record: Some(record) })
    }

    #[test]
    fn a_page_is_the_apis_own_message() {
        let (stored, decoded) = sample();
        let page =
            Page { records: vec![stored], next: Offset(201), end: Offset(300), ..Page::default() };
        let response: v1::ReadResponse =
            AsReadResponse::encode(page, PagePermit::default()).decode().unwrap();
        let records = vec![decoded];
        assert_eq!(response, v1::ReadResponse { records, next_offset: 201, end_offset: 300 });
    }

    #[test]
    fn a_record_is_as_large_in_a_page_as_it_was_counted() {
        let (stored, decoded) = sample();
        let only_the_record = v1::FindByKeyResponse { records: vec![decoded] };
        assert_eq!(only_the_record.encoded_len(), AsReadResponse::size_of(&stored));
    }
}
