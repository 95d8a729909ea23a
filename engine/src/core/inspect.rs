//! An engine's tables and devices, for the simulator's checkers and the benchmarks of single systems.

use tickwire_systems::world::World;

use super::Core;
use crate::devices::AnyDevice;
use crate::memory::Pool;

/// What the systems run over.
#[allow(missing_docs, reason = "each is the engine's field of that name")]
pub struct Parts<'a> {
    pub world: &'a mut World,
    pub devices: &'a mut [AnyDevice],
    pub pool: &'a mut Pool,
}

impl Core {
    /// The tables.
    pub fn world(&self) -> &World {
        &self.world
    }

    /// The open devices, best first.
    pub fn devices(&self) -> &[AnyDevice] {
        &self.devices
    }

    /// The buffer pool.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// All of those, to be changed.
    pub fn parts(&mut self) -> Parts<'_> {
        Parts { world: &mut self.world, devices: &mut self.devices, pool: &mut self.pool }
    }
}
