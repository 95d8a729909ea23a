//! System 6: reposts the receive buffers of this tick's frames, in batches, and so earns their
//! senders' credits.

use tickwire_components::counters::Counters;
use tickwire_components::ids::{DeviceSet, Id, Peer, QueuePairId};
use tickwire_components::poll_batch::PollBatch;
use tickwire_components::tables::endpoints::Endpoints;
use tickwire_components::tables::queue_pairs::{QueuePairColumns, QueuePairs};
use tickwire_components::wire::FrameClass;

use crate::device::Frames;
use crate::world::Work;

/// Empties the batch. A queue pair's own buffers go back once it is down to its low-water mark; shared
/// queues and rings are topped up by their device's `refill`.
#[inline]
pub fn run(
    devices: &mut [impl Frames],
    batch: &mut PollBatch,
    queue_pairs: &mut QueuePairs,
    endpoints: &mut Endpoints,
    work: &mut Work,
    counters: &mut Counters,
) {
    if batch.arrivals.is_empty() {
        return;
    }
    counters.poll.frames += batch.arrivals.len() as u64;
    counters.poll.batches += 1;
    let mut delivered = DeviceSet::default();
    for (arrival, header) in batch.arrivals.iter().zip(&batch.headers) {
        let (id, row, mut columns) =
            (arrival.queue_pair, arrival.queue_pair.row(), queue_pairs.view());
        let (peer, device) = (columns.peer[row], columns.device[row]);
        delivered.insert(device);
        let count = if peer == Peer::NONE {
            // The link is closed, and its buffers are the device's affair.
            continue;
        } else if header.class == FrameClass::Credit as u8 {
            let reserve = &mut queue_pairs.reserve[id.link().row()];
            reserve.earned = reserve.earned.wrapping_add(1);
            // A stalled sender must say that the reserve is free, or its credits may never come.
            if endpoints.stalled[peer.row()] {
                work.schedule(&mut endpoints.view(), peer);
            }
            1
        } else {
            let Some(count) = spend(&mut columns, id, work) else { continue };
            count
        };
        devices[usize::from(device.0)].repost(id, count);
        counters.refill.batches += 1;
        counters.refill.buffers += u64::from(count);
    }
    batch.clear_frames();
    for device in delivered {
        devices[usize::from(device.0)].refill();
    }
}

/// Counts a frame whose buffer is free. If that completes a batch to repost, the batch's credits are
/// earned, and this returns its size.
#[inline(always)]
pub(crate) fn spend(
    queue_pairs: &mut QueuePairColumns<'_>,
    id: QueuePairId,
    work: &mut Work,
) -> Option<u32> {
    let credits = &mut queue_pairs.receive[id.row()];
    credits.spent += 1;
    if credits.spent < credits.repost_batch {
        return None;
    }
    credits.earned = credits.earned.wrapping_add(credits.spent);
    if credits.owes_window() && !std::mem::replace(&mut queue_pairs.owing[id.row()], true) {
        work.owing.push(id);
    }
    Some(std::mem::take(&mut credits.spent))
}
