//! How a shard's life ends.
//!
//! Any task or thread of a shard may end it, by raising an [`Exit`] on the shard's [`ExitSignal`].
//! The supervisor (`cluster/src/supervisor.rs`) waits for that signal, and alone acts on it. So the code
//! that meets a fault needs to know nothing of what else is running, or of the order in which to stop it.

use tokio::sync::watch;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Exit {
    /// The node was asked to stop, and owes no more answers. The log is closed cleanly.
    Stopped,
    /// What the shard holds in memory is no longer true. The shard is opened again from its directory.
    Reopen(String),
    /// The cluster no longer trusts this node id. The shard is opened again under a new one.
    Rejoin,
    /// The process exits with status 1.
    Fatal(String),
}

/// Clones share one signal.
#[derive(Clone, Default)]
pub struct ExitSignal(watch::Sender<Option<Exit>>);

impl ExitSignal {
    /// The first exit is kept, because later ones are usually its consequences.
    pub fn raise(&self, exit: Exit) {
        self.0.send_modify(|current| _ = current.get_or_insert(exit));
    }

    pub fn fail(&self, cause: impl Into<anyhow::Error>) {
        self.raise(Exit::Fatal(format!("{:#}", cause.into())));
    }

    /// A failed write or sync ends the process even if the shard was about to be reopened, because
    /// the page cache may now hold bytes that the disk does not.
    pub fn fail_on_disk_error(&self, error: &raftlog_core::Error) {
        if error.is_damage() {
            return self.fail(with_next_step(error.clone()));
        }
        let advice = "Nothing has been acknowledged since: check the disk, then restart";
        self.0.send_modify(|current| {
            if !matches!(current, Some(Exit::Fatal(_))) {
                *current = Some(Exit::Fatal(format!("{error}. {advice}")));
            }
        });
    }

    pub fn is_raised(&self) -> bool {
        self.0.borrow().is_some()
    }

    pub async fn raised(&self) -> Exit {
        let mut changes = self.0.subscribe();
        loop {
            if let Some(exit) = changes.borrow_and_update().clone() {
                return exit;
            }
            // `self` is a sender, so the channel stays open.
            changes.changed().await.ok();
        }
    }
}

/// Adds advice to an error that reports damage which a node can neither repair nor do without.
pub fn with_next_step(error: impl Into<anyhow::Error>) -> anyhow::Error {
    let error = error.into();
    if !error.downcast_ref().is_some_and(raftlog_core::Error::is_damage) {
        return error;
    }
    let advice = "If a majority of the nodes is whole, move this data folder aside and start again";
    anyhow::anyhow!("{error:#}. {advice}: the node then refills from the others")
}

#[cfg(test)]
mod tests {
    use raftlog_core::{DataDir, Error};

    use super::*;

    #[tokio::test]
    async fn only_a_disk_error_overrides_a_reopening() {
        let signal = ExitSignal::default();
        signal.raise(Exit::Reopen("rebuilding".into()));
        signal.fail(Error::Closed);
        assert_eq!(signal.raised().await, Exit::Reopen("rebuilding".into()));

        let not_a_directory = tempfile::NamedTempFile::new().unwrap();
        let error = DataDir::open(&not_a_directory.path().join("data")).err().unwrap();
        signal.fail_on_disk_error(&error);
        assert!(matches!(signal.raised().await, Exit::Fatal(_)));
    }
}
