//! Gives flushed pages back to the kernel once they are well behind the end of the log.
//!
//! Left alone, a log that is only written fills all free memory with pages that nobody reads, and
//! every append has to find and clear a cold one. On a virtual machine that can cost more than all
//! the rest of the append. Pages that a reader has touched are mapped, and the kernel keeps them.

use std::collections::VecDeque;
use std::ops::Range;

use super::segment_file::{FileKind, SegmentId};
use crate::error::{During, if_present};
use crate::{DataDir, Result};

/// Pages go back in steps of the largest folio, since the kernel drops only whole ones.
const STEP_BYTES: u64 = 2 << 20;

/// What this process has flushed and not given back, oldest first.
#[derive(Default)]
pub(super) struct CacheEvictor(VecDeque<(SegmentId, Range<u64>)>);

impl CacheEvictor {
    pub(super) fn flushed(&mut self, segment: SegmentId, end: u64) {
        match self.0.back_mut() {
            Some((last, range)) if *last == segment => range.end = end,
            _ => self.0.push_back((segment, 0..end)),
        }
    }

    pub(super) fn release(&mut self, dir: &DataDir, keep_bytes: u64) -> Result<()> {
        while let Some((segment, range)) = self.next_step(keep_bytes) {
            // Opened by name, because a descriptor kept for this would pin a deleted segment.
            let path = dir.path(&segment.file_name(FileKind::Segment));
            if let Some(file) = if_present(dir.disk().open(&path)).during("open", &path)? {
                file.drop_cache(range).during("drop the cache of", &path)?;
            }
        }
        Ok(())
    }

    fn next_step(&mut self, keep_bytes: u64) -> Option<(SegmentId, Range<u64>)> {
        let held: u64 = self.0.iter().map(|(_, range)| range.end - range.start).sum();
        if held <= keep_bytes.saturating_add(STEP_BYTES) {
            return None;
        }
        let (segment, range) = self.0.front_mut()?;
        let step = (*segment, range.start..range.start + STEP_BYTES);
        range.start += STEP_BYTES;
        self.0.pop_front_if(|(_, range)| range.start >= range.end);
        Some(step)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_pages_go_first_and_the_newest_stay() {
        const MIB: u64 = 1 << 20;
        let mut evictor = CacheEvictor::default();
        evictor.flushed(SegmentId(1), MIB);
        evictor.flushed(SegmentId(1), 3 * MIB);
        evictor.flushed(SegmentId(2), 9 * MIB);
        let steps = std::iter::from_fn(|| evictor.next_step(5 * MIB));
        let steps: Vec<_> = steps.map(|(id, range)| (id.0, range.start / MIB)).collect();
        assert_eq!(steps, [(1, 0), (1, 2), (2, 0)]);
    }
}
