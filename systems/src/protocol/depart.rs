//! Parting from peers: draining, aborting, and failing what a departed peer leaves behind.

use tickwire_components::error::{Cause, Error, Fault, MEMORY_REMEDY};
use tickwire_components::ids::{Id, LinkId, Peer, Request};
use tickwire_components::link::Closing;
use tickwire_components::tables::endpoints::Standing;
use tickwire_components::tables::reports::Notice;
use tickwire_components::tables::requests::{Kind, Phase, Report};
use tickwire_components::tables::session::{Farewell, Session};
use tickwire_components::wire::Record;

use super::timers::Timer;
use super::{Violation, cancel, complete, deliver, failover, one_sided, transfer};
use crate::device::Device;
use crate::operations;
use crate::world::World;

/// Starts to part from a peer. `Linger` first lets accepted sends and matched receives finish. The
/// request completes once the links are closed, with an error if a message may not have arrived.
pub fn disconnect<D: Device>(
    world: &mut World,
    devices: &mut [D],
    (peer, how): (Peer, Closing),
    report: Report,
    token: u64,
) -> Result<Request, Error> {
    let standing = world.endpoints.standing(peer);
    if standing == Standing::Gone {
        return Err(world.endpoints.gone(peer));
    }
    let request = operations::wait_on(world, peer, (Kind::Disconnect, report), token)?;
    world.endpoints.session(peer).disconnects.push(request);
    if how == Closing::Abort || standing == Standing::Known {
        // A dial may be under way, and its link must not start a new conversation.
        world.endpoints.session(peer).spent_round |= standing != Standing::Known;
        world.timers.after(world.tuning.cancel_timeout, Timer::Close(peer));
        part(world, devices, peer, Cause::Disconnected.into(), Closing::Abort);
    } else if standing != Standing::Draining {
        world.endpoints.outbox[peer.row()].standing = Standing::Draining;
        world.timers.after(world.tuning.close_timeout, Timer::Close(peer));
        world.work.draining.push(peer);
        world.schedule_extras(peer);
        for row in requests_of(world, peer) {
            if world.requests.state[row].phase == Phase::Posted {
                cancel::give_up(world, row, Error::PeerGone(peer, Cause::Disconnected.into()));
            }
        }
        for send in deliver::drop_announcements(world, peer) {
            world.say(peer, Record::Declined { send: send.to_bits() });
        }
    }
    Ok(request)
}

/// Takes each draining peer as far towards its end as it can go now.
pub(crate) fn drain<D: Device>(world: &mut World, devices: &mut [D]) {
    let mut draining = std::mem::take(&mut world.work.draining);
    draining.retain(|&peer| {
        if world.endpoints.standing(peer) == Standing::Draining && is_quiet(world, peer) {
            say_farewell(world, devices, peer);
        }
        world.endpoints.standing(peer) == Standing::Draining
    });
    world.work.draining = draining;
}

fn is_quiet(world: &mut World, peer: Peer) -> bool {
    let queued = !world.endpoints.outbox[peer.row()].queue.is_empty();
    let session = world.endpoints.session(peer);
    let sending =
        queued || session.epochs.iter().any(|epoch| epoch.open > 0 || epoch.flush.is_some());
    let receiving = session.receiving > 0
        || session.assembly.as_ref().is_some_and(|part| part.receive.is_some());
    !sending
        && !receiving
        && !session.rails.is_empty()
        && session.records.is_empty()
        && session.resend.is_empty()
        && one_sided::is_quiet(world, peer)
}

fn say_farewell<D: Device>(world: &mut World, devices: &mut [D], peer: Peer) {
    let (sent, inbox) =
        (world.endpoints.outbox[peer.row()].messages, world.endpoints.inbox[peer.row()]);
    let session = world.endpoints.session(peer);
    match session.farewell {
        // Closed links cannot fail over, so with several the peer must have everything first.
        Farewell::Working if sent > 0 && session.paths.len() > 1 => {
            session.farewell = Farewell::Confirming;
            world.say(peer, Record::Flush { flush: Request::NONE.to_bits() });
        }
        Farewell::Confirming => {}
        Farewell::Working | Farewell::Confirmed => {
            session.farewell =
                Farewell::Speaking { confirmed: session.farewell == Farewell::Confirmed };
            world.say(peer, Record::Bye { messages: inbox.messages - u64::from(inbox.assembling) });
        }
        Farewell::Speaking { .. } => {
            part(world, devices, peer, Cause::Disconnected.into(), Closing::Linger)
        }
    }
}

