//! Which core a progress thread runs on.

use core_affinity::CoreId;
use tickwire_components::error::{Error, system};

use super::CoreClaims;
use crate::{Core, affinity};

/// A progress thread's claim on a core.
pub struct Pinning {
    core: usize,
    _claims: CoreClaims,
}

impl Pinning {
    /// Claims the core that the engine's parameters ask for, if any, and moves its housekeeping
    /// thread off the cores that anything on the host is pinned to.
    pub fn claim(core: &Core) -> Result<Option<Self>, Error> {
        let (settings, allowed) = (&core.settings.thread, affinity::allowed());
        let claims = CoreClaims::take_turn();
        // Where claims cannot be seen no core counts as free: two spinning threads that are pinned to
        // one core are far worse off than two that the kernel may move.
        let mut free = allowed.clone();
        free.retain(|&core| claims.load(core) == Some(0));
        let chosen = match settings.core {
            _ if !settings.pin => None,
            Some(named) => Some(affinity::check("thread.core", &[named]).map(|()| named)?),
            None => free.last().copied(),
        };
        claims.claim(chosen.as_slice());
        if let Some(housekeeper) = &core.housekeeper
            && settings.housekeeping_cores.is_empty()
        {
            let others = |mut cores: Vec<usize>| {
                cores.retain(|&core| Some(core) != chosen);
                cores
            };
            let quiet = Some(others(free)).filter(|cores| !cores.is_empty());
            affinity::confine(housekeeper, &quiet.unwrap_or_else(|| others(allowed)));
        }
        Ok(chosen.map(|core| Self { core, _claims: claims }))
    }

    /// The core.
    pub fn core(&self) -> usize {
        self.core
    }

    /// Pins the calling thread to it.
    pub fn pin(&self) -> Result<(), Error> {
        if core_affinity::set_for_current(CoreId { id: self.core }) {
            return Ok(());
        }
        let doing = format!("pinning the progress thread to core {}", self.core);
        Err(system(doing, std::io::Error::last_os_error()))
    }
}
