//! A map that remembers only its latest keys, so that a table of past events cannot grow without end.
//!
//! Keys go in the order in which they first came, which is the order of the log. So all replicas forget
//! alike, although the values are in a hash map.

use std::hash::Hash;

use imbl::{HashMap, Vector};

#[derive(Clone)]
pub(crate) struct RecentMap<K, V, const CAPACITY: usize> {
    /// Oldest first.
    order: Vector<K>,
    values: HashMap<K, V>,
}

impl<K, V, const CAPACITY: usize> Default for RecentMap<K, V, CAPACITY> {
    fn default() -> Self {
        Self { order: Vector::new(), values: HashMap::new() }
    }
}

impl<K: Copy + Eq + Hash, V: Copy, const CAPACITY: usize> RecentMap<K, V, CAPACITY> {
    pub(crate) fn get(&self, key: K) -> Option<V> {
        self.values.get(&key).copied()
    }

    /// A key that comes again gets the new value, but keeps its age.
    pub(crate) fn insert(&mut self, key: K, value: V) {
        if self.values.insert(key, value).is_none() {
            self.order.push_back(key);
        }
        if self.order.len() > CAPACITY
            && let Some(oldest) = self.order.pop_front()
        {
            self.values.remove(&oldest);
        }
    }

    /// Oldest first.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (K, V)> {
        self.order.iter().map(|key| (*key, self.values[key]))
    }
}

/// The hashes of the names that were deleted last.
#[derive(Clone, Default)]
pub(crate) struct DeletedNames<const CAPACITY: usize>(RecentMap<u64, (), CAPACITY>);

impl<const CAPACITY: usize> DeletedNames<CAPACITY> {
    pub(crate) fn contains(&self, hash: u64) -> bool {
        self.0.get(hash).is_some()
    }

    pub(crate) fn insert(&mut self, hash: u64) {
        self.0.insert(hash, ());
    }

    pub(crate) fn to_stored(&self) -> Vec<u64> {
        self.0.order.iter().copied().collect()
    }

    pub(crate) fn from_stored(hashes: Vec<u64>) -> Self {
        let mut names = Self::default();
        for hash in hashes {
            names.insert(hash);
        }
        names
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_map_forgets_the_key_that_came_first() {
        let mut map = RecentMap::<_, _, 2>::default();
        for (key, value) in [('a', 1), ('b', 2), ('a', 3), ('c', 4)] {
            map.insert(key, value);
        }
        assert_eq!(Vec::from_iter(map.iter()), [('b', 2), ('c', 4)]);
        assert_eq!(map.values.len(), 2);
    }
}
