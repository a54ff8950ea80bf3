//! The calls that move records. They are served by hand, for two reasons.
//!
//! An append is admitted by its length, before it takes any memory, and is logged as the very bytes
//! that arrived. A page carries each record as its producer encoded it, and holds its share of the
//! readers' budget until the socket has taken it.

use bytes::Bytes;
use futures_util::{TryStreamExt, stream};
use prost::Message;
use raftlog_core::Offset;
use raftlog_proto::v1::{self, AppendResponse, read_request};
use tonic::Status;

use super::framing::{Framed, Incoming, streaming_response, unary_response};
use super::services::consistency;
use super::{Call, Response};
use crate::broker::{
    AdmittedRequest, Appended, FindRequest, PageFormat, PagePermit, ReadRequest, Start, WhenFull,
};
use crate::store::reader::{Limits, Page, StoredRecord};

pub(super) async fn append(call: Call, mut incoming: Incoming) -> Result<Response, Status> {
    call.authenticate(&mut incoming).await?;
    let length = incoming.length().await?;
    let request = receive(&call, &mut incoming, length, WhenFull::Refuse).await?;
    incoming.end().await?;
    let batch = call.broker.validate(&call.caller, request)?;
    Ok(unary_response(answer(call.broker.append(batch).await?)))
}

pub(super) fn append_stream(call: Call, incoming: Incoming) -> Result<Response, Status> {
    let broker = call.broker.clone();
    broker.authenticate(&call.caller)?;
    let batches = stream::try_unfold((call, incoming), |(call, mut incoming)| async {
        let Some(length) = incoming.next_length().await? else { return Ok(None) };
        let request = receive(&call, &mut incoming, length, WhenFull::Wait).await?;
        let batch = call.broker.validate(&call.caller, request)?;
        Ok::<_, Status>(Some((batch, (call, incoming))))
    });
    Ok(streaming_response(broker.append_in_order(batches).map_ok(answer)))
}

async fn receive(
    call: &Call,
    incoming: &mut Incoming,
    length: usize,
    when_full: WhenFull,
) -> Result<AdmittedRequest, Status> {
    let mut request = match call.broker.admit(Some(&call.quota), length, when_full).await {
        Ok(request) => request,
        Err(refusal) => return Err(incoming.refuse(length, refusal).await),
    };
    incoming.read(length, |part| request.extend(part)).await?;
    Ok(request)
}

fn answer(appended: Appended) -> Framed {
    Framed::new(&AppendResponse::from(appended))
}

pub(super) async fn read(call: Call, incoming: Incoming) -> Result<Response, Status> {
    let request = read_request(only_request(&call, incoming).await?)?;
    Ok(unary_response(call.broker.read::<AsReadResponse>(&call.caller, request).await?))
}

pub(super) async fn follow(call: Call, incoming: Incoming) -> Result<Response, Status> {
    let request = read_request(only_request(&call, incoming).await?)?;
    let pages = call.broker.follow::<AsReadResponse>(call.caller, request).await?;
    Ok(streaming_response(pages.err_into()))
}

pub(super) async fn find(call: Call, incoming: Incoming) -> Result<Response, Status> {
    let request: v1::FindByKeyRequest = only_request(&call, incoming).await?;
    let default_bytes = 0;
    let request = FindRequest {
        topic: request.topic,
        key: request.key,
        before: request.before_offset.map(Offset),
        limits: Limits::new(request.max_records, default_bytes),
        consistency: consistency(request.consistency)?,
    };
    Ok(unary_response(call.broker.find::<AsFindResponse>(&call.caller, request).await?))
}

async fn only_request<M: Message + Default>(
    call: &Call,
    mut incoming: Incoming,
) -> Result<M, Status> {
    call.authenticate(&mut incoming).await?;
    incoming.only_message().await?.decode()
}

fn read_request(request: v1::ReadRequest) -> Result<ReadRequest, Status> {
    Ok(ReadRequest {
        topic: request.topic,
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
struct RawPage {
    #[prost(message, repeated, tag = 1)]
    records: Vec<RawRecord>,
    #[prost(uint64, tag = 2)]
    next_offset: u64,
    #[prost(uint64, tag = 3)]
    end_offset: u64,
}

#[derive(Message)]
struct RawRecord {
    #[prost(uint64, tag = 1)]
    offset: u64,
    #[prost(int64, tag = 2)]
    timestamp_ms: i64,
    /// Optional, so that an empty record is still present.
    #[prost(bytes = "bytes", optional, tag = 3)]
    record: Option<Bytes>,
}

fn raw_records(records: Vec<StoredRecord>) -> Vec<RawRecord> {
    let raw = |StoredRecord { offset, timestamp_ms, encoded }| RawRecord {
        offset: offset.0,
        timestamp_ms,
        record: Some(encoded),
    };
    records.into_iter().map(raw).collect()
}

struct AsReadResponse;

impl PageFormat for AsReadResponse {
    type Encoded = Framed;

    fn size_of(record: &StoredRecord) -> usize {
        let delimited = |length| 1 + prost::length_delimiter_len(length) + length;
        let numbers =
            RawRecord { offset: record.offset.0, timestamp_ms: record.timestamp_ms, record: None };
        delimited(numbers.encoded_len() + delimited(record.encoded.len()))
    }

    fn encode(Page { records, next, end }: Page, permit: PagePermit) -> Framed {
        let page =
            RawPage { records: raw_records(records), next_offset: next.0, end_offset: end.0 };
        Framed::new(&page).holding(permit)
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

    #[test]
    fn a_page_is_the_apis_own_message_and_as_large_as_it_was_counted() {
        let record = v1::Record { value: vec![7; 300].into(), ..v1::Record::default() };
        let encoded = record.encode_to_vec().into();
        let stored = StoredRecord { offset: Offset(200), timestamp_ms: 5, encoded };
        let counted = AsReadResponse::size_of(&stored);
        let page = Page { records: vec![stored], next: Offset(201), end: Offset(300) };
        let response: v1::ReadResponse =
            AsReadResponse::encode(page, PagePermit::default()).decode().unwrap();

        let records = vec![v1::StoredRecord { offset: 200, timestamp_ms: 5, record: Some(record) }];
        assert_eq!(v1::FindByKeyResponse { records: records.clone() }.encoded_len(), counted);
        assert_eq!(response, v1::ReadResponse { records, next_offset: 201, end_offset: 300 });
    }
}
