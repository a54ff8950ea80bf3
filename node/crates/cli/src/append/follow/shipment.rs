//! Sends one file of a log for as long as its tail lasts.

use std::sync::atomic::Ordering;

use anyhow::Result;
use raftlog_client::{Error, Record};
use raftlog_runtime::env::Env;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::append::follow::content::input_of;
use crate::append::follow::loads::Load;
use crate::append::follow::rotation::LogFile;
use crate::append::follow::tail::{Tail, TailState, Until};
use crate::append::input::Input;
use crate::append::load::{Reading, Target};
use crate::append::loader::OtherInput;
use crate::output::say;

/// How a shipment has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// The file has been sent to its final end, which is at this byte.
    Finished(u64),
    /// The file has been sent up to this byte, and was then copied, or was still being written.
    Left(u64),
    Emptied,
    /// The file does not begin with the load's records any more.
    Changed,
    /// The rest of the file cannot be read, and a warning has said so.
    Unreadable,
}

pub struct Shipment<'a> {
    target: &'a Target,
    reading: Reading,
    tail_state: TailState,
    /// The tail's thread ends with the shipment, and closes the file.
    _ends_tail: DropGuard,
}

impl<'a> Shipment<'a> {
    /// `sent` of the file's records have been sent before.
    pub async fn open(
        target: &'a Target,
        file: &LogFile,
        until: Until,
        sent: u64,
        stopping: &CancellationToken,
    ) -> Result<Self> {
        let ends_tail = stopping.child_token();
        let tailed = file.clone();
        let token = ends_tail.clone();
        let tail = Env::os().blocking(move || Tail::new(&tailed, until, token)).await?;
        let tail_state = tail.state.clone();
        let input =
            Input { is_growing: tail_state.is_growing.clone(), ..input_of(file, tail, sent) };
        let reading = target.read([Ok(input)])?;
        Ok(Self { target, reading, tail_state, _ends_tail: ends_tail.drop_guard() })
    }

    /// Waits for the file's first record. `None` if the tail ends with none.
    pub async fn first(&mut self) -> Option<&Record> {
        self.reading.first().await
    }

    /// `load` is `None` only for a file with no record. Only an error of the cluster is returned as an error.
    pub async fn send(self, load: Option<&Load>) -> Result<Ending> {
        let Self { target, reading, tail_state, _ends_tail } = self;
        let partitions = load.map_or(0, |load| load.stored.len());
        let producer = load.map(|load| load.producer.clone());
        let position = || tail_state.position.load(Ordering::Relaxed);
        match target.load_into(&target.partitions[..partitions], reading, producer).await {
            Ok(_) if tail_state.was_emptied.load(Ordering::Relaxed) => Ok(Ending::Emptied),
            Ok(_) if tail_state.is_growing.load(Ordering::Relaxed) => Ok(Ending::Left(position())),
            Ok(_) => Ok(Ending::Finished(position())),
            Err(error) if error.is::<Error>() => Err(error),
            Err(error) if error.is::<OtherInput>() => Ok(Ending::Changed),
            Err(error) => {
                say!("warning: {error:#}. The rest of that file is not sent");
                Ok(Ending::Unreadable)
            }
        }
    }
}
