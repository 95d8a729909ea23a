//! System 2: pairs arrived messages with posted receives, and keeps the unexpected ones.
//!
//! Walks `completions.arrivals`. Reads `queue_pairs.flow`; writes `endpoints.inbox`, `posted`,
//! `unexpected`, `requests` and `cq`. Records that are not whole messages go to the protocol.

use tickwire_components::envelope::{ANY_SOURCE, Ordinal, Status};
use tickwire_components::ids::{Id, Peer};
use tickwire_components::memory::{BufferSource, Carried, Incoming};
use tickwire_components::poll_batch::{Arrival, BATCH_FRAMES};
use tickwire_components::tables::completion_queue::CompletionQueue;
use tickwire_components::tables::requests::{Hot, Kind, Report, Requests};
use tickwire_components::wire::{FrameHeader, Run};

use crate::device::Device;
use crate::protocol::{Violation, complete, deliver, ordering, records, slow_path, teardown};
use crate::world::World;

/// `pool` gives buffers to receives that size themselves.
#[inline(always)]
pub fn run<D: Device>(world: &mut World, devices: &mut [D], pool: &mut dyn BufferSource) {
    if !world.batch.arrivals.is_empty() {
        take_frames(world, devices, pool);
    }
    if world.work.slow_path || !world.work.starved.is_empty() {
        slow_path::run(world, devices, pool);
    }
}

#[inline(never)]
fn take_frames<D: Device>(world: &mut World, devices: &mut [D], pool: &mut dyn BufferSource) {
    let mut next = 0;
    while let Some(&Arrival { queue_pair, frame }) = world.batch.arrivals.get(next) {
        next += 1;
        let peer = world.queue_pairs.flow[queue_pair.row()].peer;
        if peer != Peer::NONE
            && let Err(violation) = take_frame(world, devices, pool, peer, frame)
        {
            teardown::violation(world, devices, peer, violation);
        }
    }
    if let Some(last) = world.batch.arrivals.get(BATCH_FRAMES - 1) {
        world.work.hog = Some(world.queue_pairs.flow[last.queue_pair.row()].device);
        // Only a tick that has the time looks at that, which keeps the others to one test.
        world.timers.ask_the_time();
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
    let inbox = &mut world.endpoints.inbox[peer.row()];
    if inbox.holding || !FrameHeader::skip_if_next(&mut frame, inbox.sequence) {
        return ordering::take_frame(world, devices, pool, peer, frame);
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
        let ordinal = deliver::count(world, &status, run.count)?;
        let count = usize::from(run.count);
        let payloads =
            frame.split(count * status.len).ok_or(Violation("a message past its frame's end"))?;
        if count != 1 {
            deliver_run(world, pool, (&status, ordinal), count, payloads)?;
        } else if let Some(&row) = world.posted.in_order().first()
            && let mut requests = world.requests.hot()
            && fill(&mut requests, row, (&status, ordinal), payloads)
        {
            complete::plainly(&mut requests.state[row as usize], row, &mut world.cq);
            world.posted.skip(1);
        } else {
            deliver::eager(world, pool, (&status, ordinal), payloads)?;
        }
    }
    Ok(())
}

/// Delivers `count` like messages: in one walk for as long as the oldest receives take them.
#[inline(never)]
fn deliver_run(
    world: &mut World,
    pool: &mut dyn BufferSource,
    (message, mut ordinal): (&Status, Ordinal),
    mut count: usize,
    mut payloads: Incoming<'_>,
) -> Result<(), Violation> {
    loop {
        let receives = world.posted.in_order();
        let receives = &receives[..count.min(receives.len())];
        let (requests, cq) = (&mut world.requests, &mut world.cq);
        let delivered = walk(requests, cq, receives, (message, ordinal), payloads);
        ordinal.0 += delivered as u64;
        world.posted.skip(delivered);
        payloads.split(delivered * message.len);
        let Some(bytes) = payloads.split(message.len).filter(|_| delivered < count) else {
            return Ok(());
        };
        deliver::eager(world, pool, (message, ordinal), bytes)?;
        ordinal.0 += 1;
        count -= delivered + 1;
    }
}

/// A function of its own, so that the loop has the registers to itself.
#[inline(never)]
fn walk(
    requests: &mut Requests,
    cq: &mut CompletionQueue,
    receives: &[u32],
    (message, mut next): (&Status, Ordinal),
    mut payloads: Incoming<'_>,
) -> usize {
    let mut requests = requests.hot();
    cq.push_while(
        receives,
        #[inline(always)]
        |&row| {
            let bytes = payloads.split(message.len)?;
            let ordinal = next;
            next.0 += 1;
            (requests.state[row as usize].report == Report::Queue
                && fill(&mut requests, row, (message, ordinal), bytes))
            .then(|| complete::for_queue(&mut requests.state[row as usize], row))
        },
    )
}

/// Gives a message to the receive in `row`, if that is a plain one that matches it and has room.
#[inline(always)]
fn fill(
    requests: &mut Hot<'_>,
    row: u32,
    (message, ordinal): (&Status, Ordinal),
    bytes: Incoming<'_>,
) -> bool {
    let at = row as usize;
    let (state, wanted) = (&requests.state[at], &mut requests.status[at]);
    if state.kind != Kind::Receive
        || state.marked
        || (wanted.tag, wanted.context) != (message.tag, message.context)
    {
        return false;
    }
    let any_source = wanted.source != message.source;
    if any_source && wanted.source != ANY_SOURCE || !requests.payload[at].try_fill(bytes) {
        return false;
    }
    (wanted.source, wanted.len) = (message.source, message.len);
    requests.ordinal[at] = ordinal;
    true
}
