//! The verdict for each kind of trouble, word for word.

use raftlog_proto::v1::{ArchiveStatus, Disk, Second, Timings};

use super::*;

/// The verdict on three nodes that flush in 1 ms and are led by n1, after a change to their status.
fn verdict_after(change: impl FnOnce(&mut StatusResponse)) -> String {
    verdict_given(&Findings::default(), change)
}

fn verdict_given(findings: &Findings, change: impl FnOnce(&mut StatusResponse)) -> String {
    let node = |(name, role): (&str, Role)| NodeStatus {
        name: name.into(),
        role: role.into(),
        disk: flushes_in(1),
        ..NodeStatus::default()
    };
    let nodes = [("n1", Role::Leader), ("n2", Role::Follower), ("n3", Role::Follower)].map(node);

    let mut status = StatusResponse {
        cluster_id: "c".into(),
        leader: Some("n1".into()),
        nodes: nodes.into(),
        ..Default::default()
    };
    change(&mut status);
    diagnose(&status, findings)
}

fn flushes_in(ms: u64) -> Option<Disk> {
    Some(Disk { flush_us: Some(ms * 1000), ..Disk::default() })
}

fn latest(mean: Timings) -> Option<Second> {
    Some(Second { mean: Some(mean), ..Second::default() })
}

#[test]
fn slow_disks_are_named_instead_of_the_stage_that_waits_for_them() {
    let both = verdict_after(|status| {
        status.nodes[0].latest = latest(Timings { quorum_us: 309_000, ..Timings::default() });
        status.nodes[1].disk = flushes_in(310);
        status.nodes[2].disk = flushes_in(305);
    });
    assert_eq!(both, "slow: n2 and n3 take 310 ms to flush");
}

#[test]
fn a_slow_disk_on_the_leader_is_enough_to_slow_the_cluster() {
    assert_eq!(
        verdict_after(|status| status.nodes[0].disk = flushes_in(50)),
        "slow: n1 takes 50 ms to flush"
    );
}

#[test]
fn a_disk_is_named_when_two_of_its_flushes_make_a_slow_stage() {
    let verdict = verdict_after(|status| {
        status.nodes[0].latest = latest(Timings { quorum_us: 41_000, ..Timings::default() });
        status.nodes[1].disk = flushes_in(21);
        status.nodes[2].disk = flushes_in(21);
    });
    assert_eq!(verdict, "slow: n2 and n3 take 21 ms to flush");
}

#[test]
fn one_slow_follower_matters_only_when_the_other_is_gone() {
    let alone = verdict_after(|status| status.nodes[2].disk = flushes_in(310));
    assert_eq!(alone, "degraded: n3 takes 310 ms to flush, which appends do not wait for");
    let needed = verdict_after(|status| {
        status.nodes[2].disk = flushes_in(310);
        status.nodes[1].set_role(Role::Unreachable);
    });
    assert_eq!(needed, "slow: n3 takes 310 ms to flush; n2 is unreachable");
}

#[test]
fn a_full_majority_is_worse_than_a_slow_leader() {
    let full = Some(Disk { is_full: true, ..Disk::default() });
    let verdict = verdict_after(|status| {
        status.nodes[0].disk = flushes_in(50);
        status.nodes[1].disk = full;
        status.nodes[2].disk = full;
    });
    assert_eq!(verdict, "full: n2 and n3 are out of disk space; n1 takes 50 ms to flush");
}

#[test]
fn nodes_in_different_trouble_are_all_named() {
    let verdict = verdict_after(|status| {
        status.nodes[1].disk = Some(Disk { flushing_us: 2_700_000, ..Disk::default() });
        status.nodes[2].disk = Some(Disk { write_us: Some(200_000), ..Disk::default() });
    });
    assert_eq!(
        verdict,
        "slow: n2 has been flushing for 2.7 s; n3 takes 200 ms to write to the page cache"
    );
}

#[test]
fn figures_that_are_far_apart_are_given_as_up_to_the_worst() {
    let unlike = verdict_after(|status| {
        status.nodes[0].disk = flushes_in(50);
        status.nodes[1].disk = flushes_in(900);
    });
    assert_eq!(unlike, "slow: n1 and n2 take up to 900 ms to flush");
}

#[test]
fn in_the_async_mode_a_slow_flush_is_only_a_risk() {
    let verdict = verdict_after(|status| {
        status.nodes[0].is_async = true;
        status.nodes[0].disk = flushes_in(300);
    });
    let expected = "degraded: n1 takes 300 ms to flush, which appends do not wait for, so a power cut would lose more";
    assert_eq!(verdict, expected);
}

#[test]
fn a_write_or_flush_that_has_not_ended_is_stuck() {
    let writing = verdict_after(|status| {
        status.nodes[0].disk = Some(Disk { writing_us: 2_500_000, ..Disk::default() })
    });
    assert_eq!(writing, "stuck: n1 has been writing to the page cache for 2.5 s");
    let flushing = verdict_after(|status| {
        status.nodes[0].disk = Some(Disk { flushing_us: 1_200_000, ..Disk::default() })
    });
    assert_eq!(flushing, "stuck: n1 has been flushing for 1.2 s");
}

#[test]
fn with_quick_disks_the_slowest_stage_is_named() {
    let mean = Timings { quorum_us: 80_000, flush_us: 900, ..Timings::default() };
    let verdict = verdict_after(|status| status.nodes[0].latest = latest(mean));
    assert_eq!(verdict, "slow: n1 waits 80 ms for a quorum, though the disks are quick");
}

