//! A simulated engine's tables, for the checkers.

use tickwire::Engine;
use tickwire::internals::Internals;
use tickwire_engine::Core;

pub trait Inspect {
    /// The tables, for their counts and states. Never look at a buffer or a frame through them.
    fn core(&self) -> &Core;
}

impl Inspect for Engine {
    fn core(&self) -> &Core {
        // SAFETY: the checkers read only counts and states.
        unsafe { Internals::core(self) }
    }
}
