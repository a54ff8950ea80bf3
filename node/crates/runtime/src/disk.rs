//! Reads a node's report on its disk.
//!
//! A disk that is stuck finishes nothing, so its last measurement would stay healthy for ever. An operation
//! that is still under way therefore counts too, once it has taken longer than that measurement.

use raftlog_proto::v1::Disk;

/// How long a flush takes on the disk. `None` if the disk has yet to begin one.
pub fn flush_micros(disk: &Disk) -> Option<u64> {
    disk.flush_us.max(Some(disk.flushing_us).filter(|&so_far| so_far > 0))
}

/// The same for a write to the page cache.
pub fn write_micros(disk: &Disk) -> u64 {
    disk.write_us.unwrap_or(0).max(disk.writing_us)
}
