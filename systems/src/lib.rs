//! Tickwire's six systems, its protocol and the device trait.
//!
//! Internal to the `tickwire` crate: nothing here is a stable API.
//!
//! A tick runs [`poll_cq`], [`matching`], [`credit_update`], [`coalesce`], [`post_sends`] and
//! [`refill_srq`], in that order. Each walks a work list, never a table. [`operations`] is what the
//! application does between ticks, and [`protocol`] has the state machines that span systems.

#![forbid(unsafe_code)]

pub mod batches;
pub mod coalesce;
mod completion;
pub mod credit_update;
pub mod device;
pub mod matching;
pub mod operations;
pub mod poll_cq;
pub mod post_sends;
pub mod protocol;
pub mod refill_srq;
pub mod settings;
pub mod world;
