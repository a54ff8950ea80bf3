//! The RocketMQ port, call by call. `cluster-tests/clients` runs the official client.

mod consumers;
mod transactions;

use cluster_tests::rocketmq::pb::{self, Code, MessageType, SystemProperties};
use cluster_tests::rocketmq::{RocketMq, code, message, poll, resource};
use cluster_tests::{Cluster, grpc, wait_until};
use raftlog_client::{Header, Record};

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
    Vec::from_iter(messages.iter().map(|message| String::from_utf8_lossy(&message.body))).join(" ")
}

#[tokio::test]
async fn a_retry_is_recognised_through_a_failover() {
    let (mut cluster, ports) = start(3).await;
    let leader = cluster.leader().await;
    let follower = cluster.others(leader)[0];
    let offsets = async |ids: &str| {
        let receipts = ports[follower].send(ids.split(' ').map(plain).collect()).await.unwrap();
        assert_eq!(code(&receipts.status), Code::Ok, "{receipts:?}");
        Vec::from_iter(receipts.entries.iter().map(|receipt| receipt.offset))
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
        (with(|system| system.tag = Some("a|b".into())), Code::IllegalMessageTag),
        (with(|system| system.keys = vec![String::new()]), Code::IllegalMessageKey),
        (
            with(|system| system.keys = vec![String::new(); 1_000_000]),
            Code::MessagePropertiesTooLarge,
        ),
        (crowded, Code::MessagePropertiesTooLarge),
        (with(|system| system.set_message_type(MessageType::Fifo)), Code::IllegalMessageGroup),
        (with(|system| system.delivery_timestamp = at(i64::MAX)), Code::IllegalDeliveryTime),
        (
            with(|system| {
                system.delivery_timestamp = at(1);
                system.message_group = Some("g".into());
            }),
            Code::MessagePropertyConflictWithType,
        ),
        (with(|system| system.message_type = 6), Code::Unsupported),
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
        Vec::from_iter(addresses.into_iter().map(|address| address.host))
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
