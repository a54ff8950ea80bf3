//! Appends that must be on more nodes than a majority.
//!
//! Raft commits at a majority whatever a client asks. So such an append is refused while too few nodes
//! are in touch, and once it is committed, its answer waits for the further copies.

use std::time::Duration;

use raftlog_cluster::router::ShardId;
use raftlog_runtime::env::Instant;
use raftlog_shard::Shard;
use raftlog_shard::peer_api::DescribeRequest;
use raftlog_shard::raft::Leader;
use tokio::time::sleep;

use crate::descriptions::describe_members;
use crate::produce::Appender;

const FIRST_PAUSE: Duration = Duration::from_millis(1);

/// How many voters make a majority, and how many there are.
fn majority_and_all(shard: &Shard) -> (usize, usize) {
    let voters = shard.report().voters.len();
    (voters / 2 + 1, voters)
}

impl Appender {
    /// Whether an append could now reach `wanted` voters, or all if there are fewer.
    pub async fn has_replicas_in_touch(&self, wanted: usize) -> bool {
        let Some(shard) = self.router.local(ShardId::Catalog) else { return false };
        let (majority, all) = majority_and_all(&shard);
        let wanted = wanted.min(all);
        wanted <= majority || self.count_replicas(&shard, None).await >= wanted
    }

    /// Waits a while for `wanted` voters to have all that is committed. Returns how many are known to
    /// have it, or `wanted` if that is all of them.
    pub async fn wait_for_replicas(&self, wanted: usize) -> usize {
        let Some(shard) = self.router.local(ShardId::Catalog) else { return 1 };
        let (majority, all) = majority_and_all(&shard);
        if wanted.min(all) <= majority {
            return wanted;
        }
        if shard.read_barrier().await.is_err() {
            return majority;
        }
        let committed = shard.applied().map(|index| index.0);
        let deadline = Instant::now() + self.node.timing().leader_wait;
        let mut pause = FIRST_PAUSE;
        loop {
            let count = self.count_replicas(&shard, committed).await;
            if count >= wanted.min(all) {
                return wanted;
            } else if Instant::now() >= deadline {
                return count.max(majority);
            }
            sleep(pause).await;
            pause = (2 * pause).min(self.node.timing().heartbeat_interval);
        }
    }

    /// The voters that are in touch and have the log up to a committed entry.
    async fn count_replicas(&self, shard: &Shard, entry: Option<u64>) -> usize {
        if shard.leader() == Leader::Local {
            let mut followers = shard.followers();
            followers.retain(|follower| follower.is_voter && follower.is_in_touch);
            return 1 + followers.iter().filter(|follower| follower.matched >= entry).count();
        }
        let report = shard.report();
        let mut voters = report.members;
        voters.retain(|member| report.voters.contains(&member.node_id));
        let descriptions =
            describe_members(&self.router, shard, &voters, DescribeRequest::default()).await;
        let statuses = descriptions.into_iter().filter_map(|description| description.status);
        let stored_through = statuses.map(|status| {
            let stored = if status.is_async { status.written_index } else { status.flushed_index };
            // An entry that a node has not applied may be another leader's.
            stored.min(status.applied_index)
        });
        stored_through.filter(|last| *last >= entry).count()
    }
}
