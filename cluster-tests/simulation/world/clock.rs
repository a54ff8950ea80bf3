//! Virtual time.
//!
//! tokio, openraft, hyper and the commit log all read the clock through the C library. This program
//! defines `clock_gettime` itself, so each of them gets the clock of the host that is running.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// Every run begins at this wall time.
const START: Duration = Duration::from_secs(1_800_000_000);
/// For how long every host has been up by then, so that an `Instant` has room for a past.
const UPTIME: Duration = Duration::from_secs(1_000_000);

static NOW_NS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// `None` on threads that are not simulated.
    static CURRENT: Cell<Option<HostClock>> = const { Cell::new(None) };
}

/// The true time since the run began.
pub fn now() -> Duration {
    Duration::from_nanos(NOW_NS.load(Relaxed))
}

pub fn advance_to(time: Duration) {
    NOW_NS.fetch_max(time.as_nanos() as u64, Relaxed);
}

/// How one host's clocks differ from the true time.
#[derive(Clone, Copy, Default)]
pub struct HostClock {
    /// By how many parts in a thousand its monotonic clock runs fast. It never changes.
    pub drift: i64,
    /// How far its wall clock is ahead.
    pub skew_ms: i64,
}

impl HostClock {
    /// Makes it the clock of the calling thread.
    pub fn enter(self) {
        CURRENT.set(Some(self));
    }

    fn nanoseconds(self, is_wall: bool) -> i64 {
        let elapsed = NOW_NS.load(Relaxed) as i64;
        if is_wall {
            START.as_nanos() as i64 + elapsed + self.skew_ms * 1_000_000
        } else {
            UPTIME.as_nanos() as i64 + elapsed + elapsed * self.drift / 1000
        }
    }
}

/// # Safety
///
/// `time` must be valid for a write.
#[expect(unsafe_code)]
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(id: libc::clockid_t, time: *mut libc::timespec) -> libc::c_int {
    let Some(clock) = CURRENT.get() else {
        // SAFETY: the kernel gets what the caller gave.
        return unsafe { libc::syscall(libc::SYS_clock_gettime, id, time) } as libc::c_int;
    };
    let nanoseconds = clock.nanoseconds(id == libc::CLOCK_REALTIME);
    let tv_sec = nanoseconds / 1_000_000_000;
    let tv_nsec = nanoseconds % 1_000_000_000;
    // SAFETY: the caller's promise.
    unsafe { time.write(libc::timespec { tv_sec, tv_nsec }) };
    0
}
