//! A value that a task delivers, and that threads may block on.

use parking_lot::Mutex;

use super::Condvar;

/// It is set once.
pub struct Latch<T> {
    value: Mutex<Option<T>>,
    is_set: Condvar,
}

impl<T> Default for Latch<T> {
    fn default() -> Self {
        Self { value: Mutex::new(None), is_set: Condvar::new() }
    }
}

impl<T: Clone> Latch<T> {
    /// Has no effect if there is a value already.
    pub fn set(&self, value: T) {
        self.value.lock().get_or_insert(value);
        self.is_set.notify_all();
    }

    /// The value, if it has been set.
    pub fn get(&self) -> Option<T> {
        self.value.lock().clone()
    }

    /// Blocks until there is a value.
    pub fn wait(&self) -> T {
        let mut value = self.value.lock();
        loop {
            if let Some(value) = &*value {
                return value.clone();
            }
            self.is_set.wait(&mut value);
        }
    }
}
