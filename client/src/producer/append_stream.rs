//! The `AppendStream` call, for requests that the sender keeps in case it must send them again.
//!
//! The generated client takes each request by value, which would mean a copy of every record.

use std::sync::Arc;

use prost::Message;
use raftlog_proto::v1::{AppendRequest, AppendResponse};
use tokio_stream::wrappers::ReceiverStream;
use tonic::client::Grpc;
use tonic::codec::{BufferSettings, Codec, EncodeBuf, Encoder};
use tonic::codegen::http::uri::PathAndQuery;
use tonic::{Request, Response, Status, Streaming};
use tonic_prost::ProstDecoder;

use crate::endpoints::Node;

const PATH: &str = "/raftlog.v1.LogService/AppendStream";

pub(super) async fn append_stream(
    node: &Node,
    requests: Request<ReceiverStream<Arc<AppendRequest>>>,
) -> Result<Response<Streaming<AppendResponse>>, Status> {
    let mut grpc = Grpc::new(node.channel());
    grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
    grpc.streaming(requests, PathAndQuery::from_static(PATH), SharingCodec).await
}

struct SharingCodec;

impl Codec for SharingCodec {
    type Encode = Arc<AppendRequest>;
    type Decode = AppendResponse;
    type Encoder = Self;
    type Decoder = ProstDecoder<AppendResponse>;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstDecoder::new(BufferSettings::default())
    }
}

impl Encoder for SharingCodec {
    type Item = Arc<AppendRequest>;
    type Error = Status;

    fn encode(&mut self, request: Self::Item, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        request.encode(buffer).map_err(|error| Status::internal(error.to_string()))
    }
}
