//! A producer of jobs, and workers that settle them in every way, late and not at all.

use std::time::{Duration, Instant};

use raftlog_client::{
    Action, Client, Delivery, Error, Reason, Record, Start, Subscription, TopicSettings,
    Transaction, partition_name,
};
use rand::RngExt;
use rand::rngs::StdRng;
use tokio::time::sleep;

use super::applications::{Applications, DELAYED, NO_RECORD_LIMIT, number, padded};
use super::history::queue::{LEASE, Lease, Said, key_of};
use crate::grpc::record;
use crate::queue::settlement;

pub(super) const JOBS: &str = "jobs";
pub(super) const DONE: &str = "jobs done";
pub(super) const DEAD: &str = "jobs dead";
const NAME: &str = "workers";
const WAIT: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Workers {
    pub shared: Applications,
    pub began: Instant,
}

fn serial(delivery: &Delivery) -> usize {
    number(delivery.record.as_ref().unwrap()) as usize
}

/// A released lease is no attempt, so only its token tells a job's leases apart.
fn number_of(delivery: &Delivery) -> u32 {
    u32::from_le_bytes(delivery.lease[16..20].try_into().unwrap())
}

impl Workers {
    fn client(&self) -> &Client {
        &self.shared.client
    }

    /// The topics keep their records for ever, so that each job can be accounted for.
    async fn set_up(&self) -> Result<(), Error> {
        for (topic, partitions) in [(JOBS, 2), (DONE, 1), (DEAD, 1)] {
            let settings = TopicSettings {
                partitions: Some(partitions),
                max_age_ms: Some(0),
                ..Default::default()
            };
            self.client().create_topic(topic, settings).await?;
        }
        for topic in [JOBS, DELAYED] {
            let subscription = Subscription {
                topic: topic.into(),
                name: NAME.into(),
                ordered_by_key: true,
                lease_ms: LEASE.as_millis() as u32,
                max_attempts: 3,
                backoff_ms: vec![0, 40],
                dead_letter_topic: if topic == JOBS { DEAD.into() } else { String::new() },
                ..Default::default()
            };
            self.client().put_subscription(subscription).await?;
        }
        self.shared.history.lock().queue.is_set_up = true;
        Ok(())
    }

    pub async fn produce(self, mut rng: StdRng) -> Result<(), Error> {
        self.set_up().await?;
        let partitions = [0, 1].map(|number| partition_name(JOBS, number));
        let producer_for =
            |partition: usize| self.client().producer(&format!("{JOBS}#{partition}"));
        let mut producers = [producer_for(0)?, producer_for(1)?];
        let mut ends = [0, 0];
        let mut next = 0;
        while self.shared.pace.goes_on(&mut rng, 8).await {
            if self.shared.history.lock().queue.has_a_backlog() {
                continue;
            }
            let partition = rng.random_range(0..2);
            // A job's serial number decides its key, and that its partition.
            let serials = Vec::from_iter(
                (next..next + rng.random_range(2..8)).filter(|serial| serial % 2 == partition),
            );
            next = serials[serials.len() - 1] + 1;
            let job = |&serial: &usize| Record {
                key: Vec::from_iter(key_of(serial)).into(),
                ..record(padded(serial))
            };
            let receipt =
                producers[partition].send_batch(serials.iter().map(job).collect()).await?;
            if self.shared.unless_forgotten(receipt.await)?.is_none() {
                let name = &partitions[partition];
                producers[partition] = producer_for(partition)?;
                let page = self.client().read(name, Start::Offset(ends[partition]), 1).await?;
                if page.records.is_empty() {
                    continue;
                }
            }
            ends[partition] += serials.len() as u64;
            self.shared.history.lock().queue.jobs.extend(serials);
        }
        Ok(())
    }

    async fn goes_on(&self, rng: &mut StdRng) -> bool {
        while self.shared.pace.goes_on(rng, 10).await {
            if self.shared.history.lock().queue.is_set_up {
                return true;
            }
        }
        false
    }

    /// Returns each delivery with its place in the history.
    async fn receive(&self, max_records: u32) -> Result<Vec<(Delivery, usize)>, Error> {
        let asked = self.began.elapsed();
        let deliveries = self.client().receive(JOBS, NAME, max_records, WAIT).await?;
        let got = self.began.elapsed();
        let leases = &mut self.shared.history.lock().queue.leases;
        let note = |delivery: Delivery| {
            leases.push(Lease {
                job: serial(&delivery),
                number: number_of(&delivery),
                during: asked..got,
                said: Vec::new(),
            });
            (delivery, leases.len() - 1)
        };
        Ok(deliveries.into_iter().map(note).collect())
    }

