//! The rarer work that follows a tick's matching, behind one flag.

use tickwire_components::completions::DeviceEvent;
use tickwire_components::ids::{Id, Peer, QueuePairId};
use tickwire_components::memory::BufferSource;

use super::{admission, connect, deliver, depart, failover, one_sided, transfer};
use crate::device::Device;
use crate::world::World;

/// Acts on device events, and moves every waiting state machine on.
#[inline(never)]
pub(crate) fn run<D: Device>(world: &mut World, devices: &mut [D], pool: &mut dyn BufferSource) {
    let mut events = std::mem::take(&mut world.completions.events);
    for event in events.drain(..) {
        match event {
            DeviceEvent::Up(..) => unreachable!("links are admitted when they are polled"),
            DeviceEvent::DialFailed { peer, path, ticket, fault } => {
                connect::dial_failed(world, devices, (peer, path, ticket), fault);
            }
            DeviceEvent::Down(link, fault) => failover::down(world, devices, link, fault),
            DeviceEvent::Closed(link) => depart::link_closed(world, devices, link),
            DeviceEvent::Room(queue_pair) => retry(world, queue_pair),
            DeviceEvent::Gate(queue_pair, open) => {
                world.queue_pairs.flow[queue_pair.row()].open = open;
                retry(world, queue_pair);
            }
            DeviceEvent::Finished(operation, outcome) if operation.is_access() => {
                one_sided::finished(world, devices, operation, outcome)
            }
            DeviceEvent::Finished(operation, outcome) => {
                transfer::finished(world, devices, operation, outcome)
            }
        }
    }
    world.completions.events = events;

    // Oldest first: of two conversations with one engine, the later would shut the earlier out.
    for peer in std::mem::take(&mut world.work.dials) {
        if world.endpoints.has_unjoined_predecessor(peer) {
            world.work.dials.push(peer);
        } else {
            connect::dial(world, devices, peer);
        }
    }
    deliver::feed_starved(world, pool);
    // A step may ask for another, which then waits for the next tick.
    let due = world.work.transfers.len();
    for position in 0..due {
        transfer::advance(world, devices, world.work.transfers[position]);
    }
    world.work.transfers.drain(..due);
    admission::expel(world, devices);
    admission::relax(world);
    depart::drain(world, devices);
    world.work.chores = !world.work.transfers.is_empty();
    one_sided::run(world, devices, pool);
}

fn retry(world: &mut World, queue_pair: QueuePairId) {
    let peer = world.queue_pairs.flow[queue_pair.row()].peer;
    if peer != Peer::NONE {
        world.schedule(peer);
    }
}
