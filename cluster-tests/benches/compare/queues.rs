//! Work queues: a subscription beside a JetStream pull consumer with explicit acknowledgements.

use std::cell::Cell;
use std::time::{Duration, Instant};

use async_nats::jetstream::consumer::{AckPolicy, pull};
use bytes::Bytes;
use cluster_tests::load::{median, percentile_ms};
use cluster_tests::queue::settlement;
use cluster_tests::{Cluster, grpc};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use raftlog_client::{Action, Client, Delivery, Record, Subscription};
use rand::RngExt;

use crate::systems::{NAME, System, Writer};

const WORKERS: usize = 16;
const BATCH: usize = 100;
const RECORDS: usize = 200_000;
const KEYS: u32 = 10_000;
const VALUE: Bytes = Bytes::from_static(&[7; 256]);
const WAIT: Duration = Duration::from_millis(100);
const LONE_APPENDS: usize = 1000;

/// Has the workers take steps until they have acknowledged `RECORDS`. Returns their rate.
async fn rate(step: impl AsyncFn() -> usize) -> f64 {
    rustix::fs::sync();
    let began = Instant::now();
    let done = Cell::new(0);
    let took = Cell::new(None);
    let work = async |_| {
        while took.get().is_none() {
            let count = step().await;
            done.set(done.get() + count);
            took.set(took.get().or((done.get() >= RECORDS).then(|| began.elapsed())));
        }
    };
    join_all((0..WORKERS).map(work)).await;
    RECORDS as f64 / took.get().unwrap().as_secs_f64()
}

async fn nats() -> f64 {
    let running = System::Nats.start(&[]).await;
    let writer @ Writer::Nats(context) = running.writer() else { unreachable!() };
    let fill = |_| async { writer.append(vec![VALUE; BATCH]).await.unwrap() };
    stream::iter(0..RECORDS / BATCH).for_each_concurrent(4, fill).await;
    let config = pull::Config {
        durable_name: Some(NAME.into()),
        ack_policy: AckPolicy::Explicit,
        num_replicas: 3,
        // The default of 1,000 would hold some of the workers back.
        max_ack_pending: 100_000,
        ..Default::default()
    };
    let consumer = context.create_consumer_on_stream(config, NAME).await.unwrap();
    rate(async || {
        let batch = consumer.fetch().max_messages(BATCH).messages().await.unwrap();
        let messages: Vec<_> = batch.map(Result::unwrap).collect().await;
        // Only a batch's last acknowledgement waits for an answer.
        let Some((last, others)) = messages.split_last() else { return 0 };
        for message in others {
            message.ack().await.unwrap();
        }
        last.double_ack().await.unwrap();
        messages.len()
    })
    .await
}

#[derive(Clone, Copy, PartialEq)]
enum Ordering {
    Any,
    ByKey,
}

/// Starts a cluster with one subscription, and connects a client to its leader.
async fn start(ordering: Ordering) -> (Cluster, Client) {
    let mut cluster = Cluster::of(3).build();
    cluster.nodes.iter_mut().for_each(|node| node.settings.clear());
    cluster.start_all().await;
    let client = cluster.nodes[cluster.leader().await].client();
    let subscription = Subscription {
        topic: NAME.into(),
        name: NAME.into(),
        ordered_by_key: ordering == Ordering::ByKey,
        ..Subscription::default()
    };
    client.put_subscription(subscription).await.unwrap();
    (cluster, client)
}

async fn acknowledge(client: &Client, deliveries: Vec<Delivery>) -> usize {
    let ack = |delivery| settlement(delivery, Action::Ack);
    if deliveries.is_empty() {
        return 0;
    }
    let settled = client.settle(deliveries.iter().map(ack).collect()).await.unwrap();
    settled.into_iter().filter(|is_accepted| *is_accepted).count()
}

/// The rate, and the largest heap of a node afterwards in MiB.
async fn raftlog(backlog: usize, ordering: Ordering) -> (f64, f64) {
    let (mut cluster, client) = start(ordering).await;
    let producer = client.producer(NAME).unwrap();
    let mut rng = rand::rng();
    let mut last = None;
    for _ in 0..backlog / BATCH {
        let record =
            |_| Record { key: rng.random_range(0..KEYS).to_string().into(), ..grpc::record(VALUE) };
        last = Some(producer.send_batch((0..BATCH).map(record).collect()).await.unwrap());
    }
    last.unwrap().await.unwrap();
    let step = async || {
        acknowledge(&client, client.receive(NAME, NAME, BATCH as u32, WAIT).await.unwrap()).await
    };
    (rate(step).await, cluster.heap_mib() as f64)
}

/// The median of a lone append, and that of the time from its start to a waiting worker, in ms.
async fn delivery() -> (f64, f64) {
    let (cluster, client) = start(Ordering::Any).await;
    let log = grpc::connect(&cluster.nodes[cluster.leader().await]);
    let mut appends = Vec::new();
    let mut deliveries = Vec::new();
    let append = async |topic| {
        // The worker's call arrives meanwhile.
        tokio::time::sleep(Duration::from_millis(2)).await;
        let began = Instant::now();
        grpc::append(&log, grpc::batch_of(topic, vec![VALUE])).await.unwrap();
        began
    };
    for _ in 0..LONE_APPENDS {
        appends.push(append("unsubscribed").await.elapsed());
        let receive =
            async { (client.receive(NAME, NAME, 1, 10 * WAIT).await.unwrap(), Instant::now()) };
        let ((received, arrived), began) = tokio::join!(receive, append(NAME));
        deliveries.push(arrived - began);
        assert_eq!(acknowledge(&client, received).await, 1);
    }
    (percentile_ms(&mut appends, 0.5), percentile_ms(&mut deliveries, 0.5))
}

pub async fn run(rounds: u8) {
    let mut runs = Vec::new();
    for _ in 0..rounds {
        let nats = nats().await;
        let (plain, heap) = raftlog(RECORDS, Ordering::Any).await;
        let (ordered, _) = raftlog(RECORDS, Ordering::ByKey).await;
        let (deep, deep_heap) = raftlog(10 * RECORDS, Ordering::Any).await;
        let (append, delivery) = delivery().await;
        runs.push([nats, plain, heap, ordered, deep, deep_heap, append, delivery]);
    }
    let [nats, plain, heap, ordered, deep, deep_heap, append, delivery] =
        std::array::from_fn(|figure| median(runs.iter().map(|run| run[figure])));
    println!("nats             {nats:8.0} records/s");
    println!("raftlog          {plain:8.0} records/s ({:.2}x nats), heap {heap} MiB", plain / nats);
    println!("ordered by key   {ordered:8.0} records/s ({:.2}x raftlog)", ordered / plain);
    println!(
        "10x the backlog  {deep:8.0} records/s ({:.2}x raftlog), heap {deep_heap} MiB",
        deep / plain
    );
    println!(
        "append to worker {delivery:8.2} ms ({:.2}x a lone append of {append:.2} ms)",
        delivery / append
    );
}
