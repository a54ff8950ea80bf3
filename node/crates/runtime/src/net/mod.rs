//! The connections that a node accepts, from the socket up to the server that speaks their protocol.
//!
//! The servers (gRPC, Kafka and HTTP) know nothing of limits, and would take whatever arrives. The rule
//! here is that no client can take all of a node's connections or memory, whichever port it calls.
//!
//! So a connection passes three steps before a server sees it. It takes one of the [`Slots`], or is closed at
//! once. The [`Acceptor`] then gives it a few seconds for TLS and for its first bytes. Last, it is wrapped as
//! [`Metered`], which counts what the connection holds against the [`MemoryPool`], and fails its reads and
//! writes if the pool needs that memory back.
//!
//! A few things that a node needs of HTTP/2 are missing from the library. `http2` has all the code that
//! reads or writes frames behind the library's back.

mod connection;
mod http2;
mod listener;
mod memory;
mod metered;
mod port;
mod slots;

pub use http2::windows::STREAM_WINDOW_BYTES;
pub use listener::{Acceptor, Connections};
pub use memory::{Charge, MemoryPool, Meter};
pub use metered::{Metered, Origin};
pub use port::Port;
pub use slots::Slots;
