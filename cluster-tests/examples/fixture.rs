//! Makes a stored fixture: a folder, a backup of it, and what the commands printed for it.
//!
//! It uses every feature twice, with a cleaning between. So the snapshot holds every part of the
//! state, and the log after it every kind of entry. `fixtures/README.md` says how to run it.

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, SystemTime};

use cluster_tests::grpc::{self, keyed, produced};
use cluster_tests::kafka::{self, Connection, text};
use cluster_tests::queue::settlement;
use cluster_tests::rocketmq::pb::transaction_end::Resolution;
use cluster_tests::rocketmq::{self, RocketMq, pb};
use cluster_tests::{Cluster, run, wait_until};
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{CreateTopicsRequest, LeaveGroupRequest, SyncGroupRequest};
use raftlog_client::{Action, Delivery, Transaction};
use serde_json::{Value, json};

const HOUR: Duration = Duration::from_secs(3600);
/// Longer than this program runs. So the batch is stored as pending, and is overdue in every test.
const DELAY: Duration = Duration::from_secs(60);

#[tokio::main]
async fn main() {
    let out = PathBuf::from(std::env::args_os().nth(1).expect("give the folder to make"));
    let mut cluster = Cluster::of(1).with_kafka().with_rocketmq().start().await;
    ok(&cluster, "append trimmed", "oldest").await;
    ok(&cluster, "append ballast", &"x".repeat(70_000)).await;
    ok(&cluster, "topic delete ballast --yes", "").await;
    use_everything(&mut cluster, "old").await;
    cluster.nodes[0].configure("topics.auto_create = false").await;
    wait_for_auto_create(&cluster, false).await;
    ok(&cluster, "clean", "").await;

    cluster.nodes[0].configure("retention.max_size = '64KiB'").await;
    wait_until_it_is_empty(&cluster, "trimmed").await;
    wait_for_auto_create(&cluster, true).await;
    cluster.grow(0).await;
    ok(&cluster, "member remove n2", "").await;
    drop(cluster.nodes.pop());
    use_everything(&mut cluster, "new").await;
    // A start ends the segment, which gives it a checkpoint.
    restart(&mut cluster).await;

    std::fs::write(out.with_extension("jsonl"), transcript(&cluster).await).unwrap();
    ok(&cluster, &format!("backup {}", out.with_extension("backup").display()), "").await;
    assert_eq!(ok(&cluster, "read old-later", "").await, "delivered\n", "this took too long");
    cluster.nodes[0].stop().await;
    run(Command::new("cp").arg("-rT").arg(&cluster.nodes[0].data_dir).arg(&out), b"").await.ok();
    run(Command::new("rm").args(["-f", "lock", "commitlog/reserve"]).current_dir(&out), b"")
        .await
        .ok();
}

async fn ok(cluster: &Cluster, words: &str, input: &str) -> String {
    cluster.run(words, input).await.ok()
}

async fn restart(cluster: &mut Cluster) {
    cluster.nodes[0].stop().await;
    cluster.start_all().await;
}

async fn wait_until_it_is_empty(cluster: &Cluster, topic: &str) {
    wait_until("a trim", async || cluster.nodes[0].records(topic).await.is_empty()).await;
}

async fn wait_for_auto_create(cluster: &Cluster, is_on: bool) {
    wait_until("the setting to be logged", async || {
        let is_created = cluster.run("append probe", "x").await.code == Some(0);
        if is_created {
            ok(cluster, "topic delete probe --yes", "").await;
        }
        is_created == is_on
    })
    .await;
}

/// Each topic and group that it makes has a name that begins with `era`.
async fn use_everything(cluster: &mut Cluster, era: &str) {
    use_subscriptions(cluster, era).await;
    use_topics_and_groups(cluster, era).await;
    use_delays(cluster, era).await;
    use_kafka(cluster, era).await;
    use_rocketmq_transactions(cluster, era).await;
    use_rocketmq_consumers(cluster, era).await;
}

