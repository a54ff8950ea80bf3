//! The clients of a run: producers with and without retries, readers, and a following consumer.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use raftlog_client::{Client, Producer, Start};
use raftlog_proto::v1::{AppendRequest, Consistency, ReadRequest, Record, StoredRecord};
use raftlog_proto::{Failure, Outcome, Reason, made_up_producer_id};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use super::applications::{Applications, now_ms};
use super::history::{Append, Fate, Find, History, KEYS, Read, Value};
use super::kafka::{Dial, KafkaClient};
use super::lifecycle::Lifecycle;
use super::pace::Pace;
use super::rocketmq::MessageProducer;
use super::throwaway_groups::ThrowawayGroups;
use super::throwaway_producers::ThrowawayProducers;
use super::workers::Workers;
use crate::PATIENCE;
use crate::grpc::{self, Log};
use crate::rocketmq::RocketMq;

pub const TOPIC: &str = "chaos";
/// Short enough that some attempts are given up while they may still commit.
const ATTEMPT_TIMEOUT: Duration = Duration::from_millis(700);

/// How hard the clients press a cluster.
pub struct Load {
    /// Every wait between two steps of a client is this many times longer.
    pub slowness: u32,
    /// The share of the records that are large enough to roll segments.
    pub large_share: f64,
    pub max_large_bytes: usize,
    /// Leaves out the clients that cannot go on once an acknowledged record is gone.
    pub may_lose_records: bool,
    /// The table of producers is small, and throwaway producers are to fill it.
    pub may_forget_producers: bool,
    /// With it, the table of positions is small, and throwaway Kafka groups are to fill it.
    pub groups_expire_after: Option<Duration>,
    /// How many groups commit on the gRPC port.
    pub max_groups: usize,
}

impl Default for Load {
    fn default() -> Self {
        Self {
            slowness: 1,
            large_share: 0.002,
            max_large_bytes: 400_000,
            may_lose_records: false,
            may_forget_producers: false,
            groups_expire_after: None,
            max_groups: usize::MAX,
        }
    }
}

pub struct Workload {
    pub clients: Arc<Clients>,
    applications: Applications,
    writers: Writers,
    readers: JoinSet<()>,
}

/// The clients that end by themselves when the run does.
#[derive(Default)]
struct Writers {
    tasks: JoinSet<()>,
    names: Vec<(&'static str, AbortHandle)>,
}

impl Writers {
    fn spawn(&mut self, name: &'static str, client: impl Future<Output = ()> + Send + 'static) {
        self.names.push((name, self.tasks.spawn(client)));
    }

    /// Those that are still running then are ended, and named.
    async fn unfinished_after(mut self, patience: Duration) -> Vec<&'static str> {
        let join_all = async {
            while let Some(joined) = self.tasks.join_next().await {
                joined.unwrap();
            }
        };
        _ = timeout(patience, join_all).await;
        self.names.iter().filter(|(_, task)| !task.is_finished()).map(|(name, _)| *name).collect()
    }
}

/// What all clients share. The nemesis also uses it, for calls that it must time itself.
pub struct Clients {
    nodes: Vec<Log>,
    load: Load,
    began: Instant,
    /// When each record was made, by its serial number.
    made_ms: Mutex<Vec<i64>>,
    pub(super) history: Arc<Mutex<History>>,
    /// The longest that the topic has been seen to be.
    length: AtomicU64,
    pub pace: Arc<Pace>,
}

pub(super) fn values(records: &[StoredRecord]) -> Vec<(u64, Value)> {
    records
        .iter()
        .map(|stored| (stored.offset, Value::of(&stored.record.as_ref().unwrap().value)))
        .collect()
}

