//! Writes zeros a little ahead of the log while flushes are small.
//!
//! A block that is only allocated counts as unwritten, so its first sync must also write the file
//! system's records of it. For a small flush those are half the device's work. A run of zeros pays
//! for them once, and the flushes into that run write only their data. Large flushes get none,
//! because there writing each block twice would cost more than it saves.
//!
//! The zeros go only above the last frame, where the file reads as zeros anyway, and from the thread
//! that writes the frames. So whichever of them reach the disk, its content is the same.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::frame::Position;
use super::options::Options;
use crate::WritePath;

/// Flushes count as small below this mean size.
const SMALL_BYTES: u32 = 128 << 10;
/// A longer run is needed less often, but delays the flush that carries it for longer.
const RUN_BYTES: u32 = 256 << 10;

static ZEROS: [u8; RUN_BYTES as usize] = [0; _];

/// For one segment.
#[derive(Default)]
pub(super) struct Prezeroer {
    /// A running mean of the flushes' sizes. 0 before the first.
    flush_bytes: AtomicU32,
    /// Where the zeros end.
    end: AtomicU32,
}

impl Prezeroer {
    pub(super) fn synced(&self, bytes: u32) {
        let mean = self.flush_bytes.load(Relaxed);
        self.flush_bytes
            .store(if mean == 0 { bytes } else { mean - mean / 8 + bytes / 8 }, Relaxed);
    }

    /// What to write at `end`, which is where the frames end now.
    pub(super) fn ahead_of(
        &self,
        Position(end): Position,
        options: &Options,
    ) -> Option<&'static [u8]> {
        let is_small = (1..SMALL_BYTES).contains(&self.flush_bytes.load(Relaxed));
        // A store through a mapping would dirty all of each large folio that the zeros made.
        if !is_small || end < self.end.load(Relaxed) || options.write_path != WritePath::Pwrite {
            return None;
        }
        let run_bytes = RUN_BYTES.min(options.segment_bytes / 4);
        let until = (end + 1).next_multiple_of(run_bytes).min(options.segment_bytes);
        self.end.store(until, Relaxed);
        Some(&ZEROS[..(until - end) as usize])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zeros_go_once_above_the_frames_inside_the_segment_and_only_for_small_flushes() {
        let options = Options { segment_bytes: 4 * RUN_BYTES + 4096, ..Options::default() };
        let prezeroer = Prezeroer::default();
        let zeros = |end| prezeroer.ahead_of(Position(end), &options).map(|it| it.len() as u32);
        assert_eq!(zeros(1000), None);
        prezeroer.synced(1000);
        assert_eq!([2000, 3000].map(zeros), [Some(RUN_BYTES - 2000), None]);
        assert_eq!([96, 200].map(|at| 4 * RUN_BYTES + at).map(zeros), [Some(4000), None]);

        let prezeroer = Prezeroer::default();
        prezeroer.synced(1000);
        prezeroer.synced(1 << 20);
        assert_eq!(prezeroer.ahead_of(Position(2000), &options), None);
    }
}
