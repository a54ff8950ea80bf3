//! Moves a bucket's work to threads of its own.
//!
//! The caller is on Raft's thread, where hashing and encrypting 32 MiB would delay heartbeats. So each
//! call becomes a task of another runtime, which is aborted when the caller drops its future.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::env::bucket::{Bucket, BucketError, BucketResult, Object};

/// How far a listing runs ahead of its reader. It is one of S3's pages.
const LISTED_AHEAD: usize = 1000;

pub(super) struct OnThreads {
    pub(super) bucket: Arc<dyn Bucket>,
    pub(super) runtime: Handle,
}

impl OnThreads {
    async fn run<T: Send + 'static>(
        &self,
        call: impl Future<Output = BucketResult<T>> + Send + 'static,
    ) -> BucketResult<T> {
        let task = AbortOnDropHandle::new(self.runtime.spawn(call));
        task.await.map_err(|error| BucketError::Failed(format!("the request ended: {error}")))?
    }
}

impl Bucket for OnThreads {
    fn put<'a>(&'a self, name: &'a str, content: Bytes) -> BoxFuture<'a, BucketResult<()>> {
        let bucket = self.bucket.clone();
        let name = name.to_owned();
        Box::pin(self.run(async move { bucket.put(&name, content).await }))
    }

    fn get<'a>(&'a self, name: &'a str, range: Range<u64>) -> BoxFuture<'a, BucketResult<Bytes>> {
        let bucket = self.bucket.clone();
        let name = name.to_owned();
        Box::pin(self.run(async move { bucket.get(&name, range).await }))
    }

    fn delete<'a>(&'a self, name: &'a str) -> BoxFuture<'a, BucketResult<()>> {
        let bucket = self.bucket.clone();
        let name = name.to_owned();
        Box::pin(self.run(async move { bucket.delete(&name).await }))
    }

    fn list<'a>(&'a self, folder: &'a str) -> BoxStream<'a, BucketResult<Object>> {
        let bucket = self.bucket.clone();
        let folder = folder.to_owned();
        let (sender, mut receiver) = mpsc::channel(LISTED_AHEAD);
        let listing = self.run(async move {
            let mut objects = bucket.list(&folder);
            while let Some(object) = objects.next().await {
                if sender.send(object?).await.is_err() {
                    break;
                }
            }
            Ok(())
        });
        // However the task fails, the reader gets an error, and not a listing that looks complete.
        let failure = stream::once(listing).filter_map(async |ended| ended.err().map(Err));
        let objects = stream::poll_fn(move |context| receiver.poll_recv(context)).map(Ok);
        stream::select(objects, failure).boxed()
    }
}
