//! Constants that decide how soon a rare path is taken.
//!
//! A window that is seldom full, or a file that is seldom cut in two, hides its bugs. So such a
//! constant also names a tiny value, which a simulation may choose. No other build has that value.

#[cfg(feature = "unstable-simulation")]
thread_local! {
    /// Whether the size of this name is tiny. The answer for a name must never change.
    pub static IS_TINY: std::cell::Cell<fn(&'static str) -> bool> = const { std::cell::Cell::new(|_| false) };
}

#[derive(Clone, Copy)]
pub struct Size {
    usual: usize,
    #[cfg(feature = "unstable-simulation")]
    name: &'static str,
    #[cfg(feature = "unstable-simulation")]
    tiny: usize,
}

impl Size {
    #[cfg_attr(not(feature = "unstable-simulation"), expect(unused_variables))]
    pub const fn new(name: &'static str, usual: usize, tiny: usize) -> Self {
        Self {
            usual,
            #[cfg(feature = "unstable-simulation")]
            name,
            #[cfg(feature = "unstable-simulation")]
            tiny,
        }
    }

    pub fn get(self) -> usize {
        #[cfg(feature = "unstable-simulation")]
        if IS_TINY.get()(self.name) {
            return self.tiny;
        }
        self.usual
    }
}
