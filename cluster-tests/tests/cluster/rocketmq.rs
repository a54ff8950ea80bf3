//! The RocketMQ port, call by call. `cluster-tests/clients` runs the official client.

use std::time::Duration;

use cluster_tests::rocketmq::pb::transaction_end::Resolution::{
    Commit, Rollback, TransactionResolutionUnspecified,
};
use cluster_tests::rocketmq::pb::{self, Code, MessageType, SystemProperties};
use cluster_tests::rocketmq::{
    RocketMq, code, in_transaction, message, next_check, poll, resource,
};
use cluster_tests::{Cluster, NO_LIMIT, PATIENCE, grpc, wait_until};
use raftlog_client::{Header, Record, Start};

async fn start(size: usize) -> (Cluster, Vec<RocketMq>) {
    let cluster = Cluster::of(size).with_rocketmq().start().await;
    let ports = cluster.nodes.iter().map(RocketMq::connect).collect();
    (cluster, ports)
}

/// Its body is its id.
fn plain(id: &str) -> pb::Message {
    message("t", id, id.to_owned(), |_| ())
}

async fn send(port: &RocketMq, message: pb::Message) -> pb::receipts::Receipt {
    let mut receipts = port.send(vec![message]).await.unwrap();
    assert_eq!(code(&receipts.status), Code::Ok, "{receipts:?}");
    receipts.entries.remove(0)
}

fn system(message: &pb::Message) -> &SystemProperties {
    message.system_properties.as_ref().unwrap()
}

fn bodies(messages: &[pb::Message]) -> String {
    Vec::from_iter(messages.iter().map(|it| String::from_utf8_lossy(&it.body))).join(" ")
}

#[tokio::test]
async fn a_retry_is_recognised_through_a_failover() {
    let (mut cluster, ports) = start(3).await;
    let leader = cluster.leader().await;
    let follower = cluster.others(leader)[0];
    let offsets = async |ids: &str| {
        let receipts = ports[follower].send(ids.split(' ').map(plain).collect()).await.unwrap();
        assert_eq!(code(&receipts.status), Code::Ok, "{receipts:?}");
        Vec::from_iter(receipts.entries.iter().map(|it| it.offset))
    };
    assert_eq!(offsets("a b").await, [0, 1]);
    cluster.nodes[leader].kill();
    assert_eq!(offsets("a b").await, [0, 1]);
    assert_eq!(offsets("c b c d").await, [2, 1, 2, 3]);
    assert_eq!(grpc::words(&cluster.nodes[follower].records("t").await), "a b c d");
}

#[tokio::test]
async fn a_message_that_reuses_an_id_with_another_body_is_stored() {
    let (cluster, ports) = start(1).await;
    send(&ports[0], plain("a")).await;
    assert_eq!(send(&ports[0], message("t", "a", "other", |_| ())).await.offset, 1);
    assert_eq!(grpc::words(&cluster.nodes[0].records("t").await), "a other");
}

