//! How a subscription is doing.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use raftlog_core::{Offset, PartitionId};
use raftlog_state::subscriptions::{RecordId, Subscription};
use raftlog_state::{Partition, ShardState};

use crate::Store;
use crate::queue::dead_letters::restore_original;
use crate::queue::records::{Interest, RecordReader, is_redrive};
use crate::read::seek::timestamp_near;
use crate::unreadable::Unreadable;

const MAX_STUCK_KEYS: usize = 10;

/// What the state alone says. `SubscriptionDetails` in the API describes each.
#[derive(Clone, Copy, Default)]
pub struct Figures {
    pub backlog: u64,
    pub in_flight: u64,
    pub retrying: u64,
    pub dead_letters: u64,
    pub missed: u64,
    pub blocked_keys: u64,
    pub is_full: bool,
}

pub struct StuckKey {
    pub key: Bytes,
    pub partition: u32,
    pub offset: Offset,
    pub attempts: u32,
    pub reason: Option<Arc<str>>,
    pub waiting: u64,
}

pub struct Details {
    pub subscription: Arc<Subscription>,
    pub figures: Figures,
    pub oldest_timestamp_ms: Option<i64>,
    pub positions: Vec<Offset>,
    pub stuck_keys: Vec<StuckKey>,
}

/// The partitions that have ever had a record. No other adds to a figure.
fn used_partitions<'a>(state: &'a ShardState, topic: &str) -> Vec<&'a Partition> {
    state.partitions_named(topic).filter(|partition| partition.end > Offset(0)).collect()
}

impl Figures {
    /// It does not block, but goes through all unsettled records. What retention has taken counts as
    /// missed at once, though the state hears of it only when a worker next asks.
    pub fn of(state: &ShardState, subscription: &Subscription, clock_ms: u64) -> Self {
        Self::over(&used_partitions(state, &subscription.topic), state, subscription, clock_ms)
    }

    /// The same for many. Looking partitions up by name is the larger cost, so it does that once for
    /// each topic.
    pub fn of_each<'a>(
        state: &'a ShardState,
        subscriptions: impl Iterator<Item = &'a Arc<Subscription>>,
        clock_ms: u64,
    ) -> impl Iterator<Item = (&'a Subscription, Self)> {
        let mut by_topic = BTreeMap::new();
        subscriptions.map(move |subscription| {
            let topic = &*subscription.topic;
            let partitions = by_topic.entry(topic).or_insert_with(|| used_partitions(state, topic));
            (&**subscription, Self::over(partitions, state, subscription, clock_ms))
        })
    }

    fn over(
        partitions: &[&Partition],
        state: &ShardState,
        subscription: &Subscription,
        clock_ms: u64,
    ) -> Self {
        let is_trimmed =
            |id, offset| state.topics.get(id).is_none_or(|partition| offset < partition.first);
        let mut figures = Self {
            backlog: subscription.counts.redriven,
            dead_letters: subscription.counts.dead_letters,
            missed: subscription.counts.missed,
            blocked_keys: subscription.blocked().len() as u64,
            is_full: state.subscriptions.room_of(subscription) == 0,
            ..Self::default()
        };
        for partition in partitions {
            let cursor = subscription.cursor_in(partition.id).next;
            figures.backlog += partition.end.0.saturating_sub(cursor.max(partition.first).0);
            figures.missed += partition.first.0.saturating_sub(cursor.0);
        }
        for (&(_, partition), blocked) in subscription.blocked() {
            if is_trimmed(partition, blocked.last) {
                figures.missed += blocked.count;
            } else {
                figures.backlog += blocked.count;
            }
        }
        for (id, record) in subscription.unsettled() {
            if is_trimmed(id.partition, id.offset) {
                figures.missed += 1;
            } else if record.is_with_worker() && record.due_ms > clock_ms {
                figures.in_flight += 1;
            } else {
                figures.retrying += 1;
            }
        }
        figures
    }
}

/// The timestamp of the oldest record that is not settled.
pub fn oldest_timestamp_ms(
    store: &Store,
    state: &ShardState,
    subscription: &Subscription,
) -> Result<Option<i64>, Unreadable> {
    let positions = subscription.positions();
    let mut timestamps = Vec::new();
    for (partition, end) in state.cursors_of(subscription) {
        let position = position_in(&positions, partition);
        if position < end {
            timestamps.extend(timestamp_near(store, partition.id, position)?);
        }
    }
    Ok(timestamps.into_iter().min())
}

/// The offset below which all of a partition is settled or trimmed.
fn position_in(positions: &BTreeMap<PartitionId, Offset>, partition: &Partition) -> Offset {
    positions.get(&partition.id).copied().unwrap_or_default().max(partition.first)
}

/// Positions and stuck keys are left out unless the details are wanted `in_full`.
pub fn details(
    store: &Store,
    state: &ShardState,
    subscription: &Arc<Subscription>,
    in_full: bool,
) -> Result<Details, Unreadable> {
    let mut details = Details {
        subscription: subscription.clone(),
        figures: Figures::of(state, subscription, store.clock_ms()),
        oldest_timestamp_ms: oldest_timestamp_ms(store, state, subscription)?,
        positions: Vec::new(),
        stuck_keys: Vec::new(),
    };
    if in_full {
        let positions = subscription.positions();

        let partitions = state.partitions_named(&subscription.topic);
        details.positions =
            partitions.map(|partition| position_in(&positions, partition)).collect();
        details.stuck_keys = stuck_keys(store, state, subscription)?;
    }
    Ok(details)
}

fn stuck_keys(
    store: &Store,
    state: &ShardState,
    subscription: &Subscription,
) -> Result<Vec<StuckKey>, Unreadable> {
    let mut heads = Vec::<(RecordId, u64)>::new();
    for (&(key, _), blocked) in subscription.blocked() {
        match (subscription.head_of(key), heads.last_mut()) {
            (Some(head), Some((last, waiting))) if head == *last => *waiting += blocked.count,
            (Some(head), _) => heads.push((head, blocked.count)),
            (None, _) => {}
        }
    }
    let unsettled = subscription.unsettled();
    heads.sort_by_cached_key(|(head, waiting)| Reverse((unsettled[head].attempts(), *waiting)));

    let mut reader = RecordReader::new(store, state);
    let describe = |(head, waiting): (RecordId, u64)| {
        let attempts = unsettled[&head].attempts();
        let reason = unsettled[&head].reason.clone();
        let partition = state.topics.get(head.partition).map_or(0, |partition| partition.number);
        let mut stuck = StuckKey {
            key: Bytes::new(),
            partition,
            offset: head.offset,
            attempts,
            reason,
            waiting,
        };
        if let Some(found) = reader.record(head)? {
            let is_redrive = is_redrive(subscription, head.partition);
            if let Interest::OrderedBy(key) =
                Interest::of(subscription, is_redrive, found.entry, &found.record)?
            {
                stuck.key = Bytes::copy_from_slice(key);
            }
            let (partition, record) = restore_original(subscription, found)?;
            stuck.partition = partition;
            stuck.offset = record.offset;
        }
        Ok(stuck)
    };
    heads.into_iter().take(MAX_STUCK_KEYS).map(describe).collect()
}
