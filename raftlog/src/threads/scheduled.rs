//! Threads that a [`Scheduler`] runs. Where none has been set, they are the operating system's.

use std::cell::Cell;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::os;

/// Runs threads by turns. Each has its turn until it waits.
pub trait Scheduler {
    /// Starts a thread.
    fn spawn(&self, body: Box<dyn FnOnce() + Send>);

    /// Lets the others run until `is_ready`. Returns false if the timeout came first.
    fn wait(&self, is_ready: &mut dyn FnMut() -> bool, timeout: Option<Duration>) -> bool;
}

thread_local! {
    static SCHEDULER: Cell<Option<&'static dyn Scheduler>> = const { Cell::new(None) };
}

/// Makes `scheduler` run all that the calling thread does from now on.
pub fn set_scheduler(scheduler: &'static dyn Scheduler) {
    SCHEDULER.set(Some(scheduler));
}

pub fn sleep(time: Duration) {
    match SCHEDULER.get() {
        Some(scheduler) => _ = scheduler.wait(&mut || false, Some(time)),
        None => os::sleep(time),
    }
}

pub enum JoinHandle<T> {
    Os(os::JoinHandle<T>),
    /// The thread holds the other reference for as long as it runs.
    Scheduled(Arc<()>),
}

pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let Some(scheduler) = SCHEDULER.get() else { return os::spawn(name, body).map(JoinHandle::Os) };
    let running = Arc::new(());
    let handle = JoinHandle::Scheduled(running.clone());
    scheduler.spawn(Box::new(move || {
        body();
        drop(running);
    }));
    Ok(handle)
}

impl JoinHandle<()> {
    pub fn join(self) -> std::thread::Result<()> {
        match self {
            Self::Os(thread) => return thread.join(),
            Self::Scheduled(running) => wait_until(|| Arc::strong_count(&running) == 1, None),
        };
        Ok(())
    }
}

fn wait_until(mut is_ready: impl FnMut() -> bool, timeout: Option<Duration>) -> bool {
    SCHEDULER.get().expect("only a scheduled thread waits so").wait(&mut is_ready, timeout)
}

/// A lock that may be held while its thread waits.
#[derive(Debug, Default)]
pub struct IoMutex<T> {
    /// Held by the thread that is next, so that a thread which locks again and again cannot starve it.
    turnstile: Mutex<()>,
    value: Mutex<T>,
}

impl<T> IoMutex<T> {
    /// An unlocked mutex.
    pub fn new(value: T) -> Self {
        Self { turnstile: Mutex::new(()), value: Mutex::new(value) }
    }

    /// Blocks.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        if SCHEDULER.get().is_none() {
            return self.value.lock();
        }
        let _next = lock_by_turns(&self.turnstile);
        lock_by_turns(&self.value)
    }

    /// `None` if the lock is held.
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.value.try_lock()
    }
}

fn lock_by_turns<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    while mutex.is_locked() {
        wait_until(|| !mutex.is_locked(), None);
    }
    mutex.lock()
}

/// Under a scheduler, a notification wakes every thread that waits.
pub struct Condvar {
    os: os::Condvar,
    notifications: AtomicU64,
}

pub struct WaitTimeoutResult(bool);

impl WaitTimeoutResult {
    pub fn timed_out(self) -> bool {
        self.0
    }
}

impl Condvar {
    pub fn new() -> Self {
        Self { os: os::Condvar::new(), notifications: AtomicU64::new(0) }
    }

    pub fn notify_one(&self) {
        self.notifications.fetch_add(1, SeqCst);
        self.os.notify_one();
    }

    pub fn notify_all(&self) {
        self.notifications.fetch_add(1, SeqCst);
        self.os.notify_all();
    }

    pub fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        match SCHEDULER.get() {
            Some(_) => _ = self.wait_by_turns(guard, None),
            None => self.os.wait(guard),
        }
    }

    pub fn wait_for<T>(&self, guard: &mut MutexGuard<'_, T>, time: Duration) -> WaitTimeoutResult {
        WaitTimeoutResult(match SCHEDULER.get() {
            Some(_) => !self.wait_by_turns(guard, Some(time)),
            None => self.os.wait_for(guard, time).timed_out(),
        })
    }

    pub fn wait_while<T>(&self, guard: &mut MutexGuard<'_, T>, holds: impl Fn(&mut T) -> bool) {
        while holds(guard) {
            self.wait(guard);
        }
    }

    fn wait_by_turns<T>(&self, guard: &mut MutexGuard<'_, T>, timeout: Option<Duration>) -> bool {
        let before = self.notifications.load(SeqCst);
        let is_notified = || self.notifications.load(SeqCst) != before;
        MutexGuard::unlocked(guard, || wait_until(is_notified, timeout))
    }
}
