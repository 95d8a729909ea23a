//! Choosing the queue pair for a frame.

use tickwire_components::ids::{Id, LinkId, Peer, QueuePairId};
use tickwire_components::wire::{HEADER_BYTES, Record, Run};

use super::Stall;
use crate::protocol::rails;
use crate::world::World;

/// The queue pair for the peer's next ordered frame, and how long that frame may be.
#[inline(always)]
pub(super) fn ordered(world: &mut World, peer: Peer) -> Result<(QueuePairId, usize), Stall> {
    let outbox = &world.endpoints.outbox[peer.row()];
    match world.queue_pairs.flow.get(outbox.only.row()) {
        Some(flow) if !flow.can_send() => Err(Stall::Credit),
        Some(flow) if outbox.queue.len() == 1 => Ok((outbox.only, flow.fragment_bytes as usize)),
        Some(flow) => Ok((outbox.only, flow.frame_bytes as usize)),
        None => by_size(world, peer),
    }
}

/// The queue pair that can send the peer an ordered frame of `len` bytes now, if there is one.
#[inline(always)]
pub(super) fn whole(world: &mut World, peer: Peer, len: usize) -> Option<QueuePairId> {
    let only = world.endpoints.outbox[peer.row()].only;
    match world.queue_pairs.flow.get(only.row()) {
        Some(flow) => (flow.can_send() && len <= flow.fragment_bytes as usize).then_some(only),
        None => whole_by_size(world, peer, len),
    }
}

#[cold]
#[inline(never)]
fn whole_by_size(world: &mut World, peer: Peer, len: usize) -> Option<QueuePairId> {
    let link = rails::for_frame(world, peer)?;
    let carried = len <= world.endpoints.session(peer).frame_bytes;
    holding(world, link, len).ok().filter(|_| carried)
}

#[inline(never)]
fn by_size(world: &mut World, peer: Peer) -> Result<(QueuePairId, usize), Stall> {
    let link = rails::for_frame(world, peer).ok_or(Stall::Shut)?;
    let session = world.endpoints.session(peer);
    let longest = session.frame_bytes;
    let mut wanted =
        HEADER_BYTES + session.records.iter().take(64).map(Record::size).sum::<usize>();
    let outbox = &world.endpoints.outbox[peer.row()];
    let mut previous = None;
    for &row in outbox.queue.iter().take(world.tuning.coalesce_messages) {
        let status = &world.requests.status[row as usize];
        wanted += match super::messages::is_plain(world, outbox, row as usize) {
            true if previous.replace(status) == Some(status) => status.len,
            true => Run::BYTES + status.len,
            false if status.len < outbox.eager_below as usize => Record::MAX_BYTES + status.len,
            false => Record::MAX_BYTES,
        };
        if wanted >= longest {
            break;
        }
    }
    let queue_pair = holding(world, link, wanted.min(longest))?;
    let frame_bytes = world.queue_pairs.flow[queue_pair.row()].frame_bytes as usize;
    Ok((queue_pair, frame_bytes.min(longest)))
}

/// The link's first queue pair that can send a frame of `len` bytes now.
pub(super) fn holding(world: &World, link: LinkId, len: usize) -> Result<QueuePairId, Stall> {
    let suits = |queue_pair: &QueuePairId| {
        let flow = &world.queue_pairs.flow[queue_pair.row()];
        flow.can_send() && flow.frame_bytes as usize >= len
    };
    world.queue_pairs.ids(link).find(suits).ok_or(Stall::Credit)
}

/// Likewise, on any of the peer's rails.
pub(super) fn any(world: &mut World, peer: Peer, len: usize) -> Result<QueuePairId, Stall> {
    let rails = world.endpoints.session(peer).rails.clone();
    rails.iter().find_map(|&link| holding(world, link, len).ok()).ok_or(Stall::Credit)
}
