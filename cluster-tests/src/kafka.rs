//! Just enough of a Kafka client to send any request.
//!
//! The bytes come from a library that the node does not use. So a mistake in the node's own codec
//! cannot be cancelled by the same mistake here.

use std::io;

use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
use kafka_protocol::records::{
    Compression, Record, RecordBatchDecoder, RecordBatchEncoder, RecordEncodeOptions, TimestampType,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::{Node, TEST_TIMEOUT};

/// The codes in Kafka's answers, by the names that its protocol gives them.
pub mod code {
    pub const UNKNOWN_SERVER_ERROR: i16 = -1;
    pub const NONE: i16 = 0;
    pub const OFFSET_OUT_OF_RANGE: i16 = 1;
    pub const CORRUPT_MESSAGE: i16 = 2;
    pub const UNKNOWN_TOPIC_OR_PARTITION: i16 = 3;
    pub const MESSAGE_TOO_LARGE: i16 = 10;
    pub const INVALID_TOPIC_EXCEPTION: i16 = 17;
    pub const NOT_ENOUGH_REPLICAS: i16 = 19;
    pub const NOT_ENOUGH_REPLICAS_AFTER_APPEND: i16 = 20;
    pub const ILLEGAL_GENERATION: i16 = 22;
    pub const UNKNOWN_MEMBER_ID: i16 = 25;
    pub const TOPIC_AUTHORIZATION_FAILED: i16 = 29;
    pub const GROUP_AUTHORIZATION_FAILED: i16 = 30;
    pub const INVALID_TIMESTAMP: i16 = 32;
    pub const UNSUPPORTED_VERSION: i16 = 35;
    pub const INVALID_CONFIG: i16 = 40;
    pub const INVALID_REQUEST: i16 = 42;
    pub const POLICY_VIOLATION: i16 = 44;
    pub const OUT_OF_ORDER_SEQUENCE_NUMBER: i16 = 45;
    pub const INVALID_PRODUCER_EPOCH: i16 = 47;
    pub const TRANSACTIONAL_ID_AUTHORIZATION_FAILED: i16 = 53;
    pub const SASL_AUTHENTICATION_FAILED: i16 = 58;
    pub const FETCH_SESSION_ID_NOT_FOUND: i16 = 70;
    pub const INVALID_FETCH_SESSION_EPOCH: i16 = 71;
    pub const INVALID_RECORD: i16 = 87;
}

/// The type of resource by which a request for settings names a topic.
pub const TOPIC_RESOURCE: i8 = 2;

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

pub struct Connection(pub Box<dyn Socket>);

/// A producer's id and epoch, and the sequence of its batch's first record.
pub type Producer = (i64, i16, i32);
pub const NO_PRODUCER: Producer = (-1, -1, -1);

/// A member's id and generation.
pub type MemberIdentity = (StrBytes, i32);

pub fn text(text: &str) -> StrBytes {
    text.to_owned().into()
}

pub fn record(value: impl Into<Bytes>) -> Record {
    Record {
        transactional: false,
        control: false,
        delete_horizon: false,
        partition_leader_epoch: -1,
        producer_id: -1,
        producer_epoch: -1,
        timestamp_type: TimestampType::Creation,
        offset: 0,
        sequence: -1,
        timestamp: 1,
        key: None,
        value: Some(value.into()),
        headers: Default::default(),
    }
}

pub fn batch((id, epoch, sequence): Producer, records: impl IntoIterator<Item = Record>) -> Bytes {
    let numbered = (0..).zip(records).map(|(nth, record)| Record {
        producer_id: id,
        producer_epoch: epoch,
        offset: i64::from(nth),
        sequence: sequence.wrapping_add(nth),
        ..record
    });
    encode(&Vec::from_iter(numbered), Compression::None).freeze()
}

fn encode(records: &[Record], compression: Compression) -> BytesMut {
    let mut bytes = BytesMut::new();
    let options = RecordEncodeOptions { version: 2, compression };
    RecordBatchEncoder::encode(&mut bytes, records, &options).unwrap();
    bytes
}

/// In the order of the codecs' numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    None,
    Gzip,
    Snappy,
    Lz4,
    Zstd,
}

