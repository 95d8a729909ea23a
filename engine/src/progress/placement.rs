//! Which cores the progress and housekeeping threads run on.

use std::sync::{Mutex, MutexGuard, PoisonError};

use core_affinity::CoreId;
use rustix::thread::{CpuSet, sched_setaffinity};
use tickwire_components::error::Error;

use crate::Core;
use crate::housekeeping::{Next, Service};

/// The cores that this process's progress threads are pinned to.
fn taken() -> MutexGuard<'static, Vec<usize>> {
    static TAKEN: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    TAKEN.lock().unwrap_or_else(PoisonError::into_inner)
}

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
pub struct Seat(usize);

impl Seat {
    /// Claims the core that the engine's parameters ask for, if any, and moves its housekeeping
    /// thread off the cores of progress threads.
    pub fn claim(core: &Core) -> Result<Option<Self>, Error> {
        let (settings, allowed, mut taken) = (&core.settings.thread, allowed(), taken());
        let chosen = match settings.core {
            _ if !settings.pin => None,
            Some(named) => Some(check("thread.core", named, &allowed).map(|()| named)?),
            None => allowed.iter().rev().copied().find(|core| !taken.contains(core)),
        };
        taken.extend(chosen);
        if settings.housekeeping_cores.is_empty() {
            let without = |hot: &[usize]| -> Vec<usize> {
                allowed.iter().copied().filter(|core| !hot.contains(core)).collect()
            };
            let quiet = Some(without(&taken)).filter(|cores| !cores.is_empty());
            confine(core, &quiet.unwrap_or_else(|| without(chosen.as_slice())));
        }
        Ok(chosen.map(Self))
    }

    /// The core.
    pub fn core(&self) -> usize {
        self.0
    }

    /// Pins the calling thread to it.
    pub fn occupy(&self) -> Result<(), Error> {
        if core_affinity::set_for_current(CoreId { id: self.0 }) {
            return Ok(());
        }
        let doing = format!("pinning the progress thread to core {}", self.0);
        Err(Error::system(doing, std::io::Error::last_os_error()))
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut taken = taken();
        if let Some(position) = taken.iter().position(|&core| core == self.0) {
            taken.swap_remove(position);
        }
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
