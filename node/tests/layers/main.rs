//! The rules about layers that the compiler cannot enforce.
//!
//! Cargo keeps the crates in order. These tests check which crates a layer may depend on at all,
//! that the modules within a crate import each other in one direction, and that only `env` reaches
//! the outside world.

mod cycles;
mod dependencies;
mod restricted_names;
mod sources;
