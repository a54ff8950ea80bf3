//! Wakes the readers that wait for records.
//!
//! A reader names the [`Subject`]s that it waits on, so an append wakes only the readers of its own
//! partition, and tells each which of its subjects have changed. The cost of that does not depend on how many
//! others it watches. It must begin to watch first, and then look at the state. A change between the two then
//! ends its next wait at once.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use raftlog_core::PartitionId;
use tokio::sync::Notify;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    /// An append to the partition, or a change to its topic.
    Partition(PartitionId),
    /// A partition of this name comes into being.
    Creation(Arc<str>),
    /// Whatever may give work to a subscription of the topic of this name, which need not exist.
    Subscriptions(Arc<str>),
}

#[derive(Default)]
pub struct Watchers {
    /// By subject, and then by the number of the watch.
    inboxes: Mutex<BTreeMap<(Subject, u64), Arc<Inbox>>>,
    next_number: AtomicU64,
}

/// The changes that one watch has yet to take.
#[derive(Default)]
struct Inbox {
    changed: Mutex<BTreeSet<Subject>>,
    wake: Notify,
}

impl Inbox {
    fn add(&self, subject: &Subject) {
        if self.changed.lock().insert(subject.clone()) {
            self.wake.notify_one();
        }
    }
}

impl Watchers {
    pub fn watch(self: &Arc<Self>, subjects: impl IntoIterator<Item = Subject>) -> Watch {
        let mut watch = Watch {
            watchers: self.clone(),
            number: self.next_number.fetch_add(1, Ordering::Relaxed),
            subjects: BTreeSet::new(),
            inbox: Arc::default(),
        };
        subjects.into_iter().for_each(|subject| watch.add(subject));
        watch
    }

    pub(crate) fn wake(&self, subjects: impl IntoIterator<Item = Subject>) {
        let inboxes = self.inboxes.lock();
        for subject in subjects {
            let of_subject = inboxes.range((subject.clone(), 0)..=(subject, u64::MAX));
            of_subject.for_each(|((subject, _), inbox)| inbox.add(subject));
        }
    }

    /// For when the whole state has been replaced.
    pub(crate) fn wake_all(&self) {
        self.inboxes.lock().iter().for_each(|((subject, _), inbox)| inbox.add(subject));
    }
}

/// One reader's interest in some subjects.
pub struct Watch {
    watchers: Arc<Watchers>,
    number: u64,
    subjects: BTreeSet<Subject>,
    inbox: Arc<Inbox>,
}

impl Watch {
    pub fn add(&mut self, subject: Subject) {
        if self.subjects.insert(subject.clone()) {
            self.watchers.inboxes.lock().insert((subject, self.number), self.inbox.clone());
        }
    }

    pub fn remove(&mut self, subject: Subject) {
        if self.subjects.remove(&subject) {
            self.watchers.inboxes.lock().remove(&(subject, self.number));
        }
    }

    /// The subjects that have changed since they were last returned.
    pub fn take_changed(&mut self) -> BTreeSet<Subject> {
        std::mem::take(&mut self.inbox.changed.lock())
    }

    /// The same, once there are any. With no subject it never returns.
    pub async fn changed(&mut self) -> BTreeSet<Subject> {
        loop {
            let changed = self.take_changed();
            if !changed.is_empty() {
                return changed;
            }
            self.inbox.wake.notified().await;
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        for subject in std::mem::take(&mut self.subjects) {
            self.watchers.inboxes.lock().remove(&(subject, self.number));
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
    fn a_change_before_the_wait_ends_it_with_its_subject() {
        let watchers = Arc::<Watchers>::default();
        let mut watch = watchers.watch([partition(1), partition(2)]);
        watchers.wake([partition(2)]);
        assert_eq!(watch.changed().now_or_never(), Some([partition(2)].into()));
        assert_eq!(watch.changed().now_or_never(), None);
    }

    #[test]
    fn a_change_to_another_partition_wakes_nobody() {
        let watchers = Arc::<Watchers>::default();
        let mut watch = watchers.watch([partition(1), partition(3)]);
        watch.remove(partition(3));
        watchers.wake([partition(2), partition(3)]);
        assert_eq!(watch.changed().now_or_never(), None);
    }

    #[test]
    fn a_subject_is_forgotten_with_its_last_watch() {
        let watchers = Arc::<Watchers>::default();
        let first = watchers.watch([partition(1), partition(1)]);
        let second = watchers.watch([partition(1)]);
        drop(first);
        assert_eq!(watchers.inboxes.lock().len(), 1);
        drop(second);
        assert_eq!(watchers.inboxes.lock().len(), 0);
    }
}
