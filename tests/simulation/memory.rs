//! The checks of what an engine holds, in every run.

use tickwire::Engine;

use crate::actor::Actor;
use crate::inspect::Inspect;

/// Checks the pools against their maxima.
pub fn check_limits(actor: &Actor) {
    let core = actor.engine.core();
    let (vbufs, pool) = (core.world().vbufs.total(), core.pool().usage().0);
    let within = core.settings().vbuf.max.is_none_or(|max| vbufs <= max)
        && core.settings().pool.max.is_none_or(|max| pool <= max.bytes());
    assert!(within, "over a limit: engine {} has {vbufs} vbufs, and a pool of {pool}", actor.index);
}

/// What must be nothing once every message has been received and, if it has `parted`, every peer has left.
pub fn held(engine: &Engine, parted: bool) -> [(&'static str, usize); 9] {
    let (core, usage) = (engine.core(), engine.stats().usage);
    let world = core.world();
    // Open links keep their last frames for failover.
    let kept: usize = world.queue_pairs.retained.iter().map(|kept| kept.frames.len()).sum();
    [
        ("requests", usage.requests as usize),
        ("completions", usage.completions as usize),
        ("chunks", world.chunks.count()),
        ("unexpected messages", usage.unexpected as usize),
        ("unexpected bytes", usage.unexpected_bytes as usize),
        ("copied bytes", world.endpoints.copied.iter().sum()),
        ("pool bytes", usage.pool_bytes as usize),
        ("vbufs", world.vbufs.in_use().saturating_sub(kept)),
        ("links", if parted { world.batch.links.live() } else { 0 }),
    ]
}
