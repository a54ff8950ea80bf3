//! Appends that must be on more nodes than a majority.
//!
//! Raft commits at a majority whatever a client asks. So such an append is refused while too few
//! nodes are in touch, and once it is committed, its answer waits for the further copies.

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

fn majority_of(voters: usize) -> usize {
    voters / 2 + 1
}

impl Appender {
    /// Whether an append could now reach `wanted` voters, or all if there are fewer.
    pub async fn has_replicas_in_touch(&self, wanted: usize) -> bool {
        let Some(shard) = self.router.local(ShardId::Catalog) else { return false };
        let voters = shard.report().voters.len();
        let needed = wanted.min(voters);
        needed <= majority_of(voters) || self.count_replicas(&shard, None).await >= needed
    }

    /// Waits a while for `wanted` voters, or all if there are fewer, to have all that is committed.
    /// Returns `wanted` if they do, and otherwise how many are known to have it.
    pub async fn wait_for_replicas(&self, wanted: usize) -> usize {
        let Some(shard) = self.router.local(ShardId::Catalog) else { return 1 };
        let voters = shard.report().voters.len();
        let majority = majority_of(voters);
        let needed = wanted.min(voters);
        if needed <= majority {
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
            if count >= needed {
                return wanted;
            } else if Instant::now() >= deadline {
                return count.max(majority);
            }
            sleep(pause).await;
            pause = (2 * pause).min(self.node.timing().heartbeat_interval);
        }
    }

    /// How many voters are in touch, and have the log up to a committed `entry` if one is given.
    async fn count_replicas(&self, shard: &Shard, entry: Option<u64>) -> usize {
        if shard.leader() == Leader::Local {
            let mut followers = shard.followers();
            followers.retain(|follower| follower.is_voter && follower.is_in_touch);
            let with_entry = followers.iter().filter(|follower| follower.matched >= entry);
            // The leader has the entry too.
            return with_entry.count() + 1;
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
