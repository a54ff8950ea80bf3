//! The requests that are served, and in which versions.
//!
//! Clients turn features off, with no error, by what is advertised. librdkafka compresses only if Produce
//! and FindCoordinator begin at 0, and uses zstd only if Fetch reaches 10.

use std::ops::RangeInclusive;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use raftlog_runtime::error::Error;

use crate::kafka::closed::Undecodable;
use crate::kafka::codes::Code;
use crate::kafka::produce::Produce;
use crate::kafka::wire::{Malformed, Reader, Writer};
use crate::kafka::{
    Call, Request, configs, fetch, groups, list_offsets, metadata, offsets, producer_ids, topics,
};

pub const PRODUCE: i16 = 0;
const API_VERSIONS: i16 = 18;
const NEWEST_API_VERSIONS: i16 = 3;

/// A decoded [`Request`] of any type, ready to be answered.
type Answerer = Box<dyn FnOnce(Call, Writer) -> BoxFuture<'static, Result<Writer, Error>> + Send>;

pub enum Body {
    ApiVersions,
    /// With the mechanism.
    SaslHandshake(String),
    SaslAuthenticate(Bytes),
    Produce(Produce),
    Other(Answerer),
}

pub struct Api {
    pub key: i16,
    pub name: &'static str,
    pub versions: RangeInclusive<i16>,
    decode: fn(&mut Reader<'_>) -> Result<Body, Malformed>,
}

const fn api<R: Request>(key: i16, name: &'static str, versions: RangeInclusive<i16>) -> Api {
    fn decode<R: Request>(body: &mut Reader<'_>) -> Result<Body, Malformed> {
        let request = R::decode(body)?;
        Ok(Body::Other(Box::new(|call, mut out| {
            async move { request.answer(&call, &mut out).await.map(|()| out) }.boxed()
        })))
    }
    Api { key, name, versions, decode: decode::<R> }
}

pub const APIS: &[Api] = &[
    Api {
        key: PRODUCE,
        name: "Produce",
        versions: 0..=8,
        decode: |body| Produce::decode(body).map(Body::Produce),
    },
    api::<fetch::Fetch>(1, "Fetch", 4..=11),
    api::<list_offsets::ListOffsets>(2, "ListOffsets", 1..=5),
    api::<metadata::Metadata>(3, "Metadata", 0..=8),
    api::<offsets::OffsetCommit>(8, "OffsetCommit", 1..=7),
    api::<offsets::OffsetFetch>(9, "OffsetFetch", 1..=5),
    api::<metadata::FindCoordinator>(10, "FindCoordinator", 0..=2),
    api::<groups::JoinGroup>(11, "JoinGroup", 0..=5),
    api::<groups::Heartbeat>(12, "Heartbeat", 0..=3),
    api::<groups::LeaveGroup>(13, "LeaveGroup", 0..=3),
    api::<groups::SyncGroup>(14, "SyncGroup", 0..=3),
    api::<groups::DescribeGroups>(15, "DescribeGroups", 0..=4),
    api::<groups::ListGroups>(16, "ListGroups", 0..=2),
    Api {
        key: 17,
        name: "SaslHandshake",
        versions: 0..=1,
        decode: |body| body.string().map(Body::SaslHandshake),
    },
    Api {
        key: API_VERSIONS,
        name: "ApiVersions",
        versions: 0..=NEWEST_API_VERSIONS,
        decode: |_| Ok(Body::ApiVersions),
    },
    api::<topics::CreateTopics>(19, "CreateTopics", 0..=4),
    api::<topics::DeleteTopics>(20, "DeleteTopics", 0..=3),
    api::<topics::DeleteRecords>(21, "DeleteRecords", 0..=1),
    api::<producer_ids::InitProducerId>(22, "InitProducerId", 0..=1),
    api::<configs::DescribeConfigs>(32, "DescribeConfigs", 0..=2),
    api::<configs::AlterConfigs<false>>(33, "AlterConfigs", 0..=1),
    Api {
        key: 36,
        name: "SaslAuthenticate",
        versions: 0..=1,
        decode: |body| body.bytes().map(Body::SaslAuthenticate),
    },
    api::<topics::CreatePartitions>(37, "CreatePartitions", 0..=1),
    api::<groups::DeleteGroups>(42, "DeleteGroups", 0..=1),
    api::<configs::AlterConfigs<true>>(44, "IncrementalAlterConfigs", 0..=0),
];

pub struct Decoded {
    pub name: &'static str,
    pub client_id: String,
    pub body: Body,
    /// The answer, with its header written.
    pub out: Writer,
    /// How many items all the request's arrays have.
    pub items: usize,
    /// How much of the request has been decoded. Produce reads its batches itself.
    pub bytes: usize,
}

/// `frame` is a request without its length. Of a Produce, the start is enough.
pub fn decode(frame: &Bytes) -> Result<Decoded, Undecodable> {
    let mut reader = Reader::new(frame);
    let key = reader.i16()?;
    let version = reader.i16()?;
    let correlation_id = reader.i32()?;
    // A client learns from ApiVersions which versions to use, so ApiVersions is answered in any version.
    let serves =
        |api: &&Api| api.key == key && (api.versions.contains(&version) || key == API_VERSIONS);
    let api = APIS.iter().find(serves).ok_or(Undecodable::NotServed { key, version })?;
    reader.version = version;
    let client_id = reader.nullable_string()?.unwrap_or_default();
    let body = (api.decode)(&mut reader)?;
    Ok(Decoded {
        name: api.name,
        client_id,
        body,
        out: Writer::new(correlation_id, version),
        items: reader.items,
        bytes: reader.position(),
    })
}

pub fn answer_api_versions(out: &mut Writer) {
    let range = |out: &mut Writer, api: &Api| {
        out.i16(api.key);
        out.i16(*api.versions.start());
        out.i16(*api.versions.end());
    };
    if out.version == NEWEST_API_VERSIONS {
        // The only answer with a compact array and tagged fields. Each of those numbers fits a byte.
        let no_tagged_fields = 0;
        out.code(Code::None);
        out.i8(APIS.len() as i8 + 1);
        for api in APIS {
            range(out, api);
            out.i8(no_tagged_fields);
        }
        out.throttle_time_since(1);
        return out.i8(no_tagged_fields);
    }
    let is_served = (0..NEWEST_API_VERSIONS).contains(&out.version);
    if !is_served {
        out.version = 0;
    }
    out.code(if is_served { Code::None } else { Code::UnsupportedVersion });
    out.array(APIS, range);
    out.throttle_time_since(1);
}
