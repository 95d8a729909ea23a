//! The shared-memory device, for peers on the same host. `docs/shm.md` describes it.
//!
//! `device` is the engine's side. Handshakes and the watch for dead peers run on the housekeeping
//! thread, in `service`.

mod copier;
mod device;
mod failure;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod greeting;
mod guard;
mod job;
mod layout;
mod link;
mod locality;
#[cfg(all(test, loom))]
mod models;
mod process;
mod reach;
mod ring;
mod row_set;
mod service;
mod signals;
mod socket;
mod transfers;
mod unseen;
mod visits;
mod windows;

pub use self::device::Shm;
