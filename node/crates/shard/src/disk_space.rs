//! Whether the disks have room for an entry.
//!
//! Freeing space takes entries too: a trim hides records, and the cleaner copies what lives before it
//! frees anything. If clients could fill the disk to its last byte, nothing could ever empty it.
//!
//! So the less room is left, the fewer kinds of entry are taken: see [`Class`]. Whatever clients do,
//! the last of the room is left for deleting records and for the cleaner. The leader checks its own
//! disk, and its followers' as their heartbeats report them.

use raftlog_core::{LogIndex, Progress};
use raftlog_proto::v1::Disk;
use raftlog_runtime::error::Error;
use raftlog_state::version::Version;

use crate::Shard;
use crate::peers::Peer;
use crate::propose::Class;

/// The cleaner leaves a segment's size, divided by this, for the entries that are never refused.
const MARGIN_DIVISOR: u64 = 8;

/// The size for a check that is about a class of entries, and not about one entry.
const UNKNOWN_BYTES: usize = 0;

/// One node's disk.
struct Room {
    is_full: bool,
    free_bytes: Option<u64>,
    /// What its log can take without another segment.
    log_bytes: u64,
}

impl Shard {
    /// Refuses an entry of this class and size, unless this leader and a majority have room for it.
    pub(crate) fn check_space(
        &self,
        class: Class,
        bytes: usize,
        progress: &Progress,
    ) -> Result<(), Error> {
        // Asked for every append, so the usual answer must be cheap.
        let refusal = if self.is_short(&self.own_room(progress), class, bytes) {
            Error::LeaderDiskFull
        } else if self.peers.is_any_full() && !self.short_majority(class, bytes).is_empty() {
            Error::MajorityDisksFull
        } else {
            return Ok(());
        };
        // The status reports refused records, so those need no line in the log.
        if !matches!(class, Class::Append | Class::Delivery) {
            tracing::debug!(?class, "no room for an entry");
        }
        Err(refusal)
    }

    /// As [`Shard::check_space`], for an entry that has yet to be built.
    pub(crate) fn check_any_space(&self, class: Class) -> Result<(), Error> {
        self.check_space(class, UNKNOWN_BYTES, &self.log_progress())
    }

    fn own_room(&self, progress: &Progress) -> Room {
        let health = &self.storage.health;
        Room {
            is_full: health.is_full(progress),
            free_bytes: health.free_bytes_after(progress),
            log_bytes: progress.room_bytes,
        }
    }

    fn is_short(&self, room: &Room, class: Class, bytes: usize) -> bool {
        let segment_bytes = self.storage.log.segment_bytes();
        let kept_bytes = self.storage.health.snapshot_room_bytes();
        let for_segments = room.free_bytes.unwrap_or(0).saturating_sub(kept_bytes);
        let usable_bytes = room.log_bytes + for_segments / segment_bytes * segment_bytes;
        let has_next_segment = usable_bytes >= segment_bytes;
        room.is_full
            && match class {
                Class::Append | Class::Delivery => true,
                Class::Position | Class::Addition => {
                    !has_next_segment || self.storage.health.is_in_reserve(room.free_bytes)
                }
                Class::Change => !has_next_segment,
                Class::Relocation => usable_bytes < bytes as u64 + segment_bytes / MARGIN_DIVISOR,
                Class::Control => false,
            }
    }

    /// The followers that are short of room, if they are so many that no majority is left.
    fn short_majority(&self, class: Class, bytes: usize) -> Vec<String> {
        let voters = self.voting_followers();
        let is_short = |peer: &Peer| {
            peer.disk().is_some_and(|disk| {
                let log_bytes = peer.log_room_bytes();
                let room = Room { is_full: disk.is_full, free_bytes: disk.free_bytes, log_bytes };
                self.is_short(&room, class, bytes)
            })
        };
        let short = voters.iter().filter(|voter| is_short(&voter.peer));
        let names = Vec::from_iter(short.map(|voter| voter.peer.name.clone()));
        if 2 * names.len() > voters.len() { names } else { Vec::new() }
    }

    /// Whether this node's disk, or that of a voter which is in touch, is running short.
    pub(crate) fn is_any_disk_short(&self) -> bool {
        let others = self.voting_followers().into_iter().filter_map(|voter| voter.peer.disk());
        others.chain([self.disk()]).any(|disk| disk.is_short || disk.is_full)
    }

    /// How many bytes of new files this leader and a majority have room for. `None` if too few have said so lately.
    pub(crate) fn room_for_files(&self) -> Option<u64> {
        let free_on = |disk: Disk| disk.free_bytes.unwrap_or(u64::MAX);
        let voters = self.voting_followers();
        let mut others =
            Vec::from_iter(voters.iter().filter_map(|voter| voter.peer.disk().map(free_on)));
        others.sort_unstable_by(|left, right| right.cmp(left));
        let needed = others.get(..voters.len().div_ceil(2))?;
        let free_bytes = needed.iter().copied().fold(free_on(self.disk()), u64::min);
        Some(free_bytes.saturating_sub(self.bytes_kept_from_files()))
    }

    /// Whether appends are being refused for space.
    pub(crate) fn is_out_of_space(&self) -> bool {
        self.check_any_space(Class::Append).is_err()
    }

    /// The members whose disks keep this leader from beginning a cleaning, which takes a new segment.
    pub fn short_of_room(&self) -> Vec<String> {
        let mut members = self.short_majority(Class::Change, UNKNOWN_BYTES);
        if self.is_short(&self.own_room(&self.log_progress()), Class::Change, UNKNOWN_BYTES) {
            members.push(self.member.name.clone());
        }
        members.sort();
        members
    }

    pub(crate) fn check_room_to_clean(&self) -> Result<(), Error> {
        let members = self.short_of_room();
        if members.is_empty() {
            return Ok(());
        }
        Err(Error::NoRoomToClean { members, bytes: self.storage.log.segment_bytes() })
    }

    /// If the returned entry is a boundary, no file on this node holds any entry before it. If it is a goal, none
    /// holds anything that was hidden by then.
    pub fn deleted_before(&self) -> LogIndex {
        let of_log = self.storage.log.deleted_before().min(self.store.log_start());
        let has_archive = self.state().version() >= Version::THIRD;
        if has_archive { of_log.min(LogIndex(self.files_cleaned_for())) } else { of_log }
    }
}
