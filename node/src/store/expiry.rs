//! Works out what has expired: by the nodes' retention, and by each topic's own.
//!
//! A batch's age is that of the entry which gave it its offsets, wherever it has been moved since.

use std::collections::{BTreeMap, VecDeque};

use raftlog_core::{LogIndex, LogView, Offset, TopicId};

use super::Store;
use super::locate::{EntryReader, Unreadable, records_in};
use super::seek::bytes_of;
use crate::config::Retention;
use crate::state::{ShardState, Topic};
use crate::types::pb::stored::Trim;
use crate::types::version::Version;

/// A topic's size is kept in about this many pieces.
const PIECES: u64 = 64;

/// What the leader remembers between two looks, so that each costs only what has changed.
#[derive(Default)]
pub struct Expiry(BTreeMap<TopicId, Known>);

#[derive(Default)]
struct Known {
    /// No retained batch has an earlier origin.
    oldest: Option<LogIndex>,
    size: Option<Tally>,
}

/// The bytes of a topic's batches.
struct Tally {
    pieces: VecDeque<Piece>,
    end: Offset,
    /// A later move may have left some of them out.
    moves_end: u64,
    /// The last answer, with the end and the limit that it was for.
    answer: Option<((Offset, u64), Offset)>,
}

struct Piece {
    first: Offset,
    end: Offset,
    bytes: u64,
}

impl Expiry {
    /// The trim that is due, if any is. Blocks.
    pub fn due_trim(
        &mut self,
        store: &Store,
        limits: Retention,
    ) -> Result<Option<Trim>, Unreadable> {
        let applied = *store.applied.borrow();
        let (clock_ms, state, log) =
            (store.clock_ms(), store.state().clone(), store.log().excerpt());
        let aged = |age_ms: u64| state.retention.last_entry_at(clock_ms.checked_sub(age_ms)?);
        let trimmed = state.retention.trimmed();
        let by_age = limits.max_age.and_then(|age| aged(age.as_millis() as u64));
        let by_size = limits.max_bytes.map(|bytes| last_beyond(&state, &log, bytes)).transpose();
        let by_size = by_size.map_err(Unreadable::Index)?.flatten();
        let through = by_age.max(by_size).min(applied);

        self.0.retain(|&id, _| state.topics.get(id).is_some());
        let mut trim =
            Trim { through: through.max(trimmed).map_or(0, |entry| entry.0), ..Trim::default() };
        for topic in state.topics.iter().filter(|topic| topic.first < topic.end) {
            let settings = topic.settings;
            let horizon = if settings.has_own_retention {
                settings.max_age_ms.and_then(aged)
            } else {
                through
            };
            if horizon.is_none() && settings.max_bytes.is_none() {
                continue;
            }
            let known = self.0.entry(topic.id).or_default();
            let first = known.first_after(store, topic, horizon)?;
            let first = first.max(known.first_within_size(store, &state, &log, topic)?);
            if first > topic.first {
                trim.topics.push(topic.id.0);
                trim.first_offsets.push(first.0);
            }
        }
        Ok((through > trimmed || !trim.topics.is_empty()).then_some(trim))
    }
}

/// The last entry that the nodes' `retention.max_size` has no room for.
fn last_beyond(
    state: &ShardState,
    log: &LogView,
    limit: u64,
) -> raftlog_core::Result<Option<LogIndex>> {
    let trimmed = state.retention.trimmed();
    let (mut exempt, mut limit, mut latest) = (0, limit, LogIndex(u64::MAX));
    if state.version() > Version::FIRST {
        // The meter began with version 2. What it leaves of the limit is for the entries before that.
        latest = LogIndex(state.cleaning.raised_at);
        let Some(rest) =
            limit.checked_sub(state.meter.total_bytes()).filter(|_| trimmed < Some(latest))
        else {
            return Ok(state.meter.last_beyond(limit));
        };
        (exempt, limit) = (log.frame_bytes_from(latest)?, rest);
    }
    if log.last_beyond(exempt + limit)? <= trimmed {
        return Ok(None);
    }
    // A little more than must go, or the trim's own entry would call for the next.
    Ok(log.last_beyond(exempt + limit - limit / 64)?.min(Some(latest)))
}