impl Workload {
    /// Each call of `connect` must give a client with connections of its own.
    pub fn start(nodes: Vec<Log>, connect: impl Fn() -> Client, load: Load, seed: u64) -> Self {
        let Load { may_lose_records, may_forget_producers, max_groups, .. } = load;
        let mut history = History { may_lose_records, may_forget_producers, ..History::default() };
        history.kafka_groups.expire_after = load.groups_expire_after;
        let clients = Arc::new(Clients {
            nodes,
            began: Instant::now(),
            history: Arc::new(Mutex::new(history)),
            made_ms: Mutex::default(),
            length: AtomicU64::new(0),
            pace: Arc::new(Pace::new(load.slowness)),
            load,
        });
        let rng = |client: u64| StdRng::seed_from_u64(seed ^ client << 56);
        // Faults may follow one another for the whole run.
        let client = || connect().with_timeout(Duration::from_secs(3600));
        let mut writers = Writers::default();
        let mut readers = JoinSet::new();
        for number in 1..=2 {
            writers
                .spawn("a producer without retries", clients.clone().append_once_each(rng(number)));
            readers.spawn(clients.clone().read(rng(number + 4)));
        }
        let history = clients.history.clone();
        let pace = clients.pace.clone();
        let applications = Applications { client: client(), history, pace };
        if may_lose_records {
            return Self { clients, applications, writers, readers };
        }

        for number in 3..=4 {
            writers.spawn(
                "a producer with retries",
                clients.clone().append_until_acknowledged(rng(number)),
            );
        }
        writers.spawn(
            "the crate's producer",
            clients.clone().must_succeed(
                clients
                    .clone()
                    .produce(Applications { client: client(), ..applications.clone() }, rng(7)),
            ),
        );
        readers.spawn(clients.clone().consume(client()));
        readers.spawn(clients.clone().find(client(), rng(12)));
        for number in 8..=9 {
            let racer = Applications { client: client(), ..applications.clone() };
            writers.spawn(
                "a conditional writer",
                clients.clone().must_succeed(racer.fence(rng(number))),
            );
        }
        writers.spawn(
            "a group",
            clients.clone().must_succeed(applications.clone().commit(rng(10), max_groups)),
        );
        writers.spawn(
            "a producer of delays",
            clients.clone().must_succeed(applications.clone().schedule(rng(11))),
        );
        readers.spawn(clients.clone().must_succeed(applications.clone().watch_deliveries()));
        for number in 0..2 {
            let shared = Applications { client: client(), ..applications.clone() };
            let life = Lifecycle { shared, number, rng: rng(13 + number as u64) };
            writers.spawn("a managed topic's client", clients.clone().must_succeed(life.run()));
        }
        let workers = || Workers {
            shared: Applications { client: client(), ..applications.clone() },
            began: clients.began,
        };
        writers.spawn(
            "the producer of jobs",
            clients.clone().must_succeed(workers().produce(rng(15))),
        );
        writers.spawn(
            "the crate's worker",
            clients.clone().must_succeed(workers().work_beside_retention(rng(16))),
        );
        for number in 17..=19 {
            writers.spawn("a worker", clients.clone().must_succeed(workers().work(rng(number))));
        }
        if may_forget_producers {
            let shared = applications.clone();
            let producers = ThrowawayProducers { shared, clients: clients.clone(), rng: rng(20) };
            writers.spawn("the throwaway producers", clients.clone().must_succeed(producers.run()));
        }
        Self { clients, applications, writers, readers }
    }

    pub fn with_kafka(mut self, dial: Dial, seed: u64) -> Self {
        if !self.clients.load.may_lose_records {
            let client = KafkaClient { clients: self.clients.clone(), dial };
            let rng = |client: u64| StdRng::seed_from_u64(seed ^ client << 48);
            self.writers.spawn("a Kafka producer", client.clone().produce(rng(1)));
            self.writers.spawn("a Kafka producer", client.clone().produce(rng(2)));
            self.writers.spawn("a Kafka group member", client.clone().commit(rng(3)));
            if self.clients.load.groups_expire_after.is_some() {
                let shared = self.applications.clone();
                let groups = ThrowawayGroups { shared, kafka: client, rng: rng(4) };
                self.writers.spawn("the throwaway groups", groups.run());
            }
        }
        self
    }

