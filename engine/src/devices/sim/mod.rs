//! A seeded, in-process fabric on a virtual clock, for tests.
//!
//! It is as strict as hardware, or stricter: whatever the device contract forbids panics. Frames and
//! operations move when the clock does, whether or not their target is ticking.

mod call;
mod connection;
mod datagrams;
mod device;
mod memory;
mod model;
mod network;
mod operations;
mod receipts;
#[cfg(all(test, not(loom)))]
mod tests;
mod windows;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tickwire_components::ids::{DeviceIndex, Identity};
use tickwire_components::time::Time;

pub use self::call::Call;
pub use self::device::Sim;
pub use self::model::{Lossy, Model, Queue};
use self::network::Network;

/// Something that goes wrong, or right again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mishap {
    /// The engine's process dies. Its devices do nothing more.
    Kill(Identity),
    /// A rail fails, on each of the engine's devices. Frames in flight may yet arrive, and writes may
    /// land late.
    Cut(Identity, u8),
    /// Every rail fails, but only on the device that has no datagrams.
    Unplug(Identity),
    /// The rail can be dialled again.
    Restore(Identity, u8),
}

/// The simulated network. Clones share it, and may be on any thread.
#[derive(Clone)]
pub struct Fabric(Arc<Mutex<Network>>);

impl Fabric {
    /// A fabric whose clock moves only by [`advance`](Self::advance). A seed fixes all that it does.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Network::new(seed, None))))
    }

    /// A fabric whose clock also follows real time, for engines that block or have their own threads.
    pub fn in_real_time(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Network::new(seed, Some(Instant::now())))))
    }

    /// Whether the clock follows real time.
    pub fn is_in_real_time(&self) -> bool {
        self.lock().synchronised.is_some()
    }

    /// Plugs in a device of the engine with this identity. It reaches the others of its kind.
    pub fn device(&self, identity: Identity, index: DeviceIndex, model: Model) -> Sim {
        let node = self.lock().add_node(identity, model.clone());
        Sim::new(self.clone(), node, index, model)
    }

    /// An identity that the seed fixes.
    pub fn identity(&self) -> Identity {
        Identity(rand::Rng::random(&mut self.lock().random))
    }

    /// The time.
    pub fn now(&self) -> Time {
        self.lock().now
    }

    /// Moves the clock on, and with it everything in flight.
    pub fn advance(&self, span: Duration) {
        let mut network = self.lock();
        let until = network.now + span;
        network.run_until(until);
    }

    /// When the next thing in flight arrives, if anything is in flight.
    pub fn next_arrival(&self) -> Option<Time> {
        self.lock().next_due()
    }

    /// How many steps there have been: each frame and operation takes one to leave and one to arrive.
    pub fn steps(&self) -> u64 {
        self.lock().steps
    }

    /// Makes something happen now.
    pub fn inflict(&self, mishap: Mishap) {
        self.lock().inflict(mishap);
    }

    /// Makes something happen just after step number `step`.
    pub fn inflict_at(&self, step: u64, mishap: Mishap) {
        self.lock().planned.entry(step).or_default().push(mishap);
    }

    /// Damages this share of the frames from now on, as a faulty peer would. What an engine can be
    /// misled into, such as a bad key or an overrun, then fails the link and no longer panics.
    pub fn garble(&self, share: f64) {
        self.lock().garbling = share;
    }

    /// Whether the engine has a device here that was neither killed nor dropped.
    pub fn is_alive(&self, identity: Identity) -> bool {
        !self.lock().devices_of(identity).is_empty()
    }

    /// Whether frames from one engine had reached another's device, and that engine closed their link
    /// or died without taking them.
    pub fn has_dropped_frames(&self, sender: Identity, receiver: Identity) -> bool {
        self.lock().dropped.contains(&(sender, receiver))
    }

    /// How many registrations the engine holds.
    pub fn registrations(&self, identity: Identity) -> usize {
        let network = self.lock();
        network.devices_of(identity).iter().map(|&node| network.nodes[node].memory.len()).sum()
    }

    /// The network, brought up to date. A broken rule panics under the lock, and must not hide itself
    /// behind a second panic.
    fn lock(&self) -> MutexGuard<'_, Network> {
        let mut network = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if !std::thread::panicking() {
            network.catch_up();
        }
        network
    }
}
