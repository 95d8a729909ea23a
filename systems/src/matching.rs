//! System 2: pairs arrived messages with posted receives, and keeps the unexpected ones.
//!
//! Walks `completions.arrivals`. Reads `queue_pairs.flow`; writes `endpoints.inbox`, `posted`,
//! `unexpected`, `requests` and `reports`. Records that are not whole messages go to the protocol.

use tickwire_components::completions::Arrival;
use tickwire_components::envelope::Status;
use tickwire_components::ids::{Id, Peer};
use tickwire_components::memory::{BufferSource, Incoming};
use tickwire_components::wire::{FrameHeader, Lane, Run};

use crate::device::Device;
use crate::protocol::{Violation, chores, complete, deliver, depart, ordering, records};
use crate::world::World;

/// `pool` gives buffers to receives that size themselves.
#[inline(always)]
pub fn run<D: Device>(world: &mut World, devices: &mut [D], pool: &mut dyn BufferSource) {
    let mut next = 0;
    while let Some(&Arrival { queue_pair, frame }) = world.completions.arrivals.get(next) {
        next += 1;
        let peer = world.queue_pairs.flow[queue_pair.row()].peer;
        if peer != Peer::NONE
            && let Err(violation) = take_frame(world, devices, pool, peer, frame)
        {
            depart::violation(world, devices, peer, violation);
        }
    }
    if world.work.chores || !world.work.starved.is_empty() {
        chores::run(world, devices, pool);
    }
}

#[inline(always)]
fn take_frame<D: Device>(
    world: &mut World,
    devices: &mut [D],
    pool: &mut dyn BufferSource,
    peer: Peer,
    mut frame: Incoming<'_>,
) -> Result<(), Violation> {
    let header: FrameHeader = frame.read().ok_or(Violation("a frame without a header"))?;
    let inbox = &mut world.endpoints.inbox[peer.row()];
    if header.lane != Lane::Ordered as u8
        || header.sequence.get() != inbox.sequence
        || inbox.holding
    {
        return ordering::take_frame(world, devices, pool, peer, header, frame);
    }
    inbox.sequence = inbox.sequence.wrapping_add(1);
    take_ordered(world, devices, pool, peer, frame)
}

/// Acts on the records of the ordered frame whose turn it is.
#[inline(always)]
pub(crate) fn take_ordered<D: Device>(
    world: &mut World,
    devices: &mut [D],
    pool: &mut dyn BufferSource,
    peer: Peer,
    mut frame: Incoming<'_>,
) -> Result<(), Violation> {
    while !frame.is_empty() {
        let Some(run) = Run::read(&mut frame) else {
            frame = records::take_ordered(world, devices, pool, peer, frame)?;
            continue;
        };
        let status = Status::new(peer, run.context, run.tag, usize::from(run.len));
        deliver::count(world, &status, run.count)?;
        for _ in 0..run.count {
            let bytes =
                frame.split(status.len).ok_or(Violation("a message past its frame's end"))?;
            match world.posted.take_next(&world.requests, &status) {
                Some(row) => {
                    world.requests.payload[row].scatter(0, bytes);
                    world.requests.status[row] = status;
                    complete::plainly(world, row);
                }
                None => deliver::eager(world, pool, status, bytes),
            }
        }
    }
    Ok(())
}
