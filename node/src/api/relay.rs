//! The leader's side of calls that other nodes pass on. One that has just handed over passes them
//! on in turn. That cannot go in a circle, since each step leads to a later term.
//!
//! The node that the client called has checked its token.

use std::sync::Arc;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use prost::Message;
use raftlog_proto::v1::AppendResponse;
use tonic::{Request, Response, Status, Streaming};

use super::admission::WhenFull;
use super::validate::validate;
use super::{append, failures, orders, status, stream};
use crate::server::Node;
use crate::types::pb::peer::relay_server::Relay;
use crate::types::pb::peer::{DescribeRequest, Description, Empty, Encoded, Marker, Order};
use crate::types::version::Version;

pub struct RelayService(pub Arc<Node>);

fn encoded(response: AppendResponse) -> Encoded {
    Encoded { message: response.encode_to_vec().into() }
}

#[tonic::async_trait]
impl Relay for RelayService {
    type AppendStreamStream = BoxStream<'static, Result<Encoded, Status>>;

    async fn append(&self, request: Request<Encoded>) -> Result<Response<Encoded>, Status> {
        let node = &self.0;
        let admitted =
            node.admission.adopt(&request.into_inner().message, WhenFull::Refuse).await?;
        Ok(Response::new(encoded(append::place(node, validate(admitted)?).await?)))
    }

    async fn carry_out(&self, request: Request<Order>) -> Result<Response<Empty>, Status> {
        let order = request.into_inner().kind.ok_or_else(|| failures::unsupported("kind"))?;
        orders::give(&self.0, order).await.map(|()| Response::new(Empty {}))
    }

    async fn store_marker(&self, request: Request<Marker>) -> Result<Response<Empty>, Status> {
        let replica = self.0.replica.get().ok_or_else(|| Status::unavailable("it is starting"))?;
        let stored = replica.store_marker(Version::from_field(request.get_ref().version)).await;
        stored.map_err(|error| Status::failed_precondition(error.to_string()))?;
        Ok(Response::new(Empty {}))
    }

    async fn append_stream(
        &self,
        request: Request<Streaming<Encoded>>,
    ) -> Result<Response<Self::AppendStreamStream>, Status> {
        let node = self.0.clone();
        let requests = request.into_inner().and_then(move |Encoded { message }| {
            let node = node.clone();
            async move { Ok(validate(node.admission.adopt(&message, WhenFull::Wait).await?)?) }
        });
        Ok(Response::new(stream::serve(self.0.clone(), requests).map_ok(encoded).boxed()))
    }

    async fn describe(
        &self,
        request: Request<DescribeRequest>,
    ) -> Result<Response<Description>, Status> {
        Ok(Response::new(status::describe(&self.0, request.into_inner()).await))
    }
}
