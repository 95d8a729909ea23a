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
    let sent = frame::send(
        &mut tables,
        devices,
        Frame { queue_pair, class: FrameClass::Ordered, sequence, len },
        #[inline(always)]
        |_, frame| {
            Run { count: 1, len: bytes.len() as u16, context, tag }.write(frame);
            frame.append(bytes.into());
        },
    );
    if sent.is_ok() {
        tables.endpoints.view().send_sequence[row] = sequence.wrapping_add(1);
        eager::count_sent(&mut tables, peer, 1, bytes.len() as u64);
    }
    sent.is_ok()
}
