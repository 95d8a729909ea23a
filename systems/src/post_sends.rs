//! System 5: hands this tick's remote operations to the devices, and rings their doorbells.

use tickwire_components::counters::PostCounters;

use crate::device::Device;
use crate::world::Work;

/// Walks `work.operations` and `work.submit`. Each device gets one `submit`, however many frames and
/// operations it was given.
#[inline(always)]
pub fn run(devices: &mut [impl Device], work: &mut Work, counters: &mut PostCounters) {
    if !work.operations.is_empty() {
        post_operations(devices, work, counters);
    }
    for device in std::mem::take(&mut work.submit) {
        devices[usize::from(device.0)].submit();
        work.awake.insert(device);
        counters.batches += 1;
    }
}

/// Also called before a link is closed, so that no operation is left waiting for a closed link.
#[inline(never)]
pub(crate) fn post_operations(
    devices: &mut [impl Device],
    work: &mut Work,
    counters: &mut PostCounters,
) {
    for (device, operation) in work.operations.drain(..) {
        let remote = devices[usize::from(device.0)].remote_access();
        remote.expect("the link offered the operation").post(operation);
        work.submit.insert(device);
        counters.operations += 1;
    }
}
