//! Each call and each page takes its own right, and shows a token only what it may see.

use std::fs;
use std::time::Duration;

use cluster_tests::grpc::*;
use cluster_tests::queue::{settlement, subscription};
use cluster_tests::{Cluster, Node};
use raftlog_client::{Action, Client, Delivery, Error, Reason, Start, Transaction};

use super::{READER, WRITER, client, https, read, start};

/// The names of the calls that were not refused for `reason`.
async fn allowed(client: &Client, topic: &str, reason: Reason) -> Vec<&'static str> {
    let stream = async { client.producer(topic)?.send(record("x")).await?.await };
    let outcomes: [(&str, Result<(), Error>); 17] = [
        ("stream", stream.await.map(drop)),
        (
            "append",
            client.append_at(topic, std::time::UNIX_EPOCH, vec![record("x")]).await.map(drop),
        ),
        ("read", client.read(topic, Start::Oldest, 1).await.map(drop)),
        ("follow", client.consumer(topic, Start::Oldest).poll().await.map(drop)),
        ("find", client.find(topic, "k", None, 1).await.map(drop)),
        ("commit", client.commit_offset("g", topic, 0).await),
        ("fetch", client.fetch_offset("g", topic).await.map(drop)),
        ("describe", client.describe_topic(topic).await.map(drop)),
        ("producer", client.describe_producer(topic, "p").await.map(drop)),
        ("topics", client.topics().await.map(drop)),
        ("groups", client.groups().await.map(drop)),
        ("status", client.status().await.map(drop)),
        ("versions", client.describe_cluster().await.map(drop)),
        ("upgrade", client.finish_upgrade().await.map(drop)),
        ("remove", client.remove_member("n9").await),
        ("transfer", client.transfer_leader("n9").await),
        ("backup", client.backup().await.map(drop)),
    ];
    let passed = outcomes
        .into_iter()
        .filter(|(_, outcome)| outcome.as_ref().err().and_then(Error::reason) != Some(reason));
    passed.map(|(name, _)| name).collect()
}

/// A node with the topic `t` and the group `other`, and a client whose token reads `t` and lists
/// the groups that begin with `own.`.
async fn with_a_reader_of_its_own_groups() -> (Cluster, Client) {
    let mut cluster = Cluster::of(1).build();
    cluster.secure().await;
    let grant =
        format!("[[token]]\nname = 'r'\nsecret = '{READER}'\nread = ['t']\ngroups = ['own.']\n");
    fs::write(cluster.secret("tokens.toml"), read(&cluster, "tokens.toml") + &grant).unwrap();
    cluster.start_all().await;
    cluster.run("append t", "x").await.ok();
    cluster.client().commit_offset("other", "t", 0).await.unwrap();
    let reader = client(&cluster, 0, Some(READER));
    (cluster, reader)
}

#[track_caller]
fn assert_all_denied(outcomes: impl IntoIterator<Item = Result<(), Error>>) {
    for (number, outcome) in outcomes.into_iter().enumerate() {
        assert_eq!(outcome.unwrap_err().reason(), Some(Reason::PermissionDenied), "{number}");
    }
}

#[tokio::test]
async fn managing_takes_more_than_the_right_to_read() {
    let (_cluster, reader) = with_a_reader_of_its_own_groups().await;
    assert_all_denied([
        reader.create_topic("t2", Default::default()).await,
        reader.update_topic("t", Default::default()).await,
        reader.truncate_topic("t", None, 1).await,
        reader.erase_key("t", "k").await,
        reader.delete_topic("t").await,
        reader.topic_details("u").await.map(drop),
        reader.measure_topic("u", Default::default()).await.map(drop),
        reader.delayed(Some("u")).await.map(drop),
        reader.cancel_delayed("t", &[1]).await.map(drop),
        reader.start_cleaning().await.map(drop),
        reader.describe_cleaning(None).await.map(drop),
        reader.archive_files(Some("u")).await.map(drop),
        reader.describe_lost_file("f").await.map(drop),
        reader.give_up_file("f").await,
        reader.measure_release("c").await.map(drop),
        reader.release_cluster("c").await.map(drop),
        reader.delete_group("own.a").await,
    ]);
}