    /// With no action, it acknowledges in a transaction.
    async fn say(
        &self,
        (delivery, place): &(Delivery, usize),
        action: Option<Action>,
    ) -> Result<(), Error> {
        let sent = self.began.elapsed();
        let has_counted = match action {
            Some(action) => self.client().settle(vec![settlement(delivery, action)]).await?[0],
            None => {
                let done = Transaction::new().append(DONE, vec![record(padded(serial(delivery)))]);
                match self.client().transact(done.ack(delivery.lease.clone())).await {
                    Err(error) if error.reason() == Some(Reason::LeaseLost) => false,
                    outcome => self.shared.unless_forgotten(outcome)?.is_some(),
                }
            }
        };
        let said = Said { action, during: sent..self.began.elapsed(), has_counted };
        self.shared.history.lock().queue.leases[*place].said.push(said);
        Ok(())
    }

    pub async fn work(self, mut rng: StdRng) -> Result<(), Error> {
        let mut kept = Vec::new();
        // Nodes of version 2 have no release.
        let mut give_back = Action::Retry;
        while self.goes_on(&mut rng).await {
            if give_back == Action::Retry && self.shared.has_version_3().await {
                give_back = Action::Release;
            }
            for lease in self.receive(rng.random_range(1..6)).await? {
                if rng.random_bool(0.1) {
                    self.say(&lease, Some(Action::Extend)).await?;
                }
                match rng.random_range(0..100) {
                    0..30 => self.say(&lease, Some(Action::Ack)).await?,
                    30..70 => self.say(&lease, None).await?,
                    70..76 => self.say(&lease, Some(give_back)).await?,
                    76..88 => self.say(&lease, Some(Action::Retry)).await?,
                    88..92 => self.say(&lease, Some(Action::Reject)).await?,
                    _ => kept.push(lease),
                }
            }
            // By now, its lease has often run out, and the job may be with another worker.
            if !kept.is_empty() && rng.random_bool(0.2) {
                let actions = [None, None, Some(Action::Ack), Some(Action::Retry), Some(give_back)];
                let action = actions[rng.random_range(0..actions.len())];
                self.say(&kept.remove(0), action).await?;
            }
        }
        Ok(())
    }

    /// The client crate's worker, on a topic from which retention takes records that it has yet to settle.
    pub async fn work_beside_retention(self, mut rng: StdRng) -> Result<(), Error> {
        while self.goes_on(&mut rng).await {
            let pause = Duration::from_millis(rng.random_range(0..2 * LEASE.as_millis() as u64));
            let worker = self.client().worker(DELAYED, NAME).with_concurrency(4);
            worker.run_until(sleep(WAIT), |_| sleep(pause)).await?;
        }
        Ok(())
    }

    async fn is_drained(&self, topic: &str) -> Result<bool, Error> {
        let subscription = self.client().describe_subscription(topic, NAME).await?;
        Ok(subscription.backlog + subscription.in_flight + subscription.retrying == 0)
    }

    /// Acknowledges all that is left, and returns those records.
    async fn drain(&self, topic: &str) -> Result<Vec<usize>, Error> {
        let mut serials = Vec::new();
        while !self.is_drained(topic).await? {
            let deliveries = self.client().receive(topic, NAME, 100, WAIT).await?;
            serials.extend(deliveries.iter().map(serial));
            self.client()
                .settle(
                    deliveries.iter().map(|delivery| settlement(delivery, Action::Ack)).collect(),
                )
                .await?;
        }
        Ok(serials)
    }

    async fn read_all(&self, topic: &str) -> Result<Vec<usize>, Error> {
        let mut serials = Vec::new();
        loop {
            let page = self
                .client()
                .read(topic, Start::Offset(serials.len() as u64), NO_RECORD_LIMIT)
                .await?;
            if page.records.is_empty() {
                return Ok(serials);
            }
            serials.extend(page.records.iter().map(|stored| number(stored) as usize));
        }
    }

    /// Finishes the work, and then redrives the dead letters. Call it once the faults have ended.
    pub async fn conclude(self) -> Result<(), Error> {
        if !self.shared.history.lock().queue.is_set_up {
            return Ok(());
        }
        while !self.is_drained(JOBS).await? {
            let leases = self.receive(100).await?;
            futures_util::future::try_join_all(
                leases.iter().map(|lease| self.say(lease, Some(Action::Ack))),
            )
            .await?;
        }
        let done = self.read_all(DONE).await?;
        let dead = self.read_all(DEAD).await?;
        self.client().redrive(JOBS, NAME).await?;
        let (redriven, _) = tokio::try_join!(self.drain(JOBS), self.drain(DELAYED))?;
        let queue = &mut self.shared.history.lock().queue;
        queue.done = done;
        queue.dead = dead;
        queue.redriven = redriven;
        Ok(())
    }
}
