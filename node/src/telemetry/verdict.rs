//! One sentence on the cluster: the worst thing that is true of it, with the stage and the node.
//!
//! Disks are looked at first, and on every node. The leader sees a follower's slow disk only as a
//! slow quorum, which says nothing of the cause.

use raftlog_proto::v1::{Disk, NodeStatus, Role, StatusResponse};

use super::flush_micros;
use crate::ticket::Stage;
use crate::words::{listed, time};

/// Several times what a loaded, healthy cluster spends in any stage.
const SLOW_US: u64 = 30_000;
const STUCK_US: u64 = 1_000_000;
/// More than can be in flight.
const FAR_BEHIND_ENTRIES: u64 = 1000;

/// Some nodes, and the worst figure among them.
struct Culprits<'a> {
    names: Vec<&'a str>,
    worst: u64,
}

impl<'a> Culprits<'a> {
    /// The nodes whose `figure` reaches `limit`, if there are any.
    fn among(
        nodes: &'a [NodeStatus],
        limit: u64,
        figure: impl Fn(&NodeStatus) -> Option<u64>,
    ) -> Option<Self> {
        let figures = nodes.iter().filter_map(|node| Some((node.name.as_str(), figure(node)?)));
        let (names, figures): (_, Vec<u64>) = figures.filter(|(_, it)| *it >= limit).unzip();
        figures.into_iter().max().map(|worst| Self { names, worst })
    }

    /// "n2 takes", "n2 and n3 take".
    fn that(&self, one: &str, several: &str) -> String {
        format!("{} {}", listed(&self.names), if self.names.len() == 1 { one } else { several })
    }
}

pub fn verdict(status: &StatusResponse) -> String {
    let nodes = &status.nodes[..];
    let absent = Culprits::among(nodes, 1, |node| Some((node.role() == Role::Unreachable).into()));
    let on_disks = |limit, figure: fn(&Disk) -> Option<u64>| {
        Culprits::among(nodes, limit, |node| figure(node.disk.as_ref()?))
    };
    let leader = nodes.iter().find(|node| Some(&node.name) == status.leader.as_ref());
    // An append that arrives during a sync waits for two, so a disk can be the cause of a slow
    // stage without being as slow itself.
    let waits = leader.and_then(|leader| leader.latest?.mean).map(|it| it.flush_us + it.quorum_us);
    let slow_disk_us = waits.filter(|&us| us >= SLOW_US).map_or(SLOW_US, |us| SLOW_US.min(us / 3));
    let disks = [
        on_disks(STUCK_US, |disk| Some(disk.writing_us)).map(|it| {
            let text = format!(
                "{} been writing to the page cache for {}",
                it.that("has", "have"),
                time(it.worst)
            );
            ("stuck", text, it)
        }),
        on_disks(STUCK_US, |disk| Some(disk.flushing_us)).map(|it| {
            (
                "stuck",
                format!("{} been flushing for {}", it.that("has", "have"), time(it.worst)),
                it,
            )
        }),
        on_disks(slow_disk_us, flush_micros).map(|it| {
            ("slow", format!("{} {} to flush", it.that("takes", "take"), time(it.worst)), it)
        }),
    ];
    let disk = disks.into_iter().flatten().next();
    let absence = absent.as_ref().map(|it| format!("{} unreachable", it.that("is", "are")));

    let Some(leader) = leader else {
        let what = if status.cluster_id.is_empty() {
            "the cluster is not founded yet"
        } else {
            "no leader has a quorum"
        };
        return sentence("down", [Some(what.to_owned()), absence, disk.map(|(_, text, _)| text)]);
    };

    // Appends wait for the leader and for a majority, and for nobody else.
    let delays_appends = |troubled: &Culprits<'_>| {
        let voters = || nodes.iter().filter(|node| node.role() != Role::Learner);
        let is_well = |node: &&NodeStatus| {
            node.role() != Role::Unreachable && !troubled.names.contains(&node.name.as_str())
        };
        !is_well(&leader) || 2 * voters().filter(is_well).count() <= voters().count()
    };
    let spared = match disk {
        Some((word, text, troubled)) if delays_appends(&troubled) => {
            return sentence(word, [Some(text), absence]);
        }
        other => other.map(|(_, text, _)| text + ", which appends do not wait for"),
    };
    if let Some(stage) = slow_stage(leader) {
        return sentence("slow", [Some(stage), spared, absence]);
    }
    let behind = Culprits::among(nodes, FAR_BEHIND_ENTRIES, |node| node.lag);
    let behind = behind.map(|it| format!("{} {} entries behind", it.that("is", "are"), it.worst));
    if spared.is_some() || absence.is_some() || behind.is_some() {
        return sentence("degraded", [spared, absence, behind]);
    }
    match leader.latest.and_then(|second| second.mean) {
        Some(mean) => format!("healthy: appends take {}", time(Stage::total_micros(&mean))),
        None => "healthy: no appends in the last 10 s".to_owned(),
    }
}

