//! A client that creates, truncates, compacts, erases and deletes a topic, and notes what it reads.
//!
//! It is alone in its topic, and takes one step at a time. So `model.rs` can tell from its steps what
//! each read had to return.

use std::time::{Duration, SystemTime};

use raftlog_client::{
    Client, Error, Header, Producer, ProducerOptions, Reason, Record, Start, StoredRecord,
    TOMBSTONE_HEADER, TopicSettings,
};
use rand::RngExt;
use rand::rngs::StdRng;
use tokio::time::sleep;

use super::applications::{Applications, is_within_limits};
use super::compression::any_compression;
use super::model::{MARK, Seen, Step, serial_of};

const KEYS: u8 = 6;
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub struct Lifecycle {
    pub shared: Applications,
    pub number: usize,
    pub rng: StdRng,
}

fn seen(stored: &StoredRecord) -> Seen {
    let serial = serial_of(&stored.record.as_ref().unwrap().value).unwrap_or(0);
    Seen { offset: stored.offset, serial, timestamp_ms: stored.timestamp_ms }
}

fn unless(reason: Reason, result: Result<(), Error>) -> Result<bool, Error> {
    match result {
        Err(error) if error.reason() == Some(reason) => Ok(false),
        result => result.map(|()| true),
    }
}

impl Lifecycle {
    fn topic(&self) -> String {
        format!("life {}", self.number)
    }

    fn client(&self) -> &Client {
        &self.shared.client
    }

    fn note(&self, step: Step) {
        self.shared.history.lock().lives[self.number].push(step);
    }

    pub async fn run(mut self) -> Result<(), Error> {
        let mut producer = self.begin_again().await?;
        let mut end = 1;
        while self.shared.pace.goes_on(&mut self.rng, 10).await {
            let topic = self.topic();
            let key = self.rng.random_range(1..=KEYS);
            match self.rng.random_range(0..100) {
                0..45 => {
                    let (records, noted) = self.batch();
                    end += records.len() as u64;
                    let answer = producer.send_batch(records).await?.await;
                    if self.shared.unless_forgotten(answer)?.is_some() {
                        self.note(Step::Append(noted));
                    } else {
                        producer = self.begin_again().await?;
                        end = 1;
                    }
                }
                45..63 => self.read_all().await?,
                63..70 => {
                    let found = self.client().find(&topic, [key], None, 1).await?;
                    self.note(Step::Find { key, latest: found.first().map(seen) });
                }
                70..74 => {
                    let before = self.rng.random_range(0..=end);
                    self.client().truncate_topic(&topic, None, before).await?;
                    self.note(Step::Truncate(before));
                }
                74..82 => {
                    if is_within_limits(self.client().erase_key(&topic, [key]).await)? {
                        self.note(Step::Erase(key));
                    } else {
                        // An earlier attempt may have got through.
                        producer = self.begin_again().await?;
                        end = 1;
                    }
                }
                82..86 => {
                    let is_new = false;
                    self.configure(is_new).await?;
                }
                86..92 => self.delay().await?,
                92..98 => {
                    _ = unless(Reason::DiskFull, self.client().start_cleaning().await.map(drop))?
                }
                _ => {
                    producer = self.begin_again().await?;
                    end = 1;
                }
            }
        }
        self.read_all().await
    }

    /// Waits until every member is clean. Call it once the faults have ended.
    pub async fn conclude(mut self) -> Result<(), Error> {
        if self.shared.history.lock().lives[self.number].is_empty() {
            return Ok(());
        }
        let goal = self.client().start_cleaning().await?;
        while self
            .client()
            .describe_cleaning(Some(goal))
            .await?
            .members
            .iter()
            .any(|member| member.deleted_before < Some(goal))
        {
            sleep(POLL_INTERVAL).await;
        }
        self.note(Step::Cleaned);
        self.read_all().await
    }

    fn batch(&mut self) -> (Vec<Record>, Vec<(u64, u8, bool)>) {
        let record = |_| {
            let serial = self.rng.random::<u64>() | 1;
            let key = self.rng.random_range(0..=KEYS);
            let is_tombstone = self.rng.random_bool(0.15);
            let mut value = [MARK, &serial.to_le_bytes()].concat();
            value.resize(self.rng.random_range(20..400), 0);
            let header = Header { name: TOMBSTONE_HEADER.into(), ..Header::default() };
            let record = Record {
                value: value.into(),
                key: Vec::from_iter((key > 0).then_some(key)).into(),
                headers: Vec::from_iter(is_tombstone.then_some(header)),
                ..Record::default()
            };
            (record, (serial, key, is_tombstone))
        };
        let count = 1 + self.shared.history.lock().lives[self.number].len() % 4;
        (0..count).map(record).unzip()
    }

