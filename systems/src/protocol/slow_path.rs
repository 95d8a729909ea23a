//! The rarer work that follows a tick's matching, behind one flag.

use tickwire_components::ids::{Id, Peer, QueuePairId};
use tickwire_components::memory::BufferSource;
use tickwire_components::poll_batch::DeviceEvent;
use tickwire_components::tables::endpoints::EndpointState;

use super::{
    admission, connect, deliver, failover, finishing, one_sided, streams, teardown, timers,
    transfer,
};
use crate::device::Device;
use crate::world::World;

/// Acts on device events, and moves every waiting state machine on.
#[inline(never)]
pub(crate) fn run<D: Device>(world: &mut World, devices: &mut [D], pool: &mut dyn BufferSource) {
    let mut events = std::mem::take(&mut world.batch.events);
    world.counters.poll.events += events.len() as u64;
    for event in events.drain(..) {
        match event {
            DeviceEvent::Up(..) => unreachable!("links are admitted when they are polled"),
            DeviceEvent::DialFailed { peer, path, ticket, fault, .. } => {
                connect::dial_failed(world, devices, (peer, path, ticket), fault);
            }
            DeviceEvent::Down(link, fault) => failover::down(world, devices, link, fault),
            DeviceEvent::Closed(link) => teardown::link_closed(world, devices, link),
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
    world.batch.events = events;

    // Oldest first: of two conversations with one engine, the later would shut the earlier out.
    for peer in std::mem::take(&mut world.work.dials) {
        if world.endpoints.has_unjoined_predecessor(peer) {
            world.work.dials.push(peer);
        } else {
            connect::dial(world, devices, peer);
        }
    }
    while let Some(stream) = world.work.streams.pop() {
        streams::release(world, stream);
    }
    deliver::feed_starved(world, pool);
    // A step may ask for another, which then waits for the next tick.
    let due = world.work.transfers.len();
    for position in 0..due {
        transfer::advance(world, devices, world.work.transfers[position]);
    }
    world.work.transfers.drain(..due);
    // The steps so far have seen to their own lists, but those below may add to any.
    world.work.slow_path = !world.work.transfers.is_empty() || !world.work.streams.is_empty();
    // Only now, so that a message which came in time is received before its deadline acts.
    timers::fire(world, devices);
    for peer in std::mem::take(&mut world.work.peers) {
        review(world, devices, peer);
    }
    one_sided::run(world, devices, pool);
}

fn review<D: Device>(world: &mut World, devices: &mut [D], peer: Peer) {
    if world.endpoints.state_of(peer) == EndpointState::Gone {
        return;
    }
    world.endpoints.session(peer).listed = false;
    admission::review(world, devices, peer);
    match world.endpoints.state_of(peer) {
        EndpointState::Draining => teardown::drain(world, devices, peer),
        EndpointState::Connected | EndpointState::Finished if world.is_finishing => {
            finishing::tell(world, peer);
        }
        _ => {}
    }
}

fn retry(world: &mut World, queue_pair: QueuePairId) {
    let peer = world.queue_pairs.flow[queue_pair.row()].peer;
    if peer != Peer::NONE {
        world.schedule(peer);
    }
}
