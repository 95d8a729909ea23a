//! A simulated engine's tables, for the checkers.

use tickwire::Engine;
use tickwire::sim::Internals;
use tickwire_components::ids::{Id, Identity};
use tickwire_engine::Core;

pub trait Inspect {
    /// The tables, for their counts and states. Never look at a buffer or a frame through them.
    fn core(&self) -> &Core;

    /// How many messages have arrived from an engine, in all the conversations that are remembered.
    fn arrivals_from(&self, sender: Identity) -> u64 {
        let endpoints = &self.core().world().endpoints;
        let rows = endpoints.slots.iter().map(Id::row);
        let theirs = rows.filter(|&row| endpoints.identity[row] == sender);
        theirs.map(|row| endpoints.received[row].messages).sum()
    }
}

impl Inspect for Engine {
    fn core(&self) -> &Core {
        // SAFETY: the checkers read only counts and states.
        unsafe { Internals::core(self) }
    }
}
