//! Everything that a peer is sent besides messages: resent frames, urgent records, pulled data and
//! credits of their own.

use tickwire_components::error::{Cause, Fault};
use tickwire_components::ids::{Id, LinkId, Peer, QueuePairId};
use tickwire_components::memory::{Carried, Incoming, Outgoing};
use tickwire_components::tables::endpoints::{Admission, EndpointState};
use tickwire_components::wire::{FIRST_COUNT, FrameClass, FrameHeader, HEADER_BYTES, Record};

use super::{Stall, accesses, frame, messages, route};
use crate::device::Device;
use crate::protocol::{admission, rails, sender, teardown};
use crate::world::World;

/// How many pulls are tried in turn, so that one rail's stall leaves the others busy.
const PULLS_IN_VIEW: usize = 32;

/// Serves a peer whose session has something to say. Returns whether the budget cut it short.
#[inline(never)]
pub(super) fn serve<D: Device>(world: &mut World, devices: &mut [D], peer: Peer) -> bool {
    world.endpoints.outbox[peer.row()].stalled = false;
    if world.endpoints.session(peer).rails.is_empty() {
        return false;
    }
    // What leaves now may be what it was throttled for, or the last that its parting waits for.
    world.review_later(peer);
    let mut more = false;
    // A frame that is resent carries fresh credits too.
    send_throttles(world, devices, peer);
    let outcome = resend(world, devices, peer).and_then(|()| {
        let urgent = send_urgent(world, devices, peer).and(send_written(world, devices, peer));
        // Each class has a budget of its own, so that neither starves the other.
        let ordered = send_ordered(world, devices, peer).map(|cut| more |= cut);
        let pulled = send_pulled(world, devices, peer).map(|cut| more |= cut);
        let accessed = accesses::send(world, devices, peer).map(|cut| more |= cut);
        [urgent, ordered, pulled, accessed]
            .into_iter()
            .filter_map(Result::err)
            .min_by_key(|&stall| stall as u8)
            .map_or(Ok(()), Err)
    });
    let credited = send_credits(world, devices, peer);
    if let Err(cause) = outcome {
        stall(world, devices, peer, cause);
    }
    let accessed = accesses::is_empty(world, peer);
    let session = world.endpoints.session(peer);
    let told = session.urgent.is_empty() && session.untold.is_empty();
    let said = accessed && told && session.records.is_empty();
    let moved = session.pulls.is_empty() && session.written.is_empty();
    let done = credited && said && moved && session.resend.is_empty();
    let outbox = &mut world.endpoints.outbox[peer.row()];
    outbox.extras = !done || outbox.state == EndpointState::Draining || world.is_finishing;
    outbox.stalled |= !credited;
    more
}

/// Parks a peer until a frame or an event from it changes something.
#[cold]
pub(super) fn stall<D: Device>(world: &mut World, devices: &mut [D], peer: Peer, stall: Stall) {
    world.endpoints.outbox[peer.row()].stalled = true;
    world.counters.coalesce.refusals += u64::from(stall == Stall::Room);
    if stall != Stall::Credit {
        return;
    }
    world.counters.credit.stalls += 1;
    world.endpoints.session(peer).credit_stalls += 1;
    // The peer may be unable to return the credits that we need until it hears that its reserve is free.
    for link in world.endpoints.session(peer).rails.clone() {
        let reserve = world.queue_pairs.reserve[link.row()];
        if reserve.earned != reserve.returned {
            let _ = send_credit(world, devices, peer, link);
        }
    }
}

fn send_ordered<D: Device>(
    world: &mut World,
    devices: &mut [D],
    peer: Peer,
) -> Result<bool, Stall> {
    let mut budget = world.tuning.coalesce_budget;
    loop {
        let records = !world.endpoints.session(peer).records.is_empty();
        let waiting = records || !world.endpoints.outbox[peer.row()].queue.is_empty();
        if !waiting || budget == 0 {
            return Ok(waiting);
        }
        if world.endpoints.session(peer).admitted.1 == Admission::Silence {
            return Err(Stall::Shut);
        }
        budget = budget.saturating_sub(messages::send_frame(world, devices, peer, records)?);
    }
}

