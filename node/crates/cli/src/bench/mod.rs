//! `raftlog bench`: append load, either as fast as it is answered or at given rates.

mod closed_loop;
mod curve;

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{Args, value_parser};
use raftlog_client::{Client, Record};
use raftlog_load::Noise;
use raftlog_proto::limits;
use raftlog_runtime::config::{UsageError, values};

const NOISE_BYTES: usize = 16 << 20;

#[derive(Args)]
pub struct Options {
    /// Concurrent writers
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u32).range(1..=1000))]
    writers: u32,
    /// Records in each batch
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u64).range(1..=limits::BATCH_RECORDS as u64))]
    batch: u64,
    /// Bytes in each record
    #[arg(long, value_name = "BYTES", default_value = "1024", value_parser = values::size)]
    size: u64,
    /// How long to run, for each rate if there are several
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    seconds: u32,
    /// Append this many records in all, however long it takes
    #[arg(long, conflicts_with = "seconds", value_parser = value_parser!(u64).range(1..))]
    records: Option<u64>,
    /// Offer single records at each of these rates a second in turn, and print the latency at each
    #[arg(
        long,
        value_name = "RATE,...",
        value_delimiter = ',',
        value_parser = value_parser!(u32).range(1..=10_000_000),
        conflicts_with_all = ["writers", "batch", "records"],
    )]
    rates: Vec<u32>,
    /// With --rates, also draw the latency against the rate, as an SVG
    #[arg(long, value_name = "FILE", requires = "rates")]
    chart: Option<PathBuf>,
    /// The topic to append to
    #[arg(long, default_value = "bench")]
    topic: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(client: Client, options: Options) -> Result<()> {
    if options.size > limits::VALUE_BYTES as u64 {
        bail!(UsageError("--size is too large: a record's value is at most 4MiB".into()));
    }
    let noise = Noise::new(NOISE_BYTES);
    if options.rates.is_empty() {
        closed_loop::run(client, options, noise).await
    } else {
        curve::run(client, options, noise).await
    }
}

impl Options {
    fn record(&self, noise: &Noise) -> Record {
        Record { value: noise.value(self.size as usize), ..Record::default() }
    }
}
