//! System 2: pairs arrived messages with posted receives, and keeps the unexpected ones.
//!
//! Walks `completions.arrivals`. Reads `queue_pairs.flow`; writes `endpoints.inbox`, `posted`,
//! `unexpected`, `requests` and `reports`. Records that are not whole messages go to the protocol.

use tickwire_components::completions::Arrival;
use tickwire_components::envelope::{ANY_SOURCE, Status};
use tickwire_components::ids::{Id, Peer};
use tickwire_components::memory::{BufferSource, Incoming};
use tickwire_components::tables::requests::Kind;
use tickwire_components::wire::{FrameHeader, Lane, Run};

use crate::device::Device;
use crate::protocol::{Violation, chores, complete, deliver, depart, ordering, records};
use crate::world::World;

/// `pool` gives buffers to receives that size themselves.
#[inline(always)]
pub fn run<D: Device>(world: &mut World, devices: &mut [D], pool: &mut dyn BufferSource) {
    if !world.completions.arrivals.is_empty() {
        take_frames(world, devices, pool);
    }
    if world.work.chores || !world.work.starved.is_empty() {
        chores::run(world, devices, pool);
    }
}

#[inline(never)]
fn take_frames<D: Device>(world: &mut World, devices: &mut [D], pool: &mut dyn BufferSource) {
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
        let mut left = usize::from(run.count);
        let mut payloads =
            frame.split(left * status.len).ok_or(Violation("a message past its frame's end"))?;
        loop {
            left -= deliver_in_order(world, &status, left, &mut payloads);
            let Some(bytes) = payloads.split(status.len).filter(|_| left > 0) else { break };
            deliver::eager(world, pool, status, bytes);
            left -= 1;
        }
    }
    Ok(())
}

/// Delivers up to `count` like messages for as long as the oldest receive is a plain one that takes
/// them. Returns how many that was.
#[inline(always)]
fn deliver_in_order(
    world: &mut World,
    message: &Status,
    count: usize,
    payloads: &mut Incoming<'_>,
) -> usize {
    let (requests, mut delivered) = (world.requests.hot(), 0);
    for &row in world.posted.in_order().iter().take(count) {
        let at = row as usize;
        let (state, wanted) = (&mut requests.state[at], &mut requests.status[at]);
        if state.kind != Kind::Receive
            || state.marked
            || (wanted.tag, wanted.context) != (message.tag, message.context)
            || wanted.source != message.source && wanted.source != ANY_SOURCE
        {
            break;
        }
        let Some(bytes) = payloads.split(message.len) else { break };
        (wanted.source, wanted.len) = (message.source, message.len);
        requests.payload[at].scatter(0, bytes);
        complete::plainly(state, row, &mut world.reports);
        delivered += 1;
    }
    world.posted.skip(delivered);
    delivered
}
