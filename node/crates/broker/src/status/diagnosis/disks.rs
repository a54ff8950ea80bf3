//! What is wrong with the nodes' disks, and whether appends suffer from it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use bytesize::ByteSize;
use raftlog_proto::v1::{Disk, NodeStatus, Role};
use raftlog_runtime::disk::{flush_micros, write_micros};
use raftlog_runtime::format::time;

use super::SLOW_US;
use super::culprits::Culprits;

const STUCK_US: u64 = 1_000_000;

/// What can be wrong with a disk, worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum DiskTrouble {
    Full,
    StuckWriting,
    StuckFlushing,
    SlowToWrite,
    SlowToFlush,
}

impl DiskTrouble {
    /// A disk's worst trouble, and the figure that shows it.
    fn of(disk: &Disk, slow_us: u64) -> Option<(Self, u64)> {
        let troubles = [
            (Self::Full, disk.is_full.into(), 1),
            (Self::StuckWriting, disk.writing_us, STUCK_US),
            (Self::StuckFlushing, disk.flushing_us, STUCK_US),
            (Self::SlowToWrite, write_micros(disk), slow_us),
            (Self::SlowToFlush, flush_micros(disk).unwrap_or(0), slow_us),
        ];
        let worst = troubles.into_iter().find(|(_, figure, limit)| figure >= limit);
        worst.map(|(trouble, figure, _)| (trouble, figure))
    }

    pub(super) fn word(self) -> &'static str {
        match self {
            Self::Full => "full",
            Self::StuckWriting | Self::StuckFlushing => "stuck",
            Self::SlowToWrite | Self::SlowToFlush => "slow",
        }
    }

    fn is_flushing(self) -> bool {
        matches!(self, Self::StuckFlushing | Self::SlowToFlush)
    }

    pub(super) fn describe(self, who: &Culprits<'_>) -> String {
        let has = who.that("has", "have");
        let takes = who.that("takes", "take");
        let time = who.figure(time);
        match self {
            Self::Full => format!("{} out of disk space", who.that("is", "are")),
            Self::StuckWriting => format!("{has} been writing to the page cache for {time}"),
            Self::StuckFlushing => format!("{has} been flushing for {time}"),
            Self::SlowToWrite => format!("{takes} {time} to write to the page cache"),
            Self::SlowToFlush => format!("{takes} {time} to flush"),
        }
    }
}

/// The nodes whose disks are in trouble, by each disk's worst trouble.
pub(super) fn disk_troubles<'a>(
    nodes: &'a [NodeStatus],
    leader: Option<&NodeStatus>,
) -> BTreeMap<DiskTrouble, Culprits<'a>> {
    // An append that arrives during a sync waits for two, so a disk can be the cause of a slow
    // stage without being as slow itself.
    let mean = leader.and_then(|leader| leader.latest?.mean);
    let slow_us = match mean.map(|mean| mean.flush_us + mean.quorum_us) {
        Some(wait_us) if wait_us >= SLOW_US => SLOW_US.min(wait_us / 3),
        _ => SLOW_US,
    };
    let mut troubles = BTreeMap::<_, Culprits<'_>>::new();
    for node in nodes {
        let worst = node.disk.as_ref().and_then(|disk| DiskTrouble::of(disk, slow_us));
        if let Some((trouble, figure)) = worst {
            troubles.entry(trouble).or_default().add(node, figure);
        }
    }
    troubles
}

/// The worst trouble of the disks that appends wait for: the leader's, and those of just enough of
/// its best followers to make a majority. In the async mode, appends wait for no flush.
pub(super) fn trouble_that_delays_appends(
    nodes: &[NodeStatus],
    leader: &NodeStatus,
    troubles: &BTreeMap<DiskTrouble, Culprits<'_>>,
) -> Option<DiskTrouble> {
    let is_awaited = |trouble: &DiskTrouble| !(leader.is_async && trouble.is_flushing());
    let trouble_of = |node| {
        let found =
            troubles.iter().find(|(trouble, who)| is_awaited(trouble) && who.contains(node));
        found.map(|(trouble, _)| *trouble)
    };
    let voters = || nodes.iter().filter(|node| node.role() != Role::Learner);
    let followers =
        voters().filter(|voter| voter.name != leader.name && voter.role() != Role::Unreachable);
    let mut best_first = Vec::from_iter(followers.map(trouble_of));
    best_first.sort_by_key(|trouble| trouble.map(Reverse));
    let needed_followers = best_first.into_iter().take(voters().count() / 2);
    needed_followers.chain([trouble_of(leader)]).flatten().min()
}

/// A clause for each disk that will be full if nothing changes. One that is full already has a
/// [`DiskTrouble`].
pub(super) fn shortages(nodes: &[NodeStatus]) -> impl Iterator<Item = String> {
    nodes.iter().filter_map(|node| {
        let disk = node.disk.filter(|disk| disk.is_short && !disk.is_full)?;
        let free = ByteSize(disk.free_bytes?);
        Some(format!("{} is running short of disk space, with {free} free", node.name))
    })
}
