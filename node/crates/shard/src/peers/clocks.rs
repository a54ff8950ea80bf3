//! Finds the members whose wall clocks are far from the others'.
//!
//! The other nodes outvote such a clock (the runtime's `env/clock.rs`), but it must be set right before
//! a second clock strays.

use std::fmt;
use std::time::Duration;

use raftlog_runtime::env::MAX_SKEW_MS;

#[derive(Debug, PartialEq, Eq)]
pub struct StrayClock {
    pub(super) name: String,
    ahead_ms: i64,
}

impl fmt::Display for StrayClock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = Duration::from_secs((self.ahead_ms.unsigned_abs() + 500) / 1000);
        let side = if self.ahead_ms > 0 { "ahead of" } else { "behind" };
        write!(
            f,
            "the clock of {} is {} {side} the others",
            self.name,
            humantime::format_duration(seconds)
        )
    }
}

/// `clocks` says how far each member's clock, this node's included, is ahead of this node's. The
/// median counts as right. Of two middle clocks, that is the one nearer to this node's.
pub(super) fn strays(mut clocks: Vec<(String, i64)>) -> Vec<StrayClock> {
    clocks.sort_by_key(|(_, ahead_ms)| *ahead_ms);
    let middle_places = [clocks.len().saturating_sub(1) / 2, clocks.len() / 2];
    let middles = middle_places.iter().filter_map(|&place| clocks.get(place));
    let middles = middles.map(|&(_, ahead_ms)| ahead_ms);
    let median = middles.min_by_key(|ahead_ms| ahead_ms.unsigned_abs()).unwrap_or(0);
    let from_median = |(name, ahead_ms): (String, i64)| StrayClock {
        name,
        ahead_ms: ahead_ms.saturating_sub(median),
    };
    clocks
        .into_iter()
        .map(from_median)
        .filter(|clock| clock.ahead_ms.unsigned_abs() > MAX_SKEW_MS)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn as_n1_sees(others_ms: &[i64]) -> Vec<String> {
        let clocks =
            (1..).zip([0].iter().chain(others_ms)).map(|(number, ms)| (format!("n{number}"), *ms));
        strays(clocks.collect()).iter().map(StrayClock::to_string).collect()
    }

    #[test]
    fn the_odd_one_out_is_named_even_by_itself() {
        assert_eq!(as_n1_sees(&[-300, 1500]), [""; 0]);
        assert_eq!(as_n1_sees(&[3, 599_990]), ["the clock of n3 is 10m ahead of the others"]);
        assert_eq!(as_n1_sees(&[5000, 5010]), ["the clock of n1 is 5s behind the others"]);
        assert_eq!(as_n1_sees(&[-5000]), ["the clock of n2 is 5s behind the others"]);
    }
}
