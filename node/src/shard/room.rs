//! Whether there is room to clean. Copying takes space before it frees any.

use raftlog_core::LogIndex;

use super::Shard;
use crate::types::error::Error;

/// A pass copies up to a segment before the first is deleted, and the purge may lag by two more.
const SEGMENTS_TO_BEGIN: u64 = 3;
/// With that much, a node can still take the entry that frees a segment, and store its snapshot.
const SEGMENTS_TO_GO_ON: u64 = 1;

impl Shard {
    pub fn check_room_to_begin_cleaning(&self) -> Result<(), Error> {
        self.check_room(SEGMENTS_TO_BEGIN)
    }

    pub(super) fn check_room_to_go_on_cleaning(&self) -> Result<(), Error> {
        self.check_room(SEGMENTS_TO_GO_ON)
    }

    /// On the leader. It needs the room itself, and so does a majority.
    fn check_room(&self, segments: u64) -> Result<(), Error> {
        let bytes = segments * self.storage.log.segment_bytes();
        let is_short = |free_bytes: Option<u64>| free_bytes.is_some_and(|free| free < bytes);
        let voters = self.voting_followers();
        let short =
            voters.iter().filter(|it| is_short(it.peer.disk().and_then(|disk| disk.free_bytes)));
        let mut members = Vec::from_iter(short.map(|it| it.peer.name.clone()));
        if self.log_progress().disk_full || is_short(self.disk().free_bytes) {
            members.push(self.member.name.clone());
        } else if 2 * members.len() <= voters.len() {
            return Ok(());
        }
        members.sort();
        Err(Error::NoRoomToClean { members, bytes })
    }

    /// The members whose disks keep this leader from cleaning.
    pub fn short_of_room(&self) -> Vec<String> {
        let checked = match self.is_copying.load(std::sync::atomic::Ordering::Relaxed) {
            true => self.check_room_to_go_on_cleaning(),
            false => self.check_room_to_begin_cleaning(),
        };
        match checked {
            Err(Error::NoRoomToClean { members, .. }) => members,
            _ => Vec::new(),
        }
    }

    /// No file here is left of the entries before this one, if it is a boundary.
    pub fn deleted_before(&self) -> LogIndex {
        self.storage.log.deleted_before().min(self.store.log_start())
    }
}
