//! Keeps leadership with a node in `leader.preferred`, while one is fit for it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::Shard;
use crate::transfer::{Tenure, first_willing};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// A transfer holds appends up, so one that fails is not tried again soon.
const FAILURE_BACKOFF: Duration = Duration::from_secs(10);

pub(super) async fn yield_to_preferred_nodes(shard: Arc<Shard>) {
    loop {
        shard.wait_until_leading().await;
        sleep(CHECK_INTERVAL).await;
        let dynamic = shard.dynamic.borrow().clone();
        if !dynamic.prefers_another_to(&shard.member.name) {
            continue;
        }
        let mut candidates = shard.fit_successors();
        candidates.retain(|candidate| dynamic.preferred.contains(&candidate.peer.name));
        if let Some(successor) = first_willing(candidates, Tenure::ForGood).await
            && let Err(cause) = shard.transfer_to(&successor).await
        {
            tracing::warn!("cannot hand over to a preferred node: {cause}");
            sleep(FAILURE_BACKOFF).await;
        }
    }
}
