//! Closed-loop load: each writer keeps one batch in flight, so the cluster sets the pace.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hdrhistogram::Histogram;
use raftlog_client::{Appended, Client, Error};
use raftlog_runtime::format::{counted, millis};
use raftlog_runtime::stage::Stage;
use serde_json::{Map, Value, json};

use crate::bench::{Noise, Options};
use crate::output::{print, table};

const PERCENTILES: [(&str, f64); 3] = [("p50_ms", 0.5), ("p99_ms", 0.99), ("p999_ms", 0.999)];

/// Times in microseconds.
struct Tally {
    records: u64,
    errors: Vec<Error>,
    whole: Histogram<u64>,
    stages: [Histogram<u64>; 5],
}

struct Load<'a> {
    options: &'a Options,
    noise: Noise,
    end: Option<Instant>,
    unsent: Cell<u64>,
    tally: RefCell<Tally>,
}

pub async fn run(client: Client, options: Options, noise: Noise) -> Result<()> {
    let histogram = Histogram::new_with_max(3_600_000_000, 3)?;
    let stages = Stage::ALL.map(|_| histogram.clone());
    let tally = RefCell::new(Tally { records: 0, errors: Vec::new(), whole: histogram, stages });

    let began = Instant::now();
    let end =
        options.records.is_none().then(|| began + Duration::from_secs(options.seconds.into()));
    let unsent = Cell::new(options.records.unwrap_or(u64::MAX));
    let load = Load { options: &options, noise, end, unsent, tally };
    let writers: FuturesUnordered<_> = (0..options.writers).map(|_| load.write(&client)).collect();
    let failures: Vec<Error> = writers.filter_map(async |outcome| outcome.err()).collect().await;
    let seconds = began.elapsed().as_secs_f64();

    let mut tally = Tally { errors: failures, ..load.tally.into_inner() };
    if options.json {
        print(tally.as_json(options.size, seconds))?;
    } else if tally.records > 0 {
        print(tally.as_text(options.size, seconds))?;
    }
    tally.errors.pop().map_or(Ok(()), |error| Err(error.into()))
}

impl Load<'_> {
    /// Ends at its first error, by when the producer has retried for the whole timeout.
    async fn write(&self, client: &Client) -> Result<(), Error> {
        let producer = client.producer(&self.options.topic)?;
        while self.unsent.get() > 0 && self.end.is_none_or(|end| Instant::now() < end) {
            let count = self.options.batch.min(self.unsent.get());
            self.unsent.set(self.unsent.get() - count);
            let records = (0..count).map(|_| self.noise.record()).collect();
            let sent = Instant::now();
            let appended = producer.send_batch(records).await?.await?;
            self.tally.borrow_mut().add(count, sent.elapsed(), &appended);
        }
        Ok(())
    }
}

impl Tally {
    fn add(&mut self, records: u64, took: Duration, appended: &Appended) {
        self.records += records;
        self.whole.saturating_record(took.as_micros() as u64);
        for (stage, histogram) in Stage::ALL.iter().zip(&mut self.stages) {
            histogram.saturating_record(stage.micros(&appended.timings));
        }
    }

    /// Records and megabytes a second.
    fn rates(&self, size: u64, seconds: f64) -> (f64, f64) {
        let records = self.records as f64 / seconds;
        ((records * 10.0).round() / 10.0, (records * size as f64 / 1e3).round() / 1e3)
    }

    fn as_json(&self, size: u64, seconds: f64) -> Value {
        let percentiles = |histogram: &Histogram<u64>| -> Map<String, Value> {
            let at = |(name, at): (&str, f64)| {
                (name.into(), millis(histogram.value_at_quantile(at)).into())
            };
            PERCENTILES.into_iter().map(at).collect()
        };
        let stages = Stage::ALL.iter().zip(&self.stages);
        let stages = stages.map(|(stage, histogram)| (stage.name(), percentiles(histogram)));
        let (records_per_s, mb_per_s) = self.rates(size, seconds);
        let mut report = json!({
            "records": self.records,
            "records_per_s": records_per_s,
            "mb_per_s": mb_per_s,
            "errors": self.errors.len(),
            "stages": stages.collect::<Value>(),
        });
        percentiles(&self.whole).into_iter().for_each(|(name, value)| report[name] = value);
        report
    }

    fn as_text(&self, size: u64, seconds: f64) -> String {
        let row = |(name, histogram): (&str, &Histogram<u64>)| {
            let [p50, p99, p999] = PERCENTILES
                .map(|(_, at)| format!("{:.2}", millis(histogram.value_at_quantile(at))));
            [name.to_owned(), p50, p99, p999]
        };
        let stages = Stage::ALL.map(Stage::name).into_iter().zip(&self.stages);
        let rows = stages.chain([("round trip", &self.whole)]).map(row);
        let (records_per_s, mb_per_s) = self.rates(size, seconds);
        format!(
            "{} in {seconds:.2} s: {records_per_s:.0} records/s, {mb_per_s:.1} MB/s, {}\n\n{}",
            counted(self.records, "record"),
            counted(self.errors.len() as u64, "error"),
            table(["STAGE", "P50 MS", "P99 MS", "P99.9 MS"], 1, rows),
        )
    }
}