    pub fn with_rocketmq(mut self, nodes: Vec<RocketMq>, seed: u64) -> Self {
        if !self.clients.load.may_lose_records {
            let producer = MessageProducer {
                shared: self.applications.clone(),
                nodes,
                rng: StdRng::seed_from_u64(seed ^ 1 << 40),
            };
            self.writers
                .spawn("the RocketMQ producer", self.clients.clone().must_succeed(producer.run()));
        }
        self
    }

    /// Lets the producers finish what they have begun. Call it once the faults have ended.
    pub async fn finish(mut self) -> History {
        self.clients.pace.stop();
        for name in self.writers.unfinished_after(PATIENCE).await {
            self.clients.complain(format!("{name} never finished"));
        }
        let concluded = self.clients.clone().must_succeed(self.applications.conclude());
        if !self.clients.load.may_lose_records && timeout(PATIENCE, concluded).await.is_err() {
            self.clients.complain("a delayed batch never came");
        }
        let workers = Workers { shared: self.applications.clone(), began: self.clients.began };
        if timeout(PATIENCE, self.clients.clone().must_succeed(workers.conclude())).await.is_err() {
            self.clients.complain("a subscription was never drained");
        }
        for number in 0..2 {
            let life = Lifecycle {
                shared: self.applications.clone(),
                number,
                rng: StdRng::seed_from_u64(0),
            };
            if timeout(PATIENCE, self.clients.clone().must_succeed(life.conclude())).await.is_err()
            {
                self.clients.complain("a cleaning never ended");
            }
        }
        self.readers.shutdown().await;
        std::mem::take(&mut *self.clients.history.lock())
    }
}

impl Clients {
    fn now(&self) -> Duration {
        self.began.elapsed()
    }

    /// Notes what a fault of a minority has cost the others.
    pub fn note_disruption(&self, disruption: String) {
        self.history.lock().disruptions.push(disruption);
    }

    pub fn has_appended(&self) -> bool {
        self.length.load(Ordering::Relaxed) > 0
    }

    pub fn complain(&self, problem: impl ToString) {
        self.history.lock().unrecovered.push(problem.to_string());
    }

    async fn must_succeed(
        self: Arc<Self>,
        client: impl Future<Output = Result<(), raftlog_client::Error>>,
    ) {
        client.await.unwrap_or_else(|error| self.complain(format!("a client failed: {error}")));
    }

    async fn goes_on(&self, rng: &mut StdRng) -> bool {
        self.pace.goes_on(rng, 6).await
    }

    /// Mostly small, and now and then large enough to roll segments.
    pub(super) fn batch(&self, rng: &mut StdRng) -> Vec<Record> {
        let mut made_ms = self.made_ms.lock();
        let count = 1 + made_ms.len() % 5;
        let record = |_| {
            let mut value = (made_ms.len() as u64).to_le_bytes().to_vec();
            made_ms.push(now_ms());
            let Load { large_share, max_large_bytes, .. } = self.load;
            let most = if rng.random_bool(large_share) { max_large_bytes } else { 300 };
            value.resize(rng.random_range(8..most), value[0] | 1);
            Record { key: vec![Value::of(&value).key()].into(), ..grpc::record(value) }
        };
        (0..count).map(record).collect()
    }

    /// Enters a batch in the history as unknown, before it is sent. Returns its place there.
    pub(super) fn begin(&self, records: &[Record]) -> usize {
        let values = records.iter().map(|record| Value::of(&record.value)).collect();
        let mut history = self.history.lock();
        history.appends.push(Append {
            during: self.now()..Duration::MAX,
            values,
            fate: Fate::Unknown,
        });
        history.appends.len() - 1
    }