    /// Deletes the topic and makes it again, with one record that has no serial number.
    ///
    /// A producer's first batch may still be on its way after it has been acknowledged, and then goes to
    /// the next topic of the name. Its later ones are refused there.
    async fn begin_again(&mut self) -> Result<Producer, Error> {
        loop {
            unless(Reason::TopicNotFound, self.client().delete_topic(&self.topic()).await)?;
            self.note(Step::Delete);
            let is_new = true;
            match self.configure(is_new).await {
                Err(error) if error.reason() == Some(Reason::TopicExists) => continue,
                created => created?,
            }
            let mut options = ProducerOptions::default();
            options.expected_offset = Some(0);
            let producer = self.client().producer_with(&self.topic(), options)?;
            let answer = producer.send(Record::default()).await?.await.map(drop);
            if self.shared.unless_forgotten(unless(Reason::OffsetMismatch, answer))? == Some(true) {
                self.note(Step::Append(vec![(0, 0, false)]));
                return Ok(producer);
            }
        }
    }

    async fn configure(&mut self, is_new: bool) -> Result<(), Error> {
        let mut settings = TopicSettings::default();
        settings.compact = Some(self.rng.random_bool(0.6));
        settings.max_age_ms =
            Some(if self.rng.random_bool(0.2) { self.rng.random_range(500..5000) } else { 0 });
        settings.keep_tombstones_ms =
            settings.compact().then(|| [1, 86_400_000][self.rng.random_range(0..2)]);
        if self.shared.has_version_3().await {
            settings.set_compression(any_compression(&mut self.rng));
        }
        if is_new {
            self.client().create_topic(&self.topic(), settings).await?;
        }
        // A creation that was repeated may have met a topic that a late append had made.
        self.client().update_topic(&self.topic(), settings).await?;
        self.note(Step::Configure {
            compacts: settings.compact(),
            drops_tombstones: settings.keep_tombstones_ms == Some(1),
            expires: settings.max_age_ms() > 0,
        });
        Ok(())
    }

    /// Its batches are never due, and live in a topic beside this one, which is never deleted.
    async fn delay(&mut self) -> Result<(), Error> {
        let topic = format!("{}, delayed", self.topic());
        let key = self.rng.random_range(1..=KEYS);
        let pending = match self.client().delayed(Some(&topic)).await {
            Err(error) if error.reason() == Some(Reason::TopicNotFound) => Vec::new(),
            pending => pending?,
        };
        self.note(Step::Pending(pending.iter().map(|batch| batch.records).collect()));
        if pending.len() >= 2 {
            self.client().cancel_delayed(&topic, &[pending[0].id]).await?;
            self.note(Step::CancelFirst);
        } else if !pending.is_empty() && self.rng.random_bool(0.5) {
            let is_erased = is_within_limits(self.client().erase_key(&topic, [key]).await)?;
            self.note(if is_erased { Step::EraseDelayed(key) } else { Step::DelaysUnknown });
        } else {
            if !pending.is_empty() && self.shared.has_version_3().await {
                let mut settings = TopicSettings::default();
                settings.set_compression(any_compression(&mut self.rng));
                self.client().update_topic(&topic, settings).await?;
            }
            let (records, noted) = self.batch();
            let time = SystemTime::now() + Duration::from_secs(10 * 86_400);
            let is_stored = self.shared.append_at(&topic, time, records).await?;
            self.note(if is_stored { Step::Delay(noted) } else { Step::DelaysUnknown });
        }
        Ok(())
    }

    async fn read_all(&mut self) -> Result<(), Error> {
        let topic = self.topic();
        let page_size = [0, 2, 7][self.rng.random_range(0..3)];
        let mut start = Start::Oldest;
        let mut records = Vec::new();
        loop {
            let page = match self.client().read(&topic, start, page_size).await {
                // Its age has overtaken the read.
                Err(error) if error.reason() == Some(Reason::OffsetOutOfRange) => return Ok(()),
                page => page?,
            };
            if page.records.is_empty() {
                let first = self.client().describe_topic(&topic).await?.first_offset;
                self.note(Step::Read { records, first, end: page.next_offset });
                return Ok(());
            }
            records.extend(page.records.iter().map(seen));
            start = Start::Offset(page.next_offset);
        }
    }
}
