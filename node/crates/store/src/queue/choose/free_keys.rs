//! Takes the next record of each blocked key whose earlier record has been settled.

use std::collections::{BTreeMap, BTreeSet};

use raftlog_core::PartitionId;
use raftlog_state::Partition;
use raftlog_state::stored::BlockedKey;
use raftlog_state::stored::grant::Source;
use raftlog_state::subscriptions::{Blocked, OrderKey, RecordId};

use super::{Candidate, Chooser, MAX_STEPS};
use crate::queue::lookahead::Next;
use crate::unreadable::Unreadable;

/// A blocked key that has no unsettled record.
#[derive(Clone, Copy)]
struct FreeKey<'a> {
    key: OrderKey,
    partition: &'a Partition,
    blocked: &'a Blocked,
}

impl Chooser<'_> {
    pub(super) fn take_from_free_keys(&mut self) -> Result<(), Unreadable> {
        let subscription = self.subscription;
        let state = self.state;
        let wanted = self.workers.wanted_records().min(MAX_STEPS.get());
        let free_keys =
            Vec::from_iter(subscription.ready().take(wanted).filter_map(|(key, id)| {
                let partition = state.topics.get(id)?;
                let blocked = subscription.blocked().get(&(key, id))?;
                Some(FreeKey { key, partition, blocked })
            }));
        self.search_for_next_records(&free_keys)?;
        self.begin_part();
        free_keys.into_iter().try_for_each(|free_key| self.take_from_key(free_key))
    }

    /// Reads each partition once, for all its keys whose next record the lookahead does not know.
    fn search_for_next_records(&mut self, free_keys: &[FreeKey<'_>]) -> Result<(), Unreadable> {
        let mut unknown = BTreeMap::<PartitionId, (&Partition, BTreeSet<_>)>::new();
        for &FreeKey { key, partition, blocked } in free_keys {
            if let Next::SearchFrom(offset) = self.lookahead.next(key, partition, blocked) {
                let (_, keys) = unknown.entry(partition.id).or_insert((partition, BTreeSet::new()));
                keys.insert((offset, key));
            }
        }
        self.begin_part();
        for (partition, keys) in unknown.into_values() {
            if self.may_read() {
                let Self { lookahead, reader, subscription, until_bytes, .. } = self;
                lookahead.search(reader, subscription, partition, keys, *until_bytes)?;
            }
        }
        Ok(())
    }

    /// Leases the first of a key's waiting records that is still in the log.
    fn take_from_key(&mut self, free_key: FreeKey<'_>) -> Result<(), Unreadable> {
        let FreeKey { key, partition, blocked } = free_key;
        while !self.leased_keys.contains(&key) && self.may_read() {
            match self.lookahead.next(key, partition, blocked) {
                Next::At(offset) => {
                    let id = RecordId { partition: partition.id, offset };
                    let Some(found) = self.reader.record(id)? else {
                        self.lookahead.forget_next(key, partition.id);
                        continue;
                    };
                    let source = Source::BlockedKey;
                    self.assign(Candidate { found, key: Some(key), source, is_suspect: false })?;
                }
                Next::SearchFrom(_) => self.chosen.is_cut_short = true,
                Next::Nowhere => {
                    let exhausted =
                        BlockedKey { partition: partition.id.0, key, ..BlockedKey::default() };
                    self.choice.exhausted.push(exhausted);
                }
            }
            break;
        }
        Ok(())
    }
}
