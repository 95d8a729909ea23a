//! Opening and sealing one frame.

use tickwire_components::ids::{Id, LinkId, QueuePairId};
use tickwire_components::memory::{Incoming, Outgoing};
use tickwire_components::tables::queue_pairs::QueuePairs;
use tickwire_components::wire::{FrameClass, FrameHeader};

use super::Stall;
use crate::device::Device;
use crate::world::World;

/// Sends a frame of at most `len` bytes, which `fill` writes after the header. Returns its length.
/// The header returns credits too.
#[inline(always)]
pub(super) fn send<D: Device>(
    world: &mut World,
    devices: &mut [D],
    queue_pair: QueuePairId,
    number: (FrameClass, u32),
    len: usize,
    fill: impl FnOnce(&mut World, &mut Outgoing<'_>),
) -> Result<usize, Stall> {
    let device = &mut devices[usize::from(world.queue_pairs.flow[queue_pair.row()].device.0)];
    send_on(world, device, queue_pair, number, len, fill)
}

/// The same, given the queue pair's device.
#[inline(always)]
pub(super) fn send_on<D: Device>(
    world: &mut World,
    device: &mut D,
    queue_pair: QueuePairId,
    (class, sequence): (FrameClass, u32),
    len: usize,
    fill: impl FnOnce(&mut World, &mut Outgoing<'_>),
) -> Result<usize, Stall> {
    let flow = &world.queue_pairs.flow[queue_pair.row()];
    let (index, retain) = (flow.device, flow.retain && class != FrameClass::Credit);
    let Some(mut frame) = device.reserve(queue_pair, len) else {
        world.work.awake.insert(index);
        return Err(Stall::Room);
    };
    frame.write(header(&mut world.queue_pairs, queue_pair.link(), class, sequence));
    fill(world, &mut frame);
    if retain {
        keep(world, queue_pair, frame.view());
    }
    let written = frame.written();
    device.commit(queue_pair, written);

    world.work.submit.insert(index);
    if class != FrameClass::Credit {
        let flow = &mut world.queue_pairs.flow[queue_pair.row()];
        flow.sent = flow.sent.wrapping_add(1);
        world.counters.coalesce.frames += 1;
    }
    Ok(written)
}

#[inline(always)]
fn header(
    queue_pairs: &mut QueuePairs,
    link: LinkId,
    class: FrameClass,
    sequence: u32,
) -> FrameHeader {
    let reserve = &mut queue_pairs.reserve[link.row()];
    reserve.returned = reserve.earned;
    let consumed = reserve.earned;
    let queue = if reserve.queues == 1 { 0 } else { most_owed(queue_pairs, link) };
    let flow = &mut queue_pairs.flow[link.queue_pair(queue).row()];
    flow.returned = flow.earned;
    FrameHeader {
        sequence: sequence.into(),
        credits: flow.earned.into(),
        reserve: consumed.into(),
        queue: queue as u8,
        class: class as u8,
    }
}

/// Queues that are owed a whole window take turns, so that none can starve the others.
#[cold]
#[inline(never)]
fn most_owed(queue_pairs: &QueuePairs, link: LinkId) -> usize {
    let flows = &queue_pairs.flow[queue_pairs.rows(link)];
    let turn = usize::from(queue_pairs.reserve[link.row()].sent);
    let urgency = |&queue: &usize| match flows[queue].owed() {
        owed if owed >= flows[queue].window => u32::MAX,
        owed => owed,
    };
    (0..flows.len()).map(|step| (turn + step) % flows.len()).max_by_key(urgency).unwrap_or(0)
}

/// Copies a frame for failover. Credits bound these copies, so a full pool does not refuse them.
#[cold]
#[inline(never)]
fn keep(world: &mut World, queue_pair: QueuePairId, frame: Incoming<'_>) {
    let retained = &mut world.queue_pairs.retained[queue_pair.row()];
    let copy = world.vbufs.stage(&mut retained.staging, frame);
    retained.frames.push_back(copy.unwrap_or_else(|| frame.to_vec().into()));
}