impl Known {
    /// The offset after the last batch whose origin is `horizon` or earlier.
    fn first_after(
        &mut self,
        store: &Store,
        topic: &Topic,
        horizon: Option<LogIndex>,
    ) -> Result<Offset, Unreadable> {
        let mut first = topic.first;
        if horizon.is_none() || self.oldest > horizon {
            return Ok(first);
        }
        let mut oldest = None;
        store.walk(topic.id, first, |placement| {
            // The trim may fail, so the batches that it covers are not passed over next time.
            oldest.get_or_insert(placement.origin);
            let has_expired = Some(placement.origin) <= horizon;
            if has_expired {
                first = placement.batch.end();
            }
            Ok(has_expired)
        })?;
        self.oldest = oldest;
        Ok(first)
    }

    fn first_within_size(
        &mut self,
        store: &Store,
        state: &ShardState,
        log: &LogView,
        topic: &Topic,
    ) -> Result<Offset, Unreadable> {
        let Some(limit) = topic.settings.max_bytes else { return Ok(topic.first) };
        let moves_end = state.cleaning.moves_end;
        loop {
            let new =
                || Tally { pieces: VecDeque::new(), end: topic.first, moves_end, answer: None };
            let tally = self.size.get_or_insert_with(new);
            tally.count_on(store, log, topic, limit)?;
            let first = tally.first_within(store, topic, limit)?;
            if first <= topic.first || !topic.has_gaps || tally.moves_end == moves_end {
                // The newest record stays, however large.
                return Ok(first.min(Offset(topic.end.0 - 1)));
            }
            self.size = None;
        }
    }
}

impl Tally {
    fn count_on(
        &mut self,
        store: &Store,
        log: &LogView,
        topic: &Topic,
        limit: u64,
    ) -> Result<(), Unreadable> {
        while self.pieces.pop_front_if(|piece| piece.end <= topic.first).is_some() {}
        self.end = self.end.max(topic.first);
        if self.end >= topic.end {
            return Ok(());
        }
        let counted = store.walk(topic.id, self.end, |placement| {
            let (batch, bytes) = (placement.batch, bytes_of(store, log, topic, placement)?);
            // The view of the log does not hold it yet.
            if bytes == 0 || batch.first >= topic.end {
                return Ok(false);
            }
            self.end = batch.end();
            match self.pieces.back_mut() {
                Some(last) if last.bytes + bytes <= limit / PIECES => {
                    (last.end, last.bytes) = (self.end, last.bytes + bytes);
                }
                _ => self.pieces.push_back(Piece { first: batch.first, end: self.end, bytes }),
            }
            Ok(true)
        });
        counted.map(drop)
    }

    fn first_within(
        &mut self,
        store: &Store,
        topic: &Topic,
        limit: u64,
    ) -> Result<Offset, Unreadable> {
        if let Some((_, first)) = self.answer.filter(|(asked, _)| *asked == (self.end, limit)) {
            return Ok(first);
        }
        let (mut room, mut first) = (limit, Offset(0));
        for piece in self.pieces.iter().rev() {
            if piece.bytes > room {
                let is_small = piece.bytes <= limit / PIECES;
                first =
                    if is_small { piece.end } else { piece.first_within(store, topic, room)? };
                break;
            }
            room -= piece.bytes;
        }
        self.answer = Some(((self.end, limit), first));
        Ok(first)
    }
}

impl Piece {
    /// For a piece of one large batch, whose records may be of any sizes. They share its other bytes evenly.
    fn first_within(&self, store: &Store, topic: &Topic, room: u64) -> Result<Offset, Unreadable> {
        let (mut sizes, mut entries) = (Vec::new(), EntryReader::default());
        let log = store.log().excerpt();
        let is_whole = store.walk(topic.id, self.first.max(topic.first), |placement| {
            if placement.batch.first >= self.end {
                return Ok(false);
            }
            let Some(body) = entries.read(store, placement.batch.entry)? else {
                return Err(Unreadable::NotHere);
            };
            let records = records_in(&body, topic, placement)?;
            let batch =
                Vec::from_iter(records.map(|(offset, record)| (offset, record.len() as u64)));
            let record_bytes: u64 = batch.iter().map(|(_, bytes)| bytes).sum();
            let overhead = bytes_of(store, &log, topic, placement)?.saturating_sub(record_bytes);
            let share = overhead.div_ceil(batch.len().max(1) as u64);
            sizes.extend(batch.into_iter().map(|(offset, bytes)| (offset, bytes + share)));
            Ok(true)
        })?;
        if !is_whole {
            return Err(Unreadable::NotHere);
        }
        let mut bytes = 0;
        let too_many = sizes.iter().rev().find(|(_, more)| {
            bytes += more;
            bytes > room
        });
        Ok(too_many.map_or(self.first, |(offset, _)| offset.plus(1)))
    }
}