async fn use_topics_and_groups(cluster: &Cluster, era: &str) {
    for (words, input) in [
        ("topic create ERA-orders --partitions 2", ""),
        ("topic update ERA-orders --partitions 3", ""),
        ("append ERA-orders --partition 0 --key ann --tag paid --header region=north", "a\nb"),
        ("append ERA-orders --partition 1 --key bo", "truncated\nc"),
        ("append ERA-orders --partition 2 --key erased", "secret"),
        ("append ERA-orders --partition 2 --key ann", "d"),
        ("topic truncate ERA-orders --partition 1 --before 1 --yes", ""),
        ("topic erase ERA-orders --key erased --yes", ""),
        ("group reset ERA-billing ERA-orders --to latest", ""),
        ("read ERA-orders --group ERA-deleted --count 1", ""),
        ("group delete ERA-deleted --yes", ""),
        ("append ERA-remade", "first life"),
        ("topic delete ERA-remade --yes", ""),
        ("append ERA-remade", "second life"),
        ("topic create ERA-prices --compact --keep-tombstones 2d", ""),
        ("append ERA-prices --key tea", "1\n2"),
        ("append ERA-prices --key rum", "3"),
        ("append ERA-prices --key rum --tombstone", "\n"),
        ("topic create ERA-expired --max-age 1s --max-size 1MiB", ""),
        ("append ERA-expired", "expired"),
    ] {
        ok(cluster, &words.replace("ERA", era), input).await;
    }
    let orders = format!("{era}-orders");
    cluster.client().commit_offset(&format!("{era}-billing"), &orders, 1).await.unwrap();
    let log = grpc::connect(&cluster.nodes[0]);
    for (sequence, words) in [(0, "e f"), (2, "g")] {
        let request = produced("loader", sequence, grpc::batch(&orders, words));
        grpc::append(&log, request).await.unwrap();
    }
    let skips_a_sequence = produced("loader", 9, grpc::batch(&orders, "refused"));
    grpc::append(&log, skips_a_sequence).await.unwrap_err();
    wait_until_it_is_empty(cluster, &format!("{era}-expired")).await;
}

async fn use_delays(cluster: &Cluster, era: &str) {
    let client = cluster.client();
    let topic = format!("{era}-later");
    let due = SystemTime::now() + DELAY;
    client.append_at(&topic, due, vec![grpc::record("cancelled")]).await.unwrap();
    ok(cluster, &format!("delayed cancel {topic} --all --yes"), "").await;
    client.append_at(&topic, due, vec![grpc::record("pending")]).await.unwrap();
    ok(cluster, &format!("append {topic} --delay 100ms"), "delivered").await;
    ok(cluster, &format!("read {topic} --follow --count 1"), "").await;
}

async fn use_subscriptions(cluster: &Cluster, era: &str) {
    let client = cluster.client();
    let topic = format!("{era}-jobs");
    let jobs = "leased1 leased2 acked retried rejected transacted erased waiting".split(' ');
    let records = jobs.map(|job| keyed(job.trim_end_matches(char::is_numeric), job)).collect();
    client.append_if(&topic, 0, records).await.unwrap();
    let subscription = async |words: &str| {
        ok(cluster, &format!("subscription {}", words.replace("TOPIC", &topic)), "").await
    };
    let take = async |name, count| client.receive(&topic, name, count, HOUR).await.unwrap();
    let settle = async |delivery: &Delivery, action, reason: &str| {
        let mut settlement = settlement(delivery, action);
        settlement.reason = reason.to_owned();
        assert_eq!(client.settle(vec![settlement]).await.unwrap(), [true]);
    };
    let wait_for_a_dead_letter = async |name| {
        let details = async || client.describe_subscription(&topic, name).await.unwrap();
        wait_until("a dead letter", async || details().await.dead_letters == 1).await;
    };

    subscription("create TOPIC workers --ordered-by-key --lease 12h --backoff 1h").await;
    settle(&take("workers", 1).await[0], Action::Extend, "").await;
    let taken = take("workers", 5).await;
    settle(&taken[0], Action::Ack, "").await;
    settle(&taken[1], Action::Retry, "the printer is jammed").await;
    settle(&taken[2], Action::Reject, "no such address").await;
    wait_for_a_dead_letter("workers").await;
    let transaction = Transaction::new()
        .append(&format!("{era}-invoices"), vec![keyed("ann", "invoice")])
        .append(&format!("{era}-audit"), vec![grpc::record("audited")])
        .commit_offset(&format!("{era}-auditors"), &topic, 6)
        .ack(taken[3].lease.clone());
    client.transact(transaction.clone()).await.unwrap();
    client.transact(transaction).await.unwrap_err();

    subscription("create TOPIC redriven --lease 12h --max-attempts 2").await;
    settle(&take("redriven", 1).await[0], Action::Reject, "not yet").await;
    wait_for_a_dead_letter("redriven").await;
    subscription("redrive TOPIC redriven").await;
    subscription("create TOPIC reset --tag urgent").await;
    subscription("reset TOPIC reset --to 3 --yes").await;
    subscription("create TOPIC deleted").await;
    subscription("delete TOPIC deleted --yes").await;
    client.erase_key(&topic, "erased").await.unwrap();
}

