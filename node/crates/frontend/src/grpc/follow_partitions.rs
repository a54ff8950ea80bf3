//! `FollowPartitions`: one stream for many partitions of a topic.
//!
//! Each partition's page is encoded as `Follow` encodes it, with no record decoded. The pages that are ready
//! together go into one response, which holds their shares of the readers' budget until the socket has taken it.

use bytes::Bytes;
use futures_util::TryStreamExt;
use prost::Message;
use raftlog_broker::types::{Limits, Page, StoredRecord};
use raftlog_broker::{FollowManyRequest, PageFormat, PartitionPage, Start, TopicPin};
use raftlog_core::{Offset, PartitionId};
use raftlog_proto::v1::{self, partition_start};
use raftlog_runtime::budgets::PagePermit;
use tonic::Status;
use tonic::body::Body;

use crate::calls::framing::Framed;
use crate::calls::{Call, Response};
use crate::grpc::records::{AsReadResponse, RawPage, only_request, page_stream};
use crate::grpc::request_fields::consistency;

pub(super) async fn follow(call: Call, body: Body) -> Result<Response, Status> {
    let (request, charge) = only_request::<v1::FollowPartitionsRequest>(&call, body).await?;
    let default_records = 0;
    let request = FollowManyRequest {
        topic: request.topic,
        partitions: request.partitions.into_iter().map(partition_start).collect(),
        tags: request.tags,
        limits: Limits::new(default_records, request.max_bytes),
        consistency: consistency(request.consistency)?,
    };
    let pages =
        call.broker.reader.follow_many::<EncodedPage>(call.caller, request, call.meter).await?;
    Ok(page_stream(pages.map_ok(response), charge))
}

fn partition_start(wanted: v1::PartitionStart) -> (u32, Start, TopicPin) {
    let start = match wanted.start {
        None => Start::Earliest,
        Some(partition_start::Start::Offset(offset)) => Start::Offset(Offset(offset)),
        Some(partition_start::Start::Last(count)) => Start::Last(count),
        Some(partition_start::Start::TimestampMs(time)) => Start::TimestampMs(time),
    };
    let pin = wanted.topic_id.map_or(TopicPin::Any, |id| TopicPin::Id(PartitionId(id)));
    (wanted.partition, start, pin)
}

/// One partition's `ReadResponse`, which has yet to be put into a response.
struct EncodedPage {
    bytes: Bytes,
    permit: PagePermit,
}

impl AsRef<[u8]> for EncodedPage {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl PageFormat for EncodedPage {
    type Encoded = Self;

    fn size_of(record: &StoredRecord) -> usize {
        AsReadResponse::size_of(record)
    }

    fn encode(page: Page, permit: PagePermit) -> Self {
        Self { bytes: RawPage::from(page).encode_to_vec().into(), permit }
    }
}

/// A `FollowPartitionsResponse` on the wire.
#[derive(Message)]
struct RawResponse {
    #[prost(message, repeated, tag = 1)]
    pages: Vec<RawPartitionPage>,
}

#[derive(Message)]
struct RawPartitionPage {
    #[prost(uint32, tag = 1)]
    partition: u32,
    #[prost(uint32, optional, tag = 2)]
    topic_id: Option<u32>,
    /// Optional, so that the page of an empty partition is still present.
    #[prost(bytes = "bytes", optional, tag = 3)]
    page: Option<Bytes>,
}

fn response(pages: Vec<PartitionPage<EncodedPage>>) -> Framed {
    let split = |PartitionPage { number, id, page: EncodedPage { bytes, permit } }| {
        let topic_id = id.map(|id: PartitionId| id.0);
        (RawPartitionPage { partition: number, topic_id, page: Some(bytes) }, permit)
    };
    let (pages, permits): (_, Vec<PagePermit>) = pages.into_iter().map(split).unzip();
    Framed::new(&RawResponse { pages }).holding(permits)
}
