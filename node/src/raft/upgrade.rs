//! The entry that raises the cluster version, and the marker that must come before it.

use std::sync::Arc;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use tokio::sync::MutexGuard;

use super::{Replica, convert};
use crate::types::pb::stored::Member;
use crate::types::pb::stored::control::Kind;
use crate::types::version::Version;

const RETRY_BACKOFF: Duration = Duration::from_millis(50);

/// The members, which this leader does not change while this lives.
pub struct FixedMembers<'a> {
    pub members: Vec<Member>,
    _no_changes: MutexGuard<'a, ()>,
}

impl Replica {
    /// `None` unless this node leads, and no change of members is under way.
    pub fn fix_members(&self) -> Option<FixedMembers<'_>> {
        let _no_changes = self.enrolling.try_lock().ok()?;
        let settled = self.settled_membership()?;
        let members = settled.nodes().map(|(&id, seat)| convert::member(id, seat)).collect();
        Some(FixedMembers { members, _no_changes })
    }

    /// Keeps binaries that are older than `version` out of this node's directory. A full disk is the
    /// caller's to report, and any other failure to write stops the node.
    pub async fn store_marker(&self, version: Version) -> raftlog_core::Result<()> {
        let stored = self.repairer.identity.raise_marker(version).await;
        if let Err(error @ raftlog_core::Error::Io { .. }) = &stored
            && !error.is_disk_full()
        {
            self.alarm.raise(error);
        }
        stored
    }

    /// Every member must have stored the marker. Returns whether it is known to be committed.
    pub async fn raise_version(&self, version: Version) -> bool {
        self.control(Kind::RaiseVersion(version.number())).await.is_some()
    }

    /// A new cluster knows its version from its founding, before that is in the log.
    pub(super) fn lacks_founding_version(&self) -> bool {
        self.peers.active_version().get() > self.topics.state().version()
    }
}

/// Has the first leader of a new cluster put its version in the log. Each founder stored the
/// marker together with the founding.
pub async fn commit_founding_version(replica: Arc<Replica>) {
    let mut metrics = replica.raft.metrics();
    while replica.lacks_founding_version() {
        // Until it has applied an entry of its own, the version may be further on in its log.
        let is_in_office = {
            let now = metrics.borrow_and_update();
            let is_own = |last: super::types::LogId| last.leader_id == now.vote.leader_id;
            now.state.is_leader() && now.last_applied.is_some_and(is_own)
        };
        if !is_in_office {
            if metrics.changed().await.is_err() {
                return;
            }
        } else if !replica.raise_version(replica.peers.active_version().get()).await {
            tokio::time::sleep(RETRY_BACKOFF).await;
        }
        if metrics.borrow_watched().running_state.is_err() {
            return;
        }
    }
}
