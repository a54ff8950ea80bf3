//! The Prometheus metrics. `docs/latency.md` lists them.

use std::sync::atomic::AtomicU64;

use nix::sys::resource::{UsageWho, getrusage};
use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use raftlog_core::{FlushReport, LogIndex};
use raftlog_proto::Reason;
use raftlog_proto::v1::{Role, Timings};

use super::flush_micros;
use super::summary::BUCKETS_US;
use crate::server::Node;
use crate::state::command::now_ms;
use crate::types::trace::Stage;
use crate::types::version::Version;

type Label<V = &'static str> = [(&'static str, V); 1];

pub struct Counters {
    registry: Registry,
    stages: [Histogram; 5],
    appends: Histogram,
    flush_seconds: Histogram,
    flush_entries: Histogram,
    flush_bytes: Histogram,
    refusals: Family<Label, Counter>,
    pub(super) elections: Counter,
    pub repairs: Counter,
    pub failed_repairs: Counter,
    pub scrubbed_bytes: Counter,
    pub read_pauses: Counter<f64, AtomicU64>,
}

fn seconds(micros: u64) -> f64 {
    micros as f64 / 1e6
}

fn durations() -> Histogram {
    Histogram::new(BUCKETS_US.map(seconds))
}

impl Default for Counters {
    fn default() -> Self {
        let by_stage = Family::<Label, Histogram>::new_with_constructor(durations);
        let stages =
            Stage::ALL.map(|stage| by_stage.get_or_create_owned(&[("stage", stage.name())]));
        let (appends, flush_seconds, elections) = (durations(), durations(), Counter::default());
        let flush_entries = Histogram::new(exponential_buckets(1.0, 2.0, 13));
        let flush_bytes = Histogram::new(exponential_buckets(1024.0, 4.0, 9));
        // Each reason is there from the start, so that its first refusal shows as a rate.
        let refusals = Family::<Label, Counter>::default();
        for reason in Reason::ALL {
            refusals.get_or_create_owned(&[("reason", reason.as_str())]);
        }

        let mut registry = Registry::with_prefix("raftlog");
        registry.register("append_stage_seconds", "Time in each stage, on the leader", by_stage);
        for (name, help, histogram) in [
            ("append_seconds", "Time in all stages together", &appends),
            ("flush_duration_seconds", "Time that one group's sync took", &flush_seconds),
            ("flush_group_entries", "Entries that shared one sync", &flush_entries),
            ("flush_group_bytes", "Bytes that shared one sync", &flush_bytes),
        ] {
            registry.register(name, help, histogram.clone());
        }
        registry.register("refusals", "Errors sent to clients, by reason", refusals.clone());
        registry.register(
            "elections",
            "Leaders that this node has seen elected",
            elections.clone(),
        );
        let [repairs, failed_repairs, scrubbed_bytes] = [
            ("repairs", "Damaged segments that were rewritten"),
            ("failed_repairs", "Attempts at a repair that found no good copy"),
            ("scrubbed_bytes", "Bytes that the scrub has checked"),
        ]
        .map(|(name, help)| {
            let counter = Counter::default();
            registry.register(name, help, counter.clone());
            counter
        });
        let read_pauses = Counter::<f64, AtomicU64>::default();
        let help = "Time for which readers of old records made way for appends";
        registry.register("cold_read_pause_seconds", help, read_pauses.clone());
        Self {
            read_pauses,
            repairs,
            failed_repairs,
            scrubbed_bytes,
            registry,
            stages,
            appends,
            flush_seconds,
            flush_entries,
            flush_bytes,
            refusals,
            elections,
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

    pub(super) fn flushed(&self, report: &FlushReport) {
        // The sync of a marker is no group.
        if report.entries > 0 {
            self.flush_seconds.observe(report.took.as_secs_f64());
            self.flush_entries.observe(report.entries as f64);
            self.flush_bytes.observe(report.bytes as f64);
        }
    }

    pub(super) fn refused(&self, reason: Reason) {
        self.refusals.get_or_create(&[("reason", reason.as_str())]).inc();
    }

    /// `shows` says which topics' groups may be named.
    pub fn render(
        &self,
        node: &Node,
        shows: impl Fn(&str) -> bool,
    ) -> Result<String, std::fmt::Error> {
        let mut text = String::new();
        encode_registry(&mut text, &self.registry)?;
        encode_registry(&mut text, &as_of_now(node, shows))?;
        encode_eof(&mut text)?;
        Ok(text)
    }
}

/// What is read at each scrape, and not counted as it happens.
fn as_of_now(node: &Node, shows: impl Fn(&str) -> bool) -> Registry {
    let mut registry = Registry::with_prefix("raftlog");
    if let Ok(usage) = getrusage(UsageWho::RUSAGE_SELF) {
        let faults = [usage.minor_page_faults(), usage.major_page_faults()];
        let [minor, major] = faults.map(|count| ConstCounter::new(count as u64));
        registry.register("process_minor_page_faults", "Page faults that read no disk", minor);
        registry.register("process_major_page_faults", "Page faults that read the disk", major);
    }
    let Some(replica) = node.replica.get() else { return registry };

    let (report, disk) =
        (replica.report(), node.telemetry.disk.describe(&replica.topics.log.progress()));
    let oldest =
        node.backlog.oldest_unanswered().map_or(0.0, |since| since.elapsed().as_secs_f64());
    for (name, help, value) in [
        ("is_leader", "1 if this node leads", Some(f64::from(report.role == Role::Leader))),
        ("term", "The Raft term", Some(report.term as f64)),
        (
            "cluster_version",
            "The active cluster version",
            Some(node.active_version.get().number().into()),
        ),
        (
            "max_cluster_version",
            "The newest that this binary supports",
            Some(Version::MAX.number().into()),
        ),
        ("oldest_unanswered_append_seconds", "Age of the oldest append that waits", Some(oldest)),
        (
            "delayed_batches",
            "Delayed batches that are pending",
            Some(replica.topics.state().schedule.len() as f64),
        ),
        (
            "certificate_valid_seconds",
            "Until its certificate expires",
            node.security.tls().map(|tls| (tls.expires_at - now_ms() / 1000) as f64),
        ),
        ("dirty_bytes", "Written and not yet flushed", Some(disk.dirty_bytes as f64)),
        ("write_running_seconds", "Age of the write under way", Some(seconds(disk.writing_us))),
        ("flush_running_seconds", "Age of the sync under way", Some(seconds(disk.flushing_us))),
        (
            "log_bytes",
            "Frames that this node stores",
            Some(replica.topics.log.excerpt().bytes_from(LogIndex(0)) as f64),
        ),
        ("disk_free_bytes", "Free space for the data folder", disk.free_bytes.map(|it| it as f64)),
    ] {
        value.into_iter().for_each(|value| registry.register(name, help, ConstGauge::new(value)));
    }

    let groups = Family::<[(&str, String); 2], Gauge>::default();
    for position in replica.topics.state().positions_after(None).filter(|it| shows(&it.topic)) {
        let labels = [("group", position.group), ("topic", position.topic)];
        groups.get_or_create(&labels).set(position.lag as i64);
    }
    registry.register("group_lag_records", "Retained records that a group has yet to read", groups);

    let [lags, flushes, differs] =
        [(); 3].map(|()| Family::<Label<String>, Gauge<f64, AtomicU64>>::default());
    for follower in replica.followers().into_iter().filter(|_| report.role == Role::Leader) {
        let label = [("follower", follower.peer.name.clone())];
        lags.get_or_create(&label).set(follower.lag as f64);
        differs.get_or_create(&label).set(follower.peer.differs().into());
        if let Some(disk) = follower.peer.disk() {
            flushes.get_or_create(&label).set(seconds(flush_micros(&disk).unwrap_or(0)));
        }
    }
    registry.register("follower_differs", "1 if a follower's digest is not the leader's", differs);
    registry.register("follower_lag_entries", "The leader's entries that a follower lacks", lags);
    registry.register(
        "follower_flush_seconds",
        "How long a follower's flushes lately take",
        flushes,
    );
    registry
}