#[tokio::test]
async fn a_token_keeps_to_the_groups_that_it_lists() {
    let (_cluster, reader) = with_a_reader_of_its_own_groups().await;
    assert_all_denied([
        reader.commit_offset("other", "t", 1).await,
        reader.fetch_offset("other", "t").await.map(drop),
        reader.reset_group("other", "t", None, Start::Last(0)).await.map(drop),
    ]);
    reader.reset_group("own.a", "t", None, Start::Last(0)).await.unwrap();
    let positions = reader.groups().await.unwrap().into_iter();
    let listed = Vec::from_iter(positions.map(|position| (position.group, position.offset)));
    assert_eq!(listed, [("own.a".to_owned(), 1)]);
}

/// The group `auditors` has a position in `orders.eu`, which the two tokens cover, and one in
/// `payroll`, which they do not.
async fn with_two_topics(size: usize) -> Cluster {
    let cluster = start(size).await;
    for topic in ["orders.eu", "payroll"] {
        cluster.run(&format!("append {topic}"), "x").await.ok();
        cluster.client().commit_offset("auditors", topic, 0).await.unwrap();
    }
    cluster
}

#[tokio::test]
async fn no_call_is_served_without_a_known_token() {
    let cluster = with_two_topics(2).await;
    let follower = cluster.follower().await;
    for token in [None, Some("not-the-writers-own-secret")] {
        let client = client(&cluster, follower, token);
        assert_eq!(allowed(&client, "orders.eu", Reason::Unauthenticated).await, [""; 0]);
    }
}

#[tokio::test]
async fn each_call_takes_its_right_even_through_a_follower() {
    let cluster = with_two_topics(2).await;
    let follower = cluster.follower().await;
    for (token, topic, expected) in [
        (WRITER, "orders.eu", "stream append describe producer topics groups status versions"),
        (
            READER,
            "orders.eu",
            "read follow find commit fetch describe producer topics groups status versions",
        ),
        (WRITER, "payroll", "topics groups status versions"),
        (READER, "payroll", "topics groups status versions"),
    ] {
        let client = client(&cluster, follower, Some(token));
        assert_eq!(allowed(&client, topic, Reason::PermissionDenied).await.join(" "), expected);
    }
    assert_eq!(cluster.run("read payroll", "").await.ok(), "x\n");
}

#[tokio::test]
async fn a_listing_has_only_what_its_token_may_see() {
    let cluster = with_two_topics(2).await;
    let follower = cluster.follower().await;
    for token in [WRITER, READER] {
        let client = client(&cluster, follower, Some(token));
        assert!(client.topics().await.unwrap().iter().map(|topic| &topic.name).eq(["orders.eu"]));
        let positions = client.groups().await.unwrap();
        assert!(positions.iter().all(|position| position.topic == "orders.eu" && token == READER));
    }
}

#[tokio::test]
async fn a_page_names_only_what_its_token_may_see() {
    let cluster = with_two_topics(1).await;
    let admin = read(&cluster, "admin.token");
    for (token, expected) in
        [(None, [false; 3]), (Some(READER), [true, true, false]), (Some(&*admin), [true; 3])]
    {
        let shown =
            https(&cluster, "/metrics", token).await.0 + &https(&cluster, "/", token).await.0;
        assert!(shown.contains("raftlog_is_leader"));
        assert_eq!(["auditors", "orders.eu", "payroll"].map(|name| shown.contains(name)), expected);
        let shown =
            https(&cluster, "/topics", token).await.0 + &https(&cluster, "/groups", token).await.0;
        assert_eq!(["auditors", "orders.eu", "payroll"].map(|name| shown.contains(name)), expected);
    }
}

#[tokio::test]
async fn a_page_of_records_takes_the_right_to_read() {
    let cluster = with_two_topics(1).await;
    for path in ["/topics/orders.eu", "/record?topic=orders.eu&offset=0"] {
        for (token, status) in [(None, 401), (Some(WRITER), 403), (Some(READER), 200)] {
            let (page, _) = https(&cluster, path, token).await;
            assert!(page.starts_with(&format!("HTTP/1.0 {status}")), "{page}");
            assert_eq!(page.contains("<article>"), status == 200);
        }
    }
}

#[tokio::test]
async fn a_wrong_token_is_refused_even_by_a_page_that_needs_none() {
    let cluster = start(1).await;
    assert!(https(&cluster, "/metrics", Some("wrong")).await.0.starts_with("HTTP/1.0 401"));
}

