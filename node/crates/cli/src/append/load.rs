//! A *load*: the records of some inputs, on their way to a topic's partitions under one producer's
//! name.

use std::sync::Arc;

use anyhow::Result;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use raftlog_client::{Client, Error, ProducerOptions, Record};
use tokio::sync::{mpsc, oneshot};

use crate::append::input::{Input, LeftOut, read_all};
use crate::append::loader::{AckRange, Loader, Progress};
use crate::append::partitions::Splitter;
use crate::append::records::RecordSpec;
use crate::output::say;

/// What all the loads of one command share.
pub struct Target {
    pub client: Client,
    /// The partitions' names.
    pub partitions: Vec<String>,
    pub spec: Arc<RecordSpec>,
    pub producer_options: ProducerOptions,
    pub progress: Progress,
    /// Counts only the inputs that have been read to their ends.
    pub left_out: Arc<Mutex<LeftOut>>,
}

/// Inputs that are being read, on a thread of their own since a pipe may be silent for hours.
pub struct Reading {
    /// The first chunk, if [`Reading::first`] has taken it from the channel.
    first: Option<Vec<Record>>,
    chunks: mpsc::Receiver<Vec<Record>>,
    outcome: oneshot::Receiver<Result<()>>,
}

impl Reading {
    /// Waits for the first record. `None` if there is none.
    pub async fn first(&mut self) -> Option<&Record> {
        if self.first.is_none() {
            self.first = self.chunks.recv().await;
        }
        self.first.as_ref()?.first()
    }
}

impl Target {
    /// Begins to read the inputs, one after another.
    pub fn read(
        &self,
        inputs: impl IntoIterator<Item = Result<Input>> + Send + 'static,
    ) -> Result<Reading> {
        let (sender, chunks) = mpsc::channel(1);
        let (outcome_sender, outcome) = oneshot::channel();
        let spec = self.spec.clone();
        let left_out = self.left_out.clone();
        std::thread::Builder::new().spawn(move || {
            let mut deliver = |chunk| sender.blocking_send(chunk).is_ok();
            let notify = |notice| {
                say!("{notice}");
            };
            let outcome = read_all(inputs, &spec, &mut deliver, &notify).map(|more| {
                let mut left_out = left_out.lock();
                left_out.blanks += more.blanks;
                left_out.bad_values += more.bad_values;
            });
            // Nobody listens any more if the load has failed.
            outcome_sender.send(outcome).ok();
        })?;
        Ok(Reading { first: None, chunks, outcome })
    }

    /// Returns a range for each partition that has got records.
    pub async fn load(&self, reading: Reading, name: Option<String>) -> Result<Vec<AckRange>> {
        self.load_into(&self.partitions, reading, name).await
    }

    /// As [`Self::load`], for a load that began when the topic had only these partitions.
    pub async fn load_into(
        &self,
        partitions: &[String],
        reading: Reading,
        name: Option<String>,
    ) -> Result<Vec<AckRange>> {
        let Reading { mut first, mut chunks, mut outcome } = reading;
        let (senders, shares): (Vec<_>, Vec<_>) =
            partitions.iter().map(|_| mpsc::channel(2)).unzip();
        let share_out = async move {
            let mut splitter = Splitter::new(senders.len());
            while let Some(chunk) = if first.is_some() { first.take() } else { chunks.recv().await }
            {
                for (sender, share) in senders.iter().zip(splitter.split(chunk)) {
                    // A loader that has ended reports why.
                    if !share.is_empty() && sender.send(share).await.is_err() {
                        return Ok(());
                    }
                }
            }
            Ok(())
        };
        let mut options = self.producer_options.clone();
        options.name = name;
        let loaders = partitions.iter().zip(shares).map(|(partition, share)| {
            Loader::new(&self.client, partition, options.clone(), &self.progress, share).run()
        });
        let loaded = tokio::try_join!(share_out, try_join_all(loaders));

        // What came before a bad line has gone in. The cluster's error counts first, and then the input's.
        match (loaded, outcome.try_recv().unwrap_or(Ok(()))) {
            (Err(error), _) if error.is::<Error>() => Err(error),
            (_, Err(error)) | (Err(error), _) => Err(error),
            (Ok(((), ranges)), Ok(())) => Ok(ranges.into_iter().flatten().collect()),
        }
    }
}
