//! Reading records.

pub mod locate;
pub mod page;
pub mod seek;
