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
        let mean = if mean == 0 { bytes } else { mean - mean / 8 + bytes / 8 };
        self.flush_bytes.store(mean, Relaxed);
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

    /// How many zeros are written when the frames end at `end`.
    fn zeros(prezeroer: &Prezeroer, end: u32) -> Option<u32> {
        let options = Options { segment_bytes: 4 * RUN_BYTES + 4096, ..Options::default() };
        prezeroer.ahead_of(Position(end), &options).map(|zeros| zeros.len() as u32)
    }

    fn after_flushes(sizes: &[u32]) -> Prezeroer {
        let prezeroer = Prezeroer::default();
        sizes.iter().for_each(|&bytes| prezeroer.synced(bytes));
        prezeroer
    }

    #[test]
    fn no_zeros_are_written_before_the_first_flush() {
        assert_eq!(zeros(&after_flushes(&[]), 1000), None);
    }

    #[test]
    fn a_run_of_zeros_is_written_once() {
        let prezeroer = after_flushes(&[1000]);
        assert_eq!(zeros(&prezeroer, 2000), Some(RUN_BYTES - 2000));
        assert_eq!(zeros(&prezeroer, 3000), None);
    }

    #[test]
    fn the_last_run_of_zeros_ends_with_the_segment() {
        let prezeroer = after_flushes(&[1000]);
        assert_eq!(zeros(&prezeroer, 4 * RUN_BYTES + 96), Some(4000));
        assert_eq!(zeros(&prezeroer, 4 * RUN_BYTES + 200), None);
    }

    #[test]
    fn large_flushes_get_no_zeros() {
        assert_eq!(zeros(&after_flushes(&[1000, 1 << 20]), 2000), None);
    }
}
