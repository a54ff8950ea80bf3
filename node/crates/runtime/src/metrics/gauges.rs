//! The Prometheus metrics that are read at each scrape. The broker collects the values.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use raftlog_proto::v1::{ArchiveStatus, Disk};
use raftlog_state::version::Version;

use crate::disk::flush_micros;
use crate::env::PageFaults;
use crate::format::seconds;

type ByFollower = Family<[(&'static str, String); 1], Gauge<f64, AtomicU64>>;

pub struct Gauges {
    pub page_faults: PageFaults,
    pub client_memory_bytes: usize,
    pub certificate_valid_seconds: Option<i64>,
    pub has_outdated_secrets: bool,
    /// `None` while the node is starting.
    pub shard: Option<ShardGauges>,
}

pub struct ShardGauges {
    pub is_leader: bool,
    pub term: u64,
    pub cluster_version: Version,
    pub oldest_unanswered: Duration,
    pub delayed_batches: usize,
    pub open_transactions: usize,
    pub erasures: usize,
    pub positions: usize,
    pub remembered_producers: u64,
    pub forgotten_producer_names: u64,
    pub is_short_of_room: bool,
    pub log_bytes: u64,
    pub disk: Disk,
    pub archive: ArchiveStatus,
    pub has_bucket: bool,
    pub groups: Vec<GroupLag>,
    pub omitted_positions: usize,
    pub subscriptions: Vec<SubscriptionGauges>,
    /// Empty unless this node leads.
    pub followers: Vec<FollowerGauges>,
}

pub struct GroupLag {
    pub group: String,
    pub topic: String,
    pub records: u64,
    pub missed: u64,
}

pub struct SubscriptionGauges {
    pub topic: String,
    pub name: String,
    pub backlog: u64,
    pub in_flight: u64,
    pub retrying: u64,
    pub dead_letters: u64,
    pub missed: u64,
    pub blocked_keys: u64,
    pub acknowledged: u64,
    pub oldest_age: Duration,
    pub is_full: bool,
}

pub struct FollowerGauges {
    pub name: String,
    pub lag_entries: u64,
    pub differs: bool,
    pub disk: Option<Disk>,
}

impl Gauges {
    pub(super) fn into_registry(self) -> Registry {
        let mut registry = Registry::with_prefix("raftlog");
        let minor = ConstCounter::new(self.page_faults.minor);
        registry.register("process_minor_page_faults", "Page faults that read no disk", minor);
        let major = ConstCounter::new(self.page_faults.major);
        registry.register("process_major_page_faults", "Page faults that read the disk", major);
        let held = ConstGauge::new(self.client_memory_bytes as f64);
        registry.register("client_memory_bytes", "What clients' connections hold", held);
        if let Some(left) = self.certificate_valid_seconds {
            let left = ConstGauge::new(left as f64);
            registry.register("certificate_valid_seconds", "Until its certificate expires", left);
        }
        let outdated = ConstGauge::new(f64::from(self.has_outdated_secrets));
        registry.register("secrets_outdated", "1 if tokens or certificates fail to load", outdated);
        if let Some(shard) = self.shard {
            shard.register_scalars(&mut registry);
            register_archive(&mut registry, &shard.archive, shard.has_bucket);
            register_groups(&mut registry, shard.groups);
            register_subscriptions(&mut registry, &shard.subscriptions);
            register_followers(&mut registry, shard.followers);
        }
        registry
    }
}

impl ShardGauges {
    fn register_scalars(&self, registry: &mut Registry) {
        let mut gauge =
            |name, help, value: f64| registry.register(name, help, ConstGauge::new(value));
        let disk = &self.disk;
        gauge(
            "is_leader",
            "1 if this node leads, and a majority answers it",
            self.is_leader.into(),
        );
        gauge("term", "The Raft term", self.term as f64);
        gauge(
            "cluster_version",
            "The active cluster version",
            self.cluster_version.number().into(),
        );
        gauge(
            "max_cluster_version",
            "The newest that this binary supports",
            Version::MAX.number().into(),
        );
        gauge(
            "oldest_unanswered_append_seconds",
            "Age of the oldest append that waits",
            self.oldest_unanswered.as_secs_f64(),
        );
        gauge(
            "group_positions_omitted",
            "Positions that this scrape has no room for",
            self.omitted_positions as f64,
        );
        gauge("delayed_batches", "Delayed batches that are pending", self.delayed_batches as f64);
        gauge(
            "open_transactions",
            "Messages that wait for a commit or a rollback",
            self.open_transactions as f64,
        );
        gauge("positions", "Positions that groups have committed", self.positions as f64);
        gauge(
            "remembered_producers",
            "Pairs of a producer and a partition whose retries are recognised",
            self.remembered_producers as f64,
        );
        gauge(
            "forgotten_producer_names",
            "Names of producers that had to make room, and are refused",
            self.forgotten_producer_names as f64,
        );
        gauge(
            "pending_erasures",
            "Erasures that the cleaner has yet to pass",
            self.erasures as f64,
        );
        gauge(
            "cleaner_short_of_room",
            "1 on a leader that has no room to copy",
            self.is_short_of_room.into(),
        );
        gauge("dirty_bytes", "Written and not yet flushed", disk.dirty_bytes as f64);
        gauge("write_running_seconds", "Age of the write under way", seconds(disk.writing_us));
        gauge("flush_running_seconds", "Age of the sync under way", seconds(disk.flushing_us));
        gauge("log_bytes", "Frames that this node stores", self.log_bytes as f64);
        if let Some(free_bytes) = disk.free_bytes {
            gauge("disk_free_bytes", "Free space for the data folder", free_bytes as f64);
        }
        gauge("disk_short", "1 while the disk is running short of space", disk.is_short.into());
    }
}

fn register_archive(registry: &mut Registry, archive: &ArchiveStatus, has_bucket: bool) {
    let sizes = Family::<[(&str, &str); 1], Gauge>::default();
    for (place, bytes) in [("local", archive.local_bytes), ("bucket", archive.bucket_bytes)] {
        sizes.get_or_create(&[("place", place)]).set(bytes as i64);
    }
    registry.register(
        "archive_bytes",
        "The archive's files, on each disk and in the bucket",
        sizes,
    );

    let mut gauge = |name, help, value: f64| registry.register(name, help, ConstGauge::new(value));
    gauge(
        "archive_lacking_files",
        "Files that this node has yet to fetch",
        archive.lacking_files as f64,
    );
    gauge(
        "archive_lost_files",
        "Files of which no node has a good copy",
        archive.lost_files.len() as f64,
    );
    gauge(
        "archive_bad_objects",
        "Objects that are missing or damaged",
        archive.bad_objects.len() as f64,
    );
    // A node that needs a bucket and has none is in trouble too.
    let is_up = archive.bucket_trouble.is_empty();
    if has_bucket || !is_up {
        gauge("bucket_up", "1 while the bucket works, and is not slow", is_up.into());
    }
}

fn register_groups(registry: &mut Registry, groups: Vec<GroupLag>) {
    let lags = Family::<[(&str, String); 2], Gauge>::default();
    let misses = Family::<[(&str, String); 2], Gauge>::default();
    for GroupLag { group, topic, records, missed } in groups {
        let labels = [("group", group), ("topic", topic)];
        lags.get_or_create(&labels).set(records as i64);
        if missed > 0 {
            misses.get_or_create(&labels).set(missed as i64);
        }
    }
    registry.register(
        "group_missed_records",
        "Records that were deleted before a group read them",
        misses,
    );
    registry.register("group_lag_records", "Retained records that a group has yet to read", lags);
}

fn register_subscriptions(registry: &mut Registry, subscriptions: &[SubscriptionGauges]) {
    let labels = |subscription: &SubscriptionGauges| {
        [("subscription", subscription.name.clone()), ("topic", subscription.topic.clone())]
    };
    let mut gauge = |name: &str, help: &str, value: fn(&SubscriptionGauges) -> f64| {
        let family = Family::<_, Gauge<f64, AtomicU64>>::default();
        for subscription in subscriptions {
            family.get_or_create(&labels(subscription)).set(value(subscription));
        }
        registry.register(format!("subscription_{name}"), help, family);
    };
    gauge("backlog_records", "Records that have never been leased", |counts| counts.backlog as f64);
    gauge("in_flight_records", "Records under a lease", |counts| counts.in_flight as f64);
    gauge("retrying_records", "Records that wait for their next attempt", |counts| {
        counts.retrying as f64
    });
    gauge("dead_letters", "Dead letters since the last redrive", |counts| {
        counts.dead_letters as f64
    });
    gauge("missed_records", "Records that were removed before they were settled", |counts| {
        counts.missed as f64
    });
    gauge("blocked_keys", "Keys with records that wait behind an earlier one", |counts| {
        counts.blocked_keys as f64
    });
    gauge("oldest_age_seconds", "Age of the oldest record that is not settled", |counts| {
        counts.oldest_age.as_secs_f64()
    });
    gauge("is_full", "1 at the limit of unsettled records", |counts| counts.is_full.into());

    let acknowledged = Family::<_, Counter>::default();
    for subscription in subscriptions {
        acknowledged.get_or_create(&labels(subscription)).inc_by(subscription.acknowledged);
    }
    registry.register(
        "subscription_acknowledged_records",
        "Records that workers have acknowledged",
        acknowledged,
    );
}

fn register_followers(registry: &mut Registry, followers: Vec<FollowerGauges>) {
    let lags = ByFollower::default();
    let differs = ByFollower::default();
    let flushes = ByFollower::default();
    for follower in followers {
        let label = [("follower", follower.name)];
        lags.get_or_create(&label).set(follower.lag_entries as f64);
        differs.get_or_create(&label).set(follower.differs.into());
        if let Some(disk) = follower.disk {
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
}
