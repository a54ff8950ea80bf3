//! The flush mode that this node uses while it leads, and the record that async was ever in use.
//!
//! In the async mode a majority can lose committed entries, and a node that still has them must
//! drop them. In the sync mode that takes several lost disks, and the last copy must be kept. The
//! record tells the two apart, so it is durable before the first entry is acknowledged lazily.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use raftlog_core::{DataDir, Flush, Format, IoMutex, Result};

const NAME: &str = "async";
const FORMAT: Format = Format { magic: *b"RLOGASYN", version: 1 };

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Mode {
    pub flush: Flush,
    /// How often the mode has changed. So a mode that was async in between does not compare equal.
    changes: u64,
}

pub struct FlushMode {
    dir: DataDir,
    mode: Mutex<Mode>,
    has_been_async: AtomicBool,
    /// Held by the thread that writes the file, which goes on when its caller gives up.
    recording: IoMutex<()>,
}

impl FlushMode {
    /// Blocks.
    pub(crate) fn open(dir: DataDir) -> Result<Self> {
        let record = match dir.load(NAME, FORMAT) {
            // The file says all that it has to by being there.
            Err(error) if error.is_damage() => {
                tracing::warn!(%error, "writing it again");
                dir.store(NAME, FORMAT, &[]).map(Some)?
            }
            loaded => loaded?.map(drop),
        };
        Ok(Self {
            dir,
            mode: Mutex::new(Mode { flush: Flush::Now, changes: 0 }),
            has_been_async: record.is_some().into(),
            recording: IoMutex::new(()),
        })
    }

    /// Blocks.
    pub(crate) fn record_async(&self) -> Result<()> {
        let _alone = self.recording.lock();
        if !self.has_been_async() {
            self.dir.store(NAME, FORMAT, &[])?;
            self.has_been_async.store(true, Ordering::Release);
        }
        Ok(())
    }

    pub(crate) fn set(&self, flush: Flush) {
        let mut mode = self.mode.lock();
        if mode.flush != flush {
            *mode = Mode { flush, changes: mode.changes + 1 };
        }
    }

    pub fn current(&self) -> Mode {
        *self.mode.lock()
    }

    /// Whether this node has ever led or followed in the async mode.
    pub fn has_been_async(&self) -> bool {
        self.has_been_async.load(Ordering::Acquire)
    }

    /// Whether this shard has, since it was opened, ever told followers to be lazy.
    pub fn has_asked_for_async(&self) -> bool {
        self.current().changes > 0
    }
}
