//! The bucket, with a timeout for each request, and what is known of its health.
//!
//! After any failure the bucket counts as *failing*, until a probe has written, read, listed and deleted. Meanwhile
//! the leader begins no upload, and keeps the records on the disks. Readers still try, unless the bucket does
//! not answer at all: a reader of many partitions would then wait out a timeout for each.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use parking_lot::Mutex;
use raftlog_runtime::env::{Bucket, BucketError, BucketResult, Instant, Object};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

/// A request gets this long, and a second more for each [`MIN_BYTES_PER_SECOND`].
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MIN_BYTES_PER_SECOND: u64 = 256 << 10;
/// A bucket that takes longer for a probe, or for an upload, is reported as slow.
const SLOW_PROBE: Duration = Duration::from_secs(3);
const SLOW_UPLOAD: Duration = Duration::from_secs(15);
/// A bad upload is reported until a good one, or for this long. Probes may pass while large uploads fail.
const UPLOAD_TROUBLE_LIFETIME: Duration = Duration::from_secs(30);
const PROBE: Bytes = Bytes::from_static(b"raftlog");

/// The bucket that a node's settings name.
#[derive(Clone)]
pub struct ConfiguredBucket {
    /// `bucket.url`, for messages.
    pub url: String,
    pub store: Arc<dyn Bucket>,
}

pub(crate) struct WatchedBucket {
    url: String,
    store: Arc<dyn Bucket>,
    /// The last failure since a probe has passed.
    failure: watch::Sender<Option<String>>,
    failed_probe: Notify,
    /// The last probe got no answer at all.
    is_silent: AtomicBool,
    /// What the last probe took, if that was slow.
    slow_probe: Mutex<Option<Duration>>,
    upload_trouble: Mutex<Option<(Instant, String)>>,
}

impl WatchedBucket {
    pub fn new(ConfiguredBucket { url, store }: ConfiguredBucket) -> Self {
        Self {
            url: url.trim_end_matches('/').to_owned(),
            store,
            failure: watch::Sender::new(None),
            failed_probe: Notify::new(),
            is_silent: AtomicBool::new(false),
            slow_probe: Mutex::default(),
            upload_trouble: Mutex::default(),
        }
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn url_of(&self, name: &str) -> String {
        format!("{}/{name}", self.url)
    }

    pub fn is_failing(&self) -> bool {
        self.failure.borrow().is_some()
    }

    pub fn is_slow(&self) -> bool {
        self.slow_probe.lock().is_some()
    }

    pub async fn until_failing(&self) {
        // The sender is a field of `self`, so the channel stays open.
        self.failure.subscribe().wait_for(Option::is_some).await.ok();
    }

    /// What is wrong with it, for an operator.
    pub fn trouble(&self) -> Option<String> {
        let of_upload = self
            .upload_trouble
            .lock()
            .clone()
            .filter(|(at, _)| at.elapsed() < UPLOAD_TROUBLE_LIFETIME);
        let slowness =
            self.slow_probe.lock().map(|took| format!("it takes {} s to answer", took.as_secs()));
        let cause =
            self.failure.borrow().clone().or(of_upload.map(|(_, cause)| cause)).or(slowness)?;
        Some(format!("{}: {cause}", self.url))
    }

    pub fn note_upload_trouble(&self, cause: String) {
        *self.upload_trouble.lock() = Some((Instant::now(), cause));
    }

    /// An upload may take minutes, so it is given up as soon as a probe fails.
    pub async fn put(&self, name: &str, content: Bytes) -> BucketResult<()> {
        let began = Instant::now();
        let mut stored = pin!(self.request(content.len() as u64, self.store.put(name, content)));
        let mut failed_probe = pin!(self.failed_probe.notified());
        let outcome = loop {
            tokio::select! {
                biased;
                outcome = &mut stored => break outcome,
                () = &mut failed_probe => break Err(BucketError::Failed("it has stopped answering".into())),
                () = sleep(SLOW_UPLOAD) => {
                    self.note_upload_trouble(format!("an upload takes over {} s", began.elapsed().as_secs()));
                }
            }
        };
        match &outcome {
            Err(error) => self.note_upload_trouble(error.to_string()),
            Ok(()) if began.elapsed() < SLOW_UPLOAD => *self.upload_trouble.lock() = None,
            Ok(()) => {}
        }
        outcome
    }

    pub async fn get(&self, name: &str, range: Range<u64>) -> BucketResult<Bytes> {
        if self.is_silent.load(Ordering::Relaxed) {
            return Err(BucketError::Failed("it does not answer".into()));
        }
        self.request(range.end - range.start, self.store.get(name, range)).await
    }

    pub async fn delete(&self, name: &str) -> BucketResult<()> {
        self.request(0, self.store.delete(name)).await
    }

    /// Shows `visit` each object below a folder.
    pub async fn list(&self, folder: &str, mut visit: impl FnMut(Object)) -> BucketResult<()> {
        let mut objects = self.store.list(folder);
        while let Some(object) = self.request(0, objects.try_next()).await? {
            visit(object);
        }
        Ok(())
    }

    /// Writes and deletes a small object in a folder that holds no other for long. A thorough probe also reads and
    /// lists it, and is what ends a failure.
    pub async fn probe(&self, folder: &str, name: &str, is_thorough: bool) {
        let name = format!("{folder}/{name}");
        let began = Instant::now();
        let probed = async {
            let stored = self.request(0, self.store.put(&name, PROBE)).await;
            let took = began.elapsed();
            self.is_silent.store(stored.is_err() && took >= REQUEST_TIMEOUT, Ordering::Relaxed);
            stored?;
            if is_thorough {
                self.get(&name, 0..PROBE.len() as u64).await?;
                self.list(folder, drop).await?;
            }
            self.delete(&name).await.map(|()| took)
        };
        match probed.await {
            Ok(took) => {
                *self.slow_probe.lock() = (took >= SLOW_PROBE).then_some(took);
                if is_thorough && self.failure.send_replace(None).is_some() {
                    tracing::info!(url = %self.url, "the bucket works again");
                }
            }
            Err(error) => {
                self.note_failure(error.to_string());
                self.failed_probe.notify_waiters();
            }
        }
    }

    async fn request<T>(
        &self,
        bytes: u64,
        request: impl Future<Output = BucketResult<T>>,
    ) -> BucketResult<T> {
        let limit = REQUEST_TIMEOUT + Duration::from_secs(bytes / MIN_BYTES_PER_SECOND);
        let late = |_| Err(BucketError::Failed(format!("no answer within {} s", limit.as_secs())));
        let outcome = timeout(limit, request).await.unwrap_or_else(late);
        if let Err(BucketError::Failed(cause)) = &outcome {
            self.note_failure(cause.clone());
        }
        outcome
    }

    fn note_failure(&self, cause: String) {
        if self.failure.send_replace(Some(cause.clone())).is_none() {
            tracing::error!(url = %self.url, "cannot use the bucket: {cause}");
        }
    }
}
