//! `raftlog bench` with no rates: appends as fast as the cluster answers, and reports each stage.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use anyhow::Result;
use hdrhistogram::Histogram;
use raftlog_client::{Appended, Client, Error, Producer, Record};
use raftlog_load::{Noise, closed_loop};
use raftlog_runtime::format::{counted, millis};
use raftlog_runtime::stage::Stage;
use serde_json::{Map, Value, json};

use crate::bench::Options;
use crate::output::{TextColumns, print, table};

const PERCENTILES: [(&str, f64); 3] = [("p50_ms", 0.5), ("p99_ms", 0.99), ("p999_ms", 0.999)];
const LONGEST_MICROS: u64 = 3_600_000_000;
const SIGNIFICANT_DIGITS: u8 = 3;

/// Its times are in microseconds.
struct Tally {
    records: u64,
    errors: Vec<Error>,
    round_trip: Histogram<u64>,
    stages: [Histogram<u64>; 5],
}

pub async fn run(client: Client, options: Options, noise: Noise) -> Result<()> {
    let histogram = Histogram::new_with_max(LONGEST_MICROS, SIGNIFICANT_DIGITS)?;
    let stages = Stage::ALL.map(|_| histogram.clone());
    let tally =
        RefCell::new(Tally { records: 0, errors: Vec::new(), round_trip: histogram, stages });

    let began = Instant::now();
    let end =
        options.records.is_none().then(|| began + Duration::from_secs(options.seconds.into()));
    let unsent = Cell::new(options.records.unwrap_or(u64::MAX));
    let next_batch = || {
        let count = options.batch.min(unsent.get());
        let goes_on = count > 0 && end.is_none_or(|end| Instant::now() < end);
        unsent.set(unsent.get() - count);
        goes_on.then(|| Vec::from_iter((0..count).map(|_| options.record(&noise))))
    };
    // A writer's error comes once its producer has retried for the whole timeout.
    let append = async |producer: &Producer, records: Vec<Record>| {
        let count = records.len() as u64;
        Ok((count, producer.send_batch(records).await?.await?))
    };
    let on_answer = |(count, appended), took| tally.borrow_mut().add(count, took, &appended);
    let producers = (0..options.writers).map(|_| client.producer(&options.topic));
    let producers = producers.collect::<Result<Vec<_>, _>>()?;
    let failures = closed_loop::run(producers, next_batch, append, on_answer).await;
    let seconds = began.elapsed().as_secs_f64();

    let mut tally = Tally { errors: failures, ..tally.into_inner() };
    if options.json {
        print(tally.as_json(options.size, seconds))?;
    } else if tally.records > 0 {
        print(tally.as_text(options.size, seconds))?;
    }
    tally.errors.pop().map_or(Ok(()), |error| Err(error.into()))
}

impl Tally {
    fn add(&mut self, records: u64, took: Duration, appended: &Appended) {
        self.records += records;
        self.round_trip.saturating_record(took.as_micros() as u64);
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
            let field = |(name, quantile): (&str, f64)| {
                (name.into(), millis(histogram.value_at_quantile(quantile)).into())
            };
            PERCENTILES.into_iter().map(field).collect()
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
        for (name, value) in percentiles(&self.round_trip) {
            report[name] = value;
        }
        report
    }

    fn as_text(&self, size: u64, seconds: f64) -> String {
        let row = |(name, histogram): (&str, &Histogram<u64>)| {
            let [p50, p99, p999] = PERCENTILES.map(|(_, quantile)| {
                format!("{:.2}", millis(histogram.value_at_quantile(quantile)))
            });
            [name.to_owned(), p50, p99, p999]
        };
        let stages = Stage::ALL.map(Stage::name).into_iter().zip(&self.stages);
        let rows = stages.chain([("round trip", &self.round_trip)]).map(row);
        let (records_per_s, mb_per_s) = self.rates(size, seconds);
        format!(
            "{} in {seconds:.2} s: {records_per_s:.0} records/s, {mb_per_s:.1} MB/s, {}\n\n{}",
            counted(self.records, "record"),
            counted(self.errors.len() as u64, "error"),
            table(["STAGE", "P50 MS", "P99 MS", "P99.9 MS"], TextColumns(1), rows),
        )
    }
}
