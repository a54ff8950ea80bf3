//! What the leader does unasked.
//!
//! A job is one step, which the runner repeats for as long as this node leads. Leadership can be lost
//! in the middle of a step, and the next leader knows nothing of it. So each step decides afresh
//! from the replicated state, and proposes only entries that are harmless if they come twice.

mod abandoned_groups;
mod cleaner;
mod delays;
mod preferred;
mod removed_records;
mod retention;
mod sick_disk;

use std::sync::Arc;

use raftlog_store::read::locate::Unreadable;

use crate::Shard;
use crate::raft::Leader;
use crate::repair::rebuild_index;

trait LeaderJob: Send + 'static {
    /// Does what is due, and then waits until more may be.
    fn step(&mut self, shard: &Arc<Shard>) -> impl Future<Output = ()> + Send;
}

pub(crate) fn start_all(shard: &Arc<Shard>) {
    start(shard, retention::Retention::default());
    start(shard, cleaner::Cleaner::default());
    start(shard, removed_records::DropRemovedRecords::default());
    start(shard, abandoned_groups::ExpireAbandonedGroups);
    start(shard, delays::Delivery);
    start(shard, delays::Abandonment::default());
    start(shard, sick_disk::LeaveSickDisk::default());
    start(shard, preferred::YieldToPreferred);
}

fn start(shard: &Arc<Shard>, mut job: impl LeaderJob) {
    let mut leadership = shard.watch_leader();
    let own = shard.clone();
    shard.env().spawn(async move {
        while leadership.wait_for(|state| state.leader == Leader::Local).await.is_ok() {
            own.meet_a_majority().await;
            job.step(&own).await;
        }
    });
}

/// Has what a job could not read repaired, and waits for that. No job can go on without it.
async fn repair(shard: &Shard, unreadable: Unreadable) {
    match unreadable {
        Unreadable::NotHere => {}
        Unreadable::Index(error) => rebuild_index(&shard.store, error).await,
        Unreadable::Entry(entry, _) => {
            if let Err(error) = shard.repairer.entry(entry).await {
                shard.storage.exit.fail(error);
            }
        }
    }
}
