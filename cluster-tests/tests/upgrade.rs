//! The last release and this build, side by side. `.ci/released` builds the former and runs these.

#[path = "upgrade/clients.rs"]
mod clients;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, Finished, Node, chaos, raftlog_at, run, wait_until};

/// The cluster versions of the last release and of this build.
const OLD_VERSION: u32 = 2;
const NEW_VERSION: u32 = 3;

fn old_binary() -> PathBuf {
    std::env::var_os("CLUSTER_TESTS_RELEASED_BINARY").expect(".ci/released builds it").into()
}

async fn old_command(cluster: &Cluster, words: &str, input: &str) -> Finished {
    let mut command = raftlog_at(&old_binary());
    command.args(words.split(' ')).env("RAFTLOG_ENDPOINTS", cluster.endpoints().join(","));
    run(&mut command, input.as_bytes()).await
}

/// Three nodes that have not been started, of which the first `old` run the release.
fn cluster_with(old: usize) -> Cluster {
    let mut cluster = Cluster::of(3).with_kafka().with_rocketmq().build();
    cluster.nodes[..old].iter_mut().for_each(|node| node.binary = Some(old_binary()));
    cluster
}

async fn replace_binary(cluster: &mut Cluster, node: usize, binary: Option<PathBuf>) {
    cluster.nodes[node].stop().await;
    cluster.nodes[node].binary = binary;
    cluster.start_all().await;
    cluster.settle().await;
}

async fn cluster_version(cluster: &Cluster) -> u32 {
    cluster.client().describe_cluster().await.unwrap().cluster_version
}

/// Has `node` lead until it has taken some hundreds of records.
async fn let_lead(cluster: &Cluster, node: usize) {
    let client = cluster.client();
    let name = &cluster.nodes[node].name;
    client.transfer_leader(name).await.unwrap();
    let end = async || client.describe_topic("chaos").await.map_or(0, |topic| topic.end_offset);
    let before = end().await;
    wait_until("appends", async || end().await > before + 300).await;
    assert_eq!(cluster.leader().await, node);
}

/// Each file and folder under `path`, with its bytes and the time of its last change.
fn contents(path: &Path) -> BTreeMap<PathBuf, (SystemTime, Vec<u8>)> {
    let changed = path.metadata().unwrap().modified().unwrap();
    if !path.is_dir() {
        return BTreeMap::from([(path.to_owned(), (changed, fs::read(path).unwrap()))]);
    }
    let inside = fs::read_dir(path).unwrap().flat_map(|entry| contents(&entry.unwrap().path()));
    inside.chain([(path.to_owned(), (changed, Vec::new()))]).collect()
}

