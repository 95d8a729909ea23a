//! Receiving a message that has nothing ahead of it, straight from its device: the reverse of
//! [`inject`](crate::coalesce::inject).
//!
//! A caller that waits for one peer's next message need not poll every other, nor fill a batch. This
//! does for one frame what the systems do for a batch, if the frame holds just the wanted message. It
//! leaves any other frame in place, for a tick.

use tickwire_components::envelope::{Ordinal, Pattern, Status, StatusExt};
use tickwire_components::ids::Id;
use tickwire_components::memory::{Carried, Incoming, Outgoing};
use tickwire_components::tables::requests::{Kind, Phase, Requests};
use tickwire_components::wire::{FrameClass, FrameHeader, Run};

use crate::device::Frames;
use crate::world::World;
use crate::{credit_update, matching, refill_srq};

/// Receives into a slice. No receive is posted, and no message is kept.
#[inline(always)]
pub fn into_slice(
    world: &mut World,
    devices: &mut [impl Frames],
    pattern: &Pattern,
    buffer: &mut [u8],
) -> Option<Status> {
    let message = take(
        world,
        devices,
        pattern,
        #[inline(always)]
        |_, bytes| {
            let fits = bytes.len() <= buffer.len();
            if fits {
                Outgoing::from(buffer).append(bytes);
            }
            fits
        },
    );
    message.map(|(status, _)| status)
}

/// Completes the oldest of the receives that are posted in order, or says that it could not.
#[inline(always)]
pub fn into_oldest_receive(world: &mut World, devices: &mut [impl Frames]) -> bool {
    let Some(row) = world.posted.in_order().first().map(|&row| row as usize) else { return false };
    if world.requests.state[row].kind != Kind::Receive {
        return false;
    }
    let pattern = world.requests.pattern(row);
    let message = take(
        world,
        devices,
        &pattern,
        #[inline(always)]
        |requests, bytes| requests.payload[row].try_fill(bytes),
    );
    let Some(message) = message else { return false };
    world.posted.skip(1);
    let requests = world.requests.hot();
    (requests.status[row], requests.ordinal[row]) = message;
    requests.state[row].phase = Phase::Done;
    world.cq.report(&mut requests.state[row], row);
    true
}

/// Takes the next frame of the pattern's peer, if it is one matching message that `fill` has room for.
#[inline(always)]
fn take(
    world: &mut World,
    devices: &mut [impl Frames],
    pattern: &Pattern,
    fill: impl FnOnce(&mut Requests, Incoming<'_>) -> bool,
) -> Option<(Status, Ordinal)> {
    let World { endpoints, queue_pairs, requests, vbufs, work, counters, .. } = world;
    let (peer, mut columns) = (pattern.source, endpoints.view());
    if !columns.is_connected(peer) || columns.diverted[peer.row()] || columns.assembling[peer.row()]
    {
        return None;
    }
    // With several queue pairs the next frame could be on any.
    let (queue_pair, sequence) = (columns.route[peer.row()], columns.receive_sequence[peer.row()]);
    let device = &mut devices[usize::from(queue_pairs.device.get(queue_pair.row())?.0)];
    let (header, status) = device.take_next(
        queue_pair,
        #[inline(always)]
        |mut frame| {
            let (header, run) = (frame.read::<FrameHeader>()?, Run::read(&mut frame)?);
            let status = Status::new(peer, run.context, run.tag, run.len.into());
            let is_wanted = header.class == FrameClass::Ordered as u8
                && header.sequence.get() == sequence
                && (run.count, frame.len()) == (1, status.len)
                && pattern.matches(&status);
            (is_wanted && fill(requests, frame)).then_some((header, status))
        },
    )?;
    columns.receive_sequence[peer.row()] = sequence.wrapping_add(1);
    let ordinal = matching::count(&mut columns, &mut counters.matching, &status, 1);
    credit_update::apply((queue_pair.link(), &header), queue_pairs, endpoints, vbufs, work);
    if let Some(count) = refill_srq::spend(&mut queue_pairs.view(), queue_pair, work) {
        device.repost(queue_pair, count);
        counters.refill.batches += 1;
        counters.refill.buffers += u64::from(count);
    }
    counters.poll.frames += 1;
    counters.poll.batches += 1;
    Some((status, ordinal))
}
