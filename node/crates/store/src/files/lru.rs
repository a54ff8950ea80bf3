//! A cache that keeps what was used last, within a size.

use std::collections::BTreeMap;
use std::time::Duration;

use raftlog_runtime::env::Instant;

pub(super) struct Lru<K, V> {
    max_bytes: usize,
    bytes: usize,
    items: BTreeMap<K, Item<V>>,
    /// By the number of their last use.
    order: BTreeMap<u64, K>,
    uses: u64,
}

struct Item<V> {
    value: V,
    bytes: usize,
    last_use: u64,
    used_at: Instant,
}

impl<K: Ord + Copy, V> Lru<K, V> {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, bytes: 0, items: BTreeMap::new(), order: BTreeMap::new(), uses: 0 }
    }

    pub fn contains(&self, key: K) -> bool {
        self.items.contains_key(&key)
    }

    pub fn get(&mut self, key: K) -> Option<&V> {
        let item = self.items.get_mut(&key)?;
        self.uses += 1;
        self.order.remove(&std::mem::replace(&mut item.last_use, self.uses));
        self.order.insert(self.uses, key);
        item.used_at = Instant::now();
        Some(&item.value)
    }

    pub fn insert(&mut self, key: K, value: V, bytes: usize) {
        self.remove(key);
        while self.bytes + bytes > self.max_bytes
            && let Some((_, oldest)) = self.order.pop_first()
        {
            self.remove(oldest);
        }
        self.uses += 1;
        self.bytes += bytes;
        self.order.insert(self.uses, key);
        self.items.insert(key, Item { value, bytes, last_use: self.uses, used_at: Instant::now() });
    }

    pub fn remove(&mut self, key: K) {
        if let Some(item) = self.items.remove(&key) {
            self.bytes -= item.bytes;
            self.order.remove(&item.last_use);
        }
    }

    pub fn drop_unused_for(&mut self, span: Duration) {
        while let Some((_, &oldest)) = self.order.first_key_value()
            && self.items[&oldest].used_at.elapsed() >= span
        {
            self.remove(oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_used_longest_ago_makes_room() {
        let mut cache = Lru::new(30);
        for key in 1..=3 {
            cache.insert(key, (), 10);
        }
        cache.get(1);
        cache.insert(4, (), 20);
        assert_eq!([1, 2, 3, 4].map(|key| cache.contains(key)), [true, false, false, true]);
    }
}
