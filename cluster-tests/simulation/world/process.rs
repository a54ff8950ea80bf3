//! A process: its tokio runtimes and its threads. It runs only when the world lets it.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::Notify;

use super::clock;
use super::threads::Threads;

/// Dropping it is `kill -9`: nothing more runs, not even a destructor.
pub struct Process {
    executors: ManuallyDrop<Vec<Executor>>,
    threads: ManuallyDrop<Threads>,
}

impl Process {
    pub fn with_runtimes(count: usize) -> Self {
        let executors = std::iter::repeat_with(Executor::new).take(count).collect();
        Self { executors: ManuallyDrop::new(executors), threads: ManuallyDrop::default() }
    }

    pub fn runtime(&self, number: usize) -> &Handle {
        self.executors[number].runtime.handle()
    }

    /// When a thread's sleep ends. The runtimes' timers wait for the world's ticks.
    pub fn next_deadline(&self) -> Duration {
        self.threads.next_deadline()
    }

    pub fn has_work(&self) -> bool {
        self.executors.iter().any(Executor::has_work) || self.next_deadline() <= clock::now()
    }

    /// Runs until every task and thread waits. No time passes.
    pub fn run(&mut self, with_timers: bool) {
        if with_timers {
            self.executors.iter().for_each(Executor::run);
        }
        loop {
            if let Some(executor) = self.executors.iter().find(|executor| executor.has_work()) {
                executor.run();
            } else if !self.threads.run_one() {
                return;
            }
        }
    }
}

struct Executor {
    runtime: Runtime,
    idle: Arc<Notify>,
}

impl Executor {
    fn new() -> Self {
        let idle = Arc::new(Notify::new());
        let on_idle = idle.clone();
        let mut builder = Builder::new_current_thread();
        builder.enable_time().on_thread_park(move || on_idle.notify_waiters());
        Self { runtime: builder.build().unwrap(), idle }
    }

    /// A task that is woken from outside its runtime waits in the global queue.
    fn has_work(&self) -> bool {
        self.runtime.metrics().global_queue_depth() > 0
    }

    fn run(&self) {
        self.runtime.block_on(async {
            // The runtime fires the timers that are due when a task yields.
            tokio::task::yield_now().await;
            self.idle.notified().await;
        });
    }
}
