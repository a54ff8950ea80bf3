//! A look at a stopped log that changes nothing.

use super::manifest::{self, Manifest};
use super::repair::SegmentReader;
use super::{DIR, scan, vote};
use crate::{DataDir, Result, Vote};

/// What a stopped log holds.
pub struct Inspection {
    /// The stored vote, or what is wrong with its file.
    pub vote: Result<Option<Vote>>,
    /// In log order. Their entries have not been read yet.
    pub segments: Vec<SegmentReader>,
    /// The last segment was sealed.
    pub stopped_cleanly: bool,
    /// The next start will cut something off that was never known to be synced.
    pub has_torn_tail: bool,
    /// Why the log would not open, if its end cannot be told.
    pub ending: Result<()>,
}

impl Inspection {
    /// Inspects the log in a data directory. It fails if there is no usable manifest. Blocks.
    pub fn of(dir: &DataDir) -> Result<Self> {
        let dir = dir.existing_child(DIR);
        let mut manifest = Manifest::load(&dir)?.ok_or_else(|| manifest::missing(&dir))?;
        let stopped_cleanly = manifest.open_bytes.is_none();
        let tail = scan::refuse_outdated_manifest(&dir, &manifest)
            .and_then(|()| scan::open_tail(&dir, &manifest));
        let found = tail.as_ref().ok().and_then(Option::as_ref);
        if let Some(tail) = found {
            manifest.seal(tail.extent);
        }
        let is_sealed = true;
        let read = |&extent| SegmentReader::new(&dir, extent, manifest.purged, is_sealed);
        let segments = manifest.segments.iter().map(read);
        Ok(Self {
            vote: vote::load(&dir),
            segments: segments.collect::<Result<_>>()?,
            stopped_cleanly,
            has_torn_tail: found.is_some_and(|tail| tail.is_torn),
            ending: tail.map(drop),
        })
    }
}
