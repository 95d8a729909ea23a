//! Packing an ordered frame from a peer's records and outbox.

use std::ops::Range;

use tickwire_components::counters::Counters;
use tickwire_components::envelope::{Context, Ordinal, Status, Tag};
use tickwire_components::ids::{Id, Peer};
use tickwire_components::memory::{Carried, Outgoing};
use tickwire_components::tables::endpoints::{Admission, EndpointState, Outbox};
use tickwire_components::tables::requests::{Hot, Kind, Phase, Report, State};
use tickwire_components::wire::{FrameClass, HEADER_BYTES, Record, Run};

use super::{Stall, frame, route};
use crate::device::Device;
use crate::protocol::{cancel, complete, flush, sender};
use crate::world::World;

/// Whether a queued request is an eager message that has not begun to leave.
#[inline(always)]
pub(super) fn is_plain(world: &World, outbox: &Outbox, row: usize) -> bool {
    goes_whole(&world.requests.state[row], world.requests.status[row].len, outbox.eager_below)
}

#[inline(always)]
fn goes_whole(state: &State, len: usize, eager_below: u32) -> bool {
    state.phase == Phase::Queued
        && matches!(state.kind, Kind::Send | Kind::SendCopy)
        && len < eager_below as usize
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
    let plain = outbox.queue.first().is_some_and(|&row| is_plain(world, outbox, row as usize));
    let sequence = outbox.sequence;
    if !plain && !prepare(world, devices, peer) && !records {
        // It may have held nothing but withdrawn entries.
        let is_empty = world.endpoints.outbox[peer.row()].queue.is_empty();
        return if is_empty { Ok(0) } else { Err(Stall::Shut) };
    }
    let (queue_pair, len) = route::ordered(world, peer)?;
    let mut packed = 0;
    let written = frame::send(
        world,
        devices,
        queue_pair,
        (FrameClass::Ordered, sequence),
        len,
        #[inline(always)]
        |world, frame| {
            if records {
                frame.lend(|frame| pack_records(world, peer, frame));
            }
            let end =
                world.endpoints.outbox[peer.row()].queue.len().min(world.tuning.coalesce_messages);
            let mut others = 0;
            loop {
                packed = pack_runs(world, peer, frame, packed..end);
                if packed == end
                    || !frame.lend(|frame| pack_other(world, peer, frame, packed, &mut others))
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

/// Packs whole eager messages from these positions of the outbox, and returns where it stopped.
#[inline(always)]
fn pack_runs(
    world: &mut World,
    peer: Peer,
    frame: &mut Outgoing<'_>,
    positions: Range<usize>,
) -> usize {
    let (outbox, requests) = (&world.endpoints.outbox[peer.row()], world.requests.hot());
    let (mut rows, eager_below) = (&outbox.queue[positions.clone()], outbox.eager_below);
    while let [first, rest @ ..] = rows {
        let first = *first as usize;
        let (state, Status { context, tag, len, .. }) =
            (&requests.state[first], requests.status[first]);
        if !goes_whole(state, len, eager_below) || Run::BYTES + len > frame.room() {
            break;
        }
        let start = frame.written();
        Run { count: 1, len: len as u16, context, tag }.write(frame);
        requests.payload[first].gather(0, len, frame);
        let mut count = 1;
        if rest.first().is_some_and(|&next| requests.status[next as usize].tag == tag) {
            let rest = &rest[..rest.len().min(usize::from(u8::MAX) - 1)];
            count += frame.lend(|frame| pack_alike(&requests, first, rest, frame));
        }
        if count > 1 {
            frame.rewrite(start + Run::COUNT_OFFSET, count as u8);
        }
        rows = &rows[count..];
    }
    positions.end - rows.len()
}

/// Packs the payloads of the messages in `rows` for as long as they are like the one in row `first`,
/// and fit. Returns how many that was.
#[inline(never)]
fn pack_alike(requests: &Hot<'_>, first: usize, rows: &[u32], frame: &mut Outgoing<'_>) -> usize {
    let Hot { state, status, payload, .. } = requests;
    let (status, payload) = (&status[..state.len()], &payload[..state.len()]);
    let (kind, Status { context, tag, len, .. }) = (state[first].kind, status[first]);
    frame.append_while(
        (rows, len),
        #[inline(always)]
        |&row| {
            let (state, status) = (state.get(row as usize)?, &status[row as usize]);
            if (state.kind, state.phase, status.tag, status.context)
                != (kind, Phase::Queued, tag, context)
            {
                return None;
            }
            payload[row as usize].view()
        },
    )
}

/// Takes the first `count` requests off the outbox, and completes those whose data has left.
#[inline(always)]
fn settle(world: &mut World, peer: Peer, count: usize) {
    let (mut left, mut messages, mut bytes) = (count, count as u64, 0);
    let outbox = loop {
        let (outbox, requests) = (&mut world.endpoints.outbox[peer.row()], world.requests.hot());
        let plain = world.cq.push_while(
            &outbox.queue[..left],
            #[inline(always)]
            |&row| {
                let state = &mut requests.state[row as usize];
                ((state.phase, state.report) == (Phase::Queued, Report::Queue)).then(|| {
                    bytes += requests.status[row as usize].len as u64;
                    complete::for_queue(state, row)
                })
            },
        );
        outbox.queue.skip(plain);
        left -= plain;
        if left == 0 {
            break outbox;
        }
        let row = outbox.queue[0] as usize;
        let (state, len) = (requests.state[row], requests.status[row].len);
        outbox.queue.skip(1);
        if state.phase == Phase::Withdrawn {
            (left, messages) = (left - 1, messages - 1);
            cancel::bury(world, peer, row);
            continue;
        }
        outbox.copied -= if state.kind == Kind::SendCopy { len } else { 0 };
        (left, messages, bytes) =
            (left - 1, messages - u64::from(state.kind == Kind::Flush), bytes + len as u64);
        if matches!(state.phase, Phase::Queued | Phase::Sending) {
            complete::succeed(world, row);
        }
    };
    count_sent(outbox, &mut world.counters, messages, bytes);
    if outbox.refused {
        sender::offer_room(world, peer);
    }
}

#[inline(always)]
fn count_sent(outbox: &mut Outbox, counters: &mut Counters, messages: u64, bytes: u64) {
    outbox.messages += messages;
    outbox.bytes += bytes;
    counters.coalesce.messages += messages;
    counters.coalesce.bytes += bytes;
}

/// Packs a blocking call's message straight from its slice, if it goes whole in one frame, nothing
/// is queued ahead of it and it can leave now. It then needs no request. Says whether it did.
/// `device` finds a device by its index, and may decline.
#[inline(always)]
pub fn lone<'d, D: Device + 'd>(
    world: &mut World,
    device: impl FnOnce(usize) -> Option<&'d mut D>,
    (peer, context, tag): (Peer, Context, Tag),
    bytes: &[u8],
) -> bool {
    let Some(outbox) = world.endpoints.outbox_of(peer) else { return false };
    let (sequence, len) = (outbox.sequence, HEADER_BYTES + Run::BYTES + bytes.len());
    if outbox.state != EndpointState::Connected
        || outbox.extras
        || !outbox.queue.is_empty()
        || bytes.len() >= outbox.eager_below as usize
    {
        return false;
    }
    let Some(queue_pair) = route::whole(world, peer, len) else { return false };
    let index = world.queue_pairs.flow[queue_pair.row()].device;
    let Some(device) = device(index.0.into()) else { return false };
    let sent = frame::send_on(
        world,
        device,
        queue_pair,
        (FrameClass::Ordered, sequence),
        len,
        #[inline(always)]
        |_, frame| {
            Run { count: 1, len: bytes.len() as u16, context, tag }.write(frame);
            frame.append(bytes.into());
        },
    );
    if sent.is_ok() {
        let outbox = &mut world.endpoints.outbox[peer.row()];
        outbox.sequence = sequence.wrapping_add(1);
        count_sent(outbox, &mut world.counters, 1, bytes.len() as u64);
    }
    sent.is_ok()
}

/// Readies the sends at the front of the outbox that go by rendezvous, since memory cannot be
/// registered while a frame is open. Returns whether the first request can be packed.
#[inline(never)]
fn prepare<D: Device>(world: &mut World, devices: &mut [D], peer: Peer) -> bool {
    cancel::bury_first(world, peer);
    let session = world.endpoints.session(peer);
    let (connected, level) = (!session.rails.is_empty(), session.admitted.1);
    let Some(&first) = world.endpoints.outbox[peer.row()].queue.first() else { return false };
    let state = world.requests.state[first as usize];
    if !connected || level == Admission::Silence {
        return false;
    }
    if state.kind == Kind::Flush {
        return flush::may_begin(world, peer);
    }
    if level == Admission::Nothing || state.phase != Phase::Queued {
        return level != Admission::Nothing || state.phase == Phase::Sending;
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
/// `others` counts the entries before `position` that are no messages.
#[inline(never)]
fn pack_other(
    world: &mut World,
    peer: Peer,
    frame: &mut Outgoing<'_>,
    position: usize,
    others: &mut usize,
) -> bool {
    let outbox = &world.endpoints.outbox[peer.row()];
    let ordinal = Ordinal(outbox.messages + (position - *others) as u64);
    let row = outbox.queue[position] as usize;
    let (state, status) = (world.requests.state[row], world.requests.status[row]);
    let starts = is_plain(world, outbox, row) && frame.written() == HEADER_BYTES;
    let session = world.endpoints.session(peer);
    if frame.room() < Record::MAX_BYTES {
        return false;
    }
    if starts || state.phase == Phase::Sending {
        let (context, tag, len) = (status.context.0.into(), status.tag.0, status.len as u64);
        let record = |fragment| {
            if starts {
                Record::First { context, tag, len, fragment }
            } else {
                Record::More { fragment }
            }
        };
        let offset = if starts { 0 } else { session.packed };
        let fragment = (status.len - offset).min(frame.room() - record(0).size());
        record(fragment as u64).write(frame);
        world.requests.payload[row].gather(offset, fragment, frame);
        world.requests.state[row].phase = Phase::Sending;
        session.packed = offset + fragment;
        return session.packed == status.len;
    }
    let admitted = session.admitted.1 < Admission::Nothing;
    if state.phase == Phase::Withdrawn {
        *others += 1;
    } else if state.kind == Kind::Flush && flush::may_begin(world, peer) {
        flush::begin(world, row).write(frame);
        *others += 1;
    } else if state.phase == Phase::Prepared && admitted {
        sender::announce(world, row, ordinal).write(frame);
    } else {
        return false;
    }
    true
}
