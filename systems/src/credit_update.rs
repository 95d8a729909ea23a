//! System 3: applies the credits that have arrived, and decides which to return.
//!
//! Walks `completions.arrivals` and `work.owing`. Writes `queue_pairs` and `work.ready`, and frees
//! the `vbufs` of frames that were kept for failover.

use tickwire_components::ids::{Id, MAX_QUEUES, Peer};
use tickwire_components::wire::FrameHeader;

use crate::world::World;

/// Credits are cumulative, so a count that was overtaken by a later one is simply ignored.
#[inline(always)]
pub fn run(world: &mut World) {
    let mut next = 0;
    while let Some(arrival) = world.batch.arrivals.get(next) {
        next += 1;
        let Some(header) = { arrival.frame }.read::<FrameHeader>() else { continue };
        let link = arrival.queue_pair.link();

        let reserve = &mut world.queue_pairs.reserve[link.row()];
        let consumed = header.reserve.get().wrapping_sub(reserve.regained);
        if consumed <= reserve.sent.wrapping_sub(reserve.regained) {
            reserve.regained = header.reserve.get();
        }

        let row = link.queue_pair(usize::from(header.queue) % MAX_QUEUES).row();
        let flow = &mut world.queue_pairs.flow[row];
        let (peer, gained) = (flow.peer, header.credits.get().wrapping_sub(flow.regained));
        if peer == Peer::NONE {
            continue;
        }
        if gained <= flow.in_flight() {
            flow.regained = header.credits.get();
            if flow.retain {
                release_frames(world, row, gained);
            }
        }
        if world.endpoints.outbox[peer.row()].stalled {
            world.schedule(peer);
        }
    }
    if !world.work.owing.is_empty() {
        return_credits(world);
    }
}

/// A credit also says that the peer's engine has the frame.
#[inline(never)]
fn release_frames(world: &mut World, row: usize, count: u32) {
    for frame in world.queue_pairs.retained[row].frames.drain(..count as usize) {
        world.vbufs.unstage(frame);
    }
}

#[inline(never)]
fn return_credits(world: &mut World) {
    while let Some(queue_pair) = world.work.owing.pop() {
        let flow = &mut world.queue_pairs.flow[queue_pair.row()];
        flow.owing = false;
        if flow.peer != Peer::NONE && flow.owed() >= flow.window {
            let peer = flow.peer;
            world.schedule_extras(peer);
        }
    }
}
