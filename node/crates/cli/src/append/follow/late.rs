//! Ships the lines that a program writes to a renamed file after the log has gone on in a new file.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use raftlog_runtime::env::Env;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::append::follow::loads::Load;
use crate::append::follow::rotation::{Identity, LogFile};
use crate::append::follow::shipment::{Ending, Shipment};
use crate::append::follow::survey::RECENT_LOADS;
use crate::append::follow::tail::{POLL_INTERVAL, Until};
use crate::append::load::Target;
use crate::output::say;

/// Beyond this, the oldest file is given up until a survey finds that it has been written to.
const MAX_WATCHED_FILES: usize = 2 * RECENT_LOADS;

struct Watch {
    file: LogFile,
    load: Load,
    /// So many of the file's bytes are known to have been shipped.
    shipped_bytes: u64,
    stopping: CancellationToken,
}

#[derive(Default)]
pub struct LateLines {
    watched: RefCell<VecDeque<(Identity, CancellationToken)>>,
    /// The watches that [`Self::run`] has yet to start.
    added: RefCell<Vec<Watch>>,
    has_added: Notify,
}

impl LateLines {
    /// Does nothing for a file that is watched already.
    pub fn watch(
        &self,
        file: LogFile,
        load: Load,
        shipped_bytes: u64,
        stopping: &CancellationToken,
    ) {
        let mut watched = self.watched.borrow_mut();
        if watched.iter().any(|(identity, _)| *identity == file.listed.identity) {
            return;
        }
        if watched.len() == MAX_WATCHED_FILES
            && let Some((_, oldest)) = watched.pop_front()
        {
            oldest.cancel();
        }
        let stopping = stopping.child_token();
        watched.push_back((file.listed.identity, stopping.clone()));
        self.added.borrow_mut().push(Watch { file, load, shipped_bytes, stopping });
        self.has_added.notify_one();
    }

    /// Returns once it has been stopped, and has sent what it had read.
    pub async fn run(&self, target: &Target, stopping: &CancellationToken) -> Result<()> {
        let mut running = FuturesUnordered::new();
        while !(stopping.is_cancelled() && running.is_empty()) {
            running.extend(self.added.take().into_iter().map(|watch| watch.run(target)));
            tokio::select! {
                Some(ended) = running.next() => ended?,
                () = self.has_added.notified() => {}
                () = stopping.cancelled(), if running.is_empty() => {}
            }
        }
        Ok(())
    }
}

impl Watch {
    async fn run(self, target: &Target) -> Result<()> {
        loop {
            let file = self.file.file.clone();
            let metadata = Env::os().blocking(move || file.metadata()).await?;
            if metadata.len() > self.shipped_bytes {
                break;
            } else if metadata.nlink() == 0 || self.stopping.is_cancelled() {
                return Ok(());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        let sent = self.load.records();
        let shipment =
            Shipment::open(target, &self.file, Until::Deletion, sent, &self.stopping).await?;
        if shipment.send(Some(&self.load)).await? == Ending::Changed
            && !self.stopping.is_cancelled()
        {
            say!(
                "warning: a file that was {} has changed since it was shipped. Its new lines are not sent",
                self.file.listed.path.display()
            );
        }
        Ok(())
    }
}
