//! Starts all the clients of a run, and collects their history at its end.
//!
//! Each client draws from a generator of its own, made from the run's seed and the client's number.
//! Writers end by themselves once the run stops, and a writer that never does is a violation.
//! Readers are cancelled last, so that they can still see what the writers finish.

use std::sync::Arc;
use std::time::Duration;

use raftlog_client::Client;
use rand::SeedableRng;
use rand::rngs::StdRng;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;

use super::applications::Applications;
use super::clients::{Clients, Load};
use super::history::History;
use super::kafka::{Dial, KafkaClient};
use super::kafka_reader::SessionReader;
use super::kafka_table::TableProducer;
use super::lifecycle::Lifecycle;
use super::rocketmq::MessageProducer;
use super::throwaway_groups::ThrowawayGroups;
use super::throwaway_producers::ThrowawayProducers;
use super::workers::Workers;
use crate::TEST_TIMEOUT;
use crate::grpc::Log;
use crate::rocketmq::RocketMq;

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

    /// Cancels the writers that still run after `limit`, and returns their names.
    async fn unfinished_after(mut self, limit: Duration) -> Vec<&'static str> {
        let join_all = async {
            while let Some(joined) = self.tasks.join_next().await {
                joined.unwrap();
            }
        };
        _ = timeout(limit, join_all).await;
        self.names.iter().filter(|(_, task)| !task.is_finished()).map(|(name, _)| *name).collect()
    }
}

impl Workload {
    /// Each call of `connect` must give a client with connections of its own.
    pub fn start(nodes: Vec<Log>, connect: impl Fn() -> Client, load: Load, seed: u64) -> Self {
        let Load { may_lose_records, may_forget_producers, max_groups, .. } = load;
        let clients = Arc::new(Clients::new(nodes, load));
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
        let operator = Applications { client: client(), ..applications.clone() };
        writers.spawn(
            "the changer of compression",
            clients.clone().must_succeed(operator.change_compression(rng(21))),
        );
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
            let shared = self.applications.clone();
            let producer = TableProducer { shared, kafka: client.clone(), rng: rng(5) };
            let table = producer.run_beside(SessionReader::new(client.clone(), rng(6)));
            self.writers
                .spawn("the table's producer or reader", self.clients.clone().must_succeed(table));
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
        for name in self.writers.unfinished_after(TEST_TIMEOUT).await {
            self.clients.complain(format!("{name} never finished"));
        }
        let concluded = self.clients.clone().must_succeed(self.applications.conclude());
        if !self.clients.load.may_lose_records && timeout(TEST_TIMEOUT, concluded).await.is_err() {
            self.clients.complain("a delayed batch never came");
        }
        let workers = Workers { shared: self.applications.clone(), began: self.clients.began };
        if timeout(TEST_TIMEOUT, self.clients.clone().must_succeed(workers.conclude()))
            .await
            .is_err()
        {
            self.clients.complain("a subscription was never drained");
        }
        for number in 0..2 {
            let life = Lifecycle {
                shared: self.applications.clone(),
                number,
                rng: StdRng::seed_from_u64(0),
            };
            if timeout(TEST_TIMEOUT, self.clients.clone().must_succeed(life.conclude()))
                .await
                .is_err()
            {
                self.clients.complain("a cleaning never ended");
            }
        }
        self.readers.shutdown().await;
        std::mem::take(&mut *self.clients.history.lock())
    }
}
