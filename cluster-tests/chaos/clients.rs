//! What the clients of a run share: the nodes, the main topic and the history.
//!
//! A batch enters the history before it is sent, with an unknown fate, and only an answer changes
//! that fate. So the validators can account for a record whose answer was lost.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use raftlog_core::Inspection;
use raftlog_proto::Failure;
use raftlog_proto::v1::{AppendRequest, Record, StoredRecord};
use rand::RngExt;
use rand::rngs::StdRng;
use tokio::time::timeout;

use super::history::{Append, Fate, History, Value};
use super::model;
use super::pace::Pace;
use crate::grpc::{self, Log};

pub const TOPIC: &str = "chaos";
/// Short enough that some attempts are given up while they may still commit.
pub(super) const ATTEMPT_TIMEOUT: Duration = Duration::from_millis(700);

/// How hard the clients press a cluster.
pub struct Load {
    /// Every wait between two steps of a client is this many times longer.
    pub slowness: u32,
    /// The share of the records that are large enough to roll segments.
    pub large_share: f64,
    pub max_large_bytes: usize,
    /// Leaves out the clients that cannot go on once an acknowledged record is gone.
    pub may_lose_records: bool,
    /// The table of producers is small, and throwaway producers are to fill it.
    pub may_forget_producers: bool,
    /// With it, the table of positions is small, and throwaway Kafka groups are to fill it.
    pub groups_expire_after: Option<Duration>,
    /// How many groups commit on the gRPC port.
    pub max_groups: usize,
}

impl Default for Load {
    fn default() -> Self {
        Self {
            slowness: 1,
            large_share: 0.002,
            max_large_bytes: 400_000,
            may_lose_records: false,
            may_forget_producers: false,
            groups_expire_after: None,
            max_groups: usize::MAX,
        }
    }
}

/// What all clients share. The nemesis also uses it, for calls that it must time itself.
pub struct Clients {
    pub(super) nodes: Vec<Log>,
    pub(super) load: Load,
    pub(super) began: Instant,
    /// When each record was made, by its serial number.
    made_ms: Mutex<Vec<i64>>,
    pub(super) history: Arc<Mutex<History>>,
    /// The longest that the topic has been seen to be.
    pub(super) length: AtomicU64,
    pub pace: Arc<Pace>,
}

pub(super) fn values(records: &[StoredRecord]) -> Vec<(u64, Value)> {
    records
        .iter()
        .map(|stored| (stored.offset, Value::of(&stored.record.as_ref().unwrap().value)))
        .collect()
}

pub(super) fn now_ms() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64
}

impl Clients {
    pub(super) fn new(nodes: Vec<Log>, load: Load) -> Self {
        let Load { may_lose_records, may_forget_producers, .. } = load;
        let mut history = History { may_lose_records, may_forget_producers, ..History::default() };
        history.kafka_groups.expire_after = load.groups_expire_after;
        Self {
            nodes,
            began: Instant::now(),
            history: Arc::new(Mutex::new(history)),
            made_ms: Mutex::default(),
            length: AtomicU64::new(0),
            pace: Arc::new(Pace::new(load.slowness)),
            load,
        }
    }

    pub(super) fn now(&self) -> Duration {
        self.began.elapsed()
    }

    /// Notes what a fault of a minority has cost the others.
    pub fn note_disruption(&self, disruption: String) {
        self.history.lock().disruptions.push(disruption);
    }

    /// Notes the forms in which a node's log holds batches.
    pub fn take_census(&self, log: &Inspection) {
        self.history.lock().census.take(log);
    }

    pub fn take_census_of_file(&self, content: &[u8]) {
        self.history.lock().census.take_file(content);
    }

    /// The serial numbers of the managed topics' records that have been erased, truncated, deleted or found gone.
    pub fn hidden_serials(&self) -> BTreeSet<u64> {
        self.history.lock().lives.iter().flat_map(|steps| model::gone_after(steps)).collect()
    }

    pub fn has_appended(&self) -> bool {
        self.length.load(Ordering::Relaxed) > 0
    }

    pub fn complain(&self, problem: impl ToString) {
        self.history.lock().unrecovered.push(problem.to_string());
    }

    pub(super) async fn must_succeed(
        self: Arc<Self>,
        client: impl Future<Output = Result<(), raftlog_client::Error>>,
    ) {
        client.await.unwrap_or_else(|error| self.complain(format!("a client failed: {error}")));
    }

    pub(super) async fn goes_on(&self, rng: &mut StdRng) -> bool {
        self.pace.goes_on(rng, 6).await
    }

    /// Mostly small, and now and then large enough to roll segments.
    pub(super) fn batch(&self, rng: &mut StdRng) -> Vec<Record> {
        let mut made_ms = self.made_ms.lock();
        let count = 1 + made_ms.len() % 5;
        let record = |_| {
            let mut value = (made_ms.len() as u64).to_le_bytes().to_vec();
            made_ms.push(now_ms());
            let Load { large_share, max_large_bytes, .. } = self.load;
            let most = if rng.random_bool(large_share) { max_large_bytes } else { 300 };
            value.resize(rng.random_range(8..most), value[0] | 1);
            Record { key: vec![Value::of(&value).key()].into(), ..grpc::record(value) }
        };
        (0..count).map(record).collect()
    }

    /// Enters a batch in the history as unknown, before it is sent. Returns its place there.
    pub(super) fn begin(&self, records: &[Record]) -> usize {
        let values = records.iter().map(|record| Value::of(&record.value)).collect();
        let mut history = self.history.lock();
        history.appends.push(Append {
            during: self.now()..Duration::MAX,
            values,
            fate: Fate::Unknown,
        });
        history.appends.len() - 1
    }

    pub(super) fn end(&self, place: usize, fate: Fate) {
        let append = &mut self.history.lock().appends[place];
        append.during.end = self.now();
        append.fate = fate;
        if let Fate::Acknowledged(first) = fate {
            self.length.fetch_max(first, Ordering::Relaxed);
        }
    }

    pub(super) fn any_node(&self, rng: &mut StdRng) -> usize {
        rng.random_range(0..self.nodes.len())
    }

    /// One attempt. Returns the batch's first offset, or `None` if the node gave no answer.
    pub(super) async fn send(
        &self,
        node: usize,
        request: AppendRequest,
    ) -> Option<Result<u64, Failure>> {
        match timeout(ATTEMPT_TIMEOUT, grpc::append(&self.nodes[node], request)).await.ok()? {
            Ok(answer) => Some(Ok(answer.first_offset.unwrap())),
            Err(status) => Failure::from_status(&status).map(Err),
        }
    }

    /// Notes how far the timestamps of records that have just been read are from the true time.
    pub(super) fn values_of_read(&self, records: &[StoredRecord]) -> Vec<(u64, Value)> {
        let values = values(records);
        let made_ms = self.made_ms.lock();
        let mut history = self.history.lock();
        for (record, (_, value)) in records.iter().zip(&values) {
            let lag_ms =
                made_ms.get(value.serial as usize).map_or(0, |ms| ms - record.timestamp_ms);
            history.max_stamp_lag_ms = history.max_stamp_lag_ms.max(lag_ms);
            history.max_stamp_lead_ms =
                history.max_stamp_lead_ms.max(record.timestamp_ms - now_ms());
        }
        values
    }
}
