//! Giving up on a request: by cancelling it, at its deadline, or when its peer does not answer.

use tickwire_components::error::Error;
use tickwire_components::ids::{Id, Request};
use tickwire_components::memory::{Carried, Payload};
use tickwire_components::tables::requests::{Kind, Phase, Report};
use tickwire_components::wire::Record;

use super::one_sided::initiator;
use super::timers::Timer;
use super::{complete, sender, transfer};
use crate::world::World;

/// The longest abandoned send that is copied so that its buffer can go back.
const COPY_LIMIT: usize = 16 << 20;

/// Asks for a request to end soon. Its completion says whether it took effect.
pub fn cancel(world: &mut World, request: Request) -> Result<(), Error> {
    let state = world.requests.get(request).filter(|state| state.report != Report::Nobody);
    let state = state.ok_or(Error::StaleRequest)?;
    let unmatched = state.phase == Phase::Posted
        || state.kind.is_send()
        || matches!(state.kind, Kind::Flush | Kind::Access);
    if !unmatched || !complete::is_owed(world, request.row()) {
        return Err(Error::TooLate);
    }
    give_up(world, request.row(), Error::Cancelled);
    Ok(())
}

/// Ends a request with `error` if that can be done cleanly, and otherwise gives the peer a little
/// longer to settle it.
pub(crate) fn give_up(world: &mut World, row: usize, error: Error) {
    let (state, status) = (world.requests.state[row], world.requests.status[row]);
    let concluded =
        world.requests.transfer[row].as_ref().is_some_and(|transfer| transfer.ending.is_some());
    match state.phase {
        _ if state.kind == Kind::Access => return initiator::give_up(world, row, error),
        Phase::Posted => {
            world.posted.remove(&world.requests, row);
            // A disconnect lets matched messages finish, and has a time limit of its own.
            let impatient = matches!(error, Error::Cancelled | Error::TimedOut);
            complete::fail_unposted(world, row, error);
            if impatient && world.requests.state[row].phase == Phase::Ending {
                abandon_messages_later(world, row);
            }
            return;
        }
        Phase::Queued | Phase::Prepared if !concluded => {
            dequeue(world, row);
            return match state.phase {
                Phase::Prepared => transfer::conclude(world, row, Err(error)),
                _ => complete::fail(world, row, error),
            };
        }
        Phase::Waiting => return complete::fail(world, row, error),
        Phase::Announced if !concluded && transfer::of(world, row).withdrawal.is_none() => {
            transfer::of(world, row).withdrawal = Some(error);
            let (context, send) = (status.context.0.into(), world.requests.id(row).to_bits());
            world.say(status.source, Record::Withdraw { context, tag: status.tag.0, send });
        }
        Phase::Ending => return abandon_messages_later(world, row),
        _ => {}
    }
    abandon_later(world, row);
}

/// Makes sure that a request completes within `peer.cancel_timeout`.
pub(crate) fn abandon_later(world: &mut World, row: usize) {
    world.timers.after(world.tuning.cancel_timeout, Timer::Abandon(world.requests.id(row)));
}

/// Does so for each message that a receive of many still waits for. This visits the whole table.
fn abandon_messages_later(world: &mut World, parent: usize) {
    let (requests, parent) = (&world.requests, world.requests.id(parent).to_bits());
    let awaited = requests.unfinished().filter(|&row| {
        requests.state[row].kind == Kind::OneOfMany
            && requests.related[row] == parent
            && complete::is_owed(world, row)
    });
    for row in awaited.collect::<Vec<_>>() {
        abandon_later(world, row);
    }
}

fn dequeue(world: &mut World, row: usize) {
    let status = world.requests.status[row];
    let outbox = &mut world.endpoints.outbox[status.source.row()];
    // Deadlines take the oldest, and cancels mostly the newest.
    if outbox.queue.pop_front_if(|first| *first as usize == row).is_none()
        && let Some(position) = outbox.queue.iter().rposition(|&queued| queued as usize == row)
    {
        outbox.queue.remove(position);
    }
    sender::offer_room(world, status.source);
    world.schedule(status.source);
}

/// Completes a request that is still under way. The row lives on, unseen, until the peer has
/// answered or gone, and keeps the buffer if that is within the peer's reach.
pub(crate) fn abandon(world: &mut World, row: usize) {
    if world.requests.state[row].kind == Kind::Access {
        return initiator::abandon(world, row);
    }
    let (peer, requests) = (world.requests.status[row].source, &mut world.requests);
    let (payload, transfer) = (&mut requests.payload[row], requests.transfer[row].as_mut());
    if payload.is_borrowed() {
        return;
    }
    let ending = transfer.as_ref().and_then(|transfer| transfer.ending.clone()?.err());
    let buffer = if transfer.as_ref().is_some_and(|transfer| transfer.exposures > 0) {
        Payload::default()
    } else if requests.state[row].kind.is_send() {
        let copy = (payload.len() <= COPY_LIMIT).then(|| payload.duplicate());
        copy.map(|copy| std::mem::replace(payload, copy)).unwrap_or_default()
    } else {
        // With no buffer, the rest of the message is neither asked for nor stored.
        if let Some(transfer) = transfer {
            transfer.wanted.end = transfer.wanted.start;
        }
        std::mem::take(payload)
    };
    complete::early(world, row, ending.unwrap_or(Error::Abandoned(peer)), buffer);
}
