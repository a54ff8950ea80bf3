//! Keeps this node's folder of files equal to what the state lists: it deletes garbage, fetches what is lacking, and
//! slowly reads the rest again and again, to find damage while other copies are still good.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use raftlog_core::Error;
use raftlog_runtime::config::Scrub;
use raftlog_runtime::env::Instant;
use raftlog_state::stored::{ArchiveFile, FileId};
use raftlog_store::files::local::Tidied;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::Shard;
use crate::archive::Unfetched;

/// How soon a file that someone has deleted is noticed.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const FLUSH_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// With very many files, the pause between two checks is this many times what one takes.
const PAUSE_FACTOR: u32 = 10;
const FETCHES_AT_ONCE: usize = 8;
const RETRY_BACKOFF: Duration = Duration::from_millis(500);
const MAX_RETRY_BACKOFF: Duration = Duration::from_secs(8);

#[derive(Default)]
pub(crate) struct Upkeep {
    pub(super) findings: Mutex<Findings>,
    lacks_files: Notify,
}

#[derive(Default)]
pub(super) struct Findings {
    pub lacking: Vec<Arc<ArchiveFile>>,
    /// Since when the oldest of those has been lacking, about.
    pub lacking_since: Option<Instant>,
    /// Those of which no other node had a good copy.
    pub lost: BTreeSet<FileId>,
    /// The archive's last change, when this node last had all its files.
    pub complete_as_of: u64,
    /// The boundary that the archive had been cleaned for, when this node last had no garbage.
    pub cleaned_for: u64,
}

impl Shard {
    pub(super) async fn tidy_files(self: Arc<Self>) {
        loop {
            let began = Instant::now();
            match self.tidy_once().await {
                Ok(()) => {}
                Err(Error::Closed) => return,
                Err(error) if error.is_disk_full() => {
                    tracing::warn!(%error, "cannot tidy the archive yet")
                }
                Err(error) => return self.storage.exit.fail(error),
            }
            self.store.shrink_file_caches();
            sleep((PAUSE_FACTOR * began.elapsed()).min(CHECK_INTERVAL.max(began.elapsed()))).await;
            timeout(CHECK_INTERVAL, self.store.archive_changed.notified()).await.ok();
        }
    }

    async fn tidy_once(&self) -> Result<(), Error> {
        let archive = self.state().archive.clone();
        let progress = archive.progress();
        if !archive.has_been_opened() && self.store.files.is_empty() {
            self.upkeep.findings.lock().cleaned_for = progress.cleaned_for;
            return Ok(());
        }
        let is_flushed = || {
            let flushed = self.log_progress().flushed.map(|last| last.next());
            flushed.unwrap_or(self.store.log_start()).0 > progress.fence.max(progress.changed_at)
        };
        while archive.has_been_opened() && !is_flushed() {
            sleep(FLUSH_POLL_INTERVAL).await;
        }
        self.storage.health.set_archive_bytes(archive.sizes().local_bytes);
        let store = self.store.clone();
        let Tidied { lacking, has_garbage } =
            self.storage.write(move |_| store.files.tidy(&archive)).await?;

        let mut findings = self.upkeep.findings.lock();
        let ids = BTreeSet::from_iter(lacking.iter().map(|file| file.id()));
        let is_news = findings.lacking.iter().all(|file| !ids.contains(&file.id()));
        let since = findings.lacking_since.filter(|_| !is_news).unwrap_or_else(Instant::now);
        findings.lacking_since = (!lacking.is_empty()).then_some(since);
        findings.lost.retain(|id| ids.contains(id));
        findings.complete_as_of = if lacking.is_empty() { progress.changed_at } else { 0 };
        if !has_garbage {
            findings.cleaned_for = progress.cleaned_for;
        }
        if !lacking.is_empty() {
            self.upkeep.lacks_files.notify_one();
        }
        findings.lacking = lacking;
        Ok(())
    }

    pub(super) async fn fetch_lacking_files(self: Arc<Self>) {
        let mut backoff = RETRY_BACKOFF;
        loop {
            self.upkeep.lacks_files.notified().await;
            let lacking = self.upkeep.findings.lock().lacking.clone();
            let fetches = stream::iter(lacking).map(|file| {
                let shard = self.clone();
                async move { shard.fetch_listed_file(*file).await.is_ok() }
            });
            let successes: Vec<bool> = fetches.buffer_unordered(FETCHES_AT_ONCE).collect().await;
            if successes.contains(&true) {
                backoff = RETRY_BACKOFF;
            } else {
                sleep(backoff).await;
                backoff = MAX_RETRY_BACKOFF.min(2 * backoff);
            }
        }
    }

    /// Succeeds too if the file turns out to have been replaced.
    pub(crate) async fn fetch_listed_file(
        self: &Arc<Self>,
        file: ArchiveFile,
    ) -> Result<(), Unfetched> {
        let is_listed = || self.state().archive.get(file.id()).is_some();
        if !is_listed() {
            return Ok(());
        }
        tracing::debug!(file = %file.id(), "fetching a listed file that this node lacks");
        match self.fetch_file(file, None).await {
            Err(Unfetched::NoCopy) => {}
            outcome => return outcome,
        }
        let store = self.store.clone();
        if self
            .storage
            .write(move |_| store.files.is_back(&file))
            .await
            .map_err(|_| Unfetched::Waiting)?
        {
            self.store.archive_changed.notify_one();
            return Ok(());
        }
        // The others may have deleted it because of an entry that this node has yet to apply.
        self.read_barrier().await.map_err(|_| Unfetched::Waiting)?;
        if !is_listed() {
            return Ok(());
        }
        if !file.is_in_bucket() && self.upkeep.findings.lock().lost.insert(file.id()) {
            self.storage.metrics.counters.failed_repairs.inc();
            tracing::error!(file = %file.id(), "no node has a good copy of this file of the archive");
        }
        Err(Unfetched::NoCopy)
    }

    pub(super) async fn scrub_files(self: Arc<Self>, settings: Scrub) {
        loop {
            let ids = Vec::from_iter(self.state().archive.on_disks().keys().copied());
            for id in ids {
                let Some(file) =
                    self.state().archive.get(id).filter(|_| self.store.files.has(id)).cloned()
                else {
                    continue;
                };
                let bytes = u64::from(file.bytes);
                let store = self.store.clone();
                match self.env().blocking(move || store.files.read_checked(&file)).await {
                    Ok(_) => {}
                    Err(_) if self.state().archive.get(id).is_none() => {}
                    Err(error) if error.is_damage() => self.store.note_damaged_file(id, &error),
                    Err(error) => return self.storage.exit.fail(error),
                }
                self.storage.metrics.counters.scrubbed_bytes.inc_by(bytes);
                sleep(Duration::from_secs_f64(bytes as f64 / settings.bytes_per_second as f64))
                    .await;
            }
            sleep(settings.interval).await;
        }
    }
}
