//! A file that only takes up space, so that a full disk still has room for a vote or a manifest.

use crate::error::During;
use crate::{DataDir, Result, WritePath};

const NAME: &str = "reserve";
const BYTES: u64 = 1 << 20;

/// Runs `store` and, if the disk is full, again after giving up the reserve.
pub(super) fn draw_on(dir: &DataDir, store: impl Fn() -> Result<()>) -> Result<()> {
    match store() {
        Err(error) if error.is_disk_full() => dir.remove(NAME).and_then(|()| store()),
        other => other,
    }
}

/// Creates the reserve if it is gone. Call it only when there is room to spare, or it would take back
/// the space that was just given up.
pub(super) fn refill(dir: &DataDir) -> Result<()> {
    if dir.map(NAME)?.is_none() {
        let path = dir.path(NAME);
        dir.disk().create(&path, BYTES, WritePath::Pwrite).during("create", &path)?;
    }
    Ok(())
}
