//! A leader whose disk is stuck or full hands leadership to a follower whose disk is not.
//!
//! Leadership moves only to a disk that is clearly better. When every disk is slow, an election would cost
//! two more slow syncs on each node and cure nothing.

use std::sync::Arc;
use std::time::Duration;

use raftlog_proto::v1::Disk;
use raftlog_runtime::env::Instant;
use raftlog_runtime::format::time;

use crate::Shard;
use crate::raft::Follower;
use crate::transfer::is_faster;

const MIN_BACKOFF: Duration = Duration::from_millis(50);
/// SIGHUP may lower the limit.
const MAX_BACKOFF: Duration = Duration::from_millis(500);
/// A follower may have begun its sync of the same entries a moment before the leader.
const SLACK: Duration = Duration::from_millis(20);

/// What a successor's disk must show.
#[derive(Clone, Copy)]
struct DiskRequirement {
    /// The slowest write or flush.
    limit: Duration,
    /// How long the leader's sync has run. An idle disk's old figures say nothing about that time.
    flushed_within: Option<Duration>,
}

/// A voter other than the leader. The disk of a voter that is out of touch is unknown.
struct Candidate {
    id: u64,
    matched: Option<u64>,
    disk: Option<Disk>,
}

pub(super) async fn leave_a_bad_disk(shard: Arc<Shard>) {
    let mut full_since: Option<Instant> = None;
    loop {
        shard.wait_until_leading().await;
        let slow_disk = shard.dynamic.borrow().slow_disk;
        let limit = shard.timing().healthy_flush.min(slow_disk / 2);
        let progress = shard.log_progress();
        let running = |since: Option<_>| since.map(|since| Instant::from_std(since).elapsed());
        let flushing = running(progress.syncing_since);
        let stuck = running(progress.writing_since).max(flushing);
        if let Some(stuck) = stuck.filter(|&stuck| stuck >= slow_disk) {
            hand_over(&shard, "stuck", stuck, DiskRequirement { limit, flushed_within: flushing })
                .await;
        }

        // Not at once: disks that fill together must have time to say so.
        let is_full = shard.storage.is_full();
        full_since = is_full.then(|| full_since.unwrap_or_else(Instant::now));
        if let Some(full) = full_since.map(|since| since.elapsed())
            && full >= slow_disk
        {
            hand_over(&shard, "full", full, DiskRequirement { limit, flushed_within: None }).await;
        }

        // Nothing can pass the limit sooner.
        let until_limit = slow_disk.saturating_sub(stuck.unwrap_or_default());
        tokio::time::sleep(until_limit.clamp(MIN_BACKOFF, MAX_BACKOFF)).await;
    }
}

/// Resigns without waiting for the appends in flight, which a stuck disk would never finish.
async fn hand_over(shard: &Shard, trouble: &str, lasted: Duration, requirement: DiskRequirement) {
    let voters = shard.voting_followers();
    let candidate = |Follower { peer, matched, .. }: &Follower| Candidate {
        id: peer.id,
        matched: *matched,
        disk: peer.disk(),
    };
    let candidates = Vec::from_iter(voters.iter().map(candidate));
    let chosen = successor(&candidates, shard.report().committed, requirement);
    let Some(successor) = voters.iter().find(|voter| Some(voter.peer.id) == chosen) else { return };
    let lasted = time(lasted.as_micros() as u64);
    tracing::warn!(%lasted, to = %successor.peer.name, "the disk is {trouble}: handing over the lead");
    shard.replica.resign_for(&successor.peer).await;
}

fn successor(
    voters: &[Candidate],
    committed: Option<u64>,
    requirement: DiskRequirement,
) -> Option<u64> {
    let is_healthy = |disk: &Disk| {
        let ago = disk.flushed_ago_us.map(Duration::from_micros);
        let is_proven = requirement
            .flushed_within
            .is_none_or(|within| ago.is_some_and(|ago| ago <= within + SLACK));
        is_proven && is_faster(disk, requirement.limit)
    };
    let healthy = || voters.iter().filter(|voter| voter.disk.as_ref().is_some_and(is_healthy));
    // The healthy voters must elect the successor without the leader, which cannot save a vote.
    let is_majority = 2 * healthy().count() > voters.len() + 1;
    let best = healthy().max_by_key(|voter| voter.matched)?;
    (is_majority && best.matched >= committed).then_some(best.id)
}

#[cfg(test)]
mod tests {
    use super::*;

    const REQUIREMENT: DiskRequirement = DiskRequirement {
        limit: Duration::from_millis(200),
        flushed_within: Some(Duration::from_secs(2)),
    };

    fn voter(id: u64, matched: u64, flush_ms: u64) -> Candidate {
        let disk = Disk {
            flush_us: Some(flush_ms * 1000),
            flushed_ago_us: Some(1_900_000),
            ..Disk::default()
        };
        Candidate { id, matched: Some(matched), disk: Some(disk) }
    }

    #[test]
    fn leadership_goes_to_the_healthy_voter_with_the_longest_log() {
        assert_eq!(successor(&[voter(2, 9, 1), voter(3, 8, 1)], Some(8), REQUIREMENT), Some(2));
        let five = [voter(2, 9, 900), voter(3, 8, 1), voter(4, 7, 1), voter(5, 7, 1)];
        assert_eq!(successor(&five, Some(8), REQUIREMENT), Some(3));
    }

    #[test]
    fn leadership_stays_when_the_others_are_slow_behind_or_too_few() {
        let stuck = Candidate {
            disk: Some(Disk { flushing_us: 1_900_000, ..Disk::default() }),
            ..voter(3, 9, 1)
        };
        let silent = Candidate { disk: None, ..voter(3, 9, 1) };
        let mut idle = voter(3, 9, 1);
        idle.disk.as_mut().unwrap().flushed_ago_us = Some(5_000_000);
        for other in [voter(3, 9, 1900), stuck, silent, idle] {
            assert_eq!(successor(&[voter(2, 9, 1), other], Some(9), REQUIREMENT), None);
        }
        assert_eq!(successor(&[voter(2, 7, 1), voter(3, 7, 1)], Some(9), REQUIREMENT), None);
        assert_eq!(successor(&[], Some(9), REQUIREMENT), None);
    }
}
