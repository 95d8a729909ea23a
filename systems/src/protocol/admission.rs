//! Bounding what senders can make a receiver hold.
//!
//! Past the payload budget a sender is told to send envelopes only. Past its cap on envelopes, or
//! while too many of its frames wait for an earlier one, it is told to send no new message.

use tickwire_components::ids::{Id, Peer};
use tickwire_components::tables::endpoints::{Admission, Standing};
use tickwire_components::wire::Record;

use super::Violation;
use crate::world::World;

/// Throttling starts this far below the budget, to leave room for the frames already on their way.
const HEADROOM_BYTES: usize = 2 << 20;

/// The most bytes of one peer's frames that wait for an earlier frame before the peer is paused.
const EARLY_BYTES: usize = 4 << 20;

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
    session.admitting = (serial, level);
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
