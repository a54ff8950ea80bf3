//! Remembers why a thread panicked, so that the cause can be printed again below the nodes' logs.

use std::cell::RefCell;
use std::panic::{set_hook, take_hook};
use std::sync::Once;

thread_local!(static LATEST: RefCell<String> = const { RefCell::new(String::new()) });

pub fn remember() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let print = take_hook();
        set_hook(Box::new(move |panic| {
            LATEST.set(panic.to_string());
            print(panic);
        }));
    });
}

/// The message of this thread's latest panic.
pub fn latest() -> String {
    LATEST.with_borrow(String::clone)
}