    pub(super) fn end(&self, place: usize, fate: Fate) {
        let append = &mut self.history.lock().appends[place];
        append.during.end = self.now();
        append.fate = fate;
        if let Fate::Acknowledged(first) = fate {
            self.length.fetch_max(first, Ordering::Relaxed);
        }
    }

    pub(super) fn any_node(&self, rng: &mut StdRng) -> usize {
        rng.random_range(0..self.nodes.len())
    }

    /// One attempt. Returns the batch's first offset, or `None` if the node gave no answer.
    pub(super) async fn send(
        &self,
        node: usize,
        request: AppendRequest,
    ) -> Option<Result<u64, Failure>> {
        match timeout(ATTEMPT_TIMEOUT, grpc::append(&self.nodes[node], request)).await.ok()? {
            Ok(answer) => Some(Ok(answer.first_offset.unwrap())),
            Err(status) => Failure::from_status(&status).map(Err),
        }
    }

    /// Notes how far the timestamps of records that have just been read are from the true time.
    fn values_of_read(&self, records: &[StoredRecord]) -> Vec<(u64, Value)> {
        let values = values(records);
        let made_ms = self.made_ms.lock();
        let mut history = self.history.lock();
        for (record, (_, value)) in records.iter().zip(&values) {
            let lag_ms =
                made_ms.get(value.serial as usize).map_or(0, |ms| ms - record.timestamp_ms);
            history.max_stamp_lag_ms = history.max_stamp_lag_ms.max(lag_ms);
            history.max_stamp_lead_ms =
                history.max_stamp_lead_ms.max(record.timestamp_ms - now_ms());
        }
        values
    }

    /// With no producer id and no retry, so that the answer's outcome is put to the test.
    pub async fn append_once(&self, node: usize, rng: &mut StdRng) -> Fate {
        let request = AppendRequest { records: self.batch(rng), ..grpc::batch(TOPIC, "") };
        let place = self.begin(&request.records);
        let fate = match self.send(node, request).await {
            Some(Ok(first)) => Fate::Acknowledged(first),
            Some(Err(failure)) if failure.outcome() == Outcome::NotWritten => Fate::NotWritten,
            _ => Fate::Unknown,
        };
        self.end(place, fate);
        fate
    }

    async fn append_once_each(self: Arc<Self>, mut rng: StdRng) {
        while self.goes_on(&mut rng).await {
            self.append_once(self.any_node(&mut rng), &mut rng).await;
        }
    }

    /// As the API's docs tell a client's author to. Some answers are dropped, to force a retry.
    async fn append_until_acknowledged(self: Arc<Self>, mut rng: StdRng) {
        let mut name = rng.random::<u64>().to_string();
        let mut sequence = 0;
        while self.goes_on(&mut rng).await {
            let batch = AppendRequest { records: self.batch(&mut rng), ..grpc::batch(TOPIC, "") };
            let place = self.begin(&batch.records);
            let request = grpc::produced(&name, sequence, batch);
            sequence += request.records.len() as u64;
            loop {
                match self.send(self.any_node(&mut rng), request.clone()).await {
                    Some(Ok(first)) if rng.random_bool(0.95) => {
                        break self.end(place, Fate::Acknowledged(first));
                    }
                    Some(Err(failure)) if failure.reason() == Reason::SequenceTooOld => {
                        self.history.lock().forgotten_producers += 1;
                        name = made_up_producer_id(now_ms(), rng.random());
                        sequence = 0;
                        break;
                    }
                    _ => sleep(Duration::from_millis(10) * self.load.slowness.min(10)).await,
                }
            }
        }
    }

    /// Through the client crate, several batches at a time.
    async fn produce(
        self: Arc<Self>,
        shared: Applications,
        mut rng: StdRng,
    ) -> Result<(), raftlog_client::Error> {
        let mut producer = shared.client.producer(TOPIC)?;
        while self.goes_on(&mut rng).await {
            if shared.unless_forgotten(self.send_several(&producer, &mut rng).await)?.is_none() {
                producer = shared.client.producer(TOPIC)?;
            }
        }
        Ok(())
    }

