//! Following many partitions of a topic over a fixed number of streams.

use std::collections::BTreeMap;
use std::fs;

use cluster_tests::Cluster;
use cluster_tests::grpc::*;
use raftlog_client::{Client, PartitionedConsumer, Reason, Record, Start, partition_name};
use raftlog_proto::v1::{FollowPartitionsRequest, PartitionPage, PartitionStart, partition_start};
use tonic::transport::{Certificate, Channel, ClientTlsConfig};

async fn with_partitions(nodes: usize, partitions: u32) -> Cluster {
    let cluster = Cluster::of(nodes).start().await;
    cluster.run(&format!("topic create t --partitions {partitions}"), "").await.ok();
    cluster
}

async fn put(client: &Client, partition: u32, value: &'static str) {
    client.append(&partition_name("t", partition), vec![record(value)]).await.unwrap();
}

/// The values of the next `count` records, by partition.
async fn take(consumer: &mut PartitionedConsumer, count: usize) -> Vec<(u32, String)> {
    let mut records = BTreeMap::<u32, Vec<_>>::new();
    while records.values().flatten().count() < count {
        let (partition, page) = consumer.next_page().await.unwrap();
        records.entry(partition).or_default().extend(page);
    }
    records.into_iter().map(|(partition, records)| (partition, words(&records))).collect()
}

fn request(partitions: impl IntoIterator<Item = u32>) -> FollowPartitionsRequest {
    let from_oldest = |partition| PartitionStart { partition, ..PartitionStart::default() };
    let partitions = partitions.into_iter().map(from_oldest).collect();
    FollowPartitionsRequest { topic: "t".into(), partitions, ..FollowPartitionsRequest::default() }
}

/// A connection carries 1,024 calls, so these consumers could not have one for each partition.
#[tokio::test]
async fn consumers_of_a_thousand_partitions_share_a_connection_through_a_failover_and_growth() {
    let mut cluster = with_partitions(3, 990).await;
    let leader = cluster.leader().await;
    let mut endpoints = cluster.endpoints();
    endpoints.swap(0, leader);
    let client = Client::new(endpoints).unwrap();
    let mut consumers = [(); 3].map(|()| client.partitioned_consumer("t", Start::Oldest));
    for partition in [0, 1, 989] {
        put(&client, partition, "a").await;
    }
    for consumer in &mut consumers {
        assert_eq!(take(consumer, 3).await, [(0, "a".into()), (1, "a".into()), (989, "a".into())]);
    }

    put(&client, 989, "b").await;
    cluster.nodes[leader].kill();
    cluster.run("topic update t --partitions 1000", "").await.ok();
    put(&client, 989, "c").await;
    put(&client, 999, "d").await;
    let expected = [(989, "b c".into()), (999, "d".into())];
    let taken =
        futures_util::future::join_all(consumers.iter_mut().map(|consumer| take(consumer, 3)))
            .await;
    assert!(taken.iter().all(|taken| *taken == expected), "{taken:?}");
}

#[tokio::test]
async fn only_the_first_response_has_a_page_for_every_partition() {
    let cluster = with_partitions(1, 1000).await;
    let client = cluster.client();
    for partition in [3, 4] {
        put(&client, partition, "a").await;
    }
    let one_record_at_a_time = FollowPartitionsRequest { max_bytes: 1, ..request(0..1000) };
    let mut log = connect(&cluster.nodes[0]);
    let mut responses = log.follow_partitions(one_record_at_a_time).await.unwrap().into_inner();
    let mut next = async || loop {
        let pages = responses.message().await.unwrap().unwrap().pages;
        let summary = |page: PartitionPage| (page.partition, words(&page.page.unwrap().records));
        if !pages.is_empty() {
            break Vec::from_iter(pages.into_iter().map(summary));
        }
    };
    let value = |partition| if partition == 3 { "a".to_owned() } else { String::new() };
    assert_eq!(
        next().await,
        Vec::from_iter((0..1000).map(|partition| (partition, value(partition))))
    );
    assert_eq!(next().await, [(4, "a".into())]);
    put(&client, 700, "b").await;
    assert_eq!(next().await, [(700, "b".into())]);
}

#[tokio::test]
async fn a_request_for_no_partition_a_missing_one_or_one_twice_is_refused() {
    let cluster = with_partitions(1, 3).await;
    let mut log = connect(&cluster.nodes[0]);
    for (partitions, reason) in [
        (vec![], Reason::InvalidRequest),
        (vec![1, 2, 1], Reason::InvalidRequest),
        (vec![1, 3], Reason::TopicNotFound),
        (vec![u32::MAX], Reason::TopicNotFound),
        (vec![1; 1001], Reason::TooLarge),
    ] {
        assert_eq!(failure(log.follow_partitions(request(partitions)).await).reason(), reason);
    }
}

