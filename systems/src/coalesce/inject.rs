//! Sending a message that has nothing ahead of it, straight from the caller's memory.

use tickwire_components::envelope::{Context, Tag};
use tickwire_components::ids::{Id, Peer};
use tickwire_components::wire::{FrameClass, HEADER_BYTES, Run};

use super::frame::{self, Frame};
use super::{Tables, eager, route};
use crate::device::Frames;

/// Packs a message into a frame of its own, if it fits one, nothing is queued ahead of it and it can
/// leave now. It then needs no request. Otherwise this does nothing, and says so.
#[inline]
pub fn inject(
    mut tables: Tables<'_>,
    devices: &mut [impl Frames],
    (peer, context, tag): (Peer, Context, Tag),
    bytes: &[u8],
) -> bool {
    let (row, endpoints) = (peer.row(), tables.endpoints.view());
    // Control records are ordered with messages, so one that waits is ahead too.
    if !endpoints.is_connected(peer)
        || endpoints.has_control[row]
        || !endpoints.send_queue[row].is_empty()
        || bytes.len() >= endpoints.eager_below[row] as usize
    {
        return false;
    }
    let (sequence, len) = (endpoints.send_sequence[row], HEADER_BYTES + Run::BYTES + bytes.len());
    let Some(queue_pair) = route::whole(&mut tables, peer, len) else { return false };
    let (device, frame) = (
        tables.queue_pairs.view().device[queue_pair.row()],
        Frame { queue_pair, class: FrameClass::Ordered, sequence, len },
    );
    let sent = devices[usize::from(device.0)].send_at_once(
        queue_pair,
        len,
        #[inline(always)]
        |space| {
            tables.endpoints.view().send_sequence[row] = sequence.wrapping_add(1);
            eager::count_sent(&mut tables, peer, 1, bytes.len() as u64);
            frame::write(
                &mut tables,
                frame,
                space,
                #[inline(always)]
                |_, space| {
                    Run { count: 1, len: bytes.len() as u16, context, tag }.write(space);
                    space.append(bytes.into());
                },
            );
        },
    );
    // Even a device that has refused must be polled, to say that it has room again.
    tables.work.awake.insert(device);
    tables.counters.post.batches += u64::from(sent.is_some());
    sent.is_some()
}
