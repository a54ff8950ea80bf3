//! Sends chunks of records, and under a producer's name skips those that are there already.
//!
//! The cluster keeps a count and a checksum of each producer's values. The loader passes over that
//! many records, and goes on only if they have that checksum. An earlier run's last batches may
//! arrive even after that look. It then looks again, which is why it keeps what is unacknowledged.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use anyhow::{Result, bail, ensure};
use raftlog_client::{Appended, Client, Producer, ProducerOptions, Reason, Receipt, Record};
use raftlog_runtime::format::counted;
use raftlog_state::extend_checksum;
use tokio::sync::mpsc;

/// Of all the loaders of one command.
#[derive(Default)]
pub struct Progress {
    producers: RefCell<Vec<Rc<Producer>>>,
    /// By the producers that have ended.
    by_ended_producers: Cell<u64>,
    pub skipped: Cell<u64>,
}

impl Progress {
    pub fn appended(&self) -> u64 {
        self.by_ended_producers.get()
            + self.producers.borrow().iter().map(|it| it.acknowledged()).sum::<u64>()
    }

    fn retire(&self, producer: &Rc<Producer>) {
        self.by_ended_producers.set(self.by_ended_producers.get() + producer.acknowledged());
        self.producers.borrow_mut().retain(|it| !Rc::ptr_eq(it, producer));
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
    /// What comes before the rest of the input, and is not known to be in the topic.
    held: VecDeque<Vec<Record>>,
    /// How many records come before those, and the checksum of their values.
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

    /// Returns the acknowledgements of the first record and of the last, if it sent any.
    pub async fn run(mut self) -> Result<Option<[Appended; 2]>> {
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
    ) -> Result<Option<[Appended; 2]>, raftlog_client::Error> {
        let (start, mut to_resend) = (self.settled, self.held.clone());
        let (mut first, mut last): (Option<Receipt>, _) = (None, None);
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
            let count = chunk.len() as u64;
            let receipt = producer.send_batch(chunk).await?;
            // If the first batch is refused, no later one may slip in behind another load's.
            if first.is_none() && self.options.name.is_some() {
                producer.flush().await?;
            }
            last =
                Some((if first.is_some() { Some(receipt) } else { first.replace(receipt) }, count));
        }
        let (Some(first), Some((last, count))) = (first, last) else { return Ok(None) };
        let first = first.await?;
        let mut last = match last {
            Some(receipt) => receipt.await?,
            None => first.clone(),
        };
        last.offset = last.offset.map(|offset| offset + count - 1);
        Ok(Some([first, last]))
    }

    /// With no record to carry it, the condition is still checked.
    async fn check_expected_offset(&self) -> Result<()> {
        let Some(expected) = self.options.expected_offset else { return Ok(()) };
        let end = match self.client.describe_topic(self.partition).await {
            Err(error) if error.reason() == Some(Reason::TopicNotFound) => 0,
            partition => partition?.end_offset,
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
            self.checksum =
                chunk.drain(..count).fold(self.checksum, |sum, it| extend_checksum(sum, &it.value));
            self.settled += count as u64;
            self.held.pop_front_if(|chunk| chunk.is_empty());
        }
    }

    async fn skip_stored(&mut self, name: &str) -> Result<()> {
        let (known, before) =
            (self.client.describe_producer(self.partition, name).await?, self.settled);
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
