//! Measures for how long one client's appends pause while another makes a node work hard.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use cluster_tests::grpc::{self, Log};
use cluster_tests::{Cluster, Node};
use futures_util::{StreamExt, stream};
use raftlog_proto::v1::{AppendRequest, CommitOffsetRequest, ReadRequest, Record};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::sleep;

const FOLLOWERS: usize = 5000;
/// The limit on each of topics, producers and positions. The topic of the lone writer takes one.
const MAX_ITEMS: usize = 100_000 - 1;
const MAX_PENDING: usize = 1_000_000;

/// Runs `work` beside a lone writer, which has a thread and a connection of its own.
async fn measure(what: &str, cluster: &Cluster, work: impl AsyncFnOnce(&Node)) {
    let (leader, term) = cluster.leader_and_term().await;
    let address = format!("http://{}", cluster.nodes[leader].address);
    let (stop, mut stopped) = oneshot::channel::<()>();
    let write = async move {
        let log = Log::connect(address).await.unwrap();
        let mut longest = Duration::ZERO;
        while stopped.try_recv().is_err() {
            let began = Instant::now();
            grpc::append(&log, grpc::batch("lone", "x")).await.unwrap();
            longest = longest.max(began.elapsed());
            sleep(Duration::from_millis(2)).await;
        }
        longest
    };
    let writer = tokio::task::spawn_blocking(|| {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(write)
    });
    work(&cluster.nodes[leader]).await;
    stop.send(()).unwrap();
    let longest_ms = writer.await.unwrap().as_millis();
    let (_, last_term) = cluster.leader_and_term().await;
    let elections = last_term - term;
    println!("{what}: the longest append took {longest_ms} ms, {elections} elections");
}

async fn start() -> Cluster {
    Cluster::of(3).set("storage.segment_size=64MiB").start().await
}

async fn fan_out(tags: &[&str]) {
    let cluster = start().await;
    let leader = &cluster.nodes[cluster.leader().await];
    let tags = Vec::from_iter(tags.iter().map(|&tag| tag.to_owned()));
    let what = format!("{FOLLOWERS} followers with the tags {tags:?}");
    let first_offset = 0;
    let mut followers = JoinSet::new();
    for _ in 0..FOLLOWERS / 1000 {
        let mut log = grpc::connect(leader);
        for _ in 0..1000 {
            let request =
                ReadRequest { tags: tags.clone(), ..grpc::from("followed", first_offset) };
            followers.spawn(log.follow(request).await.unwrap().into_inner().count());
        }
    }
    measure(&what, &cluster, async |leader| {
        let records = vec![Record { tag: "common".into(), ..grpc::record(vec![1; 100]) }; 10_000];
        let batch = AppendRequest { records, ..grpc::batch("followed", "") };
        for _ in 0..4 {
            grpc::append(&grpc::connect(leader), batch.clone()).await.unwrap();
        }
        sleep(Duration::from_secs(5)).await;
    })
    .await;
}

async fn fill_the_state(log: &Log) {
    let create = async |number: usize| {
        let topic = format!("topic-{number}");
        let name = format!("application-{number}");
        let first_sequence = 0;
        grpc::append(log, grpc::produced(&name, first_sequence, grpc::batch(&topic, "x")))
            .await
            .unwrap();
        let position = CommitOffsetRequest { group: name, topic, offset: 1 };
        log.clone().commit_offset(position).await.unwrap();
    };
    stream::iter(0..MAX_ITEMS).for_each_concurrent(500, create).await;

    let tomorrow = SystemTime::now() + Duration::from_secs(24 * 3600);
    let deliver_at_ms = Some(tomorrow.duration_since(UNIX_EPOCH).unwrap().as_millis() as i64);
    let delayed = AppendRequest { deliver_at_ms, ..grpc::batch("topic-0", "x") };
    let requests = stream::repeat(delayed).take(MAX_PENDING);
    let answers = log.clone().append_stream(requests).await.unwrap().into_inner();
    answers.for_each(async |answer| drop(answer.unwrap())).await;
}

async fn at_the_limits() {
    let cluster = start().await;
    fill_the_state(&grpc::connect(&cluster.nodes[cluster.leader().await])).await;
    sleep(Duration::from_secs(5)).await;
    measure("nothing", &cluster, async |_| sleep(Duration::from_secs(5)).await).await;
    measure("five scrapes", &cluster, async |leader| {
        for _ in 0..5 {
            assert!(leader.http("/metrics").await.lines().count() > MAX_ITEMS);
        }
    })
    .await;
    measure("a checkpoint on each node", &cluster, async |leader| {
        let newest = || leader.files("checkpoints", "ckpt").pop();
        let log = grpc::connect(leader);
        let before = newest();
        while newest() == before {
            let filler = grpc::batch_of("topic-0", vec![vec![1; 100_000].into()]);
            grpc::append(&log, filler).await.unwrap();
        }
        sleep(Duration::from_secs(1)).await;
    })
    .await;
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    fan_out(&["rare"]).await;
    fan_out(&[]).await;
    at_the_limits().await;
}
