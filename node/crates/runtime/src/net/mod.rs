//! The connections that a node accepts.
//!
//! [`Acceptor`] bounds and secures what comes in, and a [`MemoryPool`] bounds what it then holds.

mod connection;
mod http2;
mod listener;
mod memory;
mod metered;

pub use http2::windows::STREAM_WINDOW_BYTES;
pub use listener::{Acceptor, Connections, Port, Slots};
pub use memory::{Charge, MemoryPool, Meter};
pub use metered::{Metered, Origin};
