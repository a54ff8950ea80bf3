//! Runs work that reads records on another thread, and gets it what it lacks.
//!
//! The work first runs in one of the few slots for the disk, and does not wait for the bucket. If it needs the bucket,
//! it gives that slot back and runs again in one of the bucket's own. If it meets damage, it runs again after a repair.

use std::sync::Arc;
use std::time::Duration;

use raftlog_runtime::budgets::Resource;
use raftlog_runtime::error::Error;
use raftlog_state::stored::FileId;
use raftlog_store::Store;
use raftlog_store::read::page::{PageBuilder, Scan};
use raftlog_store::unreadable::Unreadable;
use tokio::time::timeout;

use crate::archive::Unfetched;
use crate::{Shard, repair};

/// How long a reader waits for the repair of an entry or a file that it needs.
const REPAIR_TIMEOUT: Duration = Duration::from_secs(5);

impl Shard {
    /// Runs a client's search of the index or the log, when its turn comes.
    pub async fn search<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl Fn(&Arc<Store>) -> Result<T, Unreadable> + Send + Sync + 'static,
    ) -> Result<T, Error> {
        self.search_aside(Resource::Disk, work).await
    }

    /// As [`Shard::search`], in the separate slots of listings or of counts, so that it holds up no reader.
    pub async fn search_aside<T: Send + 'static>(
        self: &Arc<Self>,
        resource: Resource,
        work: impl Fn(&Arc<Store>) -> Result<T, Unreadable> + Send + Sync + 'static,
    ) -> Result<T, Error> {
        self.read_until_cured(Some(resource), work).await
    }

    /// As [`Shard::search`], for the node's own work, which needs no turn at the disk.
    pub async fn read_store<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl Fn(&Arc<Store>) -> Result<T, Unreadable> + Send + Sync + 'static,
    ) -> Result<T, Error> {
        self.read_until_cured(None, work).await
    }

    /// A page that is to wait for the bucket must be filled in a slot of [`Resource::Bucket`].
    pub fn begin_page(&self, scan: Scan, waits_for_bucket: bool) -> PageBuilder {
        PageBuilder::new(
            if waits_for_bucket { self.store.patient() } else { self.store.clone() },
            scan,
        )
    }

    async fn read_until_cured<T: Send + 'static>(
        self: &Arc<Self>,
        mut resource: Option<Resource>,
        work: impl Fn(&Arc<Store>) -> Result<T, Unreadable> + Send + Sync + 'static,
    ) -> Result<T, Error> {
        let work = Arc::new(work);
        let mut store = self.store.clone();
        let mut may_repair = true;
        loop {
            let turn = match resource {
                Some(resource) => Some(self.budgets.work.acquire_slot(resource).await),
                None => None,
            };
            let (work, reading) = (work.clone(), store.clone());
            let in_turn = move || {
                let _until_the_work_ends = turn;
                work(&reading)
            };
            match self.env().blocking(in_turn).await {
                Ok(done) => return Ok(done),
                Err(Unreadable::InBucket) => {
                    (resource, store) = (Some(Resource::Bucket), self.store.patient())
                }
                Err(unreadable) if may_repair => {
                    // A node that is fetching the archive may lack one file after another.
                    may_repair = unreadable.is_in_the_archive();
                    self.repair(unreadable).await?;
                }
                Err(unreadable) => return Err(unreadable.into()),
            }
        }
    }

    /// Has the damage repaired that a reader has met. `Ok` means that the reader may try again.
    pub async fn repair(self: &Arc<Self>, unreadable: Unreadable) -> Result<(), Error> {
        match &unreadable {
            Unreadable::NotHere | Unreadable::InBucket => {}
            Unreadable::Index(error) | Unreadable::Entry(_, error) | Unreadable::File(_, error)
                if !error.is_damage() =>
            {
                tracing::error!(%error, "cannot read");
            }
            Unreadable::Index(error) => return Err(self.rebuild_index(error.clone()).await),
            Unreadable::Entry(entry, _) => {
                if let Ok(Ok(())) = timeout(REPAIR_TIMEOUT, self.repairer.repair(*entry)).await {
                    return Ok(());
                }
            }
            Unreadable::File(id, _) => match self.fetch_for_reader(*id).await {
                Ok(()) => return Ok(()),
                Err(Unfetched::NoCopy) => {}
                Err(Unfetched::Waiting | Unfetched::NoRoom) => return Err(Error::CatchingUp),
            },
            // The node that a backup was restored on has copies of the former cluster's objects.
            Unreadable::Object(id, _)
                if self.is_inherited(*id) && self.fetch_for_reader(*id).await.is_ok() =>
            {
                return Ok(());
            }
            Unreadable::Object(..) => {}
        }
        Err(unreadable.into())
    }

    fn is_inherited(&self, id: FileId) -> bool {
        let archive = &self.state().archive;
        archive
            .get(id)
            .is_some_and(|file| archive.owner_of(file) != Some(self.peers.cluster_id.as_str()))
    }

    async fn fetch_for_reader(self: &Arc<Self>, id: FileId) -> Result<(), Unfetched> {
        let Some(file) = self.state().archive.get(id).cloned() else { return Ok(()) };
        timeout(REPAIR_TIMEOUT, self.fetch_listed_file(*file))
            .await
            .unwrap_or(Err(Unfetched::Waiting))
    }

    pub(crate) async fn rebuild_index(&self, error: raftlog_core::Error) -> Error {
        // A task of its own, so that the shard is reopened even if the reader hangs up.
        let store = self.store.clone();
        let cause = error.clone();
        self.env().spawn(async move { repair::rebuild_index(&store, cause).await }).await.ok();
        Error::RebuildingIndex(error.into())
    }
}
