//! The clients that use conditions, group positions and delays, and what they saw.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use raftlog_client::{Client, Error, Reason, Record, Start, StoredRecord};
use rand::RngExt;
use rand::rngs::StdRng;
use tokio::time::sleep;

use super::clients::{TOPIC, now_ms};
use super::history::{Delivery, History};
use super::pace::Pace;
use crate::grpc::record;

/// As a read's `max_records`, leaves the size of the page to the node.
pub const NO_RECORD_LIMIT: u32 = 0;
pub(super) const FENCED: &str = "fenced";
pub(super) const DELAYED: &str = "delayed";
const LAST_DELAYED: &str = "last delayed";

#[derive(Clone)]
pub struct Applications {
    /// It retries for as long as it takes.
    pub client: Client,
    pub history: Arc<Mutex<History>>,
    pub pace: Arc<Pace>,
}

/// A value that [`number`] reads. It is long enough that every codec saves something.
pub(super) fn padded(number: impl Display) -> String {
    format!("{number:<64}")
}

pub(super) fn number(stored: &StoredRecord) -> u64 {
    str::from_utf8(&stored.record.as_ref().unwrap().value).unwrap().trim_end().parse().unwrap()
}

pub(super) fn is_within_limits<T>(result: Result<T, Error>) -> Result<bool, Error> {
    match result {
        Err(error) if error.reason() == Some(Reason::LimitReached) => Ok(false),
        result => result.map(|_| true),
    }
}

/// The cluster has forgotten the producer or its batch, so an earlier attempt may have got through.
pub fn is_forgotten(error: &Error) -> bool {
    error.reason() == Some(Reason::SequenceTooOld)
}

impl Applications {
    /// `None` if the producer was forgotten, which is noted.
    pub fn unless_forgotten<T>(&self, result: Result<T, Error>) -> Result<Option<T>, Error> {
        if result.as_ref().is_err_and(is_forgotten) {
            self.history.lock().forgotten_producers += 1;
            return Ok(None);
        }
        result.map(Some)
    }

    /// Returns whether the batch is known to be stored.
    pub async fn append_at(
        &self,
        topic: &str,
        time: SystemTime,
        records: Vec<Record>,
    ) -> Result<bool, Error> {
        let is_stored = is_within_limits(self.client.append_at(topic, time, records).await);
        Ok(self.unless_forgotten(is_stored)? == Some(true))
    }

    pub async fn has_version_3(&self) -> bool {
        self.client.describe_cluster().await.is_ok_and(|cluster| cluster.cluster_version >= 3)
    }

    /// Returns false if the run ends first.
    pub async fn reaches_version_3(&self, rng: &mut StdRng) -> bool {
        while !self.has_version_3().await {
            if !self.pace.goes_on(rng, 100).await {
                return false;
            }
        }
        true
    }

    async fn goes_on(&self, rng: &mut StdRng) -> bool {
        self.pace.goes_on(rng, 20).await
    }

    /// Races the others for each offset.
    pub async fn fence(self, mut rng: StdRng) -> Result<(), Error> {
        let mut expected = 0;
        while self.goes_on(&mut rng).await {
            let answer =
                self.client.append_if(FENCED, expected, vec![record(padded(expected))]).await;
            match self.unless_forgotten(answer) {
                Ok(None) => _ = self.history.lock().possible_wins.insert(expected),
                Ok(Some(appended)) => {
                    self.history.lock().wins.push((expected, appended.offset.unwrap()));
                    expected += 1;
                }
                Err(Error::Refused(failure)) if failure.reason() == Reason::OffsetMismatch => {
                    expected = failure.get("end_offset").unwrap().parse().unwrap();
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Commits each position for a group of its own. A retry that arrives late would otherwise move
    /// a shared one back, which the API allows.
    pub async fn commit(self, mut rng: StdRng, max_groups: usize) -> Result<(), Error> {
        while self.goes_on(&mut rng).await && self.history.lock().commits.len() < max_groups {
            let Ok(topic) = self.client.describe_topic(TOPIC).await else { continue };
            let group = self.history.lock().commits.len();
            let offset = rng.random_range(0..=topic.end_offset);
            if !is_within_limits(
                self.client.commit_offset(&group.to_string(), TOPIC, offset).await,
            )? {
                continue;
            }
            self.history.lock().commits.push(offset);
            for group in [group, rng.random_range(0..=group)] {
                let fetched = self.client.fetch_offset(&group.to_string(), TOPIC).await?;
                self.history.lock().fetches.push((group, fetched));
            }
        }
        Ok(())
    }

    pub async fn schedule(self, mut rng: StdRng) -> Result<(), Error> {
        while self.goes_on(&mut rng).await {
            let serial = self.history.lock().due_ms.len();
            let due_ms = now_ms() + rng.random_range(-100..2500);
            self.history.lock().due_ms.push(due_ms);
            let time = UNIX_EPOCH + Duration::from_millis(due_ms as u64);
            let records = vec![record(padded(serial))];
            if !self.append_at(DELAYED, time, records).await? {
                self.history.lock().refused_delays += 1;
            }
        }
        Ok(())
    }

    pub async fn watch_deliveries(self) -> Result<(), Error> {
        let mut consumer = self.client.consumer(DELAYED, Start::Oldest);
        loop {
            match consumer.next().await {
                Ok(stored) => {
                    let serial = number(&stored) as usize;
                    let timestamp_ms = stored.timestamp_ms;
                    self.history.lock().deliveries.push(Delivery {
                        serial,
                        timestamp_ms,
                        seen_ms: now_ms(),
                    });
                }
                Err(error) if error.reason() == Some(Reason::OffsetOutOfRange) => {
                    consumer = self.client.consumer(DELAYED, Start::Oldest);
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn end_of(&self, topic: &str) -> Result<u64, Error> {
        match self.client.describe_topic(topic).await {
            Err(error) if error.reason() == Some(Reason::TopicNotFound) => Ok(0),
            described => Ok(described?.end_offset),
        }
    }

    /// Takes the final state, once the writers have ended and the last delay has passed.
    pub async fn conclude(&self) -> Result<(), Error> {
        let last_ms = self.history.lock().due_ms.iter().copied().max().unwrap_or(0);
        sleep(Duration::from_millis((last_ms - now_ms()).max(0) as u64)).await;
        // They come in the order of their times, so this one shows that the others have.
        while !self.append_at(LAST_DELAYED, SystemTime::now(), vec![record("")]).await? {
            sleep(Duration::from_millis(100)).await;
        }
        while self.end_of(LAST_DELAYED).await? == 0 {
            sleep(Duration::from_millis(10)).await;
        }

        let ends = (self.end_of(FENCED).await?, self.end_of(DELAYED).await?);
        let groups = self.client.groups().await?;
        let mut history = self.history.lock();
        (history.fenced_end, history.delayed_end) = ends;
        let mut positions = vec![None; history.commits.len()];
        for position in
            groups.iter().filter(|position| !position.group.starts_with(super::kafka::GROUP))
        {
            positions[position.group.parse::<usize>().unwrap()] = Some(position.offset);
        }
        history.fetches.extend(positions.into_iter().enumerate());
        Ok(())
    }
}
