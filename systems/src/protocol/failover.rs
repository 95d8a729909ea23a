//! Adding a peer's rails and closing them, and what happens when one dies.

use std::time::Duration;

use tickwire_components::error::{Cause, Fault};
use tickwire_components::ids::{Id, LinkId, Peer, QueuePairId};
use tickwire_components::link::Closing;
use tickwire_components::tables::completion_queue::Notice;
use tickwire_components::wire::{FIRST_COUNT, Record};

use super::timers::Timer;
use super::{admission, connect, receipts, teardown};
use crate::device::Device;
use crate::post_sends;
use crate::world::World;

/// How long a peer's other rails get to deliver its farewell, once one has ended without failover.
const BYE_GRACE: Duration = Duration::from_millis(500);

/// A peer fails once this many links in a row have come up and then carried nothing.
const FUTILE_LINKS: u32 = 16;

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
    world.endpoints.closing += 1;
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
    if flow.peer == Peer::NONE || !world.batch.links.contains(link) {
        return;
    }
    let (peer, path, name) =
        (flow.peer, world.queue_pairs.link(link).path, world.queue_pairs.link(link).name);
    let flows = &world.queue_pairs.flow[world.queue_pairs.rows(link)];
    let heard =
        flows.iter().any(|flow| flow.spent > 0 || [flow.earned, flow.regained] != [FIRST_COUNT; 2]);
    receipts::note_failed(world, devices, link);
    close(world, devices, link, Closing::Abort);
    let session = world.endpoints.session(peer);
    let futile = !heard && session.rails.is_empty() && !session.resend.is_empty();
    session.futile_links = if futile { session.futile_links + 1 } else { 0 };
    if session.futile_links == FUTILE_LINKS {
        return teardown::fail(world, devices, peer, fault);
    }
    let (alone, departing) =
        (session.rails.is_empty(), matches!(fault.cause(), Cause::Died | Cause::Closed));
    if fault.cause() == Cause::Protocol
        || alone && !(flow.retain && fault.cause() == Cause::LinkFailed)
    {
        return teardown::fail(world, devices, peer, fault);
    }
    if !flow.retain {
        session.fault = Some(fault);
        return world.timers.after(BYE_GRACE, Timer::Fail(peer));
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
