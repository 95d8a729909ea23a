//! Ways into an engine for Tickwire's own command, tests and benchmarks. This is not a stable API.

use tickwire_engine::Core;

use crate::{Engine, Options};

/// An engine's tables and devices.
pub trait Internals {
    /// The engine around a core.
    fn from_core(core: Core) -> Self;

    /// The tables and devices, to be read.
    fn core(&self) -> &Core;

    /// The tables and devices, to be changed.
    ///
    /// # Safety
    /// Devices and peers reach buffers on the tables' word. The caller changes nothing that says
    /// which memory is in use, except by running the systems in a tick's order.
    unsafe fn core_mut(&mut self) -> &mut Core;
}

#[doc(hidden)]
impl Internals for Engine {
    fn from_core(core: Core) -> Self {
        Self { core }
    }

    fn core(&self) -> &Core {
        &self.core
    }

    unsafe fn core_mut(&mut self) -> &mut Core {
        &mut self.core
    }
}

/// The options, in the reserved context that is `offset` after the first.
pub fn reserved(options: Options, offset: u8) -> Options {
    options.reserved(offset)
}
