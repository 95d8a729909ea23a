//! Bounding what senders can make a receiver hold.
//!
//! Past the payload budget a sender is told to send envelopes only. Past its cap on envelopes, or
//! while too many of its frames wait for an earlier one, it is told to send no new message.
//!
//! A sender that goes on regardless is failed, but only where frames travel in single file. There
//! the `Admit` reaches it ahead of later credits, so it can overrun by a few rounds of credits at
//! most. Elsewhere the `Admit` can be held up on one queue pair while credits flow on another.

use tickwire_components::ids::{Id, Peer};
use tickwire_components::tables::endpoints::{Admission, Standing};
use tickwire_components::wire::Record;

use super::{Violation, depart, rails};
use crate::device::Device;
use crate::world::World;

/// Throttling starts this far below the budget, to leave room for the frames already on their way.
const HEADROOM_BYTES: usize = 2 << 20;

/// The most bytes of one peer's frames that wait for an earlier frame before the peer is paused.
const EARLY_BYTES: usize = 4 << 20;

/// A peer may overrun an `Admit` by this many rounds of its credits, and [`SPARE_FRAMES`] more.
const OVERRUN_ROUNDS: u64 = 16;
const SPARE_FRAMES: u64 = 1024;

/// What a peer should be allowed, with every limit divided by `divisor`.
fn deserved(world: &mut World, peer: Peer, divisor: usize) -> Admission {
    let budget = world.tuning.unexpected_budget;
    let envelopes = world.endpoints.inbox[peer.row()].unexpected as usize;
    if envelopes >= (world.tuning.max_envelopes as usize).div_ceil(divisor)
        || world.endpoints.session(peer).early_bytes > EARLY_BYTES / divisor
    {
        Admission::Nothing
    } else if world.unexpected.bytes() > (budget - HEADROOM_BYTES.min(budget / 2)) / divisor {
        Admission::Envelopes
    } else {
        Admission::Payloads
    }
}

/// Throttles a peer, if what it has just made us keep calls for that.
pub(crate) fn tighten(world: &mut World, peer: Peer) {
    let (level, current) = (deserved(world, peer, 1), world.endpoints.session(peer).admitting.1);
    if level as u8 > current as u8 {
        if current == Admission::Payloads {
            world.work.throttled.push(peer);
        }
        world.counters.credit.throttles += 1;
        tell(world, peer, level);
    }
}

/// Notes a message that is about to be kept, in case the peer was told not to send such a one.
pub(crate) fn watch_message(world: &mut World, peer: Peer, has_payload: bool) {
    let level = world.endpoints.session(peer).admitting.1;
    if level == Admission::Nothing || level == Admission::Envelopes && has_payload {
        overrun(world, peer, world.endpoints.inbox[peer.row()].sequence);
    }
}

/// Notes a frame that is held for an earlier one, in case the peer was told to pause.
pub(crate) fn watch_early(world: &mut World, peer: Peer, sequence: u32) {
    if world.endpoints.session(peer).admitting.1 == Admission::Nothing {
        overrun(world, peer, sequence);
    }
}

fn overrun(world: &mut World, peer: Peer, sequence: u32) {
    let (frames, last) = &mut world.endpoints.session(peer).overrun;
    *frames += u64::from(std::mem::replace(last, sequence) != sequence);
    world.work.chores |= is_heedless(world, peer);
}

fn is_heedless(world: &mut World, peer: Peer) -> bool {
    let session = world.endpoints.session(peer);
    session.overrun.0 > OVERRUN_ROUNDS * u64::from(session.receive_credits) + SPARE_FRAMES
        && rails::is_single_file(world, peer)
}

/// Fails the throttled peers that have sent more than they could have without hearing of it.
pub(crate) fn expel<D: Device>(world: &mut World, devices: &mut [D]) {
    for position in 0..world.work.throttled.len() {
        let peer = world.work.throttled[position];
        if world.endpoints.standing(peer) != Standing::Gone && is_heedless(world, peer) {
            depart::violation(world, devices, peer, Violation("far more than it was admitted"));
        }
    }
}

/// Relaxes the throttled peers once what is kept has halved.
pub(crate) fn relax(world: &mut World) {
    let mut throttled = std::mem::take(&mut world.work.throttled);
    throttled.retain(|&peer| {
        if world.endpoints.standing(peer) == Standing::Gone {
            return false;
        }
        let (current, mut level) =
            (world.endpoints.session(peer).admitting.1, deserved(world, peer, 2));
        // Under the cap proper, the peer must go on: the receive that waits may be for its next message.
        if level == Admission::Nothing && deserved(world, peer, 1) != Admission::Nothing {
            level = Admission::Envelopes;
        }
        if (level as u8) < current as u8 {
            tell(world, peer, level);
        }
        level != Admission::Payloads
    });
    world.work.throttled = throttled;
}

fn tell(world: &mut World, peer: Peer, level: Admission) {
    let session = world.endpoints.session(peer);
    let serial = session.admitting.0 + 1;
    (session.admitting, session.overrun.0) = ((serial, level), 0);
    session.urgent.retain(|record| !matches!(record, Record::Admit { .. }));
    world.say_urgently(peer, Record::Admit { serial, level: level as u64 });
}

/// Obeys a peer's `Admit`.
pub(crate) fn obey(
    world: &mut World,
    peer: Peer,
    serial: u64,
    level: u64,
) -> Result<(), Violation> {
    let levels = [Admission::Payloads, Admission::Envelopes, Admission::Nothing];
    let level = *levels.get(level as usize).ok_or(Violation("an unknown level of admission"))?;
    let session = world.endpoints.session(peer);
    if serial > session.admitted.0 {
        session.admitted = (serial, level);
        set_eager_limit(world, peer);
        world.schedule(peer);
    }
    Ok(())
}

/// Derives the outbox's one test for an eager message from the session.
pub(crate) fn set_eager_limit(world: &mut World, peer: Peer) {
    let session = world.endpoints.session(peer);
    let below = u32::try_from(session.send_eager_limit + 1).unwrap_or(u32::MAX);
    let eager = session.admitted.1 == Admission::Payloads;
    world.endpoints.outbox[peer.row()].eager_below = if eager { below } else { 0 };
}
