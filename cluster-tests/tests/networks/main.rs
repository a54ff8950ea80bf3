//! Tests that each have a network namespace of their own, and so need root. They mostly wait, so
//! run them all at once:
//!
//! `cargo test --workspace --test networks -- --test-threads=10`

mod reachability;
mod thin_links;
