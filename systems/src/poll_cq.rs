//! System 1: takes a batch of frames and events from each awake device, in turn.
//!
//! Writes `completions`, which the later systems walk. New links enter `queue_pairs` and
//! `endpoints` here; other events, and timers that are due, wait until the frames that came before
//! them are matched.

use tickwire_components::ids::{DeviceSet, Id};
use tickwire_components::poll_batch::DeviceEvent;
use tickwire_components::time::Time;

use crate::device::{Activity, Device};
use crate::protocol::{connect, rounds, teardown, timers};
use crate::world::World;

/// `raised` has the devices whose signals are up. `now` is there if the world needs the time.
#[inline(always)]
pub fn run<D: Device>(world: &mut World, devices: &mut [D], raised: DeviceSet, now: Option<Time>) {
    world.now = now;
    if !raised.is_empty() {
        attend(world, devices, raised);
    }
    if let Some(now) = now {
        return poll_timed(world, devices, now);
    }
    poll(world, devices, world.work.awake);
    if !world.batch.events.is_empty() {
        admit_links(world, devices);
    }
}

#[inline(always)]
fn poll<D: Device>(world: &mut World, devices: &mut [D], which: DeviceSet) {
    for device in which {
        if devices[usize::from(device.0)].poll(&mut world.batch) == Activity::Dormant {
            world.work.awake.remove(device);
        }
    }
}

#[inline(never)]
fn poll_timed<D: Device>(world: &mut World, devices: &mut [D], now: Time) {
    // Devices share one batch, so those after the one that filled the last go first.
    let first = world.work.hog.take().map_or(0, |hog| u32::MAX << hog.0 << 1);
    let awake = world.work.awake.0;
    poll(world, devices, DeviceSet(awake & first));
    poll(world, devices, DeviceSet(awake & !first));
    if !world.batch.events.is_empty() {
        admit_links(world, devices);
    }
    timers::look(world, now);
}

#[cold]
fn attend<D: Device>(world: &mut World, devices: &mut [D], raised: DeviceSet) {
    for device in raised {
        devices[usize::from(device.0)].attend(&mut world.batch);
        world.work.awake.insert(device);
    }
    // A link that is refused must be closed before it is polled: its sender takes that for delivery.
    if !world.batch.events.is_empty() {
        admit_links(world, devices);
    }
}

#[inline(never)]
fn admit_links<D: Device>(world: &mut World, devices: &mut [D]) {
    let mut events = std::mem::take(&mut world.batch.events);
    events.retain(|event| match event {
        DeviceEvent::Up(link, device, info) => {
            connect::link_up(world, devices, *link, *device, info);
            world.timers.expect_frames();
            world.counters.poll.events += 1;
            false
        }
        DeviceEvent::Down(link, fault) => {
            teardown::linger_failed(world, *link, fault);
            rounds::link_down(world, *link);
            true
        }
        DeviceEvent::Closed(link) => {
            // A timer that fires before the event's turn must not abort a link that has ended.
            if let Some(link) = &mut world.queue_pairs.link[link.row()] {
                link.lingering = false;
            }
            true
        }
        _ => true,
    });
    world.batch.events = events;
    world.work.slow_path = true;
}
