//! Reading a node's report on its disk.

use raftlog_proto::v1::Disk;

/// How long a flush takes on the disk. A flush that is under way and has taken longer counts.
pub fn flush_micros(disk: &Disk) -> Option<u64> {
    disk.flush_us.max(Some(disk.flushing_us).filter(|&so_far| so_far > 0))
}

/// The same for a write to the page cache.
pub fn write_micros(disk: &Disk) -> u64 {
    disk.write_us.unwrap_or(0).max(disk.writing_us)
}
