//! Values that every layer uses.

pub mod disk;
pub mod error;
pub mod exit;
pub mod format;
pub mod json;
pub mod limits;
pub mod pb;
pub mod since;
pub mod size;
pub mod stage;
pub mod subscription_defaults;
pub mod timing;
pub mod version;