/// Takes the answer to a draining disconnect's flush.
pub(crate) fn confirmed(world: &mut World, peer: Peer) {
    let farewell = &mut world.endpoints.session(peer).farewell;
    if *farewell == Farewell::Confirming {
        *farewell = Farewell::Confirmed;
    }
}

/// Takes a peer's `Bye`, which says how many of our messages it has had.
pub(crate) fn farewell<D: Device>(world: &mut World, devices: &mut [D], peer: Peer, messages: u64) {
    if messages != world.endpoints.outbox[peer.row()].messages {
        world.endpoints.session(peer).loss = Some(Error::PeerGone(peer, Cause::Closed.into()));
    }
    part(world, devices, peer, Cause::Closed.into(), Closing::Abort);
}

/// Whether a peer closed in good order after receiving every message that was accepted for it.
pub(crate) fn left_with_everything(world: &World, peer: Peer) -> bool {
    let closed = |session: &Session| {
        session.fault.as_ref().is_some_and(|fault| fault.cause() == Cause::Closed)
    };
    world.endpoints.standing(peer) == Standing::Gone
        && world
            .endpoints
            .session_of(peer)
            .is_some_and(|session| closed(session) && session.loss.is_none())
}

/// Fails a peer that has broken the protocol.
#[cold]
pub(crate) fn violation<D: Device>(
    world: &mut World,
    devices: &mut [D],
    peer: Peer,
    violation: Violation,
) {
    let fault = if violation == Violation::UNKEPT {
        let remedy = format_args!("receive sooner, or else {MEMORY_REMEDY}");
        Fault::new(Cause::Exhausted, format_args!("it sent {}: {remedy}", violation.0))
    } else {
        Fault::new(Cause::Protocol, format_args!("it sent {}", violation.0))
    };
    leave(world, devices, peer, fault);
}

/// Fails a peer for the loss of a rail whose frames were not kept.
pub(crate) fn doom<D: Device>(world: &mut World, devices: &mut [D], peer: Peer) {
    let fault = world.endpoints.session(peer).fault.take();
    leave(world, devices, peer, fault.unwrap_or(Cause::LinkFailed.into()));
}

/// Fails a peer that has gone without a farewell.
pub(crate) fn leave<D: Device>(world: &mut World, devices: &mut [D], peer: Peer, fault: Fault) {
    if world.endpoints.standing(peer) == Standing::Gone {
        return;
    }
    // A quick peer hangs up on our `Bye` before our next tick does.
    let session = world.endpoints.session(peer);
    let answered = matches!(session.farewell, Farewell::Speaking { .. })
        && session.records.is_empty()
        && matches!(fault.cause(), Cause::Died | Cause::Closed);
    let fault =
        if answered && fault.cause() == Cause::Died { Cause::Disconnected.into() } else { fault };
    tracing::info!(?peer, %fault, "a peer is gone");
    if !answered {
        doubt_delivery(world, peer, &fault);
    }
    part(world, devices, peer, fault, Closing::Abort);
}

/// Notes that a fault may have cost a message, unless the peer has confirmed that it has them all.
pub(crate) fn doubt_delivery(world: &mut World, peer: Peer, fault: &Fault) {
    let sent = world.endpoints.outbox[peer.row()].messages > 0;
    let session = world.endpoints.session(peer);
    let confirmed =
        matches!(session.farewell, Farewell::Confirmed | Farewell::Speaking { confirmed: true });
    if sent && !confirmed {
        session.loss = Some(Error::PeerGone(peer, fault.clone()));
    }
}

fn part<D: Device>(world: &mut World, devices: &mut [D], peer: Peer, fault: Fault, how: Closing) {
    let error = Error::PeerGone(peer, fault.clone());
    for link in world.endpoints.session(peer).rails.clone() {
        failover::close(world, devices, link, how);
    }
    let outbox = &mut world.endpoints.outbox[peer.row()];
    let was = std::mem::replace(&mut outbox.standing, Standing::Gone);
    (outbox.copied, outbox.eager_below) = (0, 0);
    outbox.queue.clear();

    one_sided::peer_left(world, peer, &error);
    let old = std::mem::take(world.endpoints.session(peer));
    old.resend.into_iter().for_each(|frame| world.vbufs.unstage(frame));
    *world.endpoints.session(peer) = Session {
        paths: old.paths,
        closing: old.closing,
        disconnects: old.disconnects,
        spent_round: old.spent_round,
        farewell: old.farewell,
        loss: old.loss,
        fault: Some(fault.clone()),
        ..Session::default()
    };
    // A peer that was only known has no request, and closing an engine must not scan for each.
    if was != Standing::Known {
        fail_requests(world, peer, &error);
        transfer::peer_left(world, devices, peer);
        deliver::drop_announcements(world, peer);
    }
    // A later conversation's dial may have been waiting for this one.
    world.work.chores |= !world.work.dials.is_empty();
    world.counters.poll.peers_left += 1;
    world.notify(peer, Notice::Left(fault));
    retire_if_closed(world, peer);
}

