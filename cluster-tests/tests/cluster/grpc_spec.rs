//! Methods, content types and compression, as gRPC's specification has them.

use std::io::Write;

use bytes::Bytes;
use cluster_tests::grpc::*;
use cluster_tests::{Cluster, Node};
use flate2::Compression;
use flate2::write::GzEncoder;
use http_body_util::{BodyExt, Full};
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::codegen::http::request::Builder;
use tonic::codegen::http::{HeaderMap, Request};
use tonic::{Code, Status};
use tower::ServiceExt;

const APPEND: &str = "/raftlog.v1.LogService/Append";

const PLAIN: u8 = 0;
const COMPRESSED: u8 = 1;

/// A message as it stands in a body. `flag` is [`PLAIN`] or [`COMPRESSED`].
fn framed(flag: u8, message: &[u8]) -> Bytes {
    [&[flag][..], &(message.len() as u32).to_be_bytes(), message].concat().into()
}

fn gzipped(message: &[u8]) -> Bytes {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(message).unwrap();
    framed(COMPRESSED, &encoder.finish().unwrap())
}

fn post(path: &str) -> Builder {
    Request::post(path).header("content-type", "application/grpc")
}

/// An append that says how its message is compressed.
fn encoded(encoding: &str) -> Builder {
    post(APPEND).header("grpc-encoding", encoding)
}

/// The HTTP status, the gRPC status, and the headers with the trailers.
async fn call(node: &Node, request: Builder, body: Bytes) -> (u16, Code, HeaderMap) {
    let request = request.body(tonic::body::Body::new(Full::new(body))).unwrap();
    let (mut head, body) = channel(node).oneshot(request).await.unwrap().into_parts();
    head.headers.extend(body.collect().await.unwrap().trailers().cloned().unwrap_or_default());
    (head.status.as_u16(), Status::from_header_map(&head.headers).unwrap().code(), head.headers)
}

#[tokio::test]
async fn what_is_not_grpc_is_refused_with_an_http_error() {
    let cluster = Cluster::of(1).start().await;
    let body = framed(PLAIN, &batch("t", "x").encode_to_vec());
    let of_type = |content_type| Request::post(APPEND).header("content-type", content_type);
    for (request, expected) in [
        (post(APPEND).method("GET"), 405),
        (post(APPEND).method("PUT"), 405),
        (Request::post(APPEND), 415),
        (of_type("application/json"), 415),
        (of_type("application/grpc+json"), 415),
        (of_type("application/grpc-web"), 415),
        (of_type("application/grpc+proto"), 200),
    ] {
        assert_eq!(call(&cluster.nodes[0], request, body.clone()).await.0, expected);
    }
    assert_eq!(words(&cluster.nodes[0].records("t").await), "x");
}

#[tokio::test]
async fn a_gzipped_request_works_on_a_follower_too() {
    let cluster = Cluster::of(3).start().await;
    let follower = &cluster.nodes[cluster.follower().await];
    for (method, message) in [
        ("Append", batch("t", "a").encode_to_vec()),
        ("AppendStream", batch("t", "b").encode_to_vec()),
        ("Read", from("t", 0).encode_to_vec()),
    ] {
        let request =
            post(&format!("/raftlog.v1.LogService/{method}")).header("grpc-encoding", "gzip");
        assert_eq!(call(follower, request, gzipped(&message)).await.1, Code::Ok, "{method}");
    }
    assert_eq!(words(&follower.records("t").await), "a b");
}

#[tokio::test]
async fn an_unknown_compression_is_refused_with_the_known_ones() {
    let cluster = Cluster::of(1).start().await;
    let node = &cluster.nodes[0];
    let message = batch("t", "x").encode_to_vec();

    let (_, code, headers) = call(node, encoded("snappy"), framed(COMPRESSED, &message)).await;
    assert_eq!(
        (code, headers["grpc-accept-encoding"].to_str().unwrap()),
        (Code::Unimplemented, "identity,gzip")
    );
    assert_eq!(cluster.client().topics().await.unwrap(), []);
}

#[tokio::test]
async fn a_compressed_message_that_is_broken_or_unpacks_too_far_is_refused() {
    let cluster = Cluster::of(1).start().await;
    let node = &cluster.nodes[0];
    let message = batch("t", "x").encode_to_vec();
    for (request, body, expected) in [
        (post(APPEND), gzipped(&message), Code::Internal),
        (encoded("gzip"), framed(COMPRESSED, &message), Code::Internal),
        (encoded("gzip"), gzipped(&vec![0; 17 << 20]), Code::ResourceExhausted),
    ] {
        assert_eq!(call(node, request, body).await.1, expected);
    }
    assert_eq!(cluster.client().topics().await.unwrap(), []);
}

#[tokio::test]
async fn a_node_asks_for_small_frames_but_takes_large_ones() {
    let frame = |kind: u8, flags: u8, stream: u32, payload: &[u8]| {
        let length = (payload.len() as u32).to_be_bytes();
        [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
    };
    let cluster = Cluster::of(1).start().await;
    let mut socket = tokio::net::TcpStream::connect(&cluster.nodes[0].address).await.unwrap();
    let greeting = [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(), frame(4, 0, 0, &[])];
    socket.write_all(&greeting.concat()).await.unwrap();
    let mut header = [0; 9];
    socket.read_exact(&mut header).await.unwrap();
    let mut settings = vec![0; header[2].into()];
    socket.read_exact(&mut settings).await.unwrap();
    let max_frame_size = settings.chunks(6).find(|setting| setting[1] == 5).unwrap();
    assert_eq!(max_frame_size[2..], 16_384_u32.to_be_bytes());
    // The connection's window has been widened by the time that the settings are acknowledged.
    let mut acknowledgement_and_window = [0; 22];
    socket.read_exact(&mut acknowledgement_and_window).await.unwrap();

    let path = b"/raftlog.v1.LogService/Append";
    let headers = [&b"\x83\x86\x04\x1d"[..], path, b"\x01\x01x\x0f\x10\x10application/grpc"];
    let request = batch_of("t", vec![vec![7; 1_000_000].into()]);
    let frames = [
        frame(4, 1, 0, &[]),
        frame(1, 4, 1, &headers.concat()),
        frame(0, 1, 1, &framed(0, &request.encode_to_vec())),
    ];
    socket.write_all(&frames.concat()).await.unwrap();
    assert_eq!(cluster.nodes[0].local_records("t", 1).await.len(), 1);
}
