//! Which cores the progress and housekeeping threads run on.

use core_affinity::CoreId;
use rustix::thread::{CpuSet, sched_setaffinity};
use tickwire_components::error::{Error, system};

use super::CoreClaims;
use crate::Core;
use crate::housekeeping::{Next, Service};

/// The cores that the calling thread may run on.
fn allowed() -> Vec<usize> {
    core_affinity::get_core_ids().unwrap_or_default().iter().map(|core| core.id).collect()
}

fn check(parameter: &str, core: usize, allowed: &[usize]) -> Result<(), Error> {
    if allowed.contains(&core) {
        return Ok(());
    }
    let text = format!("`{parameter}` names core {core}, but the allowed cores are {allowed:?}");
    Err(Error::Config(text.into()))
}

/// A progress thread's claim on a core.
pub struct Seat {
    core: usize,
    _claims: CoreClaims,
}

impl Seat {
    /// Claims the core that the engine's parameters ask for, if any, and moves its housekeeping
    /// thread off the cores that anything on the host is pinned to.
    pub fn claim(core: &Core) -> Result<Option<Self>, Error> {
        let (settings, allowed) = (&core.settings.thread, allowed());
        let claims = CoreClaims::take_turn();
        // Where claims cannot be seen no core counts as free: two spinning threads that are pinned to
        // one core are far worse off than two that the kernel may move.
        let mut free = allowed.clone();
        free.retain(|&core| claims.load(core) == Some(0));
        let chosen = match settings.core {
            _ if !settings.pin => None,
            Some(named) => Some(check("thread.core", named, &allowed).map(|()| named)?),
            None => free.last().copied(),
        };
        claims.claim(chosen.as_slice());
        if settings.housekeeping_cores.is_empty() {
            let others = |mut cores: Vec<usize>| {
                cores.retain(|&core| Some(core) != chosen);
                cores
            };
            let quiet = Some(others(free)).filter(|cores| !cores.is_empty());
            confine(core, &quiet.unwrap_or_else(|| others(allowed)));
        }
        Ok(chosen.map(|core| Self { core, _claims: claims }))
    }

    /// The core.
    pub fn core(&self) -> usize {
        self.core
    }

    /// Pins the calling thread to it.
    pub fn occupy(&self) -> Result<(), Error> {
        if core_affinity::set_for_current(CoreId { id: self.core }) {
            return Ok(());
        }
        let doing = format!("pinning the progress thread to core {}", self.core);
        Err(system(doing, std::io::Error::last_os_error()))
    }
}

/// Applies `thread.housekeeping_cores` to a new engine.
pub fn confine_housekeeper(core: &Core) -> Result<(), Error> {
    let cores = &core.settings.thread.housekeeping_cores;
    cores.iter().try_for_each(|&named| check("thread.housekeeping_cores", named, &allowed()))?;
    confine(core, cores);
    Ok(())
}

fn confine(core: &Core, cores: &[usize]) {
    if let Some(housekeeper) = core.housekeeper.as_ref().filter(|_| !cores.is_empty()) {
        let mut set = CpuSet::new();
        cores.iter().for_each(|&core| set.set(core));
        housekeeper.port().serve(Move(set));
    }
}

/// Moves the thread that runs it.
struct Move(CpuSet);

impl Service for Move {
    fn run(&mut self, _ready: &[u32]) -> Next {
        if let Err(error) = sched_setaffinity(None, &self.0) {
            tracing::warn!(%error, "the housekeeping thread stays on the cores that it has");
        }
        Next::Done
    }
}
