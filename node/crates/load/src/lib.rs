//! Load for benchmarks, the same for whatever system takes it.
//!
//! `raftlog bench` and the comparison with other systems both use this crate, so their figures are
//! timed alike.
//!
//! There are two ways to load a system. In a [`closed_loop`] the system sets the pace, which shows
//! its highest rate. But a system that stalls for a second is then sent almost nothing during that
//! second, so the stall hardly shows in the latency. In an [`open_loop`] the benchmark sets the
//! pace, which shows the latency that users would see.
#![expect(missing_docs, reason = "an inner part of the node, with no stable API")]

pub mod chart;
pub mod closed_loop;
mod noise;
pub mod open_loop;

pub use noise::Noise;
