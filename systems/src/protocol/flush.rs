//! Flushes. One completes when the peer has answered it, and every earlier announced send has ended.

use tickwire_components::ids::{Id, Peer, Request};
use tickwire_components::tables::requests::Phase;
use tickwire_components::tables::session::{Epoch, Session};
use tickwire_components::wire::Record;

use super::{losses, receipts};
use crate::world::World;

fn current(session: &mut Session) -> &mut Epoch {
    if session.flushes.epochs.back().is_none_or(|epoch| epoch.flush.is_some()) {
        session.flushes.epochs.push_back(Epoch::default());
    }
    session.flushes.epochs.back_mut().expect("there is a current epoch")
}

/// Whether the peer may be asked for another flush. If not, its next answer changes that.
pub(crate) fn may_begin(world: &mut World, peer: Peer) -> bool {
    world.endpoints.session(peer).flushes.unanswered_flushes < world.tuning.bounds.questions
}

/// Ends the current epoch with a flush, and gives the record for it.
pub(crate) fn begin(world: &mut World, row: usize) -> Record {
    let (request, peer) = (world.requests.id(row), world.requests.status[row].source);
    world.requests.state[row].phase = Phase::Waiting;
    let session = world.endpoints.session(peer);
    current(session).flush = Some(request);
    session.flushes.unanswered_flushes += 1;
    Record::Flush { flush: request.to_bits() }
}

/// Counts an announced send into the current epoch, and returns that epoch's number.
pub(crate) fn send_began(world: &mut World, peer: Peer) -> u64 {
    let session = world.endpoints.session(peer);
    current(session).open += 1;
    session.flushes.first_epoch + session.flushes.epochs.len() as u64 - 1
}

/// Counts it out again.
pub(crate) fn send_ended(world: &mut World, peer: Peer, epoch: u64) {
    let session = world.endpoints.session(peer);
    session.flushes.epochs[(epoch - session.flushes.first_epoch) as usize].open -= 1;
    settle(world, peer);
}

/// Takes the peer's answer. [`Request::NONE`] is the flush of a draining disconnect.
pub(crate) fn answered(world: &mut World, peer: Peer, flush: Request, messages: u64) {
    receipts::confirm(world, peer, messages);
    // Answers come in the order of the questions.
    let session = world.endpoints.session(peer);
    if session
        .flushes
        .epochs
        .get(session.flushes.answered_epochs)
        .is_some_and(|next| next.flush == Some(flush))
    {
        session.flushes.answered_epochs += 1;
        session.flushes.unanswered_flushes -= 1;
        settle(world, peer);
    }
}

fn settle(world: &mut World, peer: Peer) {
    loop {
        let session = world.endpoints.session(peer);
        let is_answered = session.flushes.answered_epochs > 0;
        let Some(epoch) =
            session.flushes.epochs.pop_front_if(|epoch| epoch.open == 0 && is_answered)
        else {
            return;
        };
        session.flushes.answered_epochs -= 1;
        session.flushes.first_epoch += 1;
        let waiting = |flush: &Request| {
            world.requests.get(*flush).is_some_and(|state| state.phase == Phase::Waiting)
        };
        if let Some(flush) = epoch.flush.filter(waiting) {
            losses::end(world, flush.row(), Ok(()));
        }
    }
}
