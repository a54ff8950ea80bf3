//! Consumer groups.

mod lag;
mod owners;
mod positions;
#[cfg(test)]
mod tests;

pub use lag::GroupPosition;
pub use owners::GroupPart;
pub use positions::{Position, Positions};
