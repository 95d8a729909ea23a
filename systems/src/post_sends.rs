//! System 5: hands this tick's remote operations to the devices, and rings their doorbells.
//!
//! Walks `work.operations` and `work.submit`.

use tickwire_components::ids::Id;

use crate::device::Device;
use crate::world::World;

/// Each device gets one `submit`, however many frames and operations it was given.
#[inline(always)]
pub fn run<D: Device>(world: &mut World, devices: &mut [D]) {
    if !world.work.operations.is_empty() {
        post_operations(world, devices);
    }
    for device in std::mem::take(&mut world.work.submit) {
        devices[usize::from(device.0)].submit();
        world.work.awake.insert(device);
        world.counters.post.batches += 1;
    }
}

/// Also called before a link is closed, so that no operation is left waiting for a closed link.
#[inline(never)]
pub(crate) fn post_operations<D: Device>(world: &mut World, devices: &mut [D]) {
    for (device, operation) in world.work.operations.drain(..) {
        debug_assert!(world.queue_pairs.link[operation.link.row()].is_some());
        let remote = devices[usize::from(device.0)].remote_access();
        remote.expect("the link offered the operation").post(operation);
        world.work.submit.insert(device);
        world.counters.post.operations += 1;
    }
}
