//! The bytes that a client's producers have on their way. They share one link, so on a thin link each
//! batch may take as long as all of them together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use crate::net;

#[derive(Clone, Default)]
pub(crate) struct Uploads(Arc<AtomicUsize>);

/// One batch's bytes, which count until this is dropped.
pub(crate) struct Upload {
    all: Uploads,
    bytes: usize,
}

impl Uploads {
    pub(crate) fn begin(&self, bytes: usize) -> Upload {
        self.0.fetch_add(bytes, Ordering::Relaxed);
        Upload { all: self.clone(), bytes }
    }

    /// How long all the uploads would take on the slowest supported link.
    pub(crate) fn transfer_time(&self) -> Duration {
        net::transfer_time(self.0.load(Ordering::Relaxed))
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        self.all.0.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
