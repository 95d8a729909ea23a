//! Tickwire's engine: the tick, configuration, memory, bootstrap and devices.
//!
//! Internal to the `tickwire` crate: nothing here is a stable API.

pub mod config;
