//! The cluster's time: this node's wall clock, unless that has strayed from the other nodes'.
//!
//! Records are stamped and delays are ended by the leader's time. So each node keeps the last reading
//! of every other node's clock, and carries it forward by its own monotonic clock. The median of them all
//! counts as right. A jump of the local wall clock is therefore corrected at once, before
//! any other node has been heard from again.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::env::Instant;

/// Far more than NTP leaves.
pub const MAX_SKEW_MS: u64 = 2000;

#[derive(Default)]
pub struct ClusterClock(Mutex<Readings>);

#[derive(Default)]
struct Readings {
    /// By node name.
    others: BTreeMap<String, Reading>,
    /// A time that is known to have passed.
    past_ms: Option<i64>,
    /// Whether the other clocks outvoted this one at the last look. The warning is logged only once.
    is_overruled: bool,
}

struct Reading {
    unix_ms: i64,
    /// The other clock showed `unix_ms` no later than this.
    at: Instant,
}

impl Readings {
    /// What the other nodes' clocks show at that moment.
    fn others_at(&self, now: Instant) -> impl Iterator<Item = i64> {
        self.others.values().map(move |reading| {
            let elapsed_ms = (now - reading.at).as_millis() as i64;
            reading.unix_ms.saturating_add(elapsed_ms)
        })
    }
}

impl ClusterClock {
    pub fn note_reading(&self, node: &str, unix_ms: i64) {
        self.0.lock().others.insert(node.to_owned(), Reading { unix_ms, at: Instant::now() });
    }

    pub fn keep_only(&self, is_member: impl Fn(&str) -> bool) {
        self.0.lock().others.retain(|node, _| is_member(node));
    }

    /// Notes a time that has certainly passed, unless such a time is known already.
    pub fn note_past(&self, unix_ms: i64) {
        self.0.lock().past_ms.get_or_insert(unix_ms);
    }

    /// Whether any other node's clock is far from this one's.
    pub fn is_disputed(&self, own_ms: i64) -> bool {
        self.0.lock().others_at(Instant::now()).any(|ms| ms.abs_diff(own_ms) > MAX_SKEW_MS)
    }

    /// The cluster's time, given what this node's wall clock shows.
    pub(super) fn correct(&self, own_ms: i64) -> i64 {
        let mut readings = self.0.lock();
        let now = Instant::now();
        let others = || readings.others_at(now);
        let agreeing = others().filter(|ms| ms.abs_diff(own_ms) <= MAX_SKEW_MS).count();
        if 2 * agreeing >= readings.others.len() {
            if agreeing > 0 {
                readings.past_ms = Some(own_ms);
            }
            readings.is_overruled = false;
            return own_ms;
        }
        let median_ms = median(others().chain([own_ms]).collect(), readings.past_ms);
        let was_overruled = std::mem::replace(&mut readings.is_overruled, median_ms != own_ms);
        if readings.is_overruled && !was_overruled {
            let ahead_ms = own_ms.saturating_sub(median_ms);
            tracing::warn!(ahead_ms, "this clock has strayed, so going by the other nodes' clocks");
        }
        median_ms
    }
}

/// With an even number of clocks, the earlier of the middle two counts, because that ends no delay early.
/// The later counts only if the earlier shows a time that is known to have passed.
fn median(mut clocks_ms: Vec<i64>, past_ms: Option<i64>) -> i64 {
    clocks_ms.sort_unstable();
    let earlier = clocks_ms[(clocks_ms.len() - 1) / 2];
    let later = clocks_ms[clocks_ms.len() / 2];
    let has_passed = |ms: i64| Some(ms.saturating_add_unsigned(MAX_SKEW_MS)) < past_ms;
    if has_passed(earlier) && !has_passed(later) { later } else { earlier }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const NOW: i64 = 1_800_000_000_000;
    const YEAR: i64 = 365 * 24 * 3600 * 1000;

    fn among(others_ms: &[i64]) -> ClusterClock {
        let clock = ClusterClock::default();
        for (node, ms) in others_ms.iter().enumerate() {
            clock.note_reading(&node.to_string(), *ms);
        }
        clock
    }

    #[tokio::test(start_paused = true)]
    async fn a_clock_that_jumps_is_corrected_without_another_reading() {
        let clock = among(&[NOW - 5, NOW + 5]);
        assert_eq!(clock.correct(NOW), NOW);
        tokio::time::advance(Duration::from_secs(60)).await;
        assert_eq!(clock.correct(NOW + YEAR), NOW + 60_005);
        assert_eq!(clock.correct(NOW - YEAR), NOW + 59_995);
    }

    #[tokio::test(start_paused = true)]
    async fn one_other_nodes_wrong_clock_is_not_followed() {
        for wrong in [NOW + YEAR, NOW - YEAR] {
            assert_eq!(among(&[NOW, wrong]).correct(NOW), NOW);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn one_distant_clock_makes_a_dispute() {
        assert!(!among(&[NOW - 5, NOW + 5]).is_disputed(NOW));
        assert!(among(&[NOW, NOW - YEAR]).is_disputed(NOW));
    }

    #[tokio::test(start_paused = true)]
    async fn of_two_clocks_the_earlier_counts() {
        assert_eq!(among(&[NOW]).correct(NOW + YEAR), NOW);
        assert_eq!(among(&[NOW + YEAR]).correct(NOW), NOW);
    }

    #[tokio::test(start_paused = true)]
    async fn a_clock_that_shows_a_past_time_does_not_count() {
        let clock = among(&[NOW - YEAR]);
        clock.note_past(NOW - 1000);
        assert_eq!(clock.correct(NOW), NOW);
    }
}