    async fn send_several(
        &self,
        producer: &Producer,
        rng: &mut StdRng,
    ) -> Result<(), raftlog_client::Error> {
        let mut receipts = Vec::new();
        for _ in 0..rng.random_range(1..6) {
            let records = self.batch(rng);
            receipts.push((self.begin(&records), producer.send_batch(records).await?));
            tokio::task::yield_now().await;
        }
        for (place, receipt) in receipts {
            self.end(place, Fate::Acknowledged(receipt.await?.offset.unwrap()));
        }
        Ok(())
    }

    /// Mostly at the end of the topic, where things go wrong, and sometimes anywhere.
    async fn read(self: Arc<Self>, mut rng: StdRng) {
        while self.goes_on(&mut rng).await {
            let length = self.length.load(Ordering::Relaxed);
            let from = if rng.random_bool(0.1) { rng.random_range(0..=length) } else { length };
            let is_local = rng.random_bool(0.3);
            let consistency = if is_local { Consistency::Local } else { Consistency::Linearizable };
            self.read_once(self.any_node(&mut rng), from, consistency).await;
        }
    }

    /// A linearizable read of the topic's last records.
    pub async fn read_the_end(&self, node: usize) {
        let length = self.length.load(Ordering::Relaxed);
        self.read_once(node, length, Consistency::Linearizable).await;
    }

    async fn read_once(&self, node: usize, from: u64, consistency: Consistency) {
        let request = ReadRequest {
            max_records: 30,
            consistency: consistency.into(),
            ..grpc::from(TOPIC, from)
        };
        let mut node = self.nodes[node].clone();
        let began = self.now();
        let (records, end) = match timeout(ATTEMPT_TIMEOUT, node.read(request)).await {
            Ok(Ok(page)) => {
                (self.values_of_read(&page.get_ref().records), page.get_ref().end_offset)
            }
            // A stale node would show itself in these refusals.
            Ok(Err(status)) => match Failure::from_status(&status) {
                Some(failure) if failure.reason() == Reason::TopicNotFound => (Vec::new(), 0),
                Some(failure) if failure.reason() == Reason::OffsetOutOfRange => {
                    (Vec::new(), failure.get("end_offset").unwrap().parse().unwrap())
                }
                _ => return,
            },
            Err(_) => return,
        };
        let end = (consistency == Consistency::Linearizable).then_some(end);
        self.history.lock().reads.push(Read { during: began..self.now(), from, records, end });
    }

    async fn find(self: Arc<Self>, client: Client, mut rng: StdRng) {
        while self.pace.goes_on(&mut rng, 20).await {
            let key = rng.random_range(0..KEYS);
            let known_length = self.length.load(Ordering::Relaxed);
            if let Ok(records) = client.find(TOPIC, [key], None, rng.random_range(1..30)).await {
                self.history.lock().finds.push(Find {
                    key,
                    known_length,
                    records: values(&records),
                });
            }
        }
    }

    async fn consume(self: Arc<Self>, client: Client) {
        let mut consumer = client.consumer(TOPIC, Start::Offset(0));
        let mut from = 0;
        loop {
            let began = self.now();
            let records = match consumer.next_page().await {
                Ok(records) => self.values_of_read(&records),
                Err(raftlog_client::Error::Refused(failure))
                    if failure.reason() == Reason::OffsetOutOfRange =>
                {
                    from = failure.get("first_offset").unwrap().parse().unwrap();
                    consumer = client.consumer(TOPIC, Start::Offset(from));
                    continue;
                }
                Err(error) => return self.complain(format!("the consumer failed: {error}")),
            };
            let count = records.len() as u64;
            self.history.lock().reads.push(Read {
                during: began..self.now(),
                from,
                records,
                end: None,
            });
            from += count;
        }
    }
}
