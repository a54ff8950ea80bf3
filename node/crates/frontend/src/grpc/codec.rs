//! The codec of the generated servers. It is prost's, except that a request which does not decode
//! is the client's mistake, and not an internal error.

use std::marker::PhantomData;

use prost::Message;
use tonic::Status;
use tonic::codec::{DecodeBuf, Decoder};
use tonic_prost::ProstEncoder;

use crate::calls::framing::malformed;

#[derive(Default)]
pub struct Codec<Response, Request>(PhantomData<(Response, Request)>);

impl<Response, Request> tonic::codec::Codec for Codec<Response, Request>
where
    Response: Message + 'static,
    Request: Message + Default + 'static,
{
    type Encode = Response;
    type Decode = Request;
    type Encoder = ProstEncoder<Response>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::default()
    }

    fn decoder(&mut self) -> Self {
        Self(PhantomData)
    }
}

impl<Response, Request: Message + Default> Decoder for Codec<Response, Request> {
    type Item = Request;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Request>, Status> {
        Request::decode(buffer).map(Some).map_err(malformed)
    }
}
