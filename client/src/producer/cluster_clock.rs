//! The leader's clock, as a producer reckons it. Delays count on that one, so this host's may be wrong.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use raftlog_proto::CLUSTER_TIME_KEY;
use tokio::time::Instant;
use tonic::Request;
use tonic::metadata::{MetadataMap, MetadataValue};

use super::epoch_ms;
use crate::endpoints::Node;
use crate::{Client, Error};

/// The leader's clock may be set meanwhile, or another node may lead.
const LIFETIME: Duration = Duration::from_secs(10);

pub(super) struct ClusterClock {
    time: SystemTime,
    /// No later than the moment at which the clock showed `time`, so that nothing is due early.
    at: Instant,
}

impl ClusterClock {
    /// For a write that has no stream of its own.
    pub(super) async fn ask(client: &Client) -> Result<Self, Error> {
        let ask = |node: Arc<Node>, ()| async move {
            let mut request = Request::new(tokio_stream::empty());
            request.metadata_mut().insert(CLUSTER_TIME_KEY, MetadataValue::from_static("?"));
            let asked_at = Instant::now();
            let opened = node.log().append_stream(request).await?;
            let clock = Self::from_headers(opened.metadata(), asked_at);
            Ok(opened.map(|_| clock))
        };
        client.call((), ask).await
    }

    /// From the headers of a call that began at `asked_at`. A node of the first release tells no
    /// time, and this host's clock is then all that there is.
    pub(super) fn from_headers(headers: &MetadataMap, asked_at: Instant) -> Self {
        let millis = headers.get(CLUSTER_TIME_KEY).and_then(|it| it.to_str().ok()?.parse().ok());
        match millis.and_then(|millis| UNIX_EPOCH.checked_add(Duration::from_millis(millis))) {
            Some(time) => Self { time, at: asked_at },
            None => Self { time: SystemTime::now(), at: Instant::now() },
        }
    }

    pub(super) fn is_stale(&self) -> bool {
        self.at.elapsed() > LIFETIME
    }

    /// What the clock will show `delay` after `start`.
    pub(super) fn ms_after(&self, start: Instant, delay: Duration) -> i64 {
        // One of the two differences is zero.
        let at_start = self.time + (start - self.at) - (self.at - start);
        at_start.checked_add(delay).map_or(i64::MAX, epoch_ms)
    }
}