fn requests_of(world: &World, peer: Peer) -> Vec<usize> {
    world.requests.unfinished().filter(|&row| world.requests.status[row].source == peer).collect()
}

fn fail_requests(world: &mut World, peer: Peer, error: &Error) {
    let mut flushes = Vec::new();
    for row in requests_of(world, peer) {
        let state = world.requests.state[row];
        let transfer = world.requests.transfer[row].as_ref();
        let settled = transfer.is_some_and(|transfer| transfer.ending.is_some());
        if state.kind.is_send() && !settled {
            world.endpoints.session(peer).loss = Some(error.clone());
        }
        match (state.kind, state.phase) {
            (Kind::Flush, _) => flushes.push(row),
            (Kind::Disconnect | Kind::Claim | Kind::Access, _)
            | (_, Phase::Starved | Phase::Ending | Phase::Done) => {}
            (_, Phase::Posted) => cancel::give_up(world, row, error.clone()),
            _ if transfer.is_some() => {
                transfer::conclude(world, row, Err(error.clone()));
                cancel::abandon_later(world, row);
            }
            _ => complete::fail(world, row, error.clone()),
        }
    }
    let result = if left_with_everything(world, peer) { Ok(()) } else { Err(error.clone()) };
    flushes.into_iter().for_each(|row| complete::end(world, row, result.clone()));
}

/// Notes a possible loss, if this link failed while it was delivering a disconnect's last frames.
pub(crate) fn linger_failed(world: &mut World, link: LinkId, fault: &Fault) {
    let (peer, lingering) =
        (world.queue_pairs.link(link).peer, world.queue_pairs.link(link).lingering);
    // A peer that has our farewell hangs up, perhaps before its acknowledgement is here.
    if lingering && !matches!(fault.cause(), Cause::Closed | Cause::Died) {
        doubt_delivery(world, peer, fault);
    }
}

/// Frees a link that its device has finished with.
pub(crate) fn link_closed<D: Device>(world: &mut World, devices: &mut [D], link: LinkId) {
    transfer::link_closed(world, devices, link);
    let closed = world.queue_pairs.link[link.row()].take();
    world.completions.links.release(link);
    if let Some(peer) = closed.map(|link| link.peer).filter(|&peer| peer != Peer::NONE) {
        world.endpoints.session(peer).closing.retain(|closing| *closing != link);
        if world.endpoints.standing(peer) == Standing::Gone {
            retire_if_closed(world, peer);
        }
    }
}

fn retire_if_closed(world: &mut World, peer: Peer) {
    if world.endpoints.session(peer).closing.is_empty() {
        end_disconnects(world, peer);
        world.endpoints.retire(peer);
    }
}

fn end_disconnects(world: &mut World, peer: Peer) {
    let session = world.endpoints.session(peer);
    let result = session.loss.clone().map_or(Ok(()), Err);
    for request in std::mem::take(&mut session.disconnects) {
        if world.requests.get(request).is_some_and(|state| state.phase == Phase::Waiting) {
            complete::end(world, request.row(), result.clone());
        }
    }
}

/// Cuts short a disconnect that has run out of time.
pub(crate) fn stop_waiting<D: Device>(world: &mut World, devices: &mut [D], peer: Peer) {
    let session = world.endpoints.session(peer);
    (session.loss, session.spent_round) = (Some(Error::TimedOut), true);
    end_disconnects(world, peer);
    if world.endpoints.standing(peer) != Standing::Gone {
        return part(world, devices, peer, Cause::Disconnected.into(), Closing::Abort);
    }
    for link in world.endpoints.session(peer).closing.clone() {
        if let Some(state) = &mut world.queue_pairs.link[link.row()]
            && std::mem::take(&mut state.lingering)
        {
            devices[usize::from(state.device.0)].close(link, Closing::Abort);
            world.work.awake.insert(state.device);
        }
    }
}