async fn assert_old_binary_refuses(node: &mut Node) {
    let before = contents(&node.data_dir);
    node.binary = Some(old_binary());
    node.start();
    let expected = format!("identity has format version {NEW_VERSION}");
    node.process().finish().await.assert_failed(1, &expected);
    for command in ["inspect", "recover --data-dir"] {
        let mut old = raftlog_at(&old_binary());
        let refusal = run(old.args(command.split(' ')).arg(&node.data_dir), b"yes\n").await;
        assert_eq!(refusal.code, Some(1), "{refusal:?}");
    }
    assert!(contents(&node.data_dir) == before, "the folder of {} changed", node.name);
    node.binary = None;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_loaded_cluster_rolls_between_the_binaries_whichever_of_them_leads() {
    let mut cluster = cluster_with(3);
    for node in &mut cluster.nodes {
        node.settings.push("retention.max_size=2MiB".into());
    }
    cluster.start_all().await;
    let roll = async |cluster: &mut Cluster| {
        for binary in [None, Some(old_binary()), None] {
            for node in 0..3 {
                replace_binary(cluster, node, binary.clone()).await;
                let_lead(cluster, node).await;
                let_lead(cluster, (node + 1) % 3).await;
            }
        }
        assert_eq!(cluster_version(cluster).await, OLD_VERSION);
        cluster.run("upgrade finish", "").await.ok();
        assert_eq!(cluster_version(cluster).await, NEW_VERSION);
        let_lead(cluster, 1).await;
    };
    chaos::under_load(&mut cluster, roll).await.assert_clean();
    for node in &mut cluster.nodes {
        assert_old_binary_refuses(node).await;
    }
}

#[tokio::test]
async fn either_binary_refills_from_the_others_snapshot() {
    let mut cluster = cluster_with(1);
    for node in &mut cluster.nodes {
        node.settings.push("retention.max_size=10MB".into());
    }
    cluster.start_all().await;
    cluster.fill("t", 50).await;
    cluster.run("append u", "last").await.ok();
    for (leader, wiped) in [(0, 1), (1, 0)] {
        cluster.client().transfer_leader(&cluster.nodes[leader].name).await.unwrap();
        let snapshot = cluster.nodes[leader].data_dir.join("snapshot");
        wait_until("a snapshot", async || snapshot.exists()).await;
        cluster.nodes[wiped].wipe();
        cluster.start_all().await;
        cluster.nodes[wiped].wait_until_it_votes().await;
        assert_eq!(words(&cluster.nodes[wiped].records("u").await), "last");
    }
    assert_eq!(cluster_version(&cluster).await, OLD_VERSION);
}

#[tokio::test]
async fn finish_is_refused_for_a_member_that_is_too_old_whoever_leads_or_is_asked() {
    let mut cluster = cluster_with(1);
    cluster.start_all().await;
    for leader in ["n1", "n2"] {
        cluster.client().transfer_leader(leader).await.unwrap();
        for (node, expected) in
            [(0, "run the new binary on n1"), (1, "the binary of n1 is too old")]
        {
            let finish = format!("upgrade finish --endpoints {}", cluster.nodes[node].address);
            cluster.run(&finish, "").await.assert_failed(1, expected);
        }
    }
    assert!(cluster.run("upgrade status", "").await.ok().contains("run the new binary on n1"));

    for node in [1, 2] {
        replace_binary(&mut cluster, node, Some(old_binary())).await;
    }
    cluster.run("append t", "x").await.ok();
    cluster.run("upgrade finish", "").await.assert_failed(1, "too old");
}

#[tokio::test]
async fn backups_pass_between_the_binaries_until_finish() {
    let mut cluster = cluster_with(3);
    cluster.start_all().await;
    cluster.run("append t", "precious").await.ok();
    let file = cluster.root.path().join("backup").display().to_string();
    let restore =
        |to: &Cluster| format!("restore {file} --data-dir {}", to.nodes[0].data_dir.display());

    old_command(&cluster, &format!("backup {file}"), "").await.ok();
    let mut new = Cluster::of(1).build();
    new.run(&restore(&new), "").await.ok();
    new.start_all().await;
    new.run(&format!("backup {file}"), "").await.ok();

    let mut old = Cluster::of(1).build();
    old.nodes[0].binary = Some(old_binary());
    old_command(&old, &restore(&old), "").await.ok();
    old.start_all().await;
    assert_eq!(old.run("read t", "").await.ok(), "precious\n");

    // The old command still takes a backup. Only the new binary restores it.
    new.run("upgrade finish", "").await.ok();
    old_command(&new, &format!("backup {file}"), "").await.ok();
    let mut target = Cluster::of(1).build();
    assert_eq!(old_command(&target, &restore(&target), "").await.code, Some(1));
    target.run(&restore(&target), "").await.ok();
    assert_old_binary_refuses(&mut target.nodes[0]).await;
    target.start_all().await;
    assert_eq!(target.run("read t", "").await.ok(), "precious\n");
}

#[tokio::test]
async fn a_new_shipper_goes_on_where_the_old_one_stopped_before_and_after_finish() {
    let mut cluster = cluster_with(3);
    cluster.start_all().await;
    let log = cluster.root.path().join("app.log");
    let mut lines = String::new();
    for (step, binary) in
        [Some(old_binary()), Some(old_binary()), None, None].into_iter().enumerate()
    {
        if step == 2 {
            replace_binary(&mut cluster, 0, None).await;
        } else if step == 3 {
            replace_binary(&mut cluster, 1, None).await;
            replace_binary(&mut cluster, 2, None).await;
            cluster.run("upgrade finish", "").await.ok();
        }
        let mut write = |text: String| {
            let file = fs::File::options().create(true).append(true).open(&log);
            std::io::Write::write_all(&mut file.unwrap(), text.as_bytes()).unwrap();
            lines += &text;
        };
        if step > 0 {
            write(format!("rest {step}\n"));
            std::fs::rename(&log, log.with_extension(format!("log-2026030{step}"))).unwrap();
        }
        write(format!("started\nnew {step}\n"));
        let mut shipper = binary.map_or_else(cluster_tests::raftlog, |binary| raftlog_at(&binary));
        shipper.args(["append", "t", "--follow", "--producer", "p", "--endpoints"]);
        let _shipper =
            cluster_tests::Process::spawn(shipper.arg(cluster.endpoints().join(",")).arg(&log));
        let stored = async || String::from_utf8(cluster.run("read t", "").await.stdout).unwrap();
        cluster_tests::wait_until("the lines", async || stored().await.len() >= lines.len()).await;
        assert_eq!(stored().await, lines);
    }
}

#[tokio::test]
async fn the_old_command_line_works_against_a_new_cluster() {
    let mut cluster = cluster_with(0);
    cluster.start_all().await;
    old_command(&cluster, "append t --key k", "a\nb\nc\n").await.ok();
    assert_eq!(old_command(&cluster, "read t --group g --count 2", "").await.ok(), "a\nb\n");
    for words in ["read t", "find t k", "topics --json", "groups --json"] {
        assert_eq!(old_command(&cluster, words, "").await.ok(), cluster.run(words, "").await.ok());
    }
    old_command(&cluster, "leader transfer n2", "").await.ok();
    assert_eq!(old_command(&cluster, "status --json", "").await.json()["leader"], "n2");
    old_command(&cluster, "bench --records 100", "").await.ok();
    old_command(&cluster, "member remove n3", "").await.ok();
    assert_eq!(cluster.client().members().await.unwrap().len(), 2);
}

#[tokio::test]
async fn an_old_binary_on_an_empty_folder_gets_no_place_in_a_new_cluster() {
    let mut cluster = cluster_with(0);
    cluster.start_all().await;
    let through = cluster.nodes[0].peer_address.clone();
    cluster.add().join = Some(through);
    cluster.nodes[2].wipe();
    for node in &mut cluster.nodes[2..] {
        node.binary = Some(old_binary());
        node.start();
        node.expect_warning(&format!("version {NEW_VERSION}")).await;
    }
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(cluster.client().members().await.unwrap().len(), 3);
    for node in &cluster.nodes[2..] {
        assert!(
            !node.data_dir.join("commitlog").exists() || node.files("commitlog", "seg").is_empty()
        );
    }

    cluster.nodes[2].kill();
    cluster.nodes[2].binary = None;
    cluster.nodes[2].start();
    cluster.nodes[2].wait_until_it_votes().await;
}
