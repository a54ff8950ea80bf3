//! The leader's side of calls that other nodes pass on.

use std::sync::Arc;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use prost::Message;
use raftlog_proto::v1::AppendResponse;
use tonic::{Request, Response, Status, Streaming};

use super::admission::WhenFull;
use super::append::{Leader, Search};
use super::pending::submit;
use super::validate::validate;
use super::{failures, status, stream};
use crate::pb::peer::relay_server::Relay;
use crate::pb::peer::{DescribeRequest, Description, Encoded};
use crate::raft::Route;
use crate::server::Node;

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
        let append = validate(admitted)?;
        let Leader { replica, view, route: Route::Here } = Search::new(node).next().await? else {
            return Err(failures::no_leader().into());
        };
        Ok(Response::new(encoded(submit(node, replica, view, append).await?.answer().await?)))
    }

    async fn append_stream(
        &self,
        request: Request<Streaming<Encoded>>,
    ) -> Result<Response<Self::AppendStreamStream>, Status> {
        let node = self.0.clone();
        let requests = request.into_inner().and_then(move |Encoded { message }| {
            let node = node.clone();
            async move { Ok(node.admission.adopt(&message, WhenFull::Wait).await?) }
        });
        Ok(Response::new(stream::serve(self.0.clone(), requests, false).map_ok(encoded).boxed()))
    }

    async fn describe(
        &self,
        request: Request<DescribeRequest>,
    ) -> Result<Response<Description>, Status> {
        Ok(Response::new(status::describe(&self.0, request.into_inner()).await))
    }
}