#[tokio::test]
async fn a_stream_never_goes_on_in_a_topic_that_is_made_again() {
    let cluster = with_partitions(1, 2).await;
    let mut log = connect(&cluster.nodes[0]);
    let mut responses = log.follow_partitions(request([1])).await.unwrap().into_inner();
    let topic_id = responses.message().await.unwrap().unwrap().pages[0].topic_id;
    cluster.run("topic delete t --yes", "").await.ok();
    cluster.run("topic create t --partitions 2", "").await.ok();
    let ending = loop {
        if let ending @ Err(_) = responses.message().await {
            break failure(ending);
        }
    };
    assert_eq!(ending.reason(), Reason::TopicNotFound);

    let start = Some(partition_start::Start::Offset(0));
    let partitions = vec![PartitionStart { partition: 1, start, topic_id }];
    let resumed =
        log.follow_partitions(FollowPartitionsRequest { partitions, ..request([]) }).await;
    assert_eq!(failure(resumed).reason(), Reason::TopicNotFound);
}

#[tokio::test]
async fn a_trimmed_position_is_an_error_that_stops_no_other_partition() {
    let cluster = with_partitions(1, 3).await;
    let client = cluster.client();
    put(&client, 1, "gone").await;
    client.truncate_topic("t", Some(1), 1).await.unwrap();
    let mut consumer = client.partitioned_consumer("t", Start::Offset(0));
    assert_eq!(consumer.next_page().await.unwrap_err().reason(), Some(Reason::OffsetOutOfRange));

    put(&client, 2, "a").await;
    let (partition, records) = loop {
        match consumer.next_page().await {
            Ok(page) => break page,
            Err(error) => assert_eq!(error.reason(), Some(Reason::OffsetOutOfRange)),
        }
    };
    assert_eq!((partition, words(&records)), (2, "a".into()));
}

#[tokio::test]
async fn a_consumer_keeps_to_its_starts_and_tags() {
    let cluster = with_partitions(1, 3).await;
    let client = cluster.client();
    let tagged = |(value, tag): (&'static str, &str)| Record { tag: tag.into(), ..record(value) };
    let records = [("a", "x"), ("b", "x"), ("c", "y")].map(tagged);
    for partition in ["t#1", "t#2"] {
        client.append(partition, records.to_vec()).await.unwrap();
    }
    let consumer = client.partitioned_consumer("t", Start::Last(2));
    let mut consumer = consumer.with_starts([(2, Start::Oldest)]).with_tags(["x"]);
    assert_eq!(take(&mut consumer, 3).await, [(1, "b".into()), (2, "a b".into())]);
    assert_eq!(consumer.position(1), Some(3));
}

#[tokio::test]
async fn the_read_command_follows_a_thousand_partitions_and_commits_only_where_it_has_read() {
    let cluster = with_partitions(1, 1000).await;
    let client = cluster.client();
    for value in ["a", "b"] {
        put(&client, 999, value).await;
        let printed = cluster.run("read t --follow --group g --count 1", "").await.ok();
        assert_eq!(printed, format!("{value}\n"));
    }
    let positions = client.groups().await.unwrap();
    let positions =
        Vec::from_iter(positions.iter().map(|position| (&*position.topic, position.offset)));
    assert_eq!(positions, [("t#999", 2)]);
}

#[tokio::test]
async fn following_partitions_takes_the_right_to_read_their_topic() {
    const SECRET: &str = "0123456789abcdef0123456789abcdef";
    let mut cluster = Cluster::of(1).build();
    cluster.secure().await;
    let tokens = fs::read_to_string(cluster.secret("tokens.toml")).unwrap();
    let grant =
        format!("[[token]]\nname = 'w'\nsecret = '{SECRET}'\nappend = ['t']\nread = ['u']\n");
    fs::write(cluster.secret("tokens.toml"), tokens + &grant).unwrap();
    cluster.start_all().await;
    cluster.run("topic create t --partitions 2", "").await.ok();

    let authority = Certificate::from_pem(fs::read(cluster.secret("ca.pem")).unwrap());
    let endpoint = Channel::from_shared(format!("https://{}", cluster.nodes[0].address)).unwrap();
    let endpoint = endpoint.tls_config(ClientTlsConfig::new().ca_certificate(authority)).unwrap();
    let mut log = Log::new(endpoint.connect_lazy());
    assert_eq!(
        failure(log.follow_partitions(request([1])).await).reason(),
        Reason::Unauthenticated
    );
    let mut with_token = tonic::Request::new(request([1]));
    with_token.metadata_mut().insert("authorization", format!("Bearer {SECRET}").parse().unwrap());
    assert_eq!(failure(log.follow_partitions(with_token).await).reason(), Reason::PermissionDenied);
}
