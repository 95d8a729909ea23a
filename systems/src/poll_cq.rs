//! System 1: takes a batch of frames and events from each awake device, in turn.

use tickwire_components::ids::{DeviceIndex, DeviceSet};
use tickwire_components::poll_batch::PollBatch;

use crate::device::{Activity, Frames};
use crate::world::Work;

/// Walks `work.awake`, and fills the batch that the later systems walk.
#[inline]
pub fn run(devices: &mut [impl Frames], batch: &mut PollBatch, work: &mut Work) {
    // Most engines have one device awake, and so no turns to keep.
    if work.awake.0.is_power_of_two() {
        let device = DeviceIndex(work.awake.0.trailing_zeros() as u8);
        if devices[usize::from(device.0)].poll(batch) == Activity::Dormant {
            work.awake.remove(device);
        }
    } else if !work.awake.is_empty() {
        poll_in_turn(devices, batch, work);
    }
}

#[inline(never)]
fn poll_in_turn(devices: &mut [impl Frames], batch: &mut PollBatch, work: &mut Work) {
    let first = work.first_polled.0;
    for step in DeviceSet(work.awake.0.rotate_right(first.into())) {
        let device = DeviceIndex((first + step.0) % 32);
        let had_room = batch.room() > 0;
        if devices[usize::from(device.0)].poll(batch) == Activity::Dormant {
            work.awake.remove(device);
        }
        // Devices share the batch, so the one that fills it goes last from now on.
        if batch.room() == 0 && had_room {
            work.first_polled = DeviceIndex(device.0 + 1);
        }
    }
}
