//! The shared-memory device, for peers on the same host. `docs/shm.md` describes it.
//!
//! `device` is the engine's side. Handshakes and the watch for dead peers run on the housekeeping
//! thread, in `service`.

mod copier;
mod device;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod greeting;
mod guard;
mod job;
mod layout;
mod link;
#[cfg(all(test, loom))]
mod models;
mod reach;
mod ring;
mod service;
mod signals;
mod socket;
mod transfers;
mod visits;
mod windows;

pub use self::device::Shm;
