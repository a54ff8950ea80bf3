//! The verdict of `status`: one sentence that says the worst thing that is true of the cluster,
//! with the stage and the node. For example: "slow: n3 takes 310 ms to flush; n2 is unreachable".
//!
//! The first word says what appends suffer. Appends wait only for the leader and a majority, so one
//! slow follower of two makes the cluster "degraded". It is "slow" once the other follower is gone
//! too.
//!
//! Disks are looked at first, and on every node. The leader sees a follower's slow disk only as a
//! slow quorum, which says nothing of the cause.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use raftlog_proto::v1::{Disk, NodeStatus, Role, StatusResponse};
use raftlog_runtime::disk::{flush_micros, write_micros};
use raftlog_runtime::format::{counted, listed, time};
use raftlog_runtime::stage::Stage;
use raftlog_shard::peer_api::laggard::Cause;
use raftlog_shard::peers::StrayClock;
use raftlog_state::ShardState;
use raftlog_store::queue::Figures;

/// Several times what a loaded, healthy cluster spends in any stage.
const SLOW_US: u64 = 30_000;
const STUCK_US: u64 = 1_000_000;
/// More entries than can be in flight.
const FAR_BEHIND_ENTRIES: u64 = 1000;

/// What the nodes know beyond the figures of a status.
#[derive(Default)]
pub(super) struct Findings {
    /// The followers that the leader cannot keep up to date, by name.
    pub(super) laggards: BTreeMap<String, Cause>,
    pub(super) stray_clocks: Vec<StrayClock>,
    /// A sentence for each setting on which the nodes differ.
    pub(super) differing_settings: Vec<String>,
    pub(super) is_short_of_positions: bool,
    pub(super) consumers: ConsumerTroubles,
}

/// How many consumers are in trouble.
#[derive(Clone, Copy, Default)]
pub(super) struct ConsumerTroubles {
    overtaken_groups: u64,
    overtaken_subscriptions: u64,
    full_subscriptions: u64,
}

impl ConsumerTroubles {
    /// There may be a million positions, so call this with a copy of the state, on a blocking
    /// thread.
    pub(super) fn count(state: &ShardState, clock_ms: u64) -> Self {
        let mut troubles = Self { overtaken_groups: state.overtaken_groups(), ..Self::default() };
        for (_, figures) in Figures::of_each(state, state.subscriptions.iter(), clock_ms) {
            troubles.overtaken_subscriptions += u64::from(figures.missed > 0);
            troubles.full_subscriptions += u64::from(figures.is_full);
        }
        troubles
    }
}

/// What readers and workers suffer is no fault of the cluster, so it never changes the first word.
pub(super) fn diagnose(status: &StatusResponse, findings: &Findings) -> String {
    let consumers = findings.consumers;
    let some = |count, noun| (count > 0).then(|| counted(count, noun));
    let remarks = [
        some(consumers.overtaken_groups, "group")
            .map(|who| format!("retention has deleted records that {who} had not read")),
        some(consumers.overtaken_subscriptions, "subscription")
            .map(|who| format!("records were removed before {who} had settled them")),
        some(consumers.full_subscriptions, "subscription")
            .map(|who| format!("{who} reached the limit of unsettled records")),
        findings.is_short_of_positions.then(|| {
            "positions are short of room: delete the groups that are no longer used".to_owned()
        }),
    ];
    let parts = [diagnose_nodes(status, findings)].into_iter().chain(remarks.into_iter().flatten());
    parts.collect::<Vec<_>>().join("; ")
}

/// Tries each first word, from the worst to "healthy".
fn diagnose_nodes(status: &StatusResponse, findings: &Findings) -> String {
    let nodes = &status.nodes[..];
    if let Some(who) = Culprits::matching(nodes, |node| node.differs) {
        return format!("diverged: {} not hold what the leader holds", who.that("does", "do"));
    }
    if let Some(who) = Culprits::matching(nodes, |node| node.is_damaged) {
        let has = who.that("has", "have");
        return format!("damaged: {has} a segment that cannot be repaired yet; see the log there");
    }

    let leader = nodes.iter().find(|node| Some(&node.name) == status.leader.as_ref());
    let unreachable = Culprits::matching(nodes, |node| node.role() == Role::Unreachable);
    let unreachable = unreachable.map(|who| format!("{} unreachable", who.that("is", "are")));
    let troubles = disk_troubles(nodes, leader);
    let disks = joined(troubles.iter().map(|(trouble, who)| trouble.describe(who)));
    let clocks = findings.stray_clocks.iter().map(StrayClock::to_string);
    let mismatches = joined(clocks.chain(findings.differing_settings.iter().cloned()));
    let laggards = laggards(nodes, findings);

    let Some(leader) = leader else {
        let cause = if status.cluster_id.is_empty() {
            "the cluster is not founded yet"
        } else {
            "no leader has a quorum"
        };
        return sentence("down", [Some(cause.to_owned()), unreachable, disks, mismatches]);
    };
    if let Some(trouble) = trouble_that_delays_appends(nodes, leader, &troubles) {
        return sentence(trouble.word(), [disks, unreachable, laggards, mismatches]);
    }
    let at_risk = if leader.is_async { ", so a power cut would lose more" } else { "" };
    let disks = disks.map(|text| format!("{text}, which appends do not wait for{at_risk}"));
    if let Some(stage) = slow_stage(leader) {
        return sentence("slow", [Some(stage), disks, unreachable, laggards, mismatches]);
    }
    let learners = Culprits::matching(nodes, |node| node.role() == Role::Learner);
    let learners = learners.map(|who| format!("{} not vote yet", who.that("does", "do")));
    let clauses = [disks, unreachable, learners, laggards, mismatches];
    if clauses.iter().any(Option::is_some) {
        return sentence("degraded", clauses);
    }
    match leader.latest.and_then(|second| second.mean) {
        Some(mean) => format!("healthy: appends take {}", time(Stage::total_micros(&mean))),
        None => "healthy: no appends in the last 10 s".to_owned(),
    }
}