impl Codec {
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    /// The codec of the batch that `batches` begin with.
    pub fn of(batches: &[u8]) -> Self {
        let low_attributes = batches[22];
        Self::ALL[usize::from(low_attributes & 7)]
    }
}

/// The same batch in another codec.
pub fn packed(mut batch: &[u8], codec: Codec) -> Vec<u8> {
    let compression = match codec {
        Codec::None => Compression::None,
        Codec::Gzip => Compression::Gzip,
        Codec::Snappy => Compression::Snappy,
        Codec::Lz4 => Compression::Lz4,
        Codec::Zstd => Compression::Zstd,
    };
    encode(&RecordBatchDecoder::decode(&mut batch).unwrap().records, compression).into()
}

/// A request that sends one batch to partition 0, and waits for all replicas.
pub fn produce_request(topic: &str, batch: Bytes) -> ProduceRequest {
    let partitions = vec![PartitionProduceData::default().with_records(Some(batch))];
    let topic =
        TopicProduceData::default().with_name(text(topic).into()).with_partition_data(partitions);
    ProduceRequest::default().with_acks(-1).with_topic_data(vec![topic])
}

/// The first offset, or the error's code.
pub fn produced(response: &ProduceResponse) -> Result<u64, i16> {
    let answer = &response.responses[0].partition_responses[0];
    match answer.error_code {
        code::NONE => Ok(answer.base_offset as u64),
        code => Err(code),
    }
}

/// A request that reads from an offset in each of the first partitions, and does not wait.
pub fn fetch_request(topic: &str, offsets: &[i64]) -> FetchRequest {
    let partitions = (0..).zip(offsets).map(|(number, &offset)| {
        FetchPartition::default()
            .with_partition(number)
            .with_fetch_offset(offset)
            .with_partition_max_bytes(1 << 20)
    });
    let topic =
        FetchTopic::default().with_topic(text(topic).into()).with_partitions(partitions.collect());
    FetchRequest::default().with_topics(vec![topic])
}

pub fn records(partition: &PartitionData) -> Vec<Record> {
    let batches =
        RecordBatchDecoder::decode_all(&mut partition.records.clone().unwrap_or_default());
    batches.unwrap().into_iter().flat_map(|batch| batch.records).collect()
}

/// The id and generation with which a client commits that is no member of the group.
pub fn no_member() -> MemberIdentity {
    (text(""), -1)
}

pub fn join_request(group: &str, member_id: StrBytes) -> JoinGroupRequest {
    JoinGroupRequest::default()
        .with_group_id(text(group).into())
        .with_member_id(member_id)
        .with_session_timeout_ms(30_000)
        .with_rebalance_timeout_ms(2000)
        .with_protocol_type(text("consumer"))
        .with_protocols(vec![JoinGroupRequestProtocol::default().with_name(text("range"))])
}

impl Connection {
    pub async fn to(node: &Node) -> Self {
        Self::dial(node.kafka_address.as_ref().unwrap()).await.unwrap()
    }

