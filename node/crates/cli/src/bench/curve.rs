//! `raftlog bench --rates`: the latency that one producer meets at each of several rates.

use std::fs::File;
use std::time::Duration;

use anyhow::{Context, Result};
use raftlog_client::Client;
use raftlog_load::open_loop::{Point, offer};
use raftlog_load::{Noise, chart};
use serde_json::json;

use crate::bench::Options;
use crate::output::{TextColumns, print, say, table};

pub async fn run(client: Client, options: Options, noise: Noise) -> Result<()> {
    // The chart's file is opened first, so that a wrong path does not cost a whole run. It is not
    // emptied, so a run that fails keeps the old chart.
    if let Some(path) = &options.chart {
        let opened = File::options().create(true).append(true).open(path);
        opened.with_context(|| format!("cannot create {path:?}"))?;
    }

    let producer = client.producer(&options.topic)?;
    let send = async || {
        let receipt = producer.send(options.record(&noise)).await?;
        Ok(async { Ok(receipt.await.map(drop)?) })
    };
    let mut rates = options.rates.clone();
    rates.sort_unstable();
    let mut points = Vec::new();
    for rate in rates {
        let point = offer(rate, Duration::from_secs(options.seconds.into()), &send).await?;
        points.push(point);
        if !point.has_kept_up() {
            say!(
                "the cluster did not keep up with {rate} records a second, so no higher rate is tried"
            );
            break;
        }
    }

    if options.json {
        print(json!({ "points": points }))?;
    } else {
        let header = ["OFFERED/S", "REACHED/S", "P50 MS", "P99 MS", "P99.9 MS"];
        print(table(header, TextColumns(0), points.iter().map(row)))?;
    }
    if let Some(path) = options.chart {
        let svg = chart::draw(&[("raftlog", points)])?;
        std::fs::write(path, svg).context("cannot write the chart")?;
    }
    Ok(())
}

fn row(point: &Point) -> [String; 5] {
    let [p50, p99, p999] = [point.p50_ms, point.p99_ms, point.p999_ms].map(|ms| format!("{ms:.2}"));
    [point.offered_per_s.to_string(), point.records_per_s.to_string(), p50, p99, p999]
}
