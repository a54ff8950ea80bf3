//! An ordered set from which all the items of one partition can be taken at once.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use imbl::{OrdMap, OrdSet};
use raftlog_core::PartitionId;

/// `None` has the batches that version 1 stored.
type Key = Option<PartitionId>;

#[derive(Clone)]
pub(super) struct ByPartition<T> {
    /// No set is empty.
    sets: OrdMap<Key, OrdSet<T>>,
    /// The first item of each set.
    heads: OrdSet<(T, Key)>,
}

impl<T: Copy + Ord> Default for ByPartition<T> {
    fn default() -> Self {
        Self { sets: OrdMap::new(), heads: OrdSet::new() }
    }
}

impl<T: Copy + Ord> ByPartition<T> {
    pub fn of(&self, partition: Key) -> Option<&OrdSet<T>> {
        self.sets.get(&partition)
    }

    /// All items, in order. A partition costs nothing until its first item is reached.
    pub fn iter(&self) -> impl Iterator<Item = T> {
        let mut heads = self.heads.iter().peekable();
        let mut begun = Vec::new();
        // The next item of each set that has been begun, with that set's place in `begun`.
        let mut next_items = BinaryHeap::<Reverse<(T, usize)>>::new();
        std::iter::from_fn(move || {
            let is_next = |(head, _): &&(T, Key)| {
                next_items.peek().is_none_or(|Reverse((next, _))| head < next)
            };
            let (item, place) = match heads.next_if(is_next) {
                Some((head, partition)) => {
                    begun.push(self.sets[partition].iter().skip(1));
                    (*head, begun.len() - 1)
                }
                None => next_items.pop()?.0,
            };
            next_items.extend(begun[place].next().map(|&next| Reverse((next, place))));
            Some(item)
        })
    }

    pub fn insert(&mut self, partition: Key, item: T) {
        self.change(partition, |set| set.insert(item));
    }

    pub fn remove(&mut self, partition: Key, item: T) {
        self.change(partition, |set| set.remove(&item));
    }

    pub fn take(&mut self, partition: Key) -> OrdSet<T> {
        self.change(partition, std::mem::take)
    }

    fn change<R>(&mut self, partition: Key, change: impl FnOnce(&mut OrdSet<T>) -> R) -> R {
        let set = self.sets.entry(partition).or_default();
        let old_head = set.get_min().copied();
        let result = change(set);
        let new_head = set.get_min().copied();
        if new_head != old_head {
            if let Some(head) = old_head {
                self.heads.remove(&(head, partition));
            }
            self.heads.extend(new_head.map(|head| (head, partition)));
        }
        if new_head.is_none() {
            self.sets.remove(&partition);
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_has_the_items_that_one_set_would(steps in prop::collection::vec((0..10_u8, 0..60_u32), 0..200)) {
            let partition_of = |item: u32| Some(PartitionId(item % 5));
            let mut sets = ByPartition::default();
            let mut model = BTreeSet::new();
            for (step, item) in steps {
                match step {
                    0 => {
                        sets.take(partition_of(item));
                        model.retain(|&other| partition_of(other) != partition_of(item));
                    }
                    1..4 => {
                        sets.remove(partition_of(item), item);
                        model.remove(&item);
                    }
                    _ => {
                        sets.insert(partition_of(item), item);
                        model.insert(item);
                    }
                }
                prop_assert_eq!(Vec::from_iter(sets.iter()), Vec::from_iter(model.iter().copied()));
            }
        }
    }
}