/// Opens a transaction for each name, which is its message's id and body, and has the cleaner move
/// their messages. Returns the ids of the transactions.
async fn open_and_clean(cluster: &Cluster, port: &RocketMq, names: &[&'static str]) -> Vec<String> {
    let mut ids = Vec::new();
    for &name in names {
        ids.push(send(port, message("t", name, name, in_transaction)).await.transaction_id);
    }
    cluster.run("clean", "").await.ok();
    ids
}

#[tokio::test]
async fn a_transaction_ends_once_whichever_node_is_asked() {
    let (cluster, ports) = start(3).await;
    let ids = open_and_clean(&cluster, &ports[0], &["committed", "rolled-back", "open"]).await;
    assert_eq!(cluster.nodes[0].records("t").await, []);
    for (node, topic, name, id, resolution, expected) in [
        (1, "t", "committed", &*ids[0], TransactionResolutionUnspecified, Code::Ok),
        (1, "other", "committed", &ids[0], Rollback, Code::InvalidTransactionId),
        (1, "t", "open", &ids[0], Rollback, Code::InvalidTransactionId),
        (1, "t", "committed", "made up", Commit, Code::InvalidTransactionId),
        (1, "t", "committed", &ids[0], Commit, Code::Ok),
        (2, "t", "committed", &ids[0], Commit, Code::Ok),
        (2, "other", "committed", &ids[0], Commit, Code::InvalidTransactionId),
        (2, "t", "committed", &ids[0], Rollback, Code::InvalidTransactionId),
        (2, "t", "rolled-back", &ids[1], Rollback, Code::Ok),
        (0, "t", "rolled-back", &ids[1], Rollback, Code::Ok),
        (0, "t", "rolled-back", &ids[1], Commit, Code::InvalidTransactionId),
    ] {
        assert_eq!(
            ports[node].end(topic, name, id, resolution).await.unwrap(),
            expected,
            "{name} {resolution:?}"
        );
    }
    assert_eq!(grpc::words(&cluster.nodes[0].records("t").await), "committed");
}

/// A node with one transaction that was committed, one that was rolled back, and one that is open.
async fn with_one_transaction_left_open() -> Cluster {
    let (cluster, ports) = start(1).await;
    let ids = open_and_clean(&cluster, &ports[0], &["committed", "rolled-back", "open"]).await;
    ports[0].end("t", "committed", &ids[0], Commit).await.unwrap();
    ports[0].end("t", "rolled-back", &ids[1], Rollback).await.unwrap();
    cluster
}

#[tokio::test]
async fn an_open_transaction_is_shown_by_the_command_and_the_metrics() {
    let cluster = with_one_transaction_left_open().await;
    assert!(cluster.run("delayed list", "").await.ok().contains("when it is committed"));
    assert_eq!(cluster.nodes[0].metric("raftlog_open_transactions").await, Some(1.0));
}

#[tokio::test]
async fn an_open_transaction_outlives_a_cleaning_and_a_restore() {
    let cluster = with_one_transaction_left_open().await;
    let backup = cluster.run("backup -", "").await.stdout;
    let restored = Cluster::of(1).with_rocketmq().restore(&backup).await;
    let port = RocketMq::connect(&restored.nodes[0]);
    let mut stream = port.telemetry(&["t"]).await.unwrap();
    let (name, id) =
        tokio::time::timeout(PATIENCE, next_check(&mut stream)).await.unwrap().unwrap();
    assert_eq!(port.end("t", &name, &id, Commit).await.unwrap(), Code::Ok);
    assert_eq!(grpc::words(&restored.nodes[0].records("t").await), "committed open");
}

#[tokio::test]
async fn a_transaction_that_nobody_ends_is_kept_in_a_topic_where_an_erasure_reaches_it() {
    let cluster = Cluster::of(1).with_rocketmq().set("transactions.max_age=1ms").start().await;
    let (port, client) = (RocketMq::connect(&cluster.nodes[0]), cluster.client());
    let held = message("t", "m", "orphan", |it| {
        in_transaction(it);
        it.keys = vec!["ann".into()];
    });
    let id = send(&port, held).await.transaction_id;
    wait_until("the copy", async || client.describe_topic("t%UNRESOLVED").await.is_ok()).await;
    assert_eq!(grpc::words(&cluster.nodes[0].records("t%UNRESOLVED").await), "orphan");
    assert_eq!(port.end("t", "m", &id, Commit).await.unwrap(), Code::InvalidTransactionId);
    client.erase_key("t", "ann").await.unwrap();
    assert_eq!(client.read("t%UNRESOLVED", Start::Oldest, NO_LIMIT).await.unwrap().records, []);
}

/// A message with a tag, the keys `order` and `ann`, and a property that has a reserved name.
fn with_every_part() -> pb::Message {
    let properties = [("region", "north"), ("raftlog:tombstone", "mine")];
    pb::Message {
        user_properties: properties.map(|(name, value)| (name.into(), value.into())).into(),
        ..message("t", "m", "body", |system| {
            system.tag = Some("paid".into());
            system.keys = vec!["order".into(), "ann".into()];
        })
    }
}

#[tokio::test]
async fn a_message_is_received_as_it_was_sent() {
    let (_cluster, ports) = start(1).await;
    let sent = with_every_part();
    send(&ports[0], sent.clone()).await;
    let (_, received) = ports[0].receive(poll("t", "g")).await;
    assert_eq!(received[0].user_properties, sent.user_properties);
    assert_eq!(system(&received[0]).keys, system(&sent).keys);
    let digest = system(&received[0]).body_digest.as_ref().unwrap();
    assert_eq!(digest.checksum, "841A2D689AD86BD1611447453C22C6FC");
}

#[tokio::test]
async fn a_record_is_received_as_a_message() {
    let (cluster, ports) = start(1).await;
    let headers = vec![Header { name: "from".into(), value: "grpc".into() }];
    let native = Record { tag: "new".into(), headers, ..grpc::keyed("bo", "native") };
    cluster.client().producer("t").unwrap().send(native).await.unwrap().await.unwrap();
    let (_, received) = ports[0].receive(poll("t", "g")).await;
    assert_eq!(received[0].user_properties["from"], "grpc");
    assert_eq!((system(&received[0]).tag(), &*system(&received[0]).keys[0]), ("new", "bo"));
}

#[tokio::test]
async fn a_groups_dead_letter_topic_has_the_name_that_rocketmq_gives_it() {
    let (cluster, ports) = start(1).await;
    send(&ports[0], plain("m")).await;
    ports[0].receive(poll("t", "g")).await;
    let details = cluster.client().describe_subscription("t", "g").await.unwrap();
    assert_eq!(details.settings.unwrap().dead_letter_topic, "%DLQ%g");
}

#[tokio::test]
async fn a_message_is_found_by_each_of_its_keys() {
    let (cluster, ports) = start(1).await;
    send(&ports[0], with_every_part()).await;
    for key in ["order", "ann"] {
        assert_eq!(grpc::words(&cluster.client().find("t", key, None, 9).await.unwrap()), "body");
    }
}

#[tokio::test]
async fn a_message_is_erased_by_any_of_its_keys() {
    let (cluster, ports) = start(1).await;
    let client = cluster.client();
    send(&ports[0], with_every_part()).await;
    client.erase_key("t", "ann").await.unwrap();
    assert_eq!(client.find("t", "order", None, 9).await.unwrap(), []);
}

/// A poll for one message that the filter selects.
fn filtered(kind: pb::filter::Type, expression: &str) -> pb::Poll {
    let filter = pb::Filter { r#type: kind.into(), expression: expression.into() };
    pb::Poll { filter_expression: Some(filter), batch_size: 1, ..poll("t", "g") }
}

#[tokio::test]
async fn a_new_filter_applies_from_the_groups_position() {
    let (_cluster, ports) = start(1).await;
    for (id, tag) in [("1", "blue"), ("2", "red"), ("3", "red"), ("4", "blue")] {
        send(&ports[0], message("t", id, id, |it| it.tag = Some(tag.into()))).await;
    }
    let receive = async |tags| ports[0].receive(filtered(pb::filter::Type::Tag, tags)).await;
    assert_eq!(bodies(&receive(" red ").await.1), "2");
    assert_eq!(bodies(&receive("green||blue").await.1), "4");
    assert_eq!(receive("*").await.0.code(), Code::MessageNotFound);
}

#[tokio::test]
async fn an_sql_filter_is_refused() {
    let (_cluster, ports) = start(1).await;
    let (refusal, _) = ports[0].receive(filtered(pb::filter::Type::Sql, "a > 1")).await;
    assert_eq!(refusal.code(), Code::IllegalFilterExpression);
    assert!(refusal.message.contains("no SQL filters"), "{refusal:?}");
}

/// A push consumer's poll. Its retry has the same `attempt_id`.
fn pushed(attempt_id: &str) -> pb::Poll {
    pb::Poll { auto_renew: true, attempt_id: Some(attempt_id.into()), ..poll("t", "g") }
}

/// A leader and a follower. A push consumer has got the messages `a`, `b` and `c` from the first node.
async fn with_pushed_messages() -> (Cluster, Vec<RocketMq>, Vec<pb::Message>) {
    let (cluster, ports) = start(2).await;
    ports[0].send(["a", "b", "c"].map(plain).into()).await.unwrap();
    cluster.run("subscription create t g --max-attempts 1", "").await.ok();
    let (_, held) = ports[0].receive(pushed("1")).await;
    assert_eq!(bodies(&held), "a b c");
    (cluster, ports, held)
}

fn handle(message: &pb::Message) -> String {
    system(message).receipt_handle().to_owned()
}

async fn ack(port: &RocketMq, handles: &[String]) -> pb::AckResults {
    let entry =
        |handle: &String| pb::acks::Ack { receipt_handle: handle.clone(), ..Default::default() };
    let acks = pb::Acks { entries: handles.iter().map(entry).collect() };
    port.service.clone().ack_message(acks).await.unwrap().into_inner()
}

async fn postpone_by_an_hour(port: &RocketMq, message: &pb::Message) -> pb::Postponed {
    let postponement = pb::Postponement {
        receipt_handle: handle(message),
        invisible_duration: Duration::from_secs(3600).try_into().ok(),
    };
    port.service.clone().change_invisible_duration(postponement).await.unwrap().into_inner()
}

#[tokio::test]
async fn a_push_consumer_gets_a_lost_answer_again_from_any_node() {
    let (_cluster, ports, held) = with_pushed_messages().await;
    for port in &ports {
        assert_eq!(port.receive(pushed("1")).await.1, held);
    }
    assert_eq!(ports[0].receive(pushed("2")).await.1, []);
}

#[tokio::test]
async fn each_acknowledgement_of_a_request_gets_its_own_code() {
    let (_cluster, ports, held) = with_pushed_messages().await;
    let results = ack(&ports[1], &[handle(&held[0]), "made up".into()]).await;
    let statuses = [&results.status, &results.entries[0].status, &results.entries[1].status];
    assert_eq!(
        statuses.map(code),
        [Code::InvalidReceiptHandle, Code::Ok, Code::InvalidReceiptHandle]
    );
}

#[tokio::test]
async fn a_postponed_message_keeps_its_handle() {
    let (_cluster, ports, held) = with_pushed_messages().await;
    let postponed = postpone_by_an_hour(&ports[1], &held[1]).await;
    assert_eq!((code(&postponed.status), postponed.receipt_handle), (Code::Ok, handle(&held[1])));
}

#[tokio::test]
async fn a_push_consumer_that_leaves_gives_up_the_messages_that_it_has_not_settled() {
    let (_cluster, ports, held) = with_pushed_messages().await;
    ack(&ports[1], &[handle(&held[0])]).await;
    postpone_by_an_hour(&ports[1], &held[1]).await;
    let farewell = ports[0].request(pb::Presence::default());
    ports[0].service.clone().notify_client_termination(farewell).await.unwrap();
    assert_eq!(bodies(&ports[1].receive(poll("t", "g")).await.1), "c");
}

#[tokio::test]
async fn a_new_leader_gives_a_repeated_receive_the_leases_that_the_last_one_granted() {
    let (mut cluster, ports) = start(3).await;
    ports[0].send(["a", "b"].map(plain).into()).await.unwrap();
    let leader = cluster.leader().await;
    let (_, first) = ports[leader].receive(pushed("1")).await;
    assert_eq!(bodies(&first), "a b");
    cluster.nodes[leader].kill();
    assert_eq!(ports[(leader + 1) % 3].receive(pushed("1")).await.1, first);
}

#[tokio::test]
async fn a_bad_message_fails_its_whole_request_with_its_own_code() {
    let (cluster, ports) = start(1).await;
    let with = |adjust: fn(&mut SystemProperties)| message("t", "m", "x", adjust);
    fn at(seconds: i64) -> Option<prost_types::Timestamp> {
        Some(prost_types::Timestamp { seconds, nanos: 0 })
    }
    let crowded =
        pb::Message { user_properties: [("a".into(), "x".repeat(70_000))].into(), ..plain("m") };
    for (bad, expected) in [
        (message("t", "m", "", |_| ()), Code::BadRequest),
        (message("t", "m", vec![0; (4 << 20) + 1], |_| ()), Code::MessageBodyTooLarge),
        (message("t", "m", vec![0; 9 << 20], |_| ()), Code::MessageBodyTooLarge),
        (message("", "m", "x", |_| ()), Code::IllegalTopic),
        (message("t", "", "x", |_| ()), Code::IllegalMessageId),
        (with(|it| it.tag = Some("a|b".into())), Code::IllegalMessageTag),
        (with(|it| it.keys = vec![String::new()]), Code::IllegalMessageKey),
        (with(|it| it.keys = vec![String::new(); 1_000_000]), Code::MessagePropertiesTooLarge),
        (crowded, Code::MessagePropertiesTooLarge),
        (with(|it| it.set_message_type(MessageType::Fifo)), Code::IllegalMessageGroup),
        (with(|it| it.delivery_timestamp = at(i64::MAX)), Code::IllegalDeliveryTime),
        (
            with(|it| (it.delivery_timestamp, it.message_group) = (at(1), Some("g".into()))),
            Code::MessagePropertyConflictWithType,
        ),
        (with(|it| it.message_type = 6), Code::Unsupported),
    ] {
        let receipts = ports[0].send(vec![bad, plain("good")]).await.unwrap();
        assert_eq!(
            [&receipts.status, &receipts.entries[0].status].map(code),
            [expected; 2],
            "{receipts:?}"
        );
    }
    assert_eq!(
        code(&ports[0].send(vec![plain("m"); 1001]).await.unwrap().status),
        Code::BadRequest
    );
    assert_eq!(cluster.client().topics().await.unwrap(), []);
}

#[tokio::test]
async fn a_route_repeats_the_clients_addresses_unless_the_nodes_advertise_theirs() {
    let mut cluster = Cluster::of(3).with_rocketmq().build();
    for (number, node) in (1..).zip(&mut cluster.nodes[..2]) {
        node.settings.push(format!("rocketmq_advertise=127.0.0.{number}:8081"));
    }
    cluster.start_all().await;
    let hosts = async |node: usize| {
        let addresses = vec![pb::endpoints::Address { host: "given".into(), port: 1 }];
        let query = pb::RouteQuery {
            topic: resource("absent"),
            endpoints: Some(pb::Endpoints { scheme: 3, addresses }),
        };
        let mut route = RocketMq::connect(&cluster.nodes[node])
            .service
            .query_route(query)
            .await
            .unwrap()
            .into_inner();
        let addresses = route.message_queues.remove(0).broker.unwrap().endpoints.unwrap().addresses;
        Vec::from_iter(addresses.into_iter().map(|it| it.host))
    };
    assert_eq!(hosts(2).await, ["given"]);
    wait_until("both addresses", async || hosts(1).await == ["127.0.0.1", "127.0.0.2"]).await;
}

#[tokio::test]
async fn a_client_that_cannot_use_a_list_of_addresses_gets_a_queue_at_each_node() {
    for (hosts, languages) in
        [(["127.0.0.1", "127.0.0.2"], &["HTTP", "DOTNET"][..]), (["alpha", "beta"], &["JAVA"])]
    {
        let mut cluster = Cluster::of(2).with_rocketmq().build();
        for (host, node) in hosts.iter().zip(&mut cluster.nodes) {
            node.settings.push(format!("rocketmq_advertise={host}:8081"));
        }
        cluster.start_all().await;
        for language in languages {
            let mut port = RocketMq::connect(&cluster.nodes[0]);
            port.headers.push(("x-mq-language", language.to_string()));
            let brokers = cluster_tests::wait_for("both nodes", async || {
                let query = port.request(pb::RouteQuery { topic: resource("t"), endpoints: None });
                let queues =
                    port.service.query_route(query).await.unwrap().into_inner().message_queues;
                let brokers = Vec::from_iter(queues.into_iter().filter_map(|queue| queue.broker));
                <[_; 2]>::try_from(brokers).ok()
            })
            .await;
            assert_ne!(brokers[0].name, brokers[1].name);
            for (broker, host) in brokers.into_iter().zip(hosts) {
                let address = pb::endpoints::Address { host: host.into(), port: 8081 };
                assert_eq!(broker.endpoints.unwrap().addresses, [address]);
            }
        }
    }
}

/// Each token's name, its rights beyond appending, and the HMAC-SHA1 of `now` under its secret.
const SIGNED_TOKENS: [(&str, &str, &str); 3] = [
    ("sender", "", "f47a42d029e0a0c7cee8f14417d74a5df5dbd474"),
    ("stranger", "", "bd6c3b6df3f30f1b1a4419537542bb703b1228bd"),
    ("reader", "read = ['']", "be8cd519ee2d6a90d5752411324bc6fb284ed0d0"),
];

fn tokens_file(tokens: &[(&str, &str, &str)]) -> String {
    let entry = |(name, rights, _): &(&str, &str, &str)| {
        format!(
            "[[token]]\nname = '{name}'\nsecret = 'the-secret-of-{name}'\nappend = ['']\n{rights}\n"
        )
    };
    tokens.iter().map(entry).collect()
}

#[tokio::test]
async fn a_token_that_only_appends_is_never_shown_anothers_open_transaction() {
    let mut cluster = Cluster::of(1).with_rocketmq().build();
    let file = cluster.root.path().join("tokens.toml");
    std::fs::write(&file, tokens_file(&SIGNED_TOKENS)).unwrap();
    let node = &mut cluster.nodes[0];
    node.settings.push(format!("auth.tokens={}", file.display()));
    node.credentials = node.credentials.clone().with_token("the-secret-of-reader").unwrap();
    cluster.start_all().await;
    let [sender, stranger, reader] = SIGNED_TOKENS.map(|(name, _, signature)| {
        let authorization = format!("MQv2-HMAC-SHA1 Credential={name}, Signature={signature}");
        let headers = vec![("authorization", authorization), ("x-mq-date-time", "now".into())];
        RocketMq { headers, ..RocketMq::connect(&cluster.nodes[0]) }
    });

    let mut strangers_stream = stranger.telemetry(&["t"]).await.unwrap();
    send(&sender, message("t", "senders", "private", in_transaction)).await;
    send(&stranger, message("t", "strangers", "own", in_transaction)).await;
    assert_eq!(next_check(&mut strangers_stream).await.unwrap().0, "strangers");
    let mut readers_stream = reader.telemetry(&["t"]).await.unwrap();
    let shown = async { while next_check(&mut readers_stream).await.unwrap().0 != "senders" {} };
    tokio::time::timeout(PATIENCE, shown).await.unwrap();

    std::fs::write(&file, tokens_file(&SIGNED_TOKENS[..1])).unwrap();
    cluster.nodes[0].configure("").await;
    let ended = async {
        while let Some((id, _)) = next_check(&mut strangers_stream).await {
            assert_eq!(id, "strangers");
        }
    };
    tokio::time::timeout(PATIENCE, ended).await.unwrap();
}
