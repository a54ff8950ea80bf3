//! An operator's changes to topics, groups, subscriptions and delayed batches.
//!
//! The node that is called checks a change against its own copy of the state, and the leader logs
//! the change. That copy may be outdated by then. So a change that depends on it names the revision
//! that was checked, and the state refuses the change if another has come first.
//! [`retry_on_conflict`] then reads the state again, and builds the change anew.

use raftlog_cluster::router::{LeaderRequest, Router, ShardId};
use raftlog_proto::Reason;
use raftlog_runtime::error::Error;
use raftlog_shard::LocalLeader;
use raftlog_shard::peer_api::forward_request;
use raftlog_shard::peers::{ForwardError, Peer};
use raftlog_state::stored::{Control, TopicChange, control};
use raftlog_state::upgrade::version_of_control;

/// How often a change is tried, while other changes keep coming first.
const MAX_ATTEMPTS: usize = 100;

struct Administer(control::Kind);

impl LeaderRequest for Administer {
    type Response = ();

    async fn execute(self, leader: LocalLeader) -> Result<(), Error> {
        let subject = match &self.0 {
            control::Kind::ChangeTopic(TopicChange { name, .. })
            | control::Kind::DeleteGroup(name) => name.clone(),
            control::Kind::ChangeSubscription(change) => change.topic.clone(),
            control::Kind::TakeOwnership(ownership) => ownership.topic.clone(),
            control::Kind::Cancel(_)
            | control::Kind::ReleaseCluster(_)
            | control::Kind::GiveUpFile(_) => String::new(),
            _ => return Err(Error::unsupported("kind")),
        };
        leader.shard().administer(subject, self.0).await
    }

    async fn forward(&self, leader: &Peer) -> Result<(), ForwardError> {
        let control = Control { kind: Some(self.0.clone()) };
        leader.forward_request(forward_request::Kind::Administer(control)).await
    }
}

/// Has the leader log a change. The caller's rights have been checked, here or by the node that
/// forwarded the change.
pub(crate) async fn administer(
    router: &Router,
    shard: ShardId,
    change: control::Kind,
) -> Result<(), Error> {
    // An older leader would drop the fields that it does not know.
    let required_version = version_of_control(&change);
    if required_version > router.node().active_version() {
        return Err(Error::UpgradeRequired(required_version));
    }
    router.on_leader_in_time(shard, Administer(change)).await
}

/// Makes a change again while others keep coming first. Each attempt must read the state afresh.
pub async fn retry_on_conflict<T, F>(attempt: impl Fn() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    for _ in 1..MAX_ATTEMPTS {
        match attempt().await {
            Err(error) if error.reason() == Reason::TopicChanged => {}
            outcome => return outcome,
        }
    }
    attempt().await
}
