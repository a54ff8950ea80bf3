//! Finds the entry that a linearizable read must see, by asking a majority who leads.
//!
//! Asking once is a *probe*. A read may use any probe that began after the read did, so the reads that
//! arrive during one probe all share the next. However many there are, they put only one request at a
//! time before Raft.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use openraft::ReadPolicy;
use openraft::async_runtime::WatchReceiver;
use openraft::raft::linearizable_read::LinearizerOption;
use raftlog_core::LogIndex;
use tokio::sync::{Mutex, watch};

use crate::peer_api::Empty;
use crate::raft::Replica;
use crate::raft::leader::Leader;

const READ_RETRY_BACKOFF: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct SharedProbes {
    /// How many probes have begun.
    begun: AtomicU64,
    /// Held by the read that runs a probe for all.
    running: Mutex<()>,
    /// The number of the latest probe that has ended, and its result.
    ended: watch::Sender<Option<(u64, LogIndex)>>,
}

impl SharedProbes {
    /// The result of a probe that began after this call. `probe` runs only if no other read's does.
    async fn join(&self, probe: impl Future<Output = LogIndex>) -> LogIndex {
        let too_early = self.begun.load(Ordering::SeqCst);
        let mut ended = self.ended.subscribe();
        let of_another = async {
            let ended =
                ended.wait_for(|latest| latest.is_some_and(|(number, _)| number > too_early));
            ended.await.ok().and_then(|latest| *latest)
        };
        let own = async {
            let _alone = self.running.lock().await;
            let number = self.begun.fetch_add(1, Ordering::SeqCst) + 1;
            let index = probe.await;
            self.ended.send_replace(Some((number, index)));
            index
        };
        tokio::select! {
            biased;
            Some((_, index)) = of_another => index,
            index = own => index,
        }
    }
}

impl Replica {
    /// Asks a majority whether this node still leads. If so, returns an entry that is no earlier
    /// than any that was acknowledged before the call.
    pub async fn confirm_leadership(&self) -> Option<LogIndex> {
        let probe = self.confirmations.begin_probe();
        // Never the lease: a follower drops that early when it takes the leader for dead. This call
        // sends the heartbeats and finds the entry, but its word that this node leads is not enough.
        let limit = self.peers.timing().connect;
        let option = LinearizerOption::from(ReadPolicy::ReadIndex).with_wait_timeout(limit);
        let linearizer = self.raft.get_read_linearizer(option).await.ok()?;
        let entry = linearizer.read_log_id();
        let members = self.raft.server_metrics().borrow_watched().membership_config.clone();
        let leader = *entry.committed_leader_id();
        let confirmed = self.confirmations.wait_for(leader, probe, members.membership());
        tokio::time::timeout(limit, confirmed).await.ok()?;
        Some(LogIndex(entry.index()))
    }

    /// Returns once a leader has been confirmed, with the entry that a linearizable read must
    /// see. Without a leader it waits for ever, so the caller needs a deadline.
    pub async fn read_index(&self) -> LogIndex {
        // Boxed, so that a read that waits for another's probe holds no memory for a probe of its own.
        self.shared_probes.join(async { Box::pin(self.ask_the_leader()).await }).await
    }

    async fn ask_the_leader(&self) -> LogIndex {
        let mut changes = self.watch_leader();
        loop {
            let leader = changes.borrow_and_update().leader.clone();
            let ask = async {
                let index = match leader {
                    Leader::Local => self.confirm_leadership().await,
                    Leader::Remote(leader) => {
                        let answer = leader.control().read_index(Empty {}).await;
                        answer.ok().map(|entry| LogIndex(entry.into_inner().index))
                    }
                    Leader::Unknown => None,
                };
                if index.is_none() {
                    tokio::time::sleep(READ_RETRY_BACKOFF).await;
                }
                index
            };
            tokio::select! {
                biased;
                index = ask => if let Some(index) = index { return index },
                Ok(()) = changes.changed() => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn reads_that_arrive_during_a_probe_share_the_next_one() {
        let probes = SharedProbes::default();
        let count = AtomicU64::new(0);
        let probe = async || {
            let number = count.fetch_add(1, Ordering::SeqCst) + 1;
            tokio::time::sleep(Duration::from_millis(1)).await;
            LogIndex(number)
        };
        let results = join_all((0..4).map(|_| probes.join(probe()))).await;
        assert_eq!(results, [1, 2, 2, 2].map(LogIndex));
    }
}
