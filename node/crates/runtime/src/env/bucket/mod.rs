//! An object store, as much of one as the archive needs.
//!
//! No call is conditional, and no name is written twice. A call may fail or time out and still take
//! effect, even much later.
//!
//! There are two kinds of [`Bucket`]: [`s3`], and a shared [`folder`]. Either runs behind [`threads`],
//! which keeps its work off the caller's thread.

mod folder;
mod s3;
mod threads;

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use tokio::runtime::Handle;

use crate::config::{BucketConfig, BucketUrl};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BucketError {
    /// The bucket has answered that it has no such object.
    #[error("there is no such object")]
    NotFound,
    /// The cause and, where it is known, the cure. It never holds a secret.
    #[error("{0}")]
    Failed(String),
}

pub type BucketResult<T> = Result<T, BucketError>;

/// An item of a listing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Object {
    pub name: String,
    pub bytes: u64,
}

/// Names are relative to `bucket.url`, and `/` separates their folders. The caller sets the timeouts, and
/// dropping a future abandons its request.
pub trait Bucket: Send + Sync {
    /// Returns once the whole object is durable. No reader ever sees a part of it.
    fn put<'a>(&'a self, name: &'a str, content: Bytes) -> BoxFuture<'a, BucketResult<()>>;

    /// Gives fewer bytes, or none, if the object ends before the range does.
    fn get<'a>(&'a self, name: &'a str, range: Range<u64>) -> BoxFuture<'a, BucketResult<Bytes>>;

    /// Succeeds if there is no such object.
    fn delete<'a>(&'a self, name: &'a str) -> BoxFuture<'a, BucketResult<()>>;

    /// Every object below a folder, at any depth, in no order.
    fn list<'a>(&'a self, folder: &'a str) -> BoxStream<'a, BucketResult<Object>>;
}

/// Looks an environment variable up.
type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Opens a bucket whose work runs on `runtime`, and whose keys are in `variables`. It makes no request.
/// Blocks, to read certificates.
pub fn open_bucket_on(
    runtime: Handle,
    config: &BucketConfig,
    variables: Variables,
) -> Result<Arc<dyn Bucket>, String> {
    let bucket: Arc<dyn Bucket> = match &config.url {
        None => return Err("there is no bucket: set bucket.url".into()),
        Some(BucketUrl::Folder(root)) => Arc::new(folder::FolderBucket::new(root)),
        Some(BucketUrl::S3 { bucket, prefix }) => {
            Arc::new(s3::S3Bucket::new(bucket, prefix, config, variables)?)
        }
    };
    Ok(Arc::new(threads::OnThreads { bucket, runtime }))
}

/// Refuses a name that could lead out of the bucket, or that two kinds of bucket would read differently.
fn check_name(name: &str) -> BucketResult<()> {
    let is_plain = |part: &str| !part.is_empty() && !part.starts_with('.');
    if name.split('/').all(is_plain) && !name.contains(char::is_control) {
        return Ok(());
    }
    Err(BucketError::Failed(format!("{name:?} cannot be the name of an object")))
}

/// A folder's name without a slash at its end. It is empty for the whole bucket.
fn folder_name(folder: &str) -> BucketResult<&str> {
    let folder = folder.trim_end_matches('/');
    if !folder.is_empty() {
        check_name(folder)?;
    }
    Ok(folder)
}