/// The nodes whose disks are in trouble, by each disk's worst trouble.
fn disk_troubles<'a>(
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
            troubles.entry(trouble).or_default().0.push((&node.name, figure));
        }
    }
    troubles
}

/// The worst trouble of the disks that appends wait for: the leader's, and those of just enough of
/// its best followers to make a majority. In the async mode, appends wait for no flush.
fn trouble_that_delays_appends(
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

/// Names the stage in which the leader's appends spend the most time, if that stage is slow.
fn slow_stage(leader: &NodeStatus) -> Option<String> {
    let mean = leader.latest?.mean?;
    let stage = Stage::slowest(&mean);
    let stage_us = stage.micros(&mean);
    if stage_us < SLOW_US {
        return None;
    }
    let name = &leader.name;
    let took = time(stage_us);
    Some(match stage {
        Stage::Queue => format!("appends queue for {took} on {name}"),
        Stage::PageCache => format!("{name} takes {took} to write to the page cache"),
        Stage::Flush => format!("appends wait {took} for {name} to flush"),
        Stage::Quorum => format!("{name} waits {took} for a quorum, though the disks are quick"),
        Stage::Apply => format!("{name} takes {took} to apply and answer"),
    })
}

/// The followers that answer for themselves, and that replication does not keep up with.
fn laggards(nodes: &[NodeStatus], findings: &Findings) -> Option<String> {
    let cause_of = |node: &NodeStatus| {
        let is_far_behind = node.lag >= Some(FAR_BEHIND_ENTRIES);
        let cause =
            findings.laggards.get(&node.name).copied().or(is_far_behind.then_some(Cause::Behind));
        cause.filter(|_| node.role() != Role::Unreachable)
    };
    let describe = |cause| {
        let who = Culprits::among(nodes, |node| {
            (cause_of(node)? == cause).then(|| node.lag.unwrap_or(0))
        })?;
        let is = who.that("is", "are");
        Some(match cause {
            Cause::OutOfReach => format!("{is} out of the leader's reach"),
            Cause::Overtaken => {
                format!("{is} starting again from a snapshot, overtaken by retention")
            }
            Cause::Behind => format!("{is} {} entries behind", who.figure(|lag| lag.to_string())),
        })
    };
    joined([Cause::OutOfReach, Cause::Overtaken, Cause::Behind].into_iter().filter_map(describe))
}

fn joined(clauses: impl Iterator<Item = String>) -> Option<String> {
    Some(clauses.collect::<Vec<_>>().join("; ")).filter(|text| !text.is_empty())
}

fn sentence<const N: usize>(word: &str, clauses: [Option<String>; N]) -> String {
    format!("{word}: {}", clauses.into_iter().flatten().collect::<Vec<_>>().join("; "))
}

/// What can be wrong with a disk, worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum DiskTrouble {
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

    fn word(self) -> &'static str {
        match self {
            Self::Full => "full",
            Self::StuckWriting | Self::StuckFlushing => "stuck",
            Self::SlowToWrite | Self::SlowToFlush => "slow",
        }
    }

    fn is_flushing(self) -> bool {
        matches!(self, Self::StuckFlushing | Self::SlowToFlush)
    }

    fn describe(self, who: &Culprits<'_>) -> String {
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

/// The names of the nodes that have one kind of trouble, each with its figure.
#[derive(Default)]
struct Culprits<'a>(Vec<(&'a str, u64)>);

impl<'a> Culprits<'a> {
    /// The nodes that have a figure, if there are any.
    fn among(nodes: &'a [NodeStatus], figure: impl Fn(&NodeStatus) -> Option<u64>) -> Option<Self> {
        let found = nodes.iter().filter_map(|node| Some((node.name.as_str(), figure(node)?)));
        let found = Vec::from_iter(found);
        (!found.is_empty()).then_some(Self(found))
    }

    /// Like [`Self::among`], for a trouble that has no figure.
    fn matching(nodes: &'a [NodeStatus], test: impl Fn(&NodeStatus) -> bool) -> Option<Self> {
        Self::among(nodes, |node| test(node).then_some(0))
    }

    fn contains(&self, node: &NodeStatus) -> bool {
        self.0.iter().any(|(name, _)| *name == node.name)
    }

    /// The names with a verb that agrees: "n2 takes", or "n2 and n3 take".
    fn that(&self, one: &str, several: &str) -> String {
        let names: Vec<&str> = self.0.iter().map(|(name, _)| *name).collect();
        format!("{} {}", listed(&names), if names.len() == 1 { one } else { several })
    }

    /// The worst figure, with "up to" if the others are not near it.
    fn figure(&self, show: impl Fn(u64) -> String) -> String {
        let worst = self.0.iter().map(|(_, figure)| *figure).max().unwrap_or(0);
        let differ = self.0.iter().any(|(_, figure)| *figure < worst - worst / 4);
        format!("{}{}", if differ { "up to " } else { "" }, show(worst))
    }
}
