//! A bucket in S3, or in a store that speaks its protocol.
//!
//! `object_store` builds and signs the requests, and renews temporary [`keys`]. The signature covers an
//! upload's SHA-256, so the store refuses content that was damaged on the way.
//!
//! The requests travel by a [`transport`] of our own, over a [`pool`] of connections. It sees each answer
//! before the library does, and makes any that is no success a typed [`failure`]. The library would report
//! a missing bucket, a missing object and any web server's 404 alike, and the archive must tell them apart.

mod failure;
mod keys;
mod pool;
#[cfg(test)]
mod tests;
mod transport;

use std::ops::Range;

use bytes::Bytes;
use failure::Meaning;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use keys::Keys;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig};
use pool::Pool;
use tokio_rustls::rustls::RootCertStore;
use transport::Transport;

use crate::config::BucketConfig;
use crate::env::bucket::{
    Bucket, BucketError, BucketResult, Object, Variables, check_name, folder_name,
};

const DEFAULT_REGION: &str = "us-east-1";

pub(super) struct S3Bucket {
    store: AmazonS3,
    /// Empty, or ends with a slash.
    prefix: String,
}

impl S3Bucket {
    /// Blocks, to read certificates.
    pub(super) fn new(
        bucket: &str,
        prefix: &str,
        config: &BucketConfig,
        variables: Variables,
    ) -> Result<Self, String> {
        let keys = Keys::find(variables, config.instance_credentials)?;
        let is_plain = config.endpoint.as_ref().is_some_and(|endpoint| !endpoint.has_tls);
        let authorities = match keys {
            Keys::Fixed { .. } if is_plain => RootCertStore::empty(),
            _ => pool::authorities(variables)?,
        };
        // Not `from_env`, with which any `AWS_` variable could override a setting.
        let builder = AmazonS3Builder::new()
            .with_bucket_name(bucket)
            .with_region(config.region.as_deref().unwrap_or(DEFAULT_REGION))
            .with_http_connector(Transport::new(Pool::new(authorities)))
            // The transport retries. The library would write a line to the log each time.
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
            .with_unsigned_payload(false)
            .with_disable_bulk_delete(true);
        let builder = match &config.endpoint {
            Some(endpoint) => builder.with_endpoint(endpoint.to_string()),
            None => builder.with_virtual_hosted_style_request(fits_in_host_name(bucket)),
        };
        let store = keys.give_to(builder).build().map_err(|error| error.to_string())?;
        let prefix = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
        Ok(Self { store, prefix })
    }

    fn path(&self, name: &str) -> BucketResult<Path> {
        let path = Path::parse(format!("{}{name}", self.prefix));
        path.map_err(|error| BucketError::Failed(error.to_string()))
    }

    /// `None` for the empty object by which some consoles mark the prefix itself as a folder.
    fn object(&self, listed: &ObjectMeta) -> Option<Object> {
        let name = listed.location.as_ref().strip_prefix(&self.prefix)?;
        Some(Object { name: name.to_owned(), bytes: listed.size })
    }
}

/// Amazon prefers the bucket in the host's name, but its certificates cover only a single label there.
fn fits_in_host_name(bucket: &str) -> bool {
    bucket.chars().all(|letter| matches!(letter, 'a'..='z' | '0'..='9' | '-'))
}

fn failed(error: object_store::Error) -> BucketError {
    BucketError::Failed(failure::describe(&error))
}

impl Bucket for S3Bucket {
    fn put<'a>(&'a self, name: &'a str, content: Bytes) -> BoxFuture<'a, BucketResult<()>> {
        Box::pin(async move {
            check_name(name)?;
            self.store.put(&self.path(name)?, content.into()).await.map(drop).map_err(failed)
        })
    }

    fn get<'a>(&'a self, name: &'a str, range: Range<u64>) -> BoxFuture<'a, BucketResult<Bytes>> {
        Box::pin(async move {
            check_name(name)?;
            // HTTP has no empty range, and stores read the numbers as signed.
            let start = range.start.min(i64::MAX as u64 - 1);
            let end = range.end.clamp(start + 1, i64::MAX as u64);
            match self.store.get_range(&self.path(name)?, start..end).await {
                Ok(_) if range.is_empty() => Ok(Bytes::new()),
                Ok(content) => Ok(content),
                Err(error) => match failure::meaning(&error) {
                    Some(Meaning::NoSuchObject) => Err(BucketError::NotFound),
                    Some(Meaning::PastTheEnd) => Ok(Bytes::new()),
                    None => Err(failed(error)),
                },
            }
        })
    }

    fn delete<'a>(&'a self, name: &'a str) -> BoxFuture<'a, BucketResult<()>> {
        Box::pin(async move {
            check_name(name)?;
            match self.store.delete(&self.path(name)?).await {
                Err(error) if failure::meaning(&error) == Some(Meaning::NoSuchObject) => Ok(()),
                deleted => deleted.map_err(failed),
            }
        })
    }

    fn list<'a>(&'a self, folder: &'a str) -> BoxStream<'a, BucketResult<Object>> {
        match folder_name(folder).and_then(|folder| self.path(folder)) {
            Ok(path) => {
                let listing = self.store.list(Some(&path)).map_err(failed);
                listing
                    .try_filter_map(move |listed| async move { Ok(self.object(&listed)) })
                    .boxed()
            }
            Err(error) => stream::iter([Err(error)]).boxed(),
        }
    }
}