fn sentence<const N: usize>(word: &str, findings: [Option<String>; N]) -> String {
    format!("{word}: {}", findings.into_iter().flatten().collect::<Vec<_>>().join("; "))
}

fn slow_stage(leader: &NodeStatus) -> Option<String> {
    let mean = leader.latest?.mean?;
    let stage = Stage::slowest(&mean);
    let (name, took) = (&leader.name, time(Some(stage.micros(&mean)).filter(|&us| us >= SLOW_US)?));
    Some(match stage {
        Stage::Queue => format!("appends queue for {took} on {name}"),
        Stage::PageCache => format!("{name} takes {took} to write to the page cache"),
        Stage::Flush => format!("appends wait {took} for {name} to flush"),
        Stage::Quorum => format!("{name} waits {took} for a quorum, and not because of a disk"),
        Stage::Apply => format!("{name} takes {took} to apply and answer"),
    })
}

#[cfg(test)]
mod tests {
    use raftlog_proto::v1::{Second, Timings};

    use super::*;

    /// Three nodes that flush in 1 ms, led by n1.
    fn after(change: impl FnOnce(&mut StatusResponse)) -> String {
        let node = |(name, role): (&str, Role)| NodeStatus {
            name: name.into(),
            role: role.into(),
            disk: flushes_in(1),
            ..NodeStatus::default()
        };
        let nodes =
            [("n1", Role::Leader), ("n2", Role::Follower), ("n3", Role::Follower)].map(node);
        let (cluster_id, leader) = ("c".into(), Some("n1".into()));
        let mut status =
            StatusResponse { cluster_id, leader, nodes: nodes.into(), ..Default::default() };
        change(&mut status);
        verdict(&status)
    }

    fn flushes_in(ms: u64) -> Option<Disk> {
        Some(Disk { flush_us: Some(ms * 1000), ..Disk::default() })
    }

    fn latest(mean: Timings) -> Option<Second> {
        Some(Second { mean: Some(mean), ..Second::default() })
    }

    #[test]
    fn slow_disks_are_named_and_not_the_stage_that_waits_for_them() {
        let both = after(|status| {
            status.nodes[0].latest = latest(Timings { quorum_us: 309_000, ..Timings::default() });
            (status.nodes[1].disk, status.nodes[2].disk) = (flushes_in(310), flushes_in(305));
        });
        assert_eq!(both, "slow: n2 and n3 take 310 ms to flush");
        assert_eq!(
            after(|status| status.nodes[0].disk = flushes_in(50)),
            "slow: n1 takes 50 ms to flush"
        );
    }

    #[test]
    fn a_disk_is_named_when_two_of_its_flushes_make_a_slow_stage() {
        let verdict = after(|status| {
            status.nodes[0].latest = latest(Timings { quorum_us: 41_000, ..Timings::default() });
            (status.nodes[1].disk, status.nodes[2].disk) = (flushes_in(21), flushes_in(21));
        });
        assert_eq!(verdict, "slow: n2 and n3 take 21 ms to flush");
    }

    #[test]
    fn one_slow_follower_matters_only_when_the_other_is_gone() {
        let alone = after(|status| status.nodes[2].disk = flushes_in(310));
        assert_eq!(alone, "degraded: n3 takes 310 ms to flush, which appends do not wait for");
        let needed = after(|status| {
            status.nodes[2].disk = flushes_in(310);
            status.nodes[1].set_role(Role::Unreachable);
        });
        assert_eq!(needed, "slow: n3 takes 310 ms to flush; n2 is unreachable");
    }

    #[test]
    fn a_write_or_flush_that_has_not_ended_is_stuck() {
        let writing =
            after(|it| it.nodes[0].disk = Some(Disk { writing_us: 2_500_000, ..Disk::default() }));
        assert_eq!(writing, "stuck: n1 has been writing to the page cache for 2.5 s");
        let flushing =
            after(|it| it.nodes[0].disk = Some(Disk { flushing_us: 1_200_000, ..Disk::default() }));
        assert_eq!(flushing, "stuck: n1 has been flushing for 1.2 s");
    }

    #[test]
    fn with_quick_disks_the_slowest_stage_is_named() {
        let with = |mean| after(|status| status.nodes[0].latest = latest(mean));
        let network = with(Timings { quorum_us: 80_000, flush_us: 900, ..Timings::default() });
        assert_eq!(network, "slow: n1 waits 80 ms for a quorum, and not because of a disk");
        assert_eq!(
            with(Timings { quorum_us: 300, flush_us: 900, ..Timings::default() }),
            "healthy: appends take 1.2 ms"
        );
    }

    #[test]
    fn missing_and_lagging_nodes_are_named() {
        assert_eq!(
            after(|status| status.nodes[1].lag = Some(5000)),
            "degraded: n2 is 5000 entries behind"
        );
        let down = after(|status| {
            status.leader = None;
            status.nodes[1..].iter_mut().for_each(|node| node.set_role(Role::Unreachable));
        });
        assert_eq!(down, "down: no leader has a quorum; n2 and n3 are unreachable");
    }
}
