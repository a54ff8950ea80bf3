//! Opening a log: seal what the scan found, and clear away what is left over.

use std::sync::Arc;

use super::manifest::{self, Manifest};
use super::positions::Positions;
use super::segment::Segment;
use super::segment_file::{self, FileKind, SegmentId};
use super::state::Slot;
use super::{reserve, scan, vote};
use crate::data_dir::DRAFT_SUFFIX;
use crate::disk::{Mapping, Unmapped};
use crate::error::During;
use crate::{DataDir, Error, LogIndex, Result, Vote};

pub(super) struct Recovered {
    pub(super) manifest: Manifest,
    pub(super) slots: Vec<Slot>,
    pub(super) vote: Option<Vote>,
    /// The first entry of each segment that is known to be damaged.
    pub(super) suspects: Vec<LogIndex>,
}

pub(super) fn recover(dir: &DataDir, may_create: bool) -> Result<Recovered> {
    let names = dir.list()?;
    let mut manifest = match Manifest::load(dir)? {
        Some(manifest) => manifest,
        None => create(dir, &names, may_create)?,
    };
    let vote = vote::load(dir)?;
    scan::refuse_outdated_manifest(dir, &manifest)?;
    let tail = scan::open_tail(dir, &manifest)?;
    let mut suspects = Vec::new();
    if let Some(tail) = &tail {
        manifest.seal(tail.extent);
        manifest.committed = manifest.committed.max(tail.committed);
        suspects.extend(tail.is_damaged.then_some(tail.extent.first));
    }
    if let Some(purged) = manifest.purged {
        manifest.purge(purged);
    }
    // A commit can be known before the entry has reached this disk.
    let last = manifest.segments.last().map(|extent| extent.last).or(manifest.purged);
    manifest.committed = manifest.committed.min(last.map(|id| id.index));

    let mut slots = Vec::new();
    for &extent in &manifest.segments {
        let name = |kind| extent.label.id.file_name(kind);
        let path = dir.path(&name(FileKind::Segment));
        if names.contains(&name(FileKind::Spare)) {
            dir.rename(&name(FileKind::Spare), &name(FileKind::Segment))?;
        }
        let mapping: Arc<dyn Mapping> = match segment_file::open_listed(dir, extent.label.id)? {
            Some(file) => file.map().during("map", &path)?,
            None => Arc::new(Unmapped::missing()),
        };
        match segment_file::check_outside(&mapping, &path, &extent) {
            Err(Error::Damaged { .. }) => suspects.push(extent.first),
            other => other?,
        }
        let segment = Segment::new(dir, extent.label, mapping, Positions::Unloaded);
        slots.push(Slot { segment, extent });
    }

    // Stored even if unchanged: the last process may have died between a rename and its sync.
    reserve::draw_on(dir, || manifest.store(dir))?;
    if let Some(tail) = tail {
        let path = dir.path(&tail.extent.label.id.file_name(FileKind::Segment));
        if tail.is_torn {
            tracing::warn!(segment = %path.display(), position = tail.extent.end.0, "cutting a torn tail");
        }
        if let Some(file) = segment_file::open_listed(dir, tail.extent.label.id)? {
            file.shrink(tail.extent.end.into()).during("shrink", &path)?;
        }
    }
    for name in names.iter().filter(|name| is_leftover(name, &manifest)) {
        dir.remove(name)?;
    }
    Ok(Recovered { manifest, slots, vote, suspects })
}

fn create(dir: &DataDir, names: &[String], may_create: bool) -> Result<Manifest> {
    let is_segment = |name: &String| matches!(SegmentId::parse(name), Some((_, FileKind::Segment)));
    let has_voted = names.iter().any(|name| name == vote::NAME) && vote::load(dir)?.is_some();
    if !may_create || has_voted || names.iter().any(is_segment) {
        return Err(manifest::missing(dir));
    }
    vote::store(dir, None)?;
    Ok(Manifest::default())
}

/// Whether this is a file of ours that the log no longer needs. Other files are left alone.
fn is_leftover(name: &str, manifest: &Manifest) -> bool {
    match name.strip_suffix(DRAFT_SUFFIX) {
        Some(target) => target == vote::NAME || SegmentId::parse(target).is_some(),
        None => SegmentId::parse(name).is_some_and(|(id, _)| !manifest.lists(id)),
    }
}
