//! Moves a cursor on: it leases new records, and passes those whose keys are taken.

use raftlog_core::{Offset, PartitionId};
use raftlog_state::Partition;
use raftlog_state::stored::grant::Source;
use raftlog_state::subscriptions::{Blocked, OrderKey};

use super::{Candidate, Chooser};
use crate::queue::records::{Found, Interest, is_redrive};
use crate::unreadable::Unreadable;

impl<'a> Chooser<'a> {
    pub(super) fn take_from_cursor(
        &mut self,
        partition: &'a Partition,
        end: Offset,
    ) -> Result<(), Unreadable> {
        let subscription = self.subscription;
        let before = self.cursors.of(subscription, partition.id);
        let is_redrive = is_redrive(subscription, partition.id);
        let mut cursor = before.max(partition.first).min(end);
        let trimmed = cursor.0.saturating_sub(before.0);
        let start = cursor;
        let mut reached = 0;
        'partition: while cursor < end && self.may_read() {
            let Some(range) = self.reader.range(partition, cursor)? else {
                // Retention has come in between.
                self.chosen.is_cut_short = true;
                break;
            };
            for record in range.records_from(cursor).iter().take_while(|record| record.offset < end)
            {
                cursor = record.offset;
                let interest = Interest::of(subscription, is_redrive, range.entry, record)?;
                let is_wanted = !matches!(interest, Interest::None);
                let found = || Found { partition, entry: range.entry, record: record.clone() };
                if is_wanted && !self.reach(partition.id, cursor, interest.key(), found)? {
                    break 'partition;
                }
                reached += 1;
            }
            cursor = range.end.min(end);
        }
        if cursor > before {
            self.cursors.set(partition.id, cursor);
        }
        // The state counts what a redrive misses. What compaction removes has been superseded.
        if !is_redrive {
            let has_lost_gaps =
                subscription.counts.has_seen_erasure && !partition.topic.is_compacted();
            let erased = if has_lost_gaps { cursor.0 - start.0 - reached } else { 0 };
            self.choice.missed += trimmed + erased;
        }
        Ok(())
    }

    /// Leases the record at a cursor, or has it wait behind its key. False if the cursor must stop.
    fn reach(
        &mut self,
        partition: PartitionId,
        offset: Offset,
        key: Option<OrderKey>,
        found: impl FnOnce() -> Found<'a>,
    ) -> Result<bool, Unreadable> {
        let subscription = self.subscription;
        let waiting = key.and_then(|key| {
            let blocked_key = (key, partition);
            self.passed.get(&blocked_key).or_else(|| subscription.blocked().get(&blocked_key))
        });
        let last_waiting = waiting.map(|blocked| blocked.last);
        let needs_room = last_waiting.is_none();
        if !self.may_step() || (needs_room && self.room == 0) {
            return Ok(false);
        }
        let is_taken = |key: &OrderKey| {
            !needs_room || subscription.head_of(*key).is_some() || self.leased_keys.contains(key)
        };
        if let Some(key) = key.filter(is_taken) {
            self.lookahead.pass(key, partition, last_waiting, offset);
            let add_one = |blocked: &mut Blocked| {
                blocked.last = offset;
                blocked.count += 1;
            };
            self.passed
                .entry((key, partition))
                .and_modify(add_one)
                .or_insert(Blocked::only(offset));
        } else {
            let candidate =
                Candidate { found: found(), key, source: Source::Cursor, is_suspect: false };
            if !self.assign(candidate)? {
                return Ok(false);
            }
        }
        self.room -= usize::from(needs_room);
        Ok(true)
    }
}
