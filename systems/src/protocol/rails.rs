//! A peer's rails: which one a frame or a stripe takes, and what happens when one dies.

use std::time::Duration;

use tickwire_components::error::{Cause, Fault};
use tickwire_components::ids::{Id, LinkId, Peer, QueuePairId};
use tickwire_components::link::Closing;
use tickwire_components::tables::pieces::Piece;
use tickwire_components::tables::reports::Notice;
use tickwire_components::wire::{FIRST_COUNT, Record};

use super::timers::Timer;
use super::{admission, connect, depart};
use crate::device::Device;
use crate::post_sends;
use crate::settings::RailPolicy;
use crate::world::World;

/// How much of a rail's speed estimate survives each new measurement.
const SPEED_MEMORY: f64 = 0.9;

/// How long a peer's other rails get to deliver its farewell, once one has ended without failover.
const FAREWELL_GRACE: Duration = Duration::from_millis(500);

/// A peer fails once this many links in a row have come up and then carried nothing.
const FUTILE_LINKS: u32 = 16;

/// The rails that carry traffic, best first. The others stand by.
pub(crate) fn active(world: &World, peer: Peer) -> &[LinkId] {
    let rails =
        world.endpoints.session[peer.row()].as_ref().map_or(&[][..], |session| &session.rails);
    &rails[..rails.len().min(world.tuning.max_rails)]
}

/// The rail for the next frame or unstriped transfer.
pub(crate) fn for_frame(world: &mut World, peer: Peer) -> Option<LinkId> {
    let turn = match world.tuning.rail_policy {
        RailPolicy::First => 0,
        RailPolicy::Binding => world.identity.0 as usize,
        RailPolicy::RoundRobin => world.endpoints.outbox[peer.row()].sequence as usize,
    };
    let rails = active(world, peer);
    rails.get(turn.checked_rem(rails.len())?).copied()
}

/// The rail that both ends know by `name`, if it is up.
pub(crate) fn named(world: &World, peer: Peer, name: u64) -> Option<LinkId> {
    let rails = &world.endpoints.session[peer.row()].as_ref()?.rails;
    rails.iter().copied().find(|&link| world.queue_pairs.link(link).name == name)
}

/// Whether a message of `len` bytes is split over several rails.
pub(crate) fn is_striped(world: &World, peer: Peer, len: usize) -> bool {
    len >= world.tuning.stripe_threshold && active(world, peer).len() > 1
}

/// The rail that would finish a stripe soonest, and the stripe's size: the rail's share by speed.
pub(crate) fn next_stripe(world: &World, peer: Peer, len: usize) -> (Option<LinkId>, usize) {
    let rails = active(world, peer).iter().map(|&id| (id, world.queue_pairs.link(id)));
    let total: f64 = rails.clone().map(|(_, link)| link.speed).sum();
    let stripes = rails.map(|(id, link)| {
        let share =
            ((len as f64 * link.speed / total).ceil() as usize).clamp(1, world.tuning.piece_size);
        ((link.load + share) as f64 / link.speed, id, share)
    });
    let soonest = stripes.min_by(|one, other| one.0.total_cmp(&other.0));
    soonest.map_or((None, len), |(_, id, share)| (Some(id), share))
}

/// Counts a stripe onto its rail, and starts its clock.
pub(crate) fn load(world: &mut World, piece: &mut Piece) {
    if let Some(Some(link)) = world.queue_pairs.link.get_mut(piece.link.row()) {
        link.load += piece.range.len();
        piece.started = world.now;
    }
}

/// Counts a piece off its rail, if it was a stripe, and learns the rail's speed from it.
pub(crate) fn unload(world: &mut World, piece: &Piece) {
    let Some(started) = piece.started.filter(|_| world.completions.links.contains(piece.link))
    else {
        return;
    };
    let Some(link) = &mut world.queue_pairs.link[piece.link.row()] else { return };
    link.load -= piece.range.len();
    let Some(now) = world.now.filter(|_| piece.missing == 0) else { return };
    // Stripes queue behind each other, so this one had the rail only since the last one ended.
    let nanos = (now - started.max(link.last_stripe)).as_nanos() as f64;
    link.last_stripe = now;
    // The nominal speed counts as one measurement, so that a wrong one is soon outweighed.
    link.timed = link.timed.saturating_add(1);
    let memory = SPEED_MEMORY.min(1.0 - 1.0 / (f64::from(link.timed) + 1.0));
    // Averaging the time a byte takes, not the speed, keeps a burst of completions from counting for much.
    let pace = memory / link.speed + (1.0 - memory) * nanos / piece.range.len() as f64;
    link.speed = pace.max(1e-4).recip();
}

