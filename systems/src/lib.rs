//! Tickwire's six systems, its protocol and the device trait.
//!
//! Internal to the `tickwire` crate: nothing here is a stable API.

#![forbid(unsafe_code)]

pub mod device;
pub mod settings;
