//! What gRPC's specification asks of a request's method and headers, and how it refuses the rest.

use http::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use http::{Method, StatusCode};
use tonic::Status;

use crate::calls::{Request, Response};

pub const ENCODING: &str = "grpc-encoding";
pub const ACCEPT_ENCODING: &str = "grpc-accept-encoding";
pub const ACCEPTED_ENCODINGS: HeaderValue = HeaderValue::from_static("identity,gzip");

const MEDIA_TYPES: [&str; 2] = ["application/grpc", "application/grpc+proto"];

/// How a call's messages may be compressed.
#[derive(Clone, Copy)]
pub enum Encoding {
    Identity,
    Gzip,
}

/// A request that is not gRPC gets an HTTP error, so that other software does not take the answer for a success.
pub fn check(request: &Request) -> Result<Encoding, Box<Response>> {
    let refusal = |http_status, problem: &str| {
        let mut response: Box<Response> = Status::internal(problem).into_http().into();
        *response.status_mut() = http_status;
        response
    };
    if request.method() != Method::POST {
        let mut response = refusal(StatusCode::METHOD_NOT_ALLOWED, "gRPC takes only POST");
        response.headers_mut().insert(ALLOW, HeaderValue::from_static("POST"));
        return Err(response);
    }
    let content_type = request.headers().get(CONTENT_TYPE).map_or(&b""[..], HeaderValue::as_bytes);
    let media_type =
        content_type.split(|&byte| byte == b';').next().unwrap_or_default().trim_ascii();
    if !MEDIA_TYPES.iter().any(|known| media_type.eq_ignore_ascii_case(known.as_bytes())) {
        return Err(refusal(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "the content type must be application/grpc, with protobuf messages",
        ));
    }
    match request.headers().get(ENCODING).map(HeaderValue::as_bytes) {
        None | Some(b"identity") => Ok(Encoding::Identity),
        Some(b"gzip") => Ok(Encoding::Gzip),
        Some(other) => {
            let problem = format!(
                "this server takes gzip or no compression, and not {}",
                other.escape_ascii()
            );
            let mut response: Box<Response> = Status::unimplemented(problem).into_http().into();
            response.headers_mut().insert(ACCEPT_ENCODING, ACCEPTED_ENCODINGS);
            Err(response)
        }
    }
}
