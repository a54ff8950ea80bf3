//! The cluster version: what the nodes may store and say to each other.
//!
//! Three numbers are easy to mix up.
//!
//! | Number | Where it is | What it does |
//! | --- | --- | --- |
//! | [`Version::MAX`] | In the binary | The newest version that this build supports |
//! | The *marker* | The envelope of the file `identity` | Keeps older binaries out of the directory |
//! | The *active* version | The replicated state | Allows that version's entries and calls |
//!
//! On every member, active <= marker <= max. An upgrade raises them from right to left: first the
//! binaries are replaced, then each member stores the marker, and only then is the entry proposed
//! that raises the active version. So no binary ever meets an entry that it cannot apply.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct Version(u32);

impl Version {
    pub const FIRST: Self = Self(1);
    pub const SECOND: Self = Self(2);
    pub const THIRD: Self = Self(3);
    pub const MAX: Self = Self::THIRD;
    /// A leader raises a log of an older version to this one before it serves, and older binaries are refused.
    pub const OLDEST_SERVED: Self = Self::SECOND;

    /// From a protobuf field. Version 1 had no such fields, so an absent one means 1.
    pub fn from_field(number: u32) -> Self {
        Self(number).max(Self::FIRST)
    }

    pub const fn number(self) -> u32 {
        self.0
    }
}

impl Default for Version {
    fn default() -> Self {
        Self::FIRST
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A version that only ever rises. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct SharedVersion(Arc<AtomicU32>);

impl SharedVersion {
    pub fn get(&self) -> Version {
        Version::from_field(self.0.load(Ordering::Acquire))
    }

    pub fn raise_to(&self, version: Version) {
        self.0.fetch_max(version.0, Ordering::AcqRel);
    }
}
