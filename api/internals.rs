//! Ways into an engine for Tickwire's own command, tests and benchmarks. This is not a stable API.

use tickwire_components::link::DeviceKind;
use tickwire_engine::Core;
use tickwire_engine::config::Settings;
use tickwire_systems::device::Device;

use crate::{Engine, Options};

/// An engine's tables and devices.
pub trait Internals {
    /// The engine around a core.
    fn from_core(core: Core) -> Self;

    /// The tables and devices, to be read.
    ///
    /// # Safety
    /// The caller looks at no bytes of a buffer or a frame: a peer or a device may be writing them,
    /// or they may have been freed.
    unsafe fn core(&self) -> &Core;

    /// The tables and devices, to be changed.
    ///
    /// # Safety
    /// As [`core`](Self::core). Also, devices and peers reach buffers on the tables' word, so the
    /// caller changes nothing that says which memory is in use, except by running the systems in a
    /// tick's order.
    unsafe fn core_mut(&mut self) -> &mut Core;
}

#[doc(hidden)]
impl Internals for Engine {
    fn from_core(core: Core) -> Self {
        Self { core }
    }

    unsafe fn core(&self) -> &Core {
        &self.core
    }

    unsafe fn core_mut(&mut self) -> &mut Core {
        &mut self.core
    }
}

/// The values of an engine's parameters.
pub fn settings(engine: &Engine) -> &Settings {
    &engine.core.settings
}

/// Each device, whether the engine uses it, and what it found or else why not.
pub fn device_reports(engine: &Engine) -> impl Iterator<Item = (DeviceKind, bool, Vec<String>)> {
    let Core { devices, unused, .. } = &engine.core;
    let used = devices.iter().map(|device| (device.kind(), true, device.describe()));
    used.chain(unused.iter().map(|unused| (unused.kind, false, vec![unused.reason.clone()])))
}

/// The options, in the reserved context that is `offset` after the first.
pub fn reserved(options: Options, offset: u8) -> Options {
    options.reserved(offset)
}
