//! Keeps records that have been hidden from being appended again.
//!
//! A *rewrite* is an entry that copies stored records: a move, a delivery or a dead letter. It is
//! built from the state, and takes a while to reach the log. Suppose that the cleaner reads a record,
//! an operator erases that record, and the cleaner's move is logged after the erasure. The record
//! would be back.
//!
//! So the two exclude each other on the leader. A rewrite holds the *rewrite lock* for reading, and an
//! operator's change holds it for writing, each until its entry is applied. An entry that was built
//! under the lock is logged only in the same term, since another leader knew nothing of the lock.

use std::sync::Arc;

use bytes::Bytes;
use raftlog_runtime::budgets::Permit;
use raftlog_runtime::error::Error;
use raftlog_state::ShardState;
use raftlog_state::entry::command::{boundary_body, control_body};
use raftlog_state::stored::{Boundary, control, subscription_change, topic_change};
use raftlog_state::version::Version;
use raftlog_store::Store;
use raftlog_store::queue::{self, Removed};
use raftlog_store::unreadable::Unreadable;
use tokio::sync::{OwnedRwLockReadGuard, watch};

use crate::Shard;
use crate::propose::{Class, Pending, Proposal};
use crate::raft::{Leader, LeaderState};

/// While this guard lives, nothing new is hidden, other than by retention.
pub(crate) struct RewriteGuard {
    pub term: u64,
    leadership: watch::Receiver<LeaderState>,
    _held: OwnedRwLockReadGuard<()>,
}

impl RewriteGuard {
    /// Proposes an entry that is logged only in the guard's term.
    pub fn propose(&self, shard: &Arc<Shard>, class: Class, body: Bytes) -> Result<Pending, Error> {
        let proposal = Proposal { in_term: Some(self.term), ..Proposal::of_job(class, body) };
        shard.propose(proposal, self.leadership.clone())
    }
}

impl Shard {
    /// `None` unless this node leads. Keep the guard until the rewrite has been applied.
    pub(crate) async fn rewrite_guard(&self) -> Option<RewriteGuard> {
        let _held = self.rewrite_lock.clone().read_owned().await;
        let leadership = self.watch_leader();
        let LeaderState { term, leader } = leadership.borrow().clone();
        (leader == Leader::Local).then_some(RewriteGuard { term, leadership, _held })
    }

    /// Commits the entry that `build` makes, if it makes one, with nothing hidden in between.
    /// `permit` is the entry's share of the memory budget.
    pub async fn commit_rewrite(
        self: &Arc<Self>,
        build: impl Fn(&Arc<Store>) -> Result<Option<Bytes>, Unreadable> + Send + Sync + 'static,
        permit: Option<Permit>,
    ) -> Result<(), Error> {
        let shard = self.clone();
        // A task of its own, so that the lock outlasts a caller who gives up.
        let committed = self.env().spawn(async move {
            let _until_it_is_applied = permit;
            let guard = shard.rewrite_guard().await.ok_or(Error::NoLeader)?;
            shard.check_any_space(Class::Delivery)?;
            let Some(body) = shard.read_store(build).await? else { return Ok(()) };
            guard.propose(&shard, Class::Delivery, body)?.committed().await.map(drop)
        });
        committed.await.ok().flatten().unwrap_or(Err(Error::LeaderChanged))
    }

    /// Commits an operator's change. `subject` is its topic or group, for the errors.
    pub async fn administer(
        self: &Arc<Self>,
        subject: String,
        change: control::Kind,
    ) -> Result<(), Error> {
        let is_erasure = is_erasure(&change);
        let class = class_of(&self.state(), &change);
        // A new topic hides nothing, so many can be on their way at once.
        if is_creation(&change) {
            return self.commit_in_this_term(subject, class, control_body(change)).await;
        }
        self.commit_between_rewrites(subject, class, control_body(change)).await?;
        // The erasure has taken effect, so its caller must not be told to try again. A job does what fails here.
        if is_erasure && let Err(error) = self.drop_removed_records().await {
            tracing::debug!(%error, "cannot take erased records out of the subscriptions yet");
        }
        Ok(())
    }

    /// Has every node begin a new segment, so that all before it can be deleted. If the boundary
    /// is a goal, the cleaner sets about that at once.
    pub async fn set_boundary(self: &Arc<Self>, is_goal: bool) -> Result<(), Error> {
        self.check_room_to_clean()?;
        // The state at the boundary becomes the snapshot.
        self.drop_removed_records().await?;
        let body = boundary_body(Boundary { clock_ms: self.store.clock_ms(), is_goal });
        self.commit_between_rewrites(String::new(), Class::Change, body).await
    }

