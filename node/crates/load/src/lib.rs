//! Load for benchmarks, the same for whatever takes it.
//!
//! `raftlog bench` and the comparison with other systems both use this, so their figures are timed alike.
//! There are two ways to load a system. In a [`closed_loop`] the system sets the pace, which shows its
//! highest rate. In an [`open_loop`] the benchmark does, which shows the latency that users would see.
#![expect(missing_docs, reason = "an inner part of the node, with no stable API")]

pub mod chart;
pub mod closed_loop;
mod noise;
pub mod open_loop;

pub use noise::Noise;
