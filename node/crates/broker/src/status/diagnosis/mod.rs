//! The verdict of `status`: one sentence that says the worst thing that is true of the cluster,
//! with the stage and the node. For example: "slow: n3 takes 310 ms to flush; n2 is unreachable".
//!
//! The first word says what appends suffer. Appends wait only for the leader and a majority, so one
//! slow follower of two makes the cluster "degraded". It is "slow" once the other follower is gone
//! too.
//!
//! Disks are looked at first, and on every node. The leader sees a follower's slow disk only as a
//! slow quorum, which says nothing of the cause.
//!
//! Some troubles cost appends nothing yet, and fill a disk or lose a file if they last. These *risks*
//! make a cluster "degraded" at best, and are also named after any worse word.

mod archive;
mod culprits;
mod disks;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub(crate) use archive::obstacles;
use culprits::Culprits;
use disks::{disk_troubles, trouble_that_delays_appends};
use raftlog_proto::v1::{NodeStatus, Role, StatusResponse};
use raftlog_runtime::format::{counted, time};
use raftlog_runtime::stage::Stage;
use raftlog_shard::peer_api::laggard::Cause;
use raftlog_shard::peers::StrayClock;
use raftlog_state::ShardState;
use raftlog_store::queue::Figures;

/// Several times what a loaded, healthy cluster spends in any stage.
const SLOW_US: u64 = 30_000;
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
    let mut parts = vec![diagnose_nodes(status, findings)];
    parts.extend(archive::remarks(&status.nodes));
    parts.extend(remarks.into_iter().flatten());
    parts.join("; ")
}

/// Tries each first word, from the worst to "healthy".
fn diagnose_nodes(status: &StatusResponse, findings: &Findings) -> String {
    let nodes = &status.nodes[..];
    let risks = joined(disks::shortages(nodes).chain(archive::risks(nodes)));
    let losses = joined(archive::losses(nodes));
    if let Some(who) = Culprits::matching(nodes, |node| node.differs) {
        let differing = format!("{} not hold what the leader holds", who.that("does", "do"));
        return sentence("diverged", [Some(differing), losses, risks]);
    }
    let segments = Culprits::matching(nodes, |node| node.is_damaged).map(|who| {
        let has = who.that("has", "have");
        format!("{has} a segment that cannot be repaired yet; see the log there")
    });
    if segments.is_some() || losses.is_some() {
        return sentence("damaged", [segments, losses, unreachable(nodes), risks]);
    }

    let leader = nodes.iter().find(|node| Some(&node.name) == status.leader.as_ref());
    let unreachable = unreachable(nodes);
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
        return sentence("down", [Some(cause.to_owned()), unreachable, disks, mismatches, risks]);
    };
    if let Some(trouble) = trouble_that_delays_appends(nodes, leader, &troubles) {
        return sentence(trouble.word(), [disks, unreachable, laggards, mismatches, risks]);
    }
    let at_risk = if leader.is_async { ", so a power cut would lose more" } else { "" };
    let disks = disks.map(|text| format!("{text}, which appends do not wait for{at_risk}"));
    if let Some(stage) = slow_stage(leader) {
        return sentence("slow", [Some(stage), disks, unreachable, laggards, mismatches, risks]);
    }
    let learners = Culprits::matching(nodes, |node| node.role() == Role::Learner);
    let learners = learners.map(|who| format!("{} not vote yet", who.that("does", "do")));
    let clauses = [disks, unreachable, learners, laggards, mismatches, risks];
    if clauses.iter().any(Option::is_some) {
        return sentence("degraded", clauses);
    }
    match leader.latest.and_then(|second| second.mean) {
        Some(mean) => format!("healthy: appends take {}", time(Stage::total_micros(&mean))),
        None => "healthy: no appends in the last 10 s".to_owned(),
    }
}

fn unreachable(nodes: &[NodeStatus]) -> Option<String> {
    let who = Culprits::matching(nodes, |node| node.role() == Role::Unreachable)?;
    Some(format!("{} unreachable", who.that("is", "are")))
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
