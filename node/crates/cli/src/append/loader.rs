//! Sends one partition's chunks, and under a producer's name skips the records that are there already.
//!
//! The cluster keeps a count and a checksum of each producer's values. The loader passes over that many
//! records, and goes on only if they have that checksum.
//!
//! An earlier run's last batches may still arrive after the loader has asked. The cluster then
//! refuses the loader's sequence, so the loader asks again and skips some more. That is why it
//! holds on to every record that has not been acknowledged.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use anyhow::{Result, bail, ensure};
use raftlog_client::{Appended, Client, Producer, ProducerOptions, Reason, Receipt, Record};
use raftlog_runtime::format::counted;
use raftlog_state::extend_checksum;
use tokio::sync::mpsc;

/// The acknowledgements of the first and the last record that a loader has sent.
pub struct AckRange {
    pub first: Appended,
    pub last: Appended,
}

/// What all the loaders of one command have done so far.
#[derive(Default)]
pub struct Progress {
    producers: RefCell<Vec<Rc<Producer>>>,
    /// How many records the producers that have ended had appended.
    by_ended_producers: Cell<u64>,
    pub skipped: Cell<u64>,
}

impl Progress {
    pub fn appended(&self) -> u64 {
        let by_running: u64 =
            self.producers.borrow().iter().map(|producer| producer.acknowledged()).sum();
        self.by_ended_producers.get() + by_running
    }

    fn retire(&self, producer: &Rc<Producer>) {
        self.by_ended_producers.set(self.by_ended_producers.get() + producer.acknowledged());
        self.producers.borrow_mut().retain(|other| !Rc::ptr_eq(other, producer));
    }
}

/// The input does not begin with the records that are there already.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct OtherInput(String);

pub struct Loader<'a> {
    client: &'a Client,
    partition: &'a str,
    options: ProducerOptions,
    progress: &'a Progress,
    input: mpsc::Receiver<Vec<Record>>,
    /// Records that have been taken from `input`, and are not known to be in the partition.
    held: VecDeque<Vec<Record>>,
    /// How many records come before the held ones, and the checksum of their values.
    settled: u64,
    checksum: u32,
}

impl<'a> Loader<'a> {
    pub fn new(
        client: &'a Client,
        partition: &'a str,
        options: ProducerOptions,
        progress: &'a Progress,
        input: mpsc::Receiver<Vec<Record>>,
    ) -> Self {
        Self {
            client,
            partition,
            options,
            progress,
            input,
            held: VecDeque::new(),
            settled: 0,
            checksum: 0,
        }
    }

    /// Returns `None` if there was no record to send.
    pub async fn run(mut self) -> Result<Option<AckRange>> {
        loop {
            if let Some(name) = self.options.name.clone() {
                self.skip_stored(&name).await?;
            }
            let mut options = self.options.clone();
            options.sequence = self.settled;
            // The records have been shared out already, so the name stands for one partition.
            options.partition = Some(0);
            options.expected_offset =
                options.expected_offset.map(|first| first.saturating_add(self.settled));
            let producer = Rc::new(self.client.producer_with(self.partition, options)?);
            self.progress.producers.borrow_mut().push(producer.clone());

            let start = self.settled;
            let sent = tokio::select! {
                biased;
                sent = self.send(&producer) => sent,
                error = producer.failed() => Err(error),
            };
            self.progress.retire(&producer);
            let is_overtaken =
                |reason| matches!(reason, Some(Reason::SequenceMismatch | Reason::SequenceTooOld));
            match sent {
                Err(error) if self.options.name.is_some() && is_overtaken(error.reason()) => {
                    self.release(start + producer.acknowledged());
                }
                Ok(None) if self.settled == 0 => {
                    return self.check_expected_offset().await.map(|()| None);
                }
                sent => return Ok(sent?),
            }
        }
    }

    async fn send(
        &mut self,
        producer: &Producer,
    ) -> Result<Option<AckRange>, raftlog_client::Error> {
        let start = self.settled;
        let mut to_resend = self.held.clone();
        let mut first_receipt: Option<Receipt> = None;
        // It stays `None` while the first batch is also the last.
        let mut last_receipt: Option<Receipt> = None;
        let mut last_batch_records = 0;
        loop {
            let chunk = match to_resend.pop_front() {
                Some(chunk) => chunk,
                None => {
                    let Some(chunk) = self.input.recv().await else { break };
                    if self.options.name.is_some() {
                        self.release(start + producer.acknowledged());
                        self.held.push_back(chunk.clone());
                    }
                    chunk
                }
            };
            last_batch_records = chunk.len() as u64;
            let receipt = producer.send_batch(chunk).await?;
            if first_receipt.is_some() {
                last_receipt = Some(receipt);
                continue;
            }
            // If the first batch is refused, no later batch may slip in behind another load's.
            if self.options.name.is_some() {
                producer.flush().await?;
            }
            first_receipt = Some(receipt);
        }
        let Some(first_receipt) = first_receipt else { return Ok(None) };
        let first = first_receipt.await?;
        let mut last = match last_receipt {
            Some(receipt) => receipt.await?,
            None => first.clone(),
        };
        last.offset = last.offset.map(|offset| offset + last_batch_records - 1);
        Ok(Some(AckRange { first, last }))
    }

    /// Checks `--expect-offset` for an empty input, which has no batch to carry the condition.
    async fn check_expected_offset(&self) -> Result<()> {
        let Some(expected) = self.options.expected_offset else { return Ok(()) };
        let end = match self.client.describe_topic(self.partition).await {
            Err(error) if error.reason() == Some(Reason::TopicNotFound) => 0,
            bounds => bounds?.end_offset,
        };
        ensure!(
            end == expected,
            "the next offset of topic {:?} is {end}, and not {expected}",
            self.partition
        );
        Ok(())
    }

    /// Lets go of the held records that come before `sequence`.
    fn release(&mut self, sequence: u64) {
        while self.settled < sequence
            && let Some(chunk) = self.held.front_mut()
        {
            let count = chunk.len().min((sequence - self.settled) as usize);
            self.checksum = chunk
                .drain(..count)
                .fold(self.checksum, |sum, record| extend_checksum(sum, &record.value));
            self.settled += count as u64;
            self.held.pop_front_if(|chunk| chunk.is_empty());
        }
    }

    /// Passes over the records that the cluster has of this producer, and checks that they are the same.
    async fn skip_stored(&mut self, name: &str) -> Result<()> {
        let known = self.client.describe_producer(self.partition, name).await?;
        let before = self.settled;
        ensure!(
            known.next_sequence >= before,
            "the cluster has forgotten producer {name:?}, so it cannot resume"
        );
        let other_input = format!(
            "this is not the input that producer {name:?} began with: it has appended {} to {}",
            counted(known.next_sequence, "record"),
            self.partition
        );
        let advice = "Give the same input, or another --producer. A line that was cut short counts too: \
                      --growing leaves such lines out, and --follow goes on through rotation";
        self.release(known.next_sequence);
        while self.settled < known.next_sequence {
            let Some(chunk) = self.input.recv().await else {
                let problem = format!("{other_input}, and this input has only {}", self.settled);
                bail!(OtherInput(format!("{problem}. {advice}")))
            };
            self.held.push_back(chunk);
            self.release(known.next_sequence);
        }
        ensure!(
            self.checksum == known.values_crc32c,
            OtherInput(format!("{other_input}, and they differ from this input's first. {advice}"))
        );
        self.progress.skipped.set(self.progress.skipped.get() + self.settled - before);
        Ok(())
    }
}