    pub async fn dial(address: &str) -> io::Result<Self> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        Ok(Self(Box::new(stream)))
    }

    pub async fn send_frame(&mut self, frame: &[u8]) -> io::Result<()> {
        self.0.write_all(&[&(frame.len() as u32).to_be_bytes(), frame].concat()).await?;
        self.0.flush().await
    }

    pub async fn receive_frame(&mut self) -> io::Result<Bytes> {
        let mut frame = vec![0; self.0.read_u32().await? as usize];
        self.0.read_exact(&mut frame).await?;
        Ok(frame.into())
    }

    /// Whether the node closes the connection rather than send anything more.
    pub async fn is_closed(&mut self) -> bool {
        tokio::time::timeout(TEST_TIMEOUT, self.receive_frame()).await.unwrap().is_err()
    }

    pub async fn send<R: Request>(&mut self, version: i16, request: &R) -> io::Result<()> {
        let header =
            RequestHeader::default().with_request_api_key(R::KEY).with_request_api_version(version);
        let mut frame = BytesMut::new();
        header.encode(&mut frame, R::header_version(version)).unwrap();
        request.encode(&mut frame, version).unwrap();
        self.send_frame(&frame).await
    }

    /// The answer must have exactly the fields of its version.
    pub async fn receive<R: Request>(&mut self, version: i16) -> io::Result<R::Response> {
        let mut frame = self.receive_frame().await?;
        ResponseHeader::decode(&mut frame, R::Response::header_version(version)).unwrap();
        let response = R::Response::decode(&mut frame, version).unwrap();
        assert!(frame.is_empty(), "API {} has bytes left over in version {version}", R::KEY);
        Ok(response)
    }

    pub async fn call<R: Request>(&mut self, version: i16, request: &R) -> io::Result<R::Response> {
        self.send(version, request).await?;
        self.receive::<R>(version).await
    }

    /// Asks about a topic, which creates the topic if it does not exist.
    pub async fn metadata(&mut self, topic: &str) -> io::Result<MetadataResponse> {
        let topics = vec![MetadataRequestTopic::default().with_name(Some(text(topic).into()))];
        self.call(8, &MetadataRequest::default().with_topics(Some(topics))).await
    }

    pub async fn produce(&mut self, topic: &str, batch: Bytes) -> Result<u64, i16> {
        produced(&self.call(8, &produce_request(topic, batch)).await.unwrap())
    }

    pub async fn fetch(&mut self, request: &FetchRequest) -> Vec<PartitionData> {
        self.call(11, request).await.unwrap().responses.remove(0).partitions
    }

    /// Goes through one rebalance, with no assignment.
    pub async fn join(
        &mut self,
        group: &str,
        member_id: StrBytes,
    ) -> io::Result<Result<MemberIdentity, i16>> {
        let joined = self.call(3, &join_request(group, member_id)).await?;
        if joined.error_code != code::NONE {
            return Ok(Err(joined.error_code));
        }
        let sync = SyncGroupRequest::default()
            .with_group_id(text(group).into())
            .with_member_id(joined.member_id.clone())
            .with_generation_id(joined.generation_id);
        Ok(match self.call(3, &sync).await?.error_code {
            code::NONE => Ok((joined.member_id, joined.generation_id)),
            code => Err(code),
        })
    }

    /// Commits a position in partition 0, with the offset as its metadata too. Returns the answer's
    /// code.
    pub async fn commit(
        &mut self,
        group: &str,
        (member_id, generation): &MemberIdentity,
        topic: &str,
        offset: i64,
    ) -> io::Result<i16> {
        let partition = OffsetCommitRequestPartition::default()
            .with_committed_offset(offset)
            .with_committed_metadata(Some(offset.to_string().into()));
        let topic = OffsetCommitRequestTopic::default()
            .with_name(text(topic).into())
            .with_partitions(vec![partition]);
        let request = OffsetCommitRequest::default()
            .with_group_id(text(group).into())
            .with_member_id(member_id.clone())
            .with_generation_id_or_member_epoch(*generation)
            .with_topics(vec![topic]);
        Ok(self.call(7, &request).await?.topics[0].partitions[0].error_code)
    }

    /// What [`Self::commit`] has stored.
    pub async fn committed(&mut self, group: &str, topic: &str) -> io::Result<Result<i64, i16>> {
        let topic = OffsetFetchRequestTopic::default()
            .with_name(text(topic).into())
            .with_partition_indexes(vec![0]);
        let request = OffsetFetchRequest::default()
            .with_group_id(text(group).into())
            .with_topics(Some(vec![topic]));
        let found = self.call(5, &request).await?.topics.remove(0).partitions.remove(0);
        if found.committed_offset >= 0 {
            assert_eq!(found.metadata, Some(found.committed_offset.to_string().into()));
        }
        Ok(match found.error_code {
            code::NONE => Ok(found.committed_offset),
            code => Err(code),
        })
    }
}
