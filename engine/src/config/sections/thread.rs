//! The `thread.*` parameters.

use crate::config::{Findings, Settings, parameters};

parameters! {
    /// The progress thread, for an engine that is given one, and the housekeeping thread.
    pub struct ThreadSettings in thread, rules = rules {
        /// Whether the progress thread is pinned to a core.
        pin: bool = "true", level 2;
        /// The core that it is pinned to. By default, the highest allowed core that no other progress
        /// thread or `tickwire run` job on the host has taken; if none is left, it is not pinned.
        core: Option<usize> = "auto", level 2;
        /// The cores that the housekeeping thread may run on. By default, those that the engine's
        /// creator may run on, less the cores of progress threads.
        housekeeping_cores: Vec<usize> = "", level 4;
        /// Whether the housekeeping thread ticks for an engine whose owner has stopped ticking, so that
        /// messages move while the program computes. Without it, no other thread touches the engine, and
        /// `udp` and `ud` neither acknowledge nor repair anything between calls.
        async_progress: bool = "true", level 3;
        /// Entries in each of a handle's two rings, at 64 bytes each. A power of two.
        ring: u32 = "1024", range "2"..="1048576", level 5;
    }
}

fn rules(settings: &Settings, findings: &mut Findings) {
    let thread = &settings.thread;
    if !thread.ring.is_power_of_two() {
        findings.error(&["thread.ring"], "the number of entries must be a power of two");
    }
    if thread.core.is_some() && !thread.pin {
        findings.error(&["thread.core", "thread.pin"], "a core is named, but pinning is off");
    }
}
