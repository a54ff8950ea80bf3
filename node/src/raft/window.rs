//! The requests of one replication stream that have no answer yet.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

/// What one follower may have been sent and not yet have flushed. It bounds memory on both ends.
const WINDOW_BYTES: usize = 16 << 20;
pub const WINDOW_REQUESTS: usize = 256;
/// With this many small requests unanswered, entries wait and share the next one. One is being
/// flushed and one is next, so more would only cost messages.
const MOST_SMALL_REQUESTS: usize = 2;
const SMALL_BYTES: usize = 128 << 10;
/// Less than a follower's silence before it votes for another.
const LONGEST_CREDIT: Duration = Duration::from_millis(400);

struct Request {
    bytes: usize,
    sent: Instant,
    is_outdated: bool,
}

#[derive(Default)]
pub struct Window {
    requests: VecDeque<Request>,
    bytes: usize,
}

impl Window {
    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn has_room(&self) -> bool {
        let count = self.requests.len();
        let is_worth_it = count < MOST_SMALL_REQUESTS || self.bytes >= SMALL_BYTES * count;
        is_worth_it && self.bytes < WINDOW_BYTES && count < WINDOW_REQUESTS
    }

    pub fn sent(&mut self, bytes: usize, sent: Instant) {
        self.requests.push_back(Request { bytes, sent, is_outdated: false });
        self.bytes += bytes;
    }

    /// Notes that openraft has made a request with no entries.
    ///
    /// It will take the answer to any request that ends at the same entry for this one's, and so
    /// for proof that the follower still followed it now. An answer that a partition has held back
    /// could then confirm a read on a deposed leader. So such an answer is left out, and the next
    /// one speaks for it.
    pub fn took_empty(&mut self, now: Instant) {
        let last_with_entries = self.requests.iter().rposition(|request| request.bytes > 0);
        for request in self.requests.range_mut(last_with_entries.unwrap_or(0)..) {
            request.is_outdated |= now - request.sent > LONGEST_CREDIT;
        }
    }

    /// Returns whether openraft may be told that the oldest request has succeeded.
    pub fn answered(&mut self) -> bool {
        let request = self.requests.pop_front();
        self.bytes -= request.as_ref().map_or(0, |request| request.bytes);
        request.is_none_or(|request| !request.is_outdated)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_answer_never_speaks_for_a_much_later_request() {
        let (mut window, start) = (Window::default(), Instant::now());
        for (bytes, after_ms) in [(9, 0), (9, 0), (0, 0), (0, 900)] {
            window.sent(bytes, start + Duration::from_millis(after_ms));
        }
        window.took_empty(start + Duration::from_secs(1));
        assert_eq!([(); 4].map(|()| window.answered()), [true, false, false, true]);
    }

    #[test]
    fn only_large_requests_fill_the_whole_window() {
        for (bytes, expected) in [(1 << 10, 2), (1 << 20, 16)] {
            let mut window = Window::default();
            while window.has_room() {
                window.sent(bytes, Instant::now());
            }
            assert_eq!(window.requests.len(), expected);
        }
    }
}
