//! Constants that decide how soon a rare path is taken.
//!
//! A window that is seldom full, or a file that is seldom cut in two, hides its bugs. So such a
//! constant also names a tiny value, which a simulation may choose. No other build has that value.

#[cfg(feature = "unstable-simulation")]
thread_local! {
    /// Whether the size of this name is tiny. It must always give the same answer.
    pub static IS_TINY: std::cell::Cell<fn(&'static str) -> bool> = const { std::cell::Cell::new(|_| false) };
}

#[derive(Clone, Copy)]
pub struct Size {
    usual: usize,
    #[cfg(feature = "unstable-simulation")]
    tiny: (&'static str, usize),
}

impl Size {
    #[cfg_attr(not(feature = "unstable-simulation"), expect(unused_variables))]
    pub const fn new(name: &'static str, usual: usize, tiny: usize) -> Self {
        Self {
            usual,
            #[cfg(feature = "unstable-simulation")]
            tiny: (name, tiny),
        }
    }

    pub fn get(self) -> usize {
        #[cfg(feature = "unstable-simulation")]
        if IS_TINY.get()(self.tiny.0) {
            return self.tiny.1;
        }
        self.usual
    }
}
