//! Packing an ordered frame from a peer's records and outbox.

use tickwire_components::ids::{Id, Peer};
use tickwire_components::memory::Outgoing;
use tickwire_components::tables::endpoints::{Admission, Outbox};
use tickwire_components::tables::requests::{Kind, Phase};
use tickwire_components::wire::{HEADER_BYTES, Lane, Record, Run};

use super::{Stall, frame, route};
use crate::device::Device;
use crate::protocol::{complete, flush, sender};
use crate::world::World;

/// Whether a queued request is an eager message that has not begun to leave.
#[inline(always)]
pub(super) fn is_plain(world: &World, outbox: &Outbox, row: usize) -> bool {
    let state = world.requests.state[row];
    state.phase == Phase::Queued
        && matches!(state.kind, Kind::Send | Kind::SendCopy)
        && world.requests.status[row].len < outbox.eager_below as usize
}

/// Sends one frame, with the session's records first if `records` says that it has some.
///
/// The frame is published before any request is completed, so that the peer reads it meanwhile.
#[inline(always)]
pub(super) fn send_frame<D: Device>(
    world: &mut World,
    devices: &mut [D],
    peer: Peer,
    records: bool,
) -> Result<usize, Stall> {
    let outbox = &world.endpoints.outbox[peer.row()];
    let plain = outbox.queue.front().is_some_and(|&row| is_plain(world, outbox, row as usize));
    let sequence = outbox.sequence;
    if !plain && !prepare(world, devices, peer) && !records {
        return Err(Stall::Shut);
    }
    let (queue_pair, len) = route::ordered(world, peer)?;
    let mut packed = 0;
    let written = frame::send(
        world,
        devices,
        queue_pair,
        (Lane::Ordered, sequence),
        len,
        #[inline(always)]
        |world, frame| {
            if records {
                pack_records(world, peer, frame);
            }
            loop {
                packed = pack_runs(world, peer, frame, packed);
                let more = packed < world.endpoints.outbox[peer.row()].queue.len();
                if !more
                    || packed >= world.tuning.coalesce_messages
                    || !pack_other(world, peer, frame, packed)
                {
                    break;
                }
                packed += 1;
            }
        },
    )?;
    world.endpoints.outbox[peer.row()].sequence = sequence.wrapping_add(1);
    settle(world, peer, packed);
    Ok(written)
}

/// Packs whole eager messages from position `next` of the outbox on, and returns where it stopped.
#[inline(always)]
fn pack_runs(world: &World, peer: Peer, frame: &mut Outgoing<'_>, mut next: usize) -> usize {
    let outbox = &world.endpoints.outbox[peer.row()];
    let end = outbox.queue.len().min(world.tuning.coalesce_messages);
    let mut open: Option<(usize, Run)> = None;
    while next < end {
        let row = outbox.queue[next] as usize;
        if !is_plain(world, outbox, row) {
            break;
        }
        let status = &world.requests.status[row];
        match &mut open {
            Some((offset, run))
                if (usize::from(run.len), run.context, run.tag)
                    == (status.len, status.context, status.tag)
                    && run.count < u8::MAX
                    && status.len <= frame.room() =>
            {
                run.count += 1;
                frame.rewrite(*offset + Run::COUNT_OFFSET, run.count);
            }
            _ if Run::BYTES + status.len <= frame.room() => {
                let run = Run {
                    count: 1,
                    len: status.len as u16,
                    context: status.context,
                    tag: status.tag,
                };
                open = Some((frame.written(), run));
                run.write(frame);
            }
            _ => break,
        }
        world.requests.payload[row].gather(0, status.len, frame);
        next += 1;
    }
    next
}

/// Takes the first `count` requests off the outbox, and completes those whose data has left.
#[inline(always)]
fn settle(world: &mut World, peer: Peer, count: usize) {
    let (mut messages, mut bytes) = (0, 0);
    for _ in 0..count {
        let outbox = &mut world.endpoints.outbox[peer.row()];
        let Some(row) = outbox.queue.pop_front().map(|row| row as usize) else { break };
        let (state, len) = (world.requests.state[row], world.requests.status[row].len);
        if state.kind == Kind::SendCopy {
            outbox.copied -= len;
        }
        messages += u64::from(state.kind != Kind::Flush);
        bytes += len as u64;
        match state.phase {
            Phase::Queued => complete::plainly(world, row),
            Phase::Sending => complete::succeed(world, row),
            _ => {}
        }
    }
    let outbox = &mut world.endpoints.outbox[peer.row()];
    outbox.messages += messages;
    outbox.bytes += bytes;
    world.counters.coalesce.messages += messages;
    world.counters.coalesce.bytes += bytes;
    if outbox.refused {
        sender::offer_room(world, peer);
    }
}

/// Readies the sends at the front of the outbox that go by rendezvous, since memory cannot be
/// registered while a frame is open. Returns whether the first request can be packed.
#[inline(never)]
fn prepare<D: Device>(world: &mut World, devices: &mut [D], peer: Peer) -> bool {
    let session = world.endpoints.session(peer);
    let (connected, admitted) =
        (!session.rails.is_empty(), session.admitted.1 != Admission::Nothing);
    let Some(&first) = world.endpoints.outbox[peer.row()].queue.front() else { return false };
    let state = world.requests.state[first as usize];
    if !connected || !admitted || state.phase != Phase::Queued {
        return connected
            && (admitted || state.phase == Phase::Sending || state.kind == Kind::Flush);
    }
    for position in 0..32 {
        let outbox = &world.endpoints.outbox[peer.row()];
        let Some(row) = outbox.queue.get(position).map(|&row| row as usize) else { break };
        let state = world.requests.state[row];
        if is_plain(world, outbox, row) || state.kind == Kind::Flush || state.phase != Phase::Queued
        {
            break;
        }
        sender::prepare(world, devices, row);
    }
    true
}

#[inline(never)]
fn pack_records(world: &mut World, peer: Peer, frame: &mut Outgoing<'_>) {
    let records = &mut world.endpoints.session(peer).records;
    while let Some(record) = records.pop_front_if(|record| record.size() <= frame.room()) {
        record.write(frame);
    }
}

/// Packs what it can of a request that is no whole eager message. Returns whether that was all of it.
#[inline(never)]
fn pack_other(world: &mut World, peer: Peer, frame: &mut Outgoing<'_>, position: usize) -> bool {
    let outbox = &world.endpoints.outbox[peer.row()];
    let row = outbox.queue[position] as usize;
    let (state, status) = (world.requests.state[row], world.requests.status[row]);
    let starts = is_plain(world, outbox, row) && frame.written() == HEADER_BYTES;
    let session = world.endpoints.session(peer);
    if frame.room() < Record::MAX_BYTES {
        return false;
    }
    if starts || state.phase == Phase::Sending {
        let (context, tag, len) = (status.context.0.into(), status.tag.0, status.len as u64);
        let record = |chunk| {
            if starts { Record::First { context, tag, len, chunk } } else { Record::More { chunk } }
        };
        let offset = if starts { 0 } else { session.packed };
        let chunk = (status.len - offset).min(frame.room() - record(0).size());
        record(chunk as u64).write(frame);
        world.requests.payload[row].gather(offset, chunk, frame);
        world.requests.state[row].phase = Phase::Sending;
        session.packed = offset + chunk;
        return session.packed == status.len;
    }
    if state.kind == Kind::Flush {
        flush::begin(world, row).write(frame);
    } else if state.phase == Phase::Prepared && session.admitted.1 != Admission::Nothing {
        sender::announce(world, row).write(frame);
    } else {
        return false;
    }
    true
}
