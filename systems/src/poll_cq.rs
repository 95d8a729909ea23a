//! System 1: takes a batch of frames and events from each awake device, in turn.
//!
//! Writes `completions`, which the later systems walk. New links enter `queue_pairs` and
//! `endpoints` here; other events, and timers that are due, wait until the frames that came before
//! them are matched.

use tickwire_components::completions::DeviceEvent;
use tickwire_components::ids::{DeviceIndex, DeviceSet, Id};
use tickwire_components::time::Time;

use crate::device::{Activity, Device};
use crate::protocol::{connect, depart, rounds, timers};
use crate::world::World;

/// `raised` has the devices whose signals are up. `now` is there if the world needs the time.
#[inline(always)]
pub fn run<D: Device>(world: &mut World, devices: &mut [D], raised: DeviceSet, now: Option<Time>) {
    world.now = now;
    if !raised.is_empty() {
        attend(world, devices, raised);
    }
    let awake = match world.work.hog {
        None => world.work.awake,
        Some(hog) => poll_after(world, devices, hog),
    };
    poll(world, devices, awake);
    if !world.completions.events.is_empty() {
        admit_links(world, devices);
    }
    if let Some(now) = now {
        timers::look(world, now);
    }
}

#[inline(always)]
fn poll<D: Device>(world: &mut World, devices: &mut [D], which: DeviceSet) {
    for device in which {
        if devices[usize::from(device.0)].poll(&mut world.completions) == Activity::Dormant {
            world.work.awake.remove(device);
        }
    }
}

/// Devices share one batch, so those after the one that filled the last go first. Returns the rest.
#[cold]
fn poll_after<D: Device>(world: &mut World, devices: &mut [D], hog: DeviceIndex) -> DeviceSet {
    world.work.hog = None;
    let (awake, later) = (world.work.awake.0, u32::MAX << hog.0 << 1);
    poll(world, devices, DeviceSet(awake & later));
    DeviceSet(awake & !later)
}

#[cold]
fn attend<D: Device>(world: &mut World, devices: &mut [D], raised: DeviceSet) {
    for device in raised {
        devices[usize::from(device.0)].attend(&mut world.completions);
        world.work.awake.insert(device);
    }
}

#[inline(never)]
fn admit_links<D: Device>(world: &mut World, devices: &mut [D]) {
    let mut events = std::mem::take(&mut world.completions.events);
    world.counters.poll.events += events.len() as u64;
    events.retain(|event| match event {
        DeviceEvent::Up(link, device, info) => {
            connect::link_up(world, devices, *link, *device, info);
            world.timers.expect_frames();
            false
        }
        DeviceEvent::Down(link, fault) => {
            depart::linger_failed(world, *link, fault);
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
    world.completions.events = events;
    world.work.chores = true;
}
