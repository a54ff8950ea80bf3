//! Latency against the offered rate, timed as `raftlog bench --rates` does.

use std::time::Duration;

use cluster_tests::grpc;
use cluster_tests::load::{LONE, median};
use futures_util::FutureExt;
use raftlog_load::open_loop::{Point, offer};

use crate::systems::{NAME, Running, System, Writer};

const RATES: [u32; 8] = [1000, 3000, 10_000, 20_000, 40_000, 80_000, 160_000, 320_000];

async fn at_rate(running: &Running, rate: u32, length: Duration) -> Point {
    let send = async || {
        let value = LONE.values().remove(0);
        Ok(match running.writer() {
            Writer::Crate(producer) => {
                let receipt = producer.send(grpc::record(value)).await?;
                async { Ok(receipt.await.map(drop)?) }.left_future()
            }
            Writer::Nats(context) => {
                let acknowledgement = context.publish(NAME, value).await?;
                async { Ok(acknowledgement.await.map(drop)?) }.right_future()
            }
            _ => unreachable!("only these two are offered a rate"),
        })
    };
    offer(rate, length, send).await.unwrap()
}

/// Each curve ends before the first rate that its system does not keep up with.
pub async fn run(rounds: u8, length: Duration) -> [(&'static str, Vec<Point>); 2] {
    let mut runs = [Vec::new(), Vec::new()];
    for _ in 0..rounds {
        for (system, runs) in [System::Crate, System::Nats].into_iter().zip(&mut runs) {
            let running = system.start(&[]).await;
            let mut points = Vec::new();
            for rate in RATES {
                if points.last().is_none_or(Point::has_kept_up) {
                    rustix::fs::sync();
                    points.push(at_rate(&running, rate, length).await);
                }
            }
            runs.push(points);
        }
    }
    let [ours, theirs] = runs;
    [("raftlog", ours), ("NATS", theirs)].map(|(name, runs)| {
        let reached_by_all = runs.iter().map(Vec::len).min().unwrap();
        let points = (0..reached_by_all).map(|index| {
            let median_of =
                |figure: fn(&Point) -> f64| median(runs.iter().map(|run| figure(&run[index])));
            Point {
                offered_per_s: RATES[index],
                records_per_s: median_of(|point| point.records_per_s),
                p50_ms: median_of(|point| point.p50_ms),
                p99_ms: median_of(|point| point.p99_ms),
                p999_ms: median_of(|point| point.p999_ms),
            }
        });
        let print = |&Point { offered_per_s, records_per_s, p50_ms, p99_ms, p999_ms }: &Point| {
            println!(
                "curve {name:8} offered {offered_per_s:6}  reached {records_per_s:6}  \
                 p50 ms {p50_ms:7.2}  p99 ms {p99_ms:7.2}  p99.9 ms {p999_ms:7.2}"
            );
        };
        (name, points.inspect(print).filter(Point::has_kept_up).collect())
    })
}
