//! System 6: reposts the receive buffers of this tick's frames, in batches, and so earns their
//! senders' credits.
//!
//! Drains `batch.arrivals`. Writes `queue_pairs` and `work.owing`.

use tickwire_components::ids::{DeviceSet, Id, Peer};
use tickwire_components::wire::{FrameClass, FrameHeader};

use crate::device::Device;
use crate::world::World;

/// A queue pair's own buffers go back once it is down to its low-water mark; shared queues and
/// rings are topped up by their device's `refill`.
#[inline(always)]
pub fn run<D: Device>(world: &mut World, devices: &mut [D]) {
    if !world.batch.arrivals.is_empty() {
        repost(world, devices);
    }
}

#[inline(never)]
fn repost<D: Device>(world: &mut World, devices: &mut [D]) {
    let World { batch, endpoints, queue_pairs, work, counters, .. } = world;
    counters.poll.frames += batch.arrivals.len() as u64;
    counters.poll.batches += 1;

    // The first repost may overwrite any frame, so all the headers are read before it.
    let mut credit_only = 0u64;
    for (index, arrival) in batch.arrivals.iter().enumerate() {
        let header = { arrival.frame }.read::<FrameHeader>();
        credit_only |=
            u64::from(header.is_some_and(|header| header.class == FrameClass::Credit as u8))
                << index;
    }

    let mut delivered = DeviceSet::default();
    for (index, arrival) in batch.arrivals.iter().enumerate() {
        let queue_pair = arrival.queue_pair;
        let flow = &mut queue_pairs.flow[queue_pair.row()];
        delivered.insert(flow.device);
        let count = if flow.peer == Peer::NONE {
            continue;
        } else if credit_only >> index & 1 == 1 {
            let reserve = &mut queue_pairs.reserve[queue_pair.link().row()];
            reserve.earned = reserve.earned.wrapping_add(1);
            // A stalled sender must say that the reserve is free, or its credits may never come.
            let outbox = &mut endpoints.outbox[flow.peer.row()];
            if outbox.stalled {
                work.schedule(outbox);
            }
            1
        } else {
            flow.spent += 1;
            if flow.spent < flow.repost_batch {
                continue;
            }
            flow.earned = flow.earned.wrapping_add(flow.spent);
            if flow.owed() >= flow.window && !std::mem::replace(&mut flow.owing, true) {
                work.owing.push(queue_pair);
            }
            std::mem::take(&mut flow.spent)
        };
        devices[usize::from(flow.device.0)].repost(queue_pair, count);
        counters.refill.batches += 1;
        counters.refill.buffers += u64::from(count);
    }
    batch.arrivals.clear();
    for device in delivered {
        devices[usize::from(device.0)].refill();
    }
}
