//! The one source of chance in a run.
//!
//! Hash tables, `select!` and the client's ids take their seeds from `getrandom`, so this program
//! defines that too.

use std::cell::RefCell;
use std::ops::Range;
use std::time::Duration;

use rand::distr::uniform::{SampleRange, SampleUniform};
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, RngExt, SeedableRng};

thread_local! {
    /// `None` on threads that are not simulated.
    static RNG: RefCell<Option<SmallRng>> = const { RefCell::new(None) };
}

pub fn seed(seed: u64) {
    RNG.set(Some(SmallRng::seed_from_u64(seed)));
}

/// A generator of the caller's own.
pub fn fork() -> SmallRng {
    with(SmallRng::from_rng)
}

fn with<T>(draw: impl FnOnce(&mut SmallRng) -> T) -> T {
    RNG.with_borrow_mut(|rng| draw(rng.as_mut().expect("this thread is simulated")))
}

pub fn number() -> u64 {
    with(SmallRng::next_u64)
}

pub fn chance(probability: f64) -> bool {
    with(|rng| rng.random_bool(probability))
}

pub fn within<T: SampleUniform>(range: impl SampleRange<T>) -> T {
    with(|rng| rng.random_range(range))
}

pub fn one_of<T: Clone>(choices: &[T]) -> T {
    with(|rng| choices.choose(rng).expect("there is a choice").clone())
}

pub fn shuffled<T>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    with(|rng| items.shuffle(rng));
    items
}

/// Each order of magnitude in the range is equally likely.
pub fn micros(range: Range<u64>) -> Duration {
    let exponent = within((range.start as f64).ln()..(range.end as f64).ln());
    Duration::from_micros(exponent.exp() as u64)
}

/// As [`micros`].
pub fn millis(range: Range<u64>) -> Duration {
    micros(range.start * 1000..range.end * 1000)
}

/// # Safety
///
/// `buffer` must be valid for a write of `length` bytes.
#[expect(unsafe_code)]
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut u8, length: usize, flags: libc::c_uint) -> isize {
    if length == 0 || RNG.with_borrow(Option::is_none) {
        // SAFETY: the kernel gets what the caller gave.
        return unsafe { libc::syscall(libc::SYS_getrandom, buffer, length, flags) } as isize;
    }
    let mut bytes = vec![0; length];
    with(|rng| rng.fill_bytes(&mut bytes));
    // SAFETY: the caller's promise.
    unsafe { buffer.copy_from_nonoverlapping(bytes.as_ptr(), length) };
    length as isize
}