    /// Takes the records that are no longer in their topics out of the subscriptions. That frees their
    /// keys, and drops the reasons for their failures, which often quote them. Returns whether it could read them all.
    pub(crate) async fn drop_removed_records(self: &Arc<Self>) -> Result<bool, Error> {
        loop {
            let is_needed = {
                let state = self.state();
                state.version() >= Version::THIRD && state.subscriptions.has_unsettled()
            };
            if !is_needed {
                return Ok(true);
            }
            let Removed { records, is_cut_short, has_unread } =
                self.read_store(|store| queue::removed(store)).await?;
            if !records.subscriptions.is_empty() {
                let body = control_body(control::Kind::DropUnsettled(records));
                self.commit_between_rewrites(String::new(), Class::Control, body).await?;
            }
            if !is_cut_short {
                return Ok(!has_unread);
            }
        }
    }

    /// While the guard lives, no record is marked as removed. A lease batch with reasons for
    /// failures holds the guard from its look at those marks until it has its place in the log.
    pub(crate) async fn hold_back_removals(&self) -> OwnedRwLockReadGuard<()> {
        self.rewrite_lock.clone().read_owned().await
    }

    /// Commits an entry while no rewrite is under way.
    async fn commit_between_rewrites(
        self: &Arc<Self>,
        subject: String,
        class: Class,
        body: Bytes,
    ) -> Result<(), Error> {
        let shard = self.clone();
        let guard = self.rewrite_lock.clone().write_owned().await;
        // A task of its own, so that the lock outlasts a caller who gives up.
        let committed = self.env().spawn(async move {
            let _until_it_is_applied = guard;
            shard.commit_in_this_term(subject, class, body).await
        });
        committed.await.ok().flatten().unwrap_or(Err(Error::LeaderChanged))
    }

    async fn commit_in_this_term(
        self: &Arc<Self>,
        subject: String,
        class: Class,
        body: Bytes,
    ) -> Result<(), Error> {
        let leadership = self.watch_leader();
        let LeaderState { term, leader } = leadership.borrow().clone();
        if leader != Leader::Local {
            return Err(Error::NoLeader);
        }
        let proposal = Proposal { subject, in_term: Some(term), ..Proposal::of_job(class, body) };
        self.propose(proposal, leadership)?.committed().await.map(drop)
    }
}

fn is_creation(change: &control::Kind) -> bool {
    let control::Kind::ChangeTopic(change) = change else { return false };
    matches!(change.kind, Some(topic_change::Kind::Create(_)))
}

fn is_erasure(change: &control::Kind) -> bool {
    let control::Kind::ChangeTopic(change) = change else { return false };
    matches!(change.kind, Some(topic_change::Kind::Erase(_)))
}

/// How much room an operator's change needs. A change that is sure to delete something needs none.
fn class_of(state: &ShardState, change: &control::Kind) -> Class {
    let deletion = |has_effect| if has_effect { Class::Control } else { Class::Change };
    match change {
        control::Kind::ChangeTopic(change) => match &change.kind {
            Some(topic_change::Kind::Delete(_)) => {
                deletion(state.partition(&change.name).is_some())
            }
            Some(topic_change::Kind::Truncate(truncation)) => {
                let partition = state.topics.partition(&change.name, truncation.partition);
                deletion(partition.is_some_and(|partition| partition.first.0 < truncation.before))
            }
            Some(topic_change::Kind::Update(settings)) => {
                let adds_partitions = state.partition(&change.name).is_some_and(|partition| {
                    partition.topic.settings.partitions < settings.partitions
                });
                if adds_partitions { Class::Addition } else { Class::Change }
            }
            Some(topic_change::Kind::Erase(_)) => Class::Change,
            Some(topic_change::Kind::Create(_)) | None => Class::Addition,
        },
        control::Kind::ChangeSubscription(change) => match change.kind {
            Some(subscription_change::Kind::Delete(_)) => Class::Change,
            _ => Class::Addition,
        },
        control::Kind::DeleteGroup(_)
        | control::Kind::Cancel(_)
        | control::Kind::ReleaseCluster(_)
        | control::Kind::GiveUpFile(_) => Class::Change,
        _ => Class::Addition,
    }
}