#[tokio::test]
async fn no_secret_reaches_a_nodes_log() {
    let cluster = with_two_topics(2).await;
    let follower = cluster.follower().await;
    for token in [WRITER, READER, "not-the-writers-own-secret"] {
        for topic in ["orders.eu", "payroll"] {
            allowed(&client(&cluster, follower, Some(token)), topic, Reason::PermissionDenied)
                .await;
        }
    }
    let admin = read(&cluster, "admin.token");
    for token in [WRITER, READER, "not-the-writers-own-secret", &admin] {
        for path in [
            "/",
            "/metrics",
            "/topics",
            "/groups",
            "/topics/orders.eu",
            "/record?topic=orders.eu&offset=0",
        ] {
            https(&cluster, path, Some(token)).await;
        }
    }
    for log in cluster.nodes.iter().map(Node::log) {
        assert!(!log.contains("own-secret") && !log.contains(admin.trim()));
    }
}

#[tokio::test]
async fn a_revoked_token_ends_its_open_streams() {
    let mut cluster = start(1).await;
    let producer = client(&cluster, 0, Some(WRITER)).producer("orders.eu").unwrap();
    let mut consumer = client(&cluster, 0, Some(READER)).consumer("orders.eu", Start::Oldest);
    producer.send(record("x")).await.unwrap().await.unwrap();
    consumer.next().await.unwrap();

    let tokens = read(&cluster, "tokens.toml")
        .replace(WRITER, "another-secret-altogether")
        .replace("read = ['orders.']", "");
    fs::write(cluster.secret("tokens.toml"), tokens).unwrap();
    cluster.nodes[0].configure("").await;
    assert_eq!(
        producer.send(record("y")).await.unwrap().await.unwrap_err().reason(),
        Some(Reason::Unauthenticated)
    );
    assert_eq!(consumer.next().await.unwrap_err().reason(), Some(Reason::PermissionDenied));
}

/// The reader holds a lease on a record of `orders.eu`, in the subscription `s`. Returns the
/// writer's client, the reader's, and the delivery.
async fn with_a_lease(cluster: &Cluster) -> (Client, Client, Delivery) {
    let [writer, reader] = [WRITER, READER].map(|token| client(cluster, 0, Some(token)));
    writer.producer("orders.eu").unwrap().send(record("a")).await.unwrap().await.unwrap();
    let held = reader.receive("orders.eu", "s", 1, Duration::ZERO).await.unwrap().remove(0);
    (writer, reader, held)
}

fn invoice_for(held: &Delivery) -> Transaction {
    Transaction::new().append("orders.billed", vec![record("b")]).ack(held.lease.clone())
}

#[tokio::test]
async fn a_subscription_takes_the_right_to_read() {
    let cluster = start(1).await;
    let (writer, reader, held) = with_a_lease(&cluster).await;
    assert_all_denied([
        writer.receive("orders.eu", "s", 1, Duration::ZERO).await.map(drop),
        writer.settle(vec![settlement(&held, Action::Ack)]).await.map(drop),
        writer.describe_subscription("orders.eu", "s").await.map(drop),
        writer.reset_subscription("orders.eu", "s", None, Start::Oldest).await.map(drop),
        writer.redrive("orders.eu", "s").await.map(drop),
        writer.transact(invoice_for(&held)).await.map(drop),
    ]);
    assert_eq!(reader.subscriptions(None).await.unwrap()[0].in_flight, 1);
}

#[tokio::test]
async fn a_subscription_gives_its_reader_no_other_right() {
    let cluster = start(1).await;
    let (_, reader, held) = with_a_lease(&cluster).await;
    let elsewhere = subscription(|settings| {
        settings.topic = "orders.eu".into();
        settings.dead_letter_topic = "payroll".into();
    });
    assert_all_denied([
        reader.transact(invoice_for(&held)).await.map(drop),
        reader.put_subscription(elsewhere).await.map(drop),
        reader.delete_subscription("orders.eu", "s").await.map(drop),
    ]);
    assert_eq!(reader.subscriptions(None).await.unwrap()[0].in_flight, 1);
}

#[tokio::test]
async fn a_subscription_is_named_only_to_a_token_that_reads_its_topic() {
    let cluster = start(1).await;
    let (writer, _, _) = with_a_lease(&cluster).await;
    assert_eq!(writer.subscriptions(None).await.unwrap(), []);
    for (token, is_named) in [(WRITER, false), (READER, true)] {
        let (metrics, _) = https(&cluster, "/metrics", Some(token)).await;
        assert_eq!(metrics.contains("subscription=\"s\""), is_named);
    }
}
