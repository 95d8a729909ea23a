//! Each core parameter has its effect.
//!
//! The limits at which the engine pushes back (`peer.max_queued`, `requests.max`, `vbuf.max`,
//! `pool.max`, `unexpected.budget`) and `peer.close_timeout` are in the conformance suite, and
//! `peer.timeout` is in `faults`.

#[path = "../common/mod.rs"]
pub mod common;

mod duo;
mod memory;
mod protocol;
mod rails;
mod shm;
mod waiting;
mod windows;
