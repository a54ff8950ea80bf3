//! The workarounds below the HTTP/2 library.
//!
//! gRPC runs on tonic, tonic on hyper, and hyper on the `h2` crate. A node needs six things for which `h2`
//! has no setting, and gets them by reading or changing the bytes between `h2` and the socket. Each relies
//! on behaviour that `h2` does not promise. So the version of `h2` is pinned, and each file here has tests
//! that run the real `h2` and fail if an assumption breaks. Run them before you move the pin.
//!
//! **[`preface`]**, on every gRPC port. A caller that never finishes HTTP/2's preface would keep its
//! connection for ever, so the listener reads the preface within its own timeout. Assumes that `h2`
//!
//! - has no timeout of its own for the preface, and takes one that is replayed to it.
//!
//! **[`goaway`]**, on every gRPC port with TLS. A caller without TLS never gets as far as `h2`, and would
//! take a closed connection for a dead node. It is sent a GOAWAY that names the cause. Assumes that `h2`
//!
//! - as a client, gives the code and the text of that GOAWAY to the call that waits.
//!
//! **[`authority`]**, on the RocketMQ port. Its clients list several addresses as a call's `:authority`.
//! The invalid value is overwritten on its way in. Assumes that `h2`
//!
//! - resets a call with such an authority, and takes any that `http::uri::Authority` parses.
//!
//! **[`windows`]**, on the gRPC ports for clients. `h2` does not tell how much unread data it holds, and
//! the memory pool must know. DATA frames are counted as they come off the socket. Assumes that `h2`
//!
//! - reads ahead of the call, and hands the call each DATA frame as one chunk, neither split nor joined.
//!
//! **[`frame_size`]**, on the gRPC ports for clients. `h2` closes a connection whose frames are larger than it
//! has asked for. It is set to take large ones, and its request is changed. Assumes that `h2`
//!
//! - begins by writing its whole SETTINGS frame from one buffer.
//!
//! **[`receipts`]**, on every gRPC port. `h2` stays silent during a slow upload, and the caller would give
//! the node up. A small frame is slipped into the output twice a second. Assumes that `h2`
//!
//! - flushes after each time that it has read, even with nothing to write;
//! - flushes only between frames, and never within a block of headers;
//! - as a client, takes a WINDOW_UPDATE that it has not earned.

pub mod authority;
pub mod frame_size;
mod frames;
pub mod goaway;
pub mod preface;
pub mod receipts;
#[cfg(test)]
mod testing;
pub mod windows;