/// Sends the frames of a dead rail again, under new headers, before anything new.
fn resend<D: Device>(world: &mut World, devices: &mut [D], peer: Peer) -> Result<(), Stall> {
    while let Some(kept) = world.endpoints.session(peer).resend.pop_front() {
        let mut bytes = Incoming::from(kept.bytes().expect("a kept frame is contiguous"));
        let len = bytes.len();
        let header: FrameHeader = bytes.read().expect("a kept frame has a header");
        let number = (header.class().expect("a kept frame has a class"), header.sequence.get());
        let sent = route::any(world, peer, len).and_then(|queue_pair| {
            frame::send(world, devices, queue_pair, number, len, |_, frame| frame.append(bytes))
        });
        if let Err(stall) = sent {
            let session = world.endpoints.session(peer);
            session.resend.push_front(kept);
            let rails = session.rails.clone();
            if rails.iter().all(|&link| world.queue_pairs.link(link).frame_bytes < len) {
                let fault =
                    Fault::new(Cause::LinkFailed, "the remaining rails' frames are too short");
                teardown::fail(world, devices, peer, fault);
            }
            return Err(stall);
        }
        world.vbufs.unstage(kept);
        world.counters.coalesce.resent += 1;
        // From here on, the links that they took again answer for them.
        let session = world.endpoints.session(peer);
        if session.resend.is_empty() {
            session.doubt = Default::default();
        }
    }
    Ok(())
}

/// Tells a throttled peer so on each queue pair that has yet to, and can. One that cannot can carry
/// nothing else either, so the peer does not wait for it.
fn send_throttles<D: Device>(world: &mut World, devices: &mut [D], peer: Peer) {
    for position in (0..world.endpoints.session(peer).untold.len()).rev() {
        let session = world.endpoints.session(peer);
        let (queue_pair, record) = (session.untold[position], admission::news(session));
        let (len, fill) =
            (HEADER_BYTES + record.size(), |_: &mut World, frame: &mut Outgoing<'_>| {
                record.write(frame)
            });
        if world.queue_pairs.flow[queue_pair.row()].can_send()
            && send_unordered(world, devices, peer, queue_pair, len, fill).is_ok()
        {
            world.endpoints.session(peer).untold.swap_remove(position);
        }
    }
}

fn send_urgent<D: Device>(world: &mut World, devices: &mut [D], peer: Peer) -> Result<(), Stall> {
    while let Some(&record) = world.endpoints.session(peer).urgent.front() {
        let len = HEADER_BYTES + record.size();
        let queue_pair = route::any(world, peer, len)?;
        send_unordered(world, devices, peer, queue_pair, len, |_, frame| record.write(frame))?;
        world.endpoints.session(peer).urgent.pop_front();
    }
    Ok(())
}

/// Tells of each written chunk on its own rail. The peer times rails by this news, so it must not
/// queue behind a slower rail's stripes.
fn send_written<D: Device>(world: &mut World, devices: &mut [D], peer: Peer) -> Result<(), Stall> {
    while let Some(&(chunk, link)) = world.endpoints.session(peer).written.front() {
        let record = Record::Written { chunk: chunk.to_bits() };
        let len = HEADER_BYTES + record.size();
        let is_up = world.endpoints.session(peer).rails.contains(&link);
        let own = is_up.then(|| route::holding(world, link, len).ok()).flatten();
        let queue_pair = own.map_or_else(|| route::any(world, peer, len), Ok)?;
        send_unordered(world, devices, peer, queue_pair, len, |_, frame| record.write(frame))?;
        world.endpoints.session(peer).written.pop_front();
    }
    Ok(())
}

