//! All that lives for one term of leadership.
//!
//! When this node wins a term, the shard makes a [`Leadership`]. When the term is over, the
//! `Leadership` ends: its tasks are dropped wherever they are, and its waiting requests are told to try
//! the next leader. Nothing is handed over. The next leader, even if it is this node again, begins from
//! the replicated state. So losing a term is no different from a crash, and needs no code of its own.
//!
//! A `Leadership` owns three things.
//!
//! - The *jobs*: what a leader does unasked, such as retention and cleaning. A job is one step that is
//!   repeated. Each step decides afresh from the state, and proposes only entries that are harmless if
//!   they come twice.
//! - The *group coordinator*, which keeps the members of consumer groups.
//! - The *dispatchers*, one for each subscription that workers are calling.
//!
//! A request reaches them by way of a [`Route`].

mod abandoned_groups;
mod archive;
mod cleaner;
mod coordinator;
mod delays;
mod dispatcher;
mod removed_records;
mod retention;
mod route;

use std::sync::Arc;
use std::time::Duration;

use coordinator::GroupCoordinator;
use dispatcher::Dispatchers;
pub use dispatcher::OVERTIME;
use raftlog_runtime::env::Env;
use raftlog_store::unreadable::Unreadable;
pub use route::{LocalLeader, RemoteLeader, Route};
use tokio_util::sync::CancellationToken;

use crate::Shard;
use crate::raft::{Leader, LeaderState};

const BUSY_PAUSE_FACTOR: u32 = 3;
const MAX_BUSY_PAUSE: Duration = Duration::from_secs(2);

pub(crate) struct Leadership {
    shard: Arc<Shard>,
    term: u64,
    coordinator: GroupCoordinator,
    dispatchers: Dispatchers,
    ended: CancellationToken,
}

trait LeaderJob: Send + 'static {
    /// Does what is due, and then waits until more may be. The step may be dropped at any `await`.
    fn step(&mut self, shard: &Arc<Shard>) -> impl Future<Output = ()> + Send;
}

/// Gives the shard a [`Leadership`] for each term that this node wins, until the shard ends.
pub(crate) async fn lead_each_won_term(shard: Arc<Shard>) {
    let mut changes = shard.watch_leader();
    let lead = async {
        loop {
            let LeaderState { term, leader } = changes.borrow_and_update().clone();
            tokio::select! {
                biased;
                // The sender lives as long as the shard, so the channel stays open.
                _ = changes.changed() => {}
                () = lead_until_dropped(&shard, term), if leader == Leader::Local => {}
            }
        }
    };
    tokio::select! {
        biased;
        () = shard.ended() => {}
        () = lead => {}
    }
}

async fn lead_until_dropped(shard: &Arc<Shard>, term: u64) {
    shard.meet_a_majority().await;
    let leadership = Leadership::begin(shard.clone(), term);
    let _until_the_term_ends = EndOnDrop(&leadership);
    shard.leadership.send_replace(Some(leadership.clone()));
    std::future::pending().await
}

/// Ends a [`Leadership`], however the task that leads ends.
struct EndOnDrop<'a>(&'a Leadership);

impl Drop for EndOnDrop<'_> {
    fn drop(&mut self) {
        let Leadership { shard, coordinator, ended, .. } = self.0;
        // First, so that a request which is sent away does not come straight back.
        shard.leadership.send_replace(None);
        coordinator.close();
        ended.cancel();
    }
}

impl Leadership {
    /// A leader has applied all entries of earlier terms, so the coordinator begins with every stored generation.
    fn begin(shard: Arc<Shard>, term: u64) -> Arc<Self> {
        let generations = shard.state().generations.clone();
        let leadership = Arc::new(Self {
            shard,
            term,
            coordinator: GroupCoordinator::new(generations.values().map(|stored| &**stored)),
            dispatchers: Dispatchers::default(),
            ended: CancellationToken::new(),
        });
        leadership.start_job(retention::Retention::default());
        let archiver = archive::Archiver::new(term);
        leadership.start_job(cleaner::Cleaner::new(archiver.clone()));
        leadership.start_job(archive::Uploader::new(archiver.clone()));
        leadership.start_job(archive::Compactor::new(archiver.clone()));
        leadership.start_job(archive::Rewriter::new(archiver.clone()));
        leadership.start_job(archive::Sweeper::new(archiver));
        leadership.start_job(removed_records::DropRemovedRecords::default());
        leadership.start_job(abandoned_groups::ExpireAbandonedGroups);
        leadership.start_job(delays::DeliverDueBatches);
        leadership.start_job(delays::AbandonOldTransactions::default());
        let for_clients = leadership.shard.client_env();
        leadership.spawn(for_clients, leadership.clone().run_group_timers());
        leadership.spawn(for_clients, leadership.clone().dead_letter_unattended());
        leadership
    }

    fn start_job(&self, mut job: impl LeaderJob) {
        let shard = self.shard.clone();
        self.spawn(self.shard.env(), async move {
            loop {
                job.step(&shard).await;
            }
        });
    }

    /// Runs a task on the threads of `env`, until the term ends.
    fn spawn(&self, env: &Env, task: impl Future<Output = ()> + Send + 'static) {
        let ended = self.ended.clone();
        env.spawn(async move {
            tokio::select! {
                biased;
                () = ended.cancelled() => {}
                () = task => {}
            }
        });
    }

    /// Whether this node still leads in this term. That ends a moment before the tasks are dropped.
    fn is_current(&self) -> bool {
        let own = LeaderState { term: self.term, leader: Leader::Local };
        *self.shard.watch_leader().borrow() == own && !self.shard.has_ended()
    }
}

/// Has what a job could not read repaired, and waits for the repair. No job can go on without it.
async fn repair(shard: &Arc<Shard>, unreadable: Unreadable) {
    match unreadable {
        // The archive's own tasks see to these.
        Unreadable::NotHere | Unreadable::InBucket | Unreadable::File(..) => {}
        object @ Unreadable::Object(..) => _ = shard.repair(object).await,
        Unreadable::Index(error) => _ = shard.rebuild_index(error).await,
        Unreadable::Entry(entry, _) => {
            if let Err(error) = shard.repairer.entry(entry).await {
                shard.storage.exit.fail(error);
            }
        }
    }
}

/// While clients are writing, a job that copies pauses for a multiple of the time that it has just worked. On a disk
/// that is short, the copying is what lets them go on.
async fn make_way_for_appends(shard: &Shard, worked: Duration) {
    let is_busy = shard.inflight.has_had_a_client_within(worked);
    if is_busy && !shard.is_any_disk_short() {
        tokio::time::sleep(MAX_BUSY_PAUSE.min(BUSY_PAUSE_FACTOR * worked)).await;
    }
}
