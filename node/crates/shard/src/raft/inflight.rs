//! The requests of one replication stream that have no answer yet.

use std::collections::VecDeque;

use raftlog_state::size::Size;

/// What one follower may have been sent and not yet have flushed. That bounds memory on both ends.
const WINDOW_BYTES: Size = Size::new("replication window", 16 << 20, 2000);
pub(super) const WINDOW_REQUESTS: usize = 256;
/// With this many small requests unanswered, entries wait and share the next request. One request is
/// being flushed and one is next, so more would only cost messages.
const MAX_SMALL_REQUESTS: usize = 2;
const SMALL_BYTES: usize = 128 << 10;

/// `T` is what the sender wants back with each answer.
pub(super) struct InflightRequests<T> {
    /// Oldest first, each with its size.
    requests: VecDeque<(usize, T)>,
    bytes: usize,
}

impl<T> InflightRequests<T> {
    pub fn new() -> Self {
        Self { requests: VecDeque::new(), bytes: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn has_room(&self) -> bool {
        let count = self.requests.len();
        let is_worth_it = count < MAX_SMALL_REQUESTS || self.bytes >= SMALL_BYTES * count;
        is_worth_it && self.bytes < WINDOW_BYTES.get() && count < WINDOW_REQUESTS
    }

    pub fn sent(&mut self, bytes: usize, note: T) {
        self.requests.push_back((bytes, note));
        self.bytes += bytes;
    }

    /// Takes the oldest request out, since answers come in order.
    pub fn answered(&mut self) -> Option<T> {
        let (bytes, note) = self.requests.pop_front()?;
        self.bytes -= bytes;
        Some(note)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_large_requests_fill_the_whole_window() {
        for (bytes, expected) in [(1 << 10, 2), (1 << 20, 16)] {
            let mut window = InflightRequests::new();
            while window.has_room() {
                window.sent(bytes, ());
            }
            assert_eq!(window.requests.len(), expected);
        }
    }
}
