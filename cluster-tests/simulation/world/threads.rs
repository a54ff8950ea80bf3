//! A process's threads, as coroutines that take turns in a random order.
//!
//! The commit log's writer and flusher, and all blocking work, run here unchanged. A thread keeps its
//! turn until it waits for the disk, a lock or another thread.

use std::cell::{Cell, RefCell};
use std::ptr::NonNull;
use std::time::Duration;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use raftlog_core::simulation::Scheduler;

use super::{clock, random};

const STACK_BYTES: usize = 1 << 20;
/// How often a thread that could run is kept waiting, as on a busy host.
const PREEMPTION_CHANCE: f64 = 0.03;

type Body = Box<dyn FnOnce() + Send>;

thread_local! {
    /// Those that the running process has started, and that its [`Threads`] has not adopted yet.
    static STARTED: RefCell<Vec<Body>> = const { RefCell::new(Vec::new()) };
    static SPARE_STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
    /// The running process is in `main`, before or after the time in which it serves.
    static IS_IN_MAIN: Cell<bool> = const { Cell::new(false) };
    /// Of the thread whose turn it is.
    static YIELDER: Cell<Option<NonNull<Yielder<(), Wait>>>> = const { Cell::new(None) };
}

/// What a thread gives up its turn for.
struct Wait {
    /// It is on the thread's own stack.
    is_ready: NonNull<dyn FnMut() -> bool>,
    deadline: Duration,
}

struct Thread {
    coroutine: Coroutine<(), Wait, (), DefaultStack>,
    /// `None` before its first turn.
    wait: Option<Wait>,
}

impl Thread {
    fn new(body: Body) -> Self {
        let stack = SPARE_STACKS.with_borrow_mut(Vec::pop);
        let stack = stack.unwrap_or_else(|| DefaultStack::new(STACK_BYTES).unwrap());
        let coroutine = Coroutine::with_stack(stack, |yielder: &Yielder<(), Wait>, ()| {
            YIELDER.set(Some(yielder.into()));
            sometimes_lose_the_core();
            body();
        });
        Self { coroutine, wait: None }
    }

    #[expect(unsafe_code)]
    fn can_run(&mut self) -> bool {
        self.wait.as_mut().is_none_or(|wait| {
            // SAFETY: the thread is suspended in `suspend`, which has borrowed the closure.
            wait.deadline <= clock::now() || unsafe { wait.is_ready.as_mut()() }
        })
    }
}

/// It is never dropped while it has threads, since a killed process unwinds none.
#[derive(Default)]
pub struct Threads(Vec<Thread>);

impl Threads {
    /// Gives one thread a turn. Returns false if all are waiting.
    pub fn run_one(&mut self) -> bool {
        self.0.extend(STARTED.take().into_iter().map(Thread::new));
        if IS_IN_MAIN.get() {
            return false;
        }
        let count = self.0.len();
        let mut ready = (0..count).filter(|&place| self.0[place].can_run()).peekable();
        if ready.peek().is_none() {
            return false;
        }
        let place = random::one_of(&Vec::from_iter(ready));
        match self.0[place].coroutine.resume(()) {
            CoroutineResult::Yield(wait) => self.0[place].wait = Some(wait),
            CoroutineResult::Return(()) => {
                let stack = self.0.swap_remove(place).coroutine.into_stack();
                SPARE_STACKS.with_borrow_mut(|stacks| stacks.push(stack));
            }
        }
        YIELDER.set(None);
        true
    }

    pub fn next_deadline(&self) -> Duration {
        let deadlines = self.0.iter().filter_map(|thread| Some(thread.wait.as_ref()?.deadline));
        deadlines.min().unwrap_or(Duration::MAX)
    }
}

/// Whether the caller is such a thread, and not a task of a runtime.
pub fn may_block() -> bool {
    YIELDER.get().is_some()
}

/// While it is set, a runtime's thread may use the disk, and does not wait for other threads.
pub fn set_in_main(is_in_main: bool) {
    IS_IN_MAIN.set(is_in_main);
}

pub fn is_in_main() -> bool {
    IS_IN_MAIN.get() && !may_block()
}

pub fn sleep(time: Duration) {
    suspend(&mut || false, clock::now() + time);
}

fn sometimes_lose_the_core() {
    if random::chance(PREEMPTION_CHANCE) {
        sleep(random::micros(10..5000));
    }
}

#[expect(unsafe_code)]
fn suspend(is_ready: &mut dyn FnMut() -> bool, deadline: Duration) {
    let yielder = YIELDER.get().expect("a thread that serves calls must never block");
    // SAFETY: only the lifetime changes, and the wait is replaced before this call returns.
    let is_ready: &mut (dyn FnMut() -> bool + 'static) = unsafe { std::mem::transmute(is_ready) };
    // SAFETY: it belongs to the running coroutine, and lives as long as that does.
    unsafe { yielder.as_ref() }.suspend(Wait { is_ready: is_ready.into(), deadline });
    YIELDER.set(Some(yielder));
}

pub struct ByTurns;

impl Scheduler for ByTurns {
    fn spawn(&self, body: Body) {
        STARTED.with_borrow_mut(|started| started.push(body));
    }

    fn wait(&self, is_ready: &mut dyn FnMut() -> bool, timeout: Option<Duration>) -> bool {
        if !is_ready() && !is_in_main() {
            suspend(
                is_ready,
                timeout.map_or(Duration::MAX, |timeout| clock::now().saturating_add(timeout)),
            );
            sometimes_lose_the_core();
        }
        is_ready()
    }
}
