//! System 4: packs each ready peer's queued messages, records and owed credits into as few frames
//! as it can, up to a byte budget. It never waits for more to be queued.
//!
//! Walks `work.ready`. Writes `endpoints.outbox`, `queue_pairs`, `requests`, `reports` and `vbufs`.

mod accesses;
mod extras;
mod frame;
mod messages;
mod route;

use tickwire_components::ids::{Id, Peer};
use tickwire_components::tables::endpoints::Outbox;

pub use self::messages::lone;
use crate::device::Device;
use crate::world::World;

/// Why a frame could not be sent. The peer is scheduled again when that changes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stall {
    /// No suitable queue pair has a credit.
    Credit,
    /// The device has no room.
    Room,
    /// The peer has no link, or takes nothing of the kind for now.
    Shut,
}

/// A peer stays on the list only if the budget cut it short.
#[inline(always)]
pub fn run<D: Device>(world: &mut World, devices: &mut [D]) {
    if !world.work.ready.is_empty() {
        serve_ready(world, devices);
    }
}

#[inline(never)]
fn serve_ready<D: Device>(world: &mut World, devices: &mut [D]) {
    let (mut next, mut kept) = (0, 0);
    while let Some(&row) = world.work.ready.get(next) {
        next += 1;
        let Outbox { peer, extras, .. } = world.endpoints.outbox[row as usize];
        let more = if extras {
            extras::serve(world, devices, peer)
        } else {
            serve_messages(world, devices, peer)
        };
        world.endpoints.outbox[row as usize].scheduled = more;
        world.work.ready[kept] = row;
        kept += usize::from(more);
    }
    world.work.ready.truncate(kept);
}

/// Serves a peer that has nothing to say but messages.
#[inline(always)]
fn serve_messages<D: Device>(world: &mut World, devices: &mut [D], peer: Peer) -> bool {
    let mut budget = world.tuning.coalesce_budget;
    loop {
        let outbox = &mut world.endpoints.outbox[peer.row()];
        if outbox.queue.is_empty() || budget == 0 {
            outbox.stalled = false;
            return !outbox.queue.is_empty();
        }
        match messages::send_frame(world, devices, peer, false) {
            Ok(bytes) => budget = budget.saturating_sub(bytes),
            Err(stall) => {
                extras::stall(world, devices, peer, stall);
                return false;
            }
        }
    }
}