/// Copies pulled ranges into frames, oldest first on each rail.
fn send_pulled<D: Device>(world: &mut World, devices: &mut [D], peer: Peer) -> Result<bool, Stall> {
    let (mut budget, mut position, mut outcome) = (world.tuning.coalesce_budget, 0, Ok(false));
    while let Some(pull) = world.endpoints.session(peer).pulls.get(position).cloned() {
        if pull.range.is_empty() || !sender::is_moving(world, pull.send) {
            world.endpoints.session(peer).pulls.remove(position);
            continue;
        }
        if budget == 0 {
            return Ok(true);
        }
        let session = world.endpoints.session(peer);
        let (longest, first, rails) = (session.frame_bytes, session.rails[0], session.rails.len());
        let link = rails::named(world, peer, pull.link).unwrap_or(first);
        let record = |fragment| Record::Data {
            chunk: pull.chunk.to_bits(),
            offset: pull.range.start as u64,
            fragment,
        };
        let overhead = HEADER_BYTES + record(0).size();
        let fragment = pull.range.len().min(longest - overhead);
        let sent = route::holding(world, link, overhead + fragment).and_then(|queue_pair| {
            send_unordered(world, devices, peer, queue_pair, overhead + fragment, |world, frame| {
                record(fragment as u64).write(frame);
                world.requests.payload[pull.send.row()].gather(pull.range.start, fragment, frame);
            })
        });
        match sent {
            Ok(bytes) => {
                budget = budget.saturating_sub(bytes);
                world.endpoints.session(peer).pulls[position].range.start += fragment;
                world.bytes_pulled += fragment as u64;
            }
            Err(stall) if rails == 1 || position == PULLS_IN_VIEW => return Err(stall),
            Err(stall) => (position, outcome) = (position + 1, Err(stall)),
        }
    }
    outcome
}

fn send_unordered<D: Device>(
    world: &mut World,
    devices: &mut [D],
    peer: Peer,
    queue_pair: QueuePairId,
    len: usize,
    fill: impl FnOnce(&mut World, &mut Outgoing<'_>),
) -> Result<usize, Stall> {
    let sequence = FIRST_COUNT.wrapping_add(world.endpoints.session(peer).unordered_sent as u32);
    let written =
        frame::send(world, devices, queue_pair, (FrameClass::Unordered, sequence), len, fill)?;
    world.endpoints.session(peer).unordered_sent += 1;
    Ok(written)
}

/// Returns each window of credits that no other frame has carried. Says whether all could go.
fn send_credits<D: Device>(world: &mut World, devices: &mut [D], peer: Peer) -> bool {
    let mut all = true;
    for link in world.endpoints.session(peer).rails.clone() {
        let rows = world.queue_pairs.rows(link);
        while world.queue_pairs.flow[rows.clone()].iter().any(|flow| flow.owed() >= flow.window) {
            if send_credit(world, devices, peer, link).is_err() {
                all = false;
                break;
            }
        }
    }
    all
}

fn send_credit<D: Device>(
    world: &mut World,
    devices: &mut [D],
    peer: Peer,
    link: LinkId,
) -> Result<usize, Stall> {
    let reserve = world.queue_pairs.reserve[link.row()];
    // The last of the reserve goes only to a frame that frees some of the peer's, so the two ends
    // can never both be left without a way to speak.
    let kept_back = u16::from(reserve.earned == reserve.returned);
    if reserve.sent.wrapping_sub(reserve.regained) + kept_back >= reserve.limit {
        return Err(Stall::Credit);
    }
    let queue_pair = link.queue_pair(reserve.queue.into());
    let session = world.endpoints.session(peer);
    let throttle = (session.admitting.1 != Admission::Payloads).then(|| admission::news(session));
    let len = HEADER_BYTES + throttle.map_or(0, |record| record.size());
    let written =
        frame::send(world, devices, queue_pair, (FrameClass::Credit, 0), len, |_, frame| {
            throttle.into_iter().for_each(|record| record.write(frame))
        })?;
    world.queue_pairs.reserve[link.row()].sent = reserve.sent.wrapping_add(1);
    world.counters.credit.frames += 1;
    Ok(written)
}
