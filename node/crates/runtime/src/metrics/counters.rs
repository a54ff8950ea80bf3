//! The Prometheus metrics that are counted as things happen. `docs/latency.md` lists them.

use std::sync::atomic::AtomicU64;

use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};
use raftlog_core::FlushReport;
use raftlog_proto::Reason;
use raftlog_proto::v1::Timings;

use crate::format::seconds;
use crate::metrics::gauges::Gauges;
use crate::metrics::summary::BUCKETS_US;
use crate::stage::Stage;

type Label = [(&'static str, &'static str); 1];

pub struct Counters {
    registry: Registry,
    stages: [Histogram; 5],
    appends: Histogram,
    flush_seconds: Histogram,
    flush_entries: Histogram,
    flush_bytes: Histogram,
    refusals: Family<Label, Counter>,
    kafka_requests: Family<Label, Counter>,
    rocketmq_requests: Family<Label, Counter>,
    pub transaction_checks: Counter,
    pub kafka_closed_connections: Counter,
    pub rebalances: Counter,
    pub elections: Counter,
    pub fast_failovers: Counter,
    pub reopens: Counter,
    pub(crate) closed_for_memory: Counter,
    pub reloads: Counter,
    pub failed_reloads: Counter,
    pub repairs: Counter,
    pub failed_repairs: Counter,
    pub scrubbed_bytes: Counter,
    pub copied_bytes: Counter,
    pub uploaded_bytes: Counter,
    pub downloaded_bytes: Counter,
    pub read_pauses: Counter<f64, AtomicU64>,
}

fn durations() -> Histogram {
    Histogram::new(BUCKETS_US.map(seconds))
}

fn register<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

fn counter<C: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> C {
    register(registry, name, help, C::default())
}

impl Default for Counters {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("raftlog");
        let by_stage = Family::<Label, Histogram>::new_with_constructor(durations);
        let stages =
            Stage::ALL.map(|stage| by_stage.get_or_create_owned(&[("stage", stage.name())]));
        registry.register("append_stage_seconds", "Time in each stage, on the leader", by_stage);

        // Each reason is there from the start, so that its first refusal shows as a rate.
        let refusals = Family::<Label, Counter>::default();
        for reason in Reason::ALL {
            refusals.get_or_create_owned(&[("reason", reason.as_str())]);
        }
        let entry_buckets = Histogram::new(exponential_buckets(1.0, 2.0, 13));
        let byte_buckets = Histogram::new(exponential_buckets(1024.0, 4.0, 9));
        let all = &mut registry;
        Self {
            stages,
            appends: register(all, "append_seconds", "Time in all stages together", durations()),
            flush_seconds: register(
                all,
                "flush_duration_seconds",
                "Time that one group's sync took",
                durations(),
            ),
            flush_entries: register(
                all,
                "flush_group_entries",
                "Entries that shared one sync",
                entry_buckets,
            ),
            flush_bytes: register(
                all,
                "flush_group_bytes",
                "Bytes that shared one sync",
                byte_buckets,
            ),
            refusals: register(all, "refusals", "Errors sent to clients, by reason", refusals),
            kafka_requests: counter(all, "kafka_requests", "Requests on the Kafka port"),
            rocketmq_requests: counter(all, "rocketmq_requests", "Calls on the RocketMQ port"),
            transaction_checks: counter(
                all,
                "transaction_checks",
                "Times that a producer was asked about an open transaction",
            ),
            kafka_closed_connections: counter(
                all,
                "kafka_closed_connections",
                "Connections to the Kafka port that were closed for what they sent",
            ),
            rebalances: counter(
                all,
                "group_rebalances",
                "Generations of consumer groups that this node has stored as the leader",
            ),
            copied_bytes: counter(
                all,
                "cleaner_copied_bytes",
                "Files of the archive and moves that this node has committed as the leader",
            ),
            uploaded_bytes: counter(
                all,
                "bucket_uploaded_bytes",
                "What this node has written to the bucket",
            ),
            downloaded_bytes: counter(
                all,
                "bucket_downloaded_bytes",
                "What this node has read from the bucket",
            ),
            elections: counter(all, "elections", "Leaders that this node has seen elected"),
            fast_failovers: counter(
                all,
                "fast_failovers",
                "Times that the leader's port was found closed",
            ),
            reopens: counter(all, "reopens", "Times that the log was reopened"),
            closed_for_memory: counter(
                all,
                "connections_closed_for_memory",
                "Clients' connections that were closed to free what they held",
            ),
            reloads: counter(all, "reloads", "SIGHUPs that loaded the settings"),
            failed_reloads: counter(all, "failed_reloads", "SIGHUPs that found a mistake"),
            repairs: counter(all, "repairs", "Damaged segments that were rewritten"),
            failed_repairs: counter(
                all,
                "failed_repairs",
                "Attempts at a repair that found no good copy",
            ),
            scrubbed_bytes: counter(all, "scrubbed_bytes", "Bytes that the scrub has checked"),
            read_pauses: counter(
                all,
                "cold_read_pause_seconds",
                "Time for which readers of old records made way for appends",
            ),
            registry,
        }
    }
}

impl Counters {
    pub(super) fn appended(&self, timings: &Timings) {
        for (stage, histogram) in Stage::ALL.iter().zip(&self.stages) {
            histogram.observe(seconds(stage.micros(timings)));
        }
        self.appends.observe(seconds(Stage::total_micros(timings)));
    }

    pub fn flushed(&self, report: &FlushReport) {
        // The sync of a marker covers no entries, and would distort the sizes of the groups.
        if report.entries > 0 {
            self.flush_seconds.observe(report.took.as_secs_f64());
            self.flush_entries.observe(report.entries as f64);
            self.flush_bytes.observe(report.bytes as f64);
        }
    }

    /// Notes an error that a client was sent.
    pub fn refused(&self, reason: Reason) {
        self.refusals.get_or_create(&[("reason", reason.as_str())]).inc();
    }

    pub fn rocketmq_request(&self, api: &'static str) {
        self.rocketmq_requests.get_or_create(&[("api", api)]).inc();
    }

    pub fn kafka_request(&self, api: &'static str) {
        self.kafka_requests.get_or_create(&[("api", api)]).inc();
    }

    /// These counters and the gauges, as OpenMetrics text.
    pub fn render(&self, gauges: Gauges) -> Result<String, std::fmt::Error> {
        let mut text = String::new();
        encode_registry(&mut text, &self.registry)?;
        encode_registry(&mut text, &gauges.into_registry())?;
        encode_eof(&mut text)?;
        Ok(text)
    }
}
