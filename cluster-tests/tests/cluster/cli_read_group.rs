//! `raftlog read --group` commits only the records that have been taken.

use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use cluster_tests::{Cluster, Finished, run, wait_until};
use rustix::io::ioctl_fionread;

use crate::numbers;

async fn with_records(count: u64) -> Cluster {
    let cluster = Cluster::of(1).start().await;
    cluster.run("append t", numbers(0..count)).await.ok();
    cluster
}

async fn position(cluster: &Cluster) -> Option<u64> {
    cluster.client().fetch_offset("g", "t").await.unwrap()
}

async fn read_into(cluster: &Cluster, script: &str) -> Finished {
    run(cluster.command("read t --group g -- sh -c").arg(script), b"").await
}

#[tokio::test]
async fn records_that_only_reached_a_pipes_buffer_are_not_committed() {
    let cluster = with_records(2000).await;
    let mut reader = cluster.command("read t --group g").stdout(Stdio::piped()).spawn().unwrap();
    let pipe = reader.stdout.take().unwrap();
    wait_until("a record in the pipe", async || ioctl_fionread(&pipe).unwrap() > 0).await;
    drop(pipe);
    assert!(reader.wait().unwrap().success());
    assert_eq!(position(&cluster).await, None);
}

#[tokio::test]
async fn a_socket_counts_as_a_pipe() {
    let cluster = with_records(2000).await;
    for is_read in [false, true] {
        let (mut near, far) = UnixStream::pair().unwrap();
        let mut reader =
            cluster.command("read t --group g").stdout(OwnedFd::from(far)).spawn().unwrap();
        wait_until("a record in the socket", async || ioctl_fionread(&near).unwrap() > 0).await;
        if is_read {
            assert_eq!(std::io::read_to_string(&mut near).unwrap(), numbers(0..2000));
        }
        drop(near);
        assert!(reader.wait().unwrap().success());
        assert_eq!(position(&cluster).await, is_read.then_some(2000));
    }
}

#[tokio::test]
async fn a_pipes_reader_that_stops_early_skips_nothing() {
    let cluster = with_records(100_000).await;
    let mut next = 0;
    for count in [5, 999, 30_000] {
        let mut reader =
            cluster.command("read t --group g").stdout(Stdio::piped()).spawn().unwrap();
        let mut head = Command::new("head");
        let head = head.args(["-n", &count.to_string()]).stdin(reader.stdout.take().unwrap());
        let taken = head.output().unwrap().stdout;
        *head = Command::new("true");
        assert!(reader.wait().unwrap().success());
        assert_eq!(String::from_utf8(taken).unwrap(), numbers(next..next + count));
        let committed = position(&cluster).await.unwrap() - next;
        assert!(
            if count < 1000 {
                committed == count
            } else {
                (count * 9 / 10..=count).contains(&committed)
            },
            "{committed}"
        );
        next += committed;
    }

    let mut reader = cluster.command("read t --group g").stdout(Stdio::piped()).spawn().unwrap();
    let rest = BufReader::new(reader.stdout.take().unwrap()).lines();
    assert_eq!(rest.take((100_000 - next) as usize).last().unwrap().unwrap(), "99999");
    assert!(reader.wait().unwrap().success());
    assert_eq!(position(&cluster).await, Some(100_000));
}

#[tokio::test]
async fn a_command_that_fails_or_reads_nothing_has_no_record_committed() {
    let cluster = with_records(30_000).await;
    for script in ["cat; exit 3", "cat; kill -9 $$", "exit 3"] {
        read_into(&cluster, script).await.assert_failed(1, "its records were not committed");
    }
    cluster.run("read t --group g -- no-such-program", "").await.assert_failed(1, "cannot run");
    assert!(read_into(&cluster, "true").await.stderr.contains("did not read all its input"));
    assert_eq!(position(&cluster).await, None);
}

#[tokio::test]
async fn a_command_needs_a_group() {
    let cluster = with_records(1).await;
    assert_eq!(cluster.run("read t -- cat", "").await.code, Some(2));
}

#[tokio::test]
async fn a_command_that_succeeds_has_just_the_records_that_it_took_committed() {
    let cluster = with_records(30_000).await;
    assert_eq!(read_into(&cluster, "head -n 3").await.ok(), numbers(0..3));
    cluster.run("topic update t --partitions 2", "").await.ok();
    cluster.run("append t --partition 1", "other\n").await.ok();
    assert_eq!(read_into(&cluster, "cat").await.ok(), numbers(3..30_000) + "other\n");
    assert_eq!(read_into(&cluster, "cat").await.ok(), "");
}