/// Adds a rail, in the order of the peer's paths.
pub(crate) fn add(world: &mut World, peer: Peer, link: LinkId) {
    let (session, queue_pairs) = (world.endpoints.session(peer), &world.queue_pairs);
    let paths = &session.paths;
    session.rails.push(link);
    session
        .rails
        .sort_by_key(|&rail| paths.iter().position(|path| path.id == queue_pairs.link(rail).path));
    admission::tell_on(world, peer, link);
    reroute(world, peer);
}

fn reroute(world: &mut World, peer: Peer) {
    let only = match world.endpoints.session(peer).rails[..] {
        [link] if world.queue_pairs.rows(link).len() == 1 => link.queue_pair(0),
        _ => QueuePairId::NONE,
    };
    let fits = |flow: &_| {
        world.endpoints.session[peer.row()]
            .as_ref()
            .is_some_and(|session| session.frame_bytes == *flow)
    };
    let plain = world
        .queue_pairs
        .flow
        .get(only.row())
        .is_some_and(|flow| fits(&(flow.frame_bytes as usize)));
    world.endpoints.outbox[peer.row()].only = if plain { only } else { QueuePairId::NONE };
    world.schedule_extras(peer);
}

/// Takes a rail out of use and has its device close it. Its kept frames are queued to be resent.
pub(crate) fn close<D: Device>(world: &mut World, devices: &mut [D], link: LinkId, how: Closing) {
    let (peer, device) = (world.queue_pairs.link(link).peer, world.queue_pairs.link(link).device);
    let session = world.endpoints.session(peer);
    session.rails.retain(|rail| *rail != link);
    session.closing.push(link);
    session.untold.retain(|queue_pair| queue_pair.link().row() != link.row());
    for row in world.queue_pairs.rows(link) {
        let flow = &mut world.queue_pairs.flow[row];
        (flow.peer, flow.open) = (Peer::NONE, false);
        session.resend.extend(world.queue_pairs.retained[row].frames.drain(..));
    }
    if let Some(link) = &mut world.queue_pairs.link[link.row()] {
        link.lingering = how == Closing::Linger;
    }
    post_sends::post_operations(world, devices);
    devices[usize::from(device.0)].close(link, how);
    world.work.awake.insert(device);
    reroute(world, peer);
}

/// Fails a rail over to the others, or fails its peer. Does nothing if the rail is closed already.
pub(crate) fn down<D: Device>(world: &mut World, devices: &mut [D], link: LinkId, fault: Fault) {
    let flow = world.queue_pairs.flow[link.queue_pair(0).row()];
    if flow.peer == Peer::NONE || !world.completions.links.contains(link) {
        return;
    }
    let (peer, path, name) =
        (flow.peer, world.queue_pairs.link(link).path, world.queue_pairs.link(link).name);
    let flows = &world.queue_pairs.flow[world.queue_pairs.rows(link)];
    let heard =
        flows.iter().any(|flow| flow.spent > 0 || [flow.earned, flow.regained] != [FIRST_COUNT; 2]);
    close(world, devices, link, Closing::Abort);
    let session = world.endpoints.session(peer);
    let futile = !heard && session.rails.is_empty() && !session.resend.is_empty();
    session.futile_links = if futile { session.futile_links + 1 } else { 0 };
    if session.futile_links == FUTILE_LINKS {
        return depart::leave(world, devices, peer, fault);
    }
    let (alone, departing) =
        (session.rails.is_empty(), matches!(fault.cause(), Cause::Died | Cause::Closed));
    if fault.cause() == Cause::Protocol
        || alone && !(flow.retain && fault.cause() == Cause::LinkFailed)
    {
        return depart::leave(world, devices, peer, fault);
    }
    if !flow.retain {
        session.fault = Some(fault);
        return world.timers.after(FAREWELL_GRACE, Timer::Doom(peer));
    }

    tracing::warn!(?peer, ?path, %fault, "a rail is down");
    session.paths.iter_mut().filter(|known| known.id == path).for_each(|known| known.failed = true);
    if alone {
        for path in session.paths.clone() {
            connect::redial(world, devices, peer, path.id);
        }
    } else {
        connect::redial_later(world, peer, path);
    }
    world.say_urgently(peer, Record::RailDown { link: name });
    // A peer that exits takes its rails down one by one, which is no failover.
    if !departing {
        world.counters.poll.failovers += 1;
        world.notify(peer, Notice::RailDown(fault));
    }
}
