//! The workarounds below the HTTP/2 library.

pub mod authority;
pub mod frames;
pub mod windows;
