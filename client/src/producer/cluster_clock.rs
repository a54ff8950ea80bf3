//! The leader's clock, as a producer reckons it. Delays count on that clock, so it does no harm if this
//! host's clock is wrong.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use raftlog_proto::CLUSTER_TIME_KEY;
use tokio::time::Instant;
use tonic::Request;
use tonic::metadata::{MetadataMap, MetadataValue};

use crate::endpoints::Node;
use crate::millis::epoch_ms;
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
            Self::ask_in(request.metadata_mut());
            let asked_at = Instant::now();
            let opened = node.log().append_stream(request).await?;
            let clock = Self::from_headers(&node, opened.metadata(), asked_at);
            Ok(opened.map(|_| clock))
        };
        client.call((), ask).await?
    }

    /// Makes an `AppendStream` call ask for the time.
    pub(super) fn ask_in(metadata: &mut MetadataMap) {
        metadata.insert(CLUSTER_TIME_KEY, MetadataValue::from_static("?"));
    }

    /// Reads the node's answer to a call that asked for the time at `asked_at`.
    pub(super) fn from_headers(
        node: &Node,
        headers: &MetadataMap,
        asked_at: Instant,
    ) -> Result<Self, Error> {
        let millis =
            headers.get(CLUSTER_TIME_KEY).and_then(|text| text.to_str().ok()?.parse().ok());
        let time = millis.and_then(|millis| UNIX_EPOCH.checked_add(Duration::from_millis(millis)));
        let time = time.ok_or_else(|| Error::NodeTooOld { address: node.address.clone() })?;
        Ok(Self { time, at: asked_at })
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
