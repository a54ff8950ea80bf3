//! Wakes the readers that wait for records.
//!
//! A reader names the [`Subject`]s that it waits on, so an append wakes only the readers of its own
//! partition. It must begin to watch first, and then look at the state. A change between the two then
//! ends its next wait at once.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::select_all;
use parking_lot::Mutex;
use raftlog_core::PartitionId;
use tokio::sync::watch;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    /// An append to the partition, or a change to its topic.
    Partition(PartitionId),
    /// A partition of this name comes into being.
    Creation(Arc<str>),
    /// Whatever may give work to a subscription of the topic of this name, which need not exist.
    Subscriptions(Arc<str>),
}

/// Has an entry for each subject for as long as somebody watches it.
#[derive(Default)]
pub struct Watchers(Mutex<BTreeMap<Subject, watch::Sender<()>>>);

impl Watchers {
    pub fn watch(self: &Arc<Self>, subjects: impl IntoIterator<Item = Subject>) -> Watch {
        let subscribe = |subject: Subject| {
            let changes = self.0.lock().entry(subject.clone()).or_default().subscribe();
            (subject, changes)
        };
        Watch { watchers: self.clone(), subjects: subjects.into_iter().map(subscribe).collect() }
    }

    pub(crate) fn wake(&self, subjects: impl IntoIterator<Item = Subject>) {
        let senders = self.0.lock();
        for sender in subjects.into_iter().filter_map(|subject| senders.get(&subject)) {
            sender.send_replace(());
        }
    }
}

/// One reader's interest in some subjects.
pub struct Watch {
    watchers: Arc<Watchers>,
    subjects: Vec<(Subject, watch::Receiver<()>)>,
}

impl Watch {
    /// Returns once a subject has changed since it last ended a wait. With no subject it never returns.
    pub async fn changed(&mut self) {
        // A sender stays for as long as it has a receiver, so no channel closes.
        match &mut self.subjects[..] {
            [] => std::future::pending().await,
            [(_, changes)] => _ = changes.changed().await,
            several => {
                let waits = several.iter_mut().map(|(_, changes)| Box::pin(changes.changed()));
                _ = select_all(waits).await;
            }
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        for (subject, changes) in self.subjects.drain(..) {
            let mut senders = self.watchers.0.lock();
            drop(changes);
            if senders.get(&subject).is_some_and(watch::Sender::is_closed) {
                senders.remove(&subject);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn partition(id: u32) -> Subject {
        Subject::Partition(PartitionId(id))
    }

    #[test]
    fn a_change_before_the_wait_ends_it() {
        let watchers = Arc::<Watchers>::default();
        let mut watch = watchers.watch([partition(1), partition(2)]);
        watchers.wake([partition(2)]);
        assert_eq!(watch.changed().now_or_never(), Some(()));
    }

    #[test]
    fn a_change_to_another_partition_wakes_nobody() {
        let watchers = Arc::<Watchers>::default();
        let mut watch = watchers.watch([partition(1)]);
        watchers.wake([partition(2)]);
        assert_eq!(watch.changed().now_or_never(), None);
    }

    #[test]
    fn a_subject_is_forgotten_with_its_last_watch() {
        let watchers = Arc::<Watchers>::default();
        let first = watchers.watch([partition(1), partition(1)]);
        let second = watchers.watch([partition(1)]);
        drop(first);
        assert_eq!(watchers.0.lock().len(), 1);
        drop(second);
        assert_eq!(watchers.0.lock().len(), 0);
    }
}