#[test]
fn a_healthy_cluster_says_how_long_appends_take() {
    let mean = Timings { quorum_us: 300, flush_us: 900, ..Timings::default() };
    let verdict = verdict_after(|status| status.nodes[0].latest = latest(mean));
    assert_eq!(verdict, "healthy: appends take 1.2 ms");
}

#[test]
fn a_follower_that_does_not_keep_up_is_named_however_few_entries_it_lacks() {
    let with = |cause| {
        let findings = Findings { laggards: [("n3".into(), cause)].into(), ..Findings::default() };
        verdict_given(&findings, |status| status.nodes[2].lag = Some(2))
    };
    assert_eq!(with(Cause::Behind), "degraded: n3 is 2 entries behind");
    assert_eq!(with(Cause::OutOfReach), "degraded: n3 is out of the leader's reach");
    assert_eq!(
        with(Cause::Overtaken),
        "degraded: n3 is starting again from a snapshot, overtaken by retention"
    );
}

#[test]
fn a_node_that_is_far_behind_is_named() {
    assert_eq!(
        verdict_after(|status| status.nodes[1].lag = Some(5000)),
        "degraded: n2 is 5000 entries behind"
    );
}

#[test]
fn a_cluster_with_no_leader_is_down_with_its_missing_nodes_named() {
    let down = verdict_after(|status| {
        status.leader = None;
        status.nodes[1..].iter_mut().for_each(|node| node.set_role(Role::Unreachable));
    });
    assert_eq!(down, "down: no leader has a quorum; n2 and n3 are unreachable");
}

fn archive_of(status: &mut StatusResponse, node: usize) -> &mut ArchiveStatus {
    status.nodes[node].archive.get_or_insert_default()
}

#[test]
fn a_lost_file_is_named_once_with_its_cure() {
    let verdict = verdict_after(|status| {
        for node in 0..3 {
            archive_of(status, node).lost_files = vec!["7-a.arc".into()];
            archive_of(status, node).lacking_files = 1;
        }
    });
    let expected = "damaged: no node has a good copy of 7-a.arc: put a copy back into a node's \
                    archive folder, or see `raftlog archive give-up`";
    assert_eq!(verdict, expected);
}

#[test]
fn of_many_bad_objects_the_first_few_are_named() {
    let verdict = verdict_after(|status| {
        archive_of(status, 0).bad_objects = vec!["1-a.arc".into(), "4-d.arc".into()];
        archive_of(status, 2).bad_objects = vec!["2-b.arc".into(), "3-c.arc".into()];
    });
    let expected = "damaged: the bucket has no good copy of 1-a.arc, 2-b.arc, 3-c.arc and others: put \
                    a copy back into the bucket, or see `raftlog archive give-up`";
    assert_eq!(verdict, expected);
}

#[test]
fn nodes_that_say_the_same_of_the_bucket_share_a_clause() {
    let verdict = verdict_after(|status| {
        archive_of(status, 0).bucket_trouble = "s3://b/p: access denied".into();
        archive_of(status, 1).bucket_trouble = "s3://b/p: access denied".into();
        archive_of(status, 2).bucket_trouble = "s3://b/p: no answer within 10 s".into();
    });
    let expected = "degraded: n1 and n2 have trouble with the bucket (s3://b/p: access denied); \
                    n3 has trouble with the bucket (s3://b/p: no answer within 10 s)";
    assert_eq!(verdict, expected);
}

#[test]
fn the_bucket_is_named_after_any_worse_word() {
    let with_bucket_down = |change: fn(&mut StatusResponse)| {
        let verdict = verdict_after(|status| {
            archive_of(status, 0).bucket_trouble = "s3://b: refused".into();
            change(status);
        });
        assert!(
            verdict.ends_with("; n1 has trouble with the bucket (s3://b: refused)"),
            "{verdict}"
        );
        verdict.split(':').next().unwrap().to_owned()
    };
    assert_eq!(with_bucket_down(|status| status.nodes[0].disk = flushes_in(50)), "slow");
    assert_eq!(with_bucket_down(|status| status.leader = None), "down");
    assert_eq!(with_bucket_down(|status| status.nodes[1].is_damaged = true), "damaged");
    assert_eq!(with_bucket_down(|status| status.nodes[1].differs = true), "diverged");
}

#[test]
fn a_disk_is_short_until_it_is_full() {
    let short = Disk { is_short: true, free_bytes: Some(3 << 30), ..Disk::default() };
    assert_eq!(
        verdict_after(|status| status.nodes[1].disk = Some(short)),
        "degraded: n2 is running short of disk space, with 3.0 GiB free"
    );
    assert_eq!(
        verdict_after(|status| status.nodes[0].disk = Some(Disk { is_full: true, ..short })),
        "full: n1 is out of disk space"
    );
}

#[test]
fn a_node_that_lacks_files_is_named() {
    assert_eq!(
        verdict_after(|status| archive_of(status, 2).lacking_files = 4),
        "degraded: n3 lacks 4 files of the archive"
    );
}

#[test]
fn what_is_left_to_do_after_a_restore_leaves_the_first_word_alone() {
    let with_inherited = |files| {
        verdict_after(|status| {
            archive_of(status, 0).inherited_files = files;
            archive_of(status, 0).unreleased_clusters = vec!["old".into()];
        })
    };
    assert_eq!(
        with_inherited(2),
        "healthy: no appends in the last 10 s; still copying 2 files inherited from a former cluster; \
         the objects of the former cluster old may hold records that were erased since: once the \
         copying is done and that cluster is gone for good, run `raftlog bucket release old`"
    );
    assert_eq!(
        with_inherited(0),
        "healthy: no appends in the last 10 s; the objects of the former cluster old may hold records \
         that were erased since: once that cluster is gone for good, run `raftlog bucket release old`"
    );
}
