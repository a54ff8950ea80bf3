//! A command destroys nothing without consent, and reports nothing that it has not done.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use cluster_tests::queue::Queue;
use cluster_tests::{Cluster, wait_until};
use raftlog_client::Action;
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};

/// All that these commands could destroy.
async fn state(cluster: &Cluster) -> Vec<String> {
    let mut state = Vec::new();
    for command in ["topic describe t", "topic describe c", "groups", "delayed list"] {
        state.push(cluster.run(command, "").await.ok());
    }
    let subscription = cluster.client().describe_subscription("t", "s").await.unwrap();
    state.push(format!("{:?} {:?}", subscription.settings, subscription.positions));
    state
}

/// A cluster with some of everything that a command can destroy, and a file that is no backup.
async fn with_much_to_lose() -> (Cluster, PathBuf) {
    let cluster = Cluster::of(1).start().await;
    let notes = cluster.root.path().join("notes.txt");
    std::fs::write(&notes, "not a backup").unwrap();
    for command in [
        "topic create t --max-age 30d",
        "topic create c --compact",
        "append t --key k",
        "append c --key k",
        "append t --delay 1h",
        "read t --group g --count 1",
        "subscription create t s --max-attempts 3",
    ] {
        cluster.run(command, format!("{}\n", "x".repeat(1000)).repeat(200)).await.ok();
    }
    (cluster, notes)
}

#[tokio::test]
async fn a_script_needs_yes_for_whatever_destroys_data_or_settings() {
    let (cluster, notes) = with_much_to_lose().await;
    let before = state(&cluster).await;
    for command in [
        "topic update t --max-age 12m",
        "topic update t --max-age 12h",
        "topic update t --max-size 64KiB",
        "topic update t --compact",
        "topic update t --node-retention",
        "topic update c --keep-tombstones 1s",
        "topic truncate t --before 1",
        "topic erase t --key k",
        "topic delete t",
        "group reset g t --to latest",
        "group reset g t --to 2",
        "group reset g t --since 2200-01-01",
        "group delete g",
        "subscription create t s --lease 1m",
        "subscription reset t s --to latest",
        "subscription delete t s",
        "delayed cancel t --all",
        &format!("backup {}", notes.display()),
    ] {
        cluster.run(command, "yes\n").await.assert_failed(1, "give --yes");
    }
    assert_eq!(state(&cluster).await, before);
    assert_eq!(std::fs::read_to_string(&notes).unwrap(), "not a backup");
}

#[tokio::test]
async fn a_script_needs_no_yes_for_what_destroys_nothing() {
    let (cluster, notes) = with_much_to_lose().await;
    for harmless in [
        "topic update t --max-age 7d --max-size 1GiB",
        "topic update t --max-age none",
        "group reset g t --to earliest",
        "group reset new t --to latest",
        "subscription create t s --max-attempts 4 --lease 1m",
        &format!("backup {} --yes", notes.display()),
        &format!("backup {}", notes.display()),
    ] {
        cluster.run(harmless, "").await.ok();
    }
}

#[tokio::test]
async fn a_shorter_retention_asks_for_the_dead_letters_that_follow_it() {
    let cluster = Cluster::of(1).start().await;
    let queue = Queue::put(cluster.client(), |_| {}).await;
    queue.append("bad").await;
    queue.settle(&queue.next(1).await, Action::Reject).await;
    wait_until("a dead letter", async || queue.details().await.dead_letters == 1).await;
    cluster.run("topic truncate t --before 1 --yes", "").await.ok();
    let refused = cluster.run("topic update t --max-age 1s", "").await;
    assert!(refused.code == Some(1) && refused.stderr.contains("in t.s.dead"), "{refused:?}");
}

#[tokio::test]
async fn a_person_at_a_terminal_is_asked() {
    let cluster = Cluster::of(1).start().await;
    cluster.run("append t", "x").await.ok();
    for (answer, is_deleted) in [("no\n", false), ("Yes\n", true)] {
        let keyboard =
            openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        grantpt(&keyboard).and_then(|()| unlockpt(&keyboard)).unwrap();
        let terminal = File::open(ptsname(&keyboard, Vec::new()).unwrap().into_string().unwrap());
        let mut keyboard = File::from(keyboard);
        keyboard.write_all(answer.as_bytes()).unwrap();
        let output = cluster.command("topic delete t").stdin(terminal.unwrap()).output().unwrap();
        assert_eq!(output.status.success(), is_deleted, "{output:?}");
        assert_eq!(cluster.client().topics().await.unwrap().is_empty(), is_deleted);
    }
}

#[tokio::test]
async fn an_update_of_a_subscription_changes_only_what_it_names() {
    let cluster = Cluster::of(1).start().await;
    let flags = "--ordered --tag a --max-attempts 3 --backoff 1s,2s --dead-letter-topic d";
    cluster.run(&format!("subscription create t s {flags}"), "").await.ok();
    let describe = async || cluster.run("subscription describe t s --json", "").await.json();
    let mut expected = describe().await;
    cluster.run("subscription update t s --lease 2m", "").await.ok();
    expected["lease_ms"] = 120_000.into();
    assert_eq!(describe().await, expected);
    cluster.run("subscription update t s --all-tags", "").await.ok();
    expected["tags"] = serde_json::json!([]);
    assert_eq!(describe().await, expected);
}

#[tokio::test]
async fn an_update_of_a_subscription_that_cannot_be_made_says_why() {
    let cluster = Cluster::of(1).start().await;
    cluster.run("subscription create t s", "").await.ok();
    cluster.run("subscription update t s", "").await.assert_failed(2, "give a setting");
    cluster
        .run("subscription update t s --latest", "")
        .await
        .assert_failed(2, "subscription reset");
    cluster.run("subscription update t z --lease 2m", "").await.assert_failed(1, "no subscription");
}

#[tokio::test]
async fn a_command_that_changed_nothing_says_so() {
    let cluster = Cluster::of(1).start().await;
    for command in
        ["topic create t --max-age 7d", "append t", "read t --group g", "subscription create t s"]
    {
        cluster.run(command, "x").await.ok();
    }
    for (command, said) in [
        ("topic update t --max-age 7d", "t is unchanged"),
        ("topic update t --no-compact", "t is unchanged"),
        ("topic truncate t --before 0", "nothing was removed"),
        ("topic erase t --key absent --yes", "t has no record with that key"),
        ("group reset g t --to latest", "at offset 1 of t already"),
        ("subscription create t s", "no change to s"),
        ("subscription update t s --max-attempts 17", "no change to s"),
        ("subscription redrive t s", "no dead letter"),
        ("delayed cancel t --all", "no pending batch"),
        ("leader transfer n1", "n1 leads already"),
        ("append t --tombstone --key k", "no key is deleted"),
    ] {
        let finished = cluster.run(command, "x").await;
        finished.ok();
        assert!(finished.stderr.lines().last().unwrap().contains(said), "{command}: {finished:?}");
    }
}
