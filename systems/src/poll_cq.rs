//! System 1: takes a batch of frames and events from each awake device, and fires due timers.
//!
//! Writes `completions`, which the later systems walk. New links enter `queue_pairs` and
//! `endpoints` here; other events wait until the frames that came before them are matched.

use tickwire_components::completions::DeviceEvent;
use tickwire_components::ids::{DeviceSet, Id};
use tickwire_components::time::Time;

use crate::device::{Activity, Device};
use crate::protocol::{connect, depart, timers};
use crate::world::World;

/// `raised` has the devices whose signals are up. `now` is there if the world needs the time.
#[inline(always)]
pub fn run<D: Device>(world: &mut World, devices: &mut [D], raised: DeviceSet, now: Option<Time>) {
    world.now = now;
    if !raised.is_empty() {
        attend(world, devices, raised);
    }
    for device in world.work.awake {
        if devices[usize::from(device.0)].poll(&mut world.completions) == Activity::Dormant {
            world.work.awake.remove(device);
        }
    }
    if !world.completions.events.is_empty() {
        admit_links(world, devices);
    }
    if let Some(now) = now {
        timers::fire(world, devices, now);
    }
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
            false
        }
        DeviceEvent::Down(link, fault) => {
            depart::linger_failed(world, *link, fault);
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
