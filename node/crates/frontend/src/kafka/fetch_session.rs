//! A connection's fetch session: the partitions that its client reads, so that a Fetch and its answer need to
//! name only those that have changed.
//!
//! A session lives and ends with its connection, and is on that connection's meter. So no client's session is
//! evicted for another's. A client that has reconnected is told that its session is gone, and begins another.

use raftlog_broker::{PollSet, TopicPartition, Wanted};
use raftlog_runtime::net::Charge;

use crate::kafka::codes::Code;
use crate::kafka::wire::{ByTopic, MAX_ITEMS, partitions};

pub const NO_SESSION: i32 = 0;
/// The epochs of the two *full* fetches, which name all their partitions. Any other fetch is *incremental*.
pub const SESSIONLESS_EPOCH: i32 = -1;
const OPENING_EPOCH: i32 = 0;

/// What a Fetch says about its session.
pub struct SessionChange {
    pub id: i32,
    pub epoch: i32,
    pub wanted: ByTopic<Wanted>,
    pub forgotten: Vec<TopicPartition>,
}

impl SessionChange {
    pub fn is_full(&self) -> bool {
        matches!(self.epoch, SESSIONLESS_EPOCH | OPENING_EPOCH)
    }
}

pub struct FetchSession {
    pub id: i32,
    next_epoch: i32,
    /// It is kept for a client with no session too, whose next Fetch most likely names the same partitions.
    pub partitions: PollSet,
}

impl FetchSession {
    pub fn new(charge: Charge) -> Self {
        Self { id: NO_SESSION, next_epoch: OPENING_EPOCH, partitions: PollSet::new(charge) }
    }

    /// A session that this opens takes its id from `random`. After an error, the client sends a full fetch.
    pub fn apply(
        &mut self,
        change: &SessionChange,
        random: impl FnOnce() -> u64,
    ) -> Result<(), Code> {
        let wanted = partitions(&change.wanted).map(|(partition, wanted)| (partition, *wanted));
        if change.is_full() {
            self.id = if change.epoch == OPENING_EPOCH {
                (random() as i32 & i32::MAX).max(1)
            } else {
                NO_SESSION
            };
            self.partitions.replace(wanted);
        } else if change.id != self.id || self.id == NO_SESSION {
            return Err(Code::FetchSessionIdNotFound);
        } else if change.epoch != self.next_epoch {
            return Err(Code::InvalidFetchSessionEpoch);
        } else {
            wanted.for_each(|(partition, wanted)| self.partitions.set(partition, wanted));
            change.forgotten.iter().for_each(|partition| self.partitions.remove(partition));
        }
        if self.partitions.len() > MAX_ITEMS {
            self.id = NO_SESSION;
            self.partitions.replace(std::iter::empty());
            return Err(Code::FetchSessionIdNotFound);
        }
        self.next_epoch = change.epoch.checked_add(1).unwrap_or(OPENING_EPOCH + 1);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use raftlog_runtime::net::MemoryPool;

    use super::*;

    const ID: i32 = 77;

    fn change(id: i32, epoch: i32, wanted: Range<u32>, forgotten: Range<u32>) -> SessionChange {
        let named = |number| TopicPartition { topic: "t".into(), number };
        let wanted =
            vec![("t".into(), wanted.map(|number| (named(number), Wanted::default())).collect())];
        SessionChange { id, epoch, wanted, forgotten: forgotten.map(named).collect() }
    }

    fn apply(session: &mut FetchSession, change: SessionChange) -> Result<(i32, usize), Code> {
        session.apply(&change, || ID as u64).map(|()| (session.id, session.partitions.len()))
    }

    fn opened() -> FetchSession {
        let mut session =
            FetchSession::new(MemoryPool::unlimited().meter([127, 0, 0, 1].into()).charge(0));
        assert_eq!(apply(&mut session, change(NO_SESSION, OPENING_EPOCH, 0..3, 0..0)), Ok((ID, 3)));
        session
    }

    #[test]
    fn an_incremental_fetch_adds_and_forgets_partitions() {
        let mut session = opened();
        assert_eq!(apply(&mut session, change(ID, 1, 2..6, 0..1)), Ok((ID, 5)));
        assert_eq!(apply(&mut session, change(ID, 2, 0..0, 0..0)), Ok((ID, 5)));
    }

    #[test]
    fn a_wrong_id_or_epoch_is_refused_and_changes_nothing() {
        let mut session = opened();
        assert_eq!(
            apply(&mut session, change(ID + 1, 1, 5..9, 0..0)),
            Err(Code::FetchSessionIdNotFound)
        );
        assert_eq!(
            apply(&mut session, change(ID, 2, 5..9, 0..0)),
            Err(Code::InvalidFetchSessionEpoch)
        );
        assert_eq!(apply(&mut session, change(ID, 1, 0..0, 0..0)), Ok((ID, 3)));
    }

    #[test]
    fn a_sessionless_fetch_ends_the_session() {
        let mut session = opened();
        assert_eq!(
            apply(&mut session, change(ID, SESSIONLESS_EPOCH, 0..1, 0..0)),
            Ok((NO_SESSION, 1))
        );
        assert_eq!(
            apply(&mut session, change(ID, 1, 0..0, 0..0)),
            Err(Code::FetchSessionIdNotFound)
        );
        assert_eq!(
            apply(&mut session, change(NO_SESSION, 1, 0..0, 0..0)),
            Err(Code::FetchSessionIdNotFound)
        );
    }

    #[test]
    fn the_epoch_wraps_to_one() {
        let mut session = opened();
        session.next_epoch = i32::MAX;
        assert_eq!(apply(&mut session, change(ID, i32::MAX, 0..0, 0..0)), Ok((ID, 3)));
        assert_eq!(apply(&mut session, change(ID, 1, 0..0, 0..0)), Ok((ID, 3)));
    }

    #[test]
    fn a_session_that_outgrows_a_full_fetch_is_ended() {
        let mut session = opened();
        let too_many = 3..MAX_ITEMS as u32 + 1;
        assert_eq!(
            apply(&mut session, change(ID, 1, too_many, 0..0)),
            Err(Code::FetchSessionIdNotFound)
        );
        assert!(session.partitions.is_empty());
    }
}
