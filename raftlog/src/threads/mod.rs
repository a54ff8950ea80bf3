//! The seam between the log and the scheduler. Every wait for another thread goes through it.
//!
//! A lock that is held while its thread waits, for the disk or for another thread, must be an
//! [`IoMutex`]. Then a simulation can run all the threads by turns on one of its own.

mod latch;
#[cfg(feature = "unstable-simulation")]
mod scheduled;

pub use latch::Latch;
#[cfg(feature = "unstable-simulation")]
pub use scheduled::*;
#[cfg(not(feature = "unstable-simulation"))]
pub use {os::*, parking_lot::Mutex as IoMutex};

mod os {
    pub use std::thread::{JoinHandle, sleep};

    pub use parking_lot::Condvar;

    pub fn spawn(
        name: &str,
        body: impl FnOnce() + Send + 'static,
    ) -> std::io::Result<JoinHandle<()>> {
        std::thread::Builder::new().name(name.to_owned()).spawn(body)
    }
}
