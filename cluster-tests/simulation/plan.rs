//! What a seed decides before its run begins: the cluster, its settings and its mix of faults.
//!
//! Each seed leaves some kinds of fault out and makes others common, since an even mix keeps a
//! cluster too broken to get far.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use clap::ValueEnum;
use raftlog_node::simulation::IS_TINY;

use crate::faults::Fault;
use crate::world::Hardware;
use crate::world::random::{self, chance, one_of};
use crate::world::timeline::{self, name};

#[derive(Debug)]
pub struct Plan {
    pub nodes: usize,
    /// The other nodes join.
    pub founders: usize,
    pub hardware: Hardware,
    pub election_timeout: Duration,
    pub segment_bytes: u32,
    pub min_free_bytes: u64,
    pub is_async: bool,
    pub has_retention: bool,
    pub erase_within: Duration,
    pub may_forget_producers: bool,
    /// `None` unless the table of positions is tiny.
    pub groups_expire_after: Option<Duration>,
    /// Only its settings differ, and only its clock jumps.
    pub odd_host: usize,
    /// For every node, as `--set` takes them.
    pub settings: Vec<String>,
    /// How many times slower than the chaos runner's the clients are.
    pub client_slowness: u32,
    /// The longest time between two faults.
    pub max_gap: Duration,
    /// Each kind, and its weight.
    pub faults: BTreeMap<Fault, u32>,
}

impl Plan {
    /// If `only` names any faults, there are no others.
    pub fn draw(only: &[Fault]) -> Self {
        IS_TINY.set(is_tiny);
        let nodes = one_of(&[3, 3, 3, 4, 5, 5]);
        let election_timeout = Duration::from_millis(one_of(&[150, 300, 300, 1000, 1000]));
        let has_bucket = only.iter().any(|fault| fault.is_of_the_bucket()) || chance(0.5);
        let faults = draw_faults(only, has_bucket);
        let erase_within = Duration::from_secs(one_of(&[2, 7 * 86_400]));
        let is_async = chance(0.15);
        // What makes room needs a reserve, and large segments take long to fill.
        let (segment_kib, min_free_segments) = if faults.contains_key(&Fault::FilledDisks) {
            (one_of(&[16, 16, 32]), one_of(&[8, 16]))
        } else {
            (one_of(&[16, 16, 32, 128]), one_of(&[0, 1, 3]))
        };
        let segment_bytes: u32 = segment_kib << 10;
        let min_free_bytes = min_free_segments * u64::from(segment_bytes);
        let groups_expire_after = is_tiny("positions").then(|| random::millis(500..4000));
        let mut settings = vec![
            format!("raft.election_timeout={}ms", election_timeout.as_millis()),
            format!("storage.min_free={min_free_bytes}"),
            format!("storage.keep_cached={}", one_of(&["0", "20KiB", "128MiB"])),
            format!("limits.client_threads={}", one_of(&[0, 1])),
            format!("scrub.interval={}", one_of(&["500ms", "2s", "5s"])),
            format!("cleaner.erase_within={}s", erase_within.as_secs()),
            "log.summary_interval=1h".to_owned(),
            format!("leader.slow_disk={}", one_of(&["500ms", "2s"])),
        ];
        settings.extend(
            groups_expire_after.map(|time| format!("groups.expire_after={}ms", time.as_millis())),
        );
        if has_bucket {
            settings.push("bucket.url=s3://simulated".to_owned());
            settings.push(format!("bucket.local_age={}", one_of(&["10ms", "1s", "5s"])));
        }
        if is_async {
            settings.push("flush.mode=async".to_owned());
            settings.push(format!("flush.interval={}", one_of(&["20ms", "500ms"])));
            settings.push(format!("flush.max_delay={}", one_of(&["100ms", "10s"])));
        }
        if chance(0.2) {
            let stages = ["page_cache", "flush", "quorum", "apply"];
            settings.extend(stages.map(|stage| format!("timeouts.{stage}=150ms")));
        }
        if chance(0.2) {
            settings.push(format!("leader.preferred={}", name(random::within(0..nodes))));
        }
        Self {
            nodes,
            founders: if chance(0.3) { 3 } else { nodes },
            hardware: Hardware {
                latency: random::micros(50..3000),
                packet_bytes: one_of(&[600, 1500, 9000, 9000]),
                sync_time: random::micros(100..8000),
                bucket_latency: random::millis(1..60),
                max_drift: one_of(&[0, 1, 50]),
            },
            election_timeout,
            segment_bytes,
            min_free_bytes,
            is_async,
            // A majority's retention would hide what one node's has deleted.
            has_retention: chance(if faults.contains_key(&Fault::OddSettings) { 0.3 } else { 0.7 }),
            erase_within,
            may_forget_producers: is_tiny("producers") || is_tiny("earlier batches"),
            groups_expire_after,
            odd_host: random::within(0..nodes),
            settings,
            client_slowness: one_of(&[1, 2, 4]) * (10 + election_timeout.as_millis() as u32 / 20),
            max_gap: election_timeout.mul_f32(random::within(0.2..1.2)),
            faults,
        }
    }

    /// For how long a fault lasts: from a moment to a few elections.
    pub fn draw_duration(&self) -> Duration {
        let share = if chance(0.5) { random::within(0.0..1.0) } else { random::within(0.0..5.0) };
        self.election_timeout.mul_f32(share)
    }

    /// In the async mode, what has not been flushed is not promised to survive.
    pub fn may_lose_records(&self) -> bool {
        self.is_async && self.faults.keys().any(|fault| fault.loses_unflushed_writes())
    }
}

fn draw_faults(only: &[Fault], has_bucket: bool) -> BTreeMap<Fault, u32> {
    if !only.is_empty() {
        return only.iter().map(|&fault| (fault, 1)).collect();
    }
    let share = one_of(&[0.25, 0.5, 0.9]);
    let mut kinds = random::shuffled(Fault::value_variants().iter().copied());
    kinds.retain(|fault| has_bucket || !fault.is_of_the_bucket());
    kinds.truncate((kinds.len() as f64 * share) as usize);
    // Beside other wrong clocks, a jumped one may be the median.
    let left_out = one_of(&[Fault::SkewedClock, Fault::JumpedClock]);
    kinds.retain(|&fault| fault != left_out);
    let weighted = kinds.into_iter().map(|fault| (fault, one_of(&[1, 2, 8])));
    [(Fault::Kill, 1)].into_iter().chain(weighted).collect()
}

/// Decided when a node first asks, and then the same for all nodes.
fn is_tiny(size: &'static str) -> bool {
    thread_local! {
        static CHOICES: RefCell<BTreeMap<&'static str, bool>> = const { RefCell::new(BTreeMap::new()) };
    }
    let choose = || {
        let is_tiny = chance(0.4);
        if is_tiny {
            timeline::note(format!("(the {size} is tiny in this run)"));
        }
        is_tiny
    };
    CHOICES.with_borrow_mut(|choices| *choices.entry(size).or_insert_with(choose))
}