async fn use_kafka(cluster: &Cluster, era: &str) {
    let mut node = Connection::to(&cluster.nodes[0]).await;
    let topic = format!("{era}-kafka");
    let configs =
        [("retention.ms", "-1"), ("retention.bytes", "1000000"), ("delete.retention.ms", "5")];
    let configs = configs.map(|(name, value)| {
        CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value)))
    });
    let created = CreatableTopic::default()
        .with_name(text(&topic).into())
        .with_num_partitions(1)
        .with_replication_factor(-1)
        .with_configs(configs.into());
    let answer = node.call(4, &CreateTopicsRequest::default().with_topics(vec![created])).await;
    assert_eq!(answer.unwrap().topics[0].error_code, 0);
    for (producer, value, timestamp) in
        [((7, 0, 0), "a", 300), ((7, 1, 0), "b", 1), ((7, 1, 1), "c", 1)]
    {
        let mut record = kafka::record(value);
        record.timestamp = timestamp;
        node.produce(&topic, kafka::batch(producer, [record])).await.unwrap();
    }

    let group = format!("{era}-readers");
    let join = kafka::join_request(&group, text(""))
        .with_session_timeout_ms(300_000)
        .with_group_instance_id(Some(text("reader-1")));
    let joined = node.call(5, &join).await.unwrap();
    let assignment = SyncGroupRequestAssignment::default()
        .with_member_id(joined.member_id.clone())
        .with_assignment("its share".into());
    let sync = SyncGroupRequest::default()
        .with_group_id(text(&group).into())
        .with_member_id(joined.member_id.clone())
        .with_generation_id(joined.generation_id)
        .with_assignments(vec![assignment]);
    assert_eq!(node.call(3, &sync).await.unwrap().error_code, 0);
    let claim = (joined.member_id, joined.generation_id);
    assert_eq!(node.commit(&group, &claim, &topic, 2).await.unwrap(), 0);

    let emptied = format!("{era}-emptied");
    let (member, _) = node.join(&emptied, text("")).await.unwrap().unwrap();
    let leave =
        LeaveGroupRequest::default().with_group_id(text(&emptied).into()).with_member_id(member);
    assert_eq!(node.call(2, &leave).await.unwrap().error_code, 0);
}

async fn use_rocketmq_transactions(cluster: &mut Cluster, era: &str) {
    let port = RocketMq::connect(&cluster.nodes[0]);
    let topic = format!("{era}-payments");
    let hold = async |id: &str, asked_after: Duration| {
        let message = rocketmq::message(&topic, id, id.to_owned(), |system| {
            rocketmq::in_transaction(system);
            system.orphaned_transaction_recovery_duration = asked_after.try_into().ok();
        });
        let mut receipts = port.send(vec![message]).await.unwrap();
        assert_eq!(rocketmq::code(&receipts.status), pb::Code::Ok);
        receipts.entries.remove(0).transaction_id
    };
    for (id, resolution) in [("committed", Resolution::Commit), ("undone", Resolution::Rollback)] {
        let transaction = hold(id, HOUR).await;
        assert_eq!(port.end(&topic, id, &transaction, resolution).await.unwrap(), pb::Code::Ok);
    }
    hold("open", HOUR).await;
    hold("abandoned", Duration::from_millis(1)).await;
    cluster.nodes[0].configure("transactions.max_age = '1s'").await;
    ok(cluster, &format!("read {topic}%UNRESOLVED --follow --count 1"), "").await;
    cluster.nodes[0].configure("").await;
}

async fn use_rocketmq_consumers(cluster: &Cluster, era: &str) {
    let mut port = RocketMq::connect(&cluster.nodes[0]);
    let topic = format!("{era}-messages");
    let messages = ["postponed", "released"].map(|id| rocketmq::message(&topic, id, id, |_| ()));
    assert_eq!(rocketmq::code(&port.send(messages.into()).await.unwrap().status), pb::Code::Ok);
    let poll = pb::Poll {
        auto_renew: true,
        attempt_id: Some(era.into()),
        ..rocketmq::poll(&topic, "pushed")
    };
    let (_, received) = port.receive(poll).await;
    let postponement = pb::Postponement {
        receipt_handle: received[0].system_properties.as_ref().unwrap().receipt_handle().into(),
        invisible_duration: HOUR.try_into().ok(),
    };
    port.service.change_invisible_duration(postponement).await.unwrap();
    let farewell = port.request(pb::Presence::default());
    port.service.notify_client_termination(farewell).await.unwrap();
}

/// A line for each command that only looks, with the JSON values that the command printed.
async fn transcript(cluster: &Cluster) -> String {
    let client = cluster.client();
    let mut commands = vec!["groups --json".to_owned()];
    let is_whole_and_at_rest = |name: &str| !name.contains('#') && !name.ends_with("-later");
    for topic in
        client.topics().await.unwrap().iter().filter(|topic| is_whole_and_at_rest(&topic.name))
    {
        commands.push(format!("topic describe {} --json", topic.name));
        commands.push(format!("read {} --format records", topic.name));
    }
    for details in client.subscriptions(None).await.unwrap() {
        let settings = details.settings.unwrap();
        commands.push(format!("subscription describe {} {} --json", settings.topic, settings.name));
    }
    for era in ["old", "new"] {
        commands.push(format!("delayed list {era}-payments --json"));
        for key in ["ann", "erased"] {
            commands.push(format!("find {era}-orders {key} --format records"));
        }
    }
    let mut transcript = String::new();
    for command in commands {
        let output = ok(cluster, &command, "").await;
        let values = serde_json::Deserializer::from_str(&output).into_iter::<Value>();
        let printed: Value = values.map(Result::unwrap).collect();
        transcript += &format!("{}\n", json!({ "command": command, "printed": printed }));
    }
    transcript
}
