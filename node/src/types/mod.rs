//! Values that every layer uses.

pub mod exit;
pub mod format;
pub mod pb;
pub mod trace;
pub mod version;
