//! What each message of a handshake does to a call. `greeting` gives their order.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tickwire_components::error::{Cause, Fault};
use tickwire_components::link::{LinkInfo, Ticket};

use super::{Attempt, Call, Switchboard};
use crate::devices::shm::greeting::{Challenge, Meeting, fault, kind, peer_exhausted};
use crate::devices::shm::layout::Side;
use crate::devices::shm::link::{Parts, Slot};
use crate::devices::shm::socket::Message;
use crate::handshake::{Hello, PREAMBLE, Route, Verdict, check_preamble};
use crate::key::random;
use crate::memory::MemoryFile;

/// A link, and the flag that tells it of its peer's end.
type Joint = (Box<(LinkInfo, Parts)>, Arc<AtomicBool>);

/// What a handshake waits for.
pub(super) enum Stage {
    Challenge(Route, Ticket),
    Answer(Box<Hello>, Challenge),
    Dial(Challenge),
    Confirm(Box<Meeting>, MemoryFile),
    Ready(Option<Joint>),
}

/// How a message moved a handshake on.
pub(super) enum Step {
    Next(Stage),
    Linked(Joint),
    Crossed,
}

impl Switchboard {
    pub(super) fn step(
        &mut self,
        slot: Slot,
        call: &mut Call,
        message: Message,
    ) -> Result<Step, Fault> {
        let Message { bytes, mut descriptors } = message;
        let (&kind, body) = check_preamble(&bytes)?.split_first().ok_or(Cause::Protocol)?;
        let (local, socket) = (&*self.local, &call.socket);
        let link = |meeting: &Meeting, file: &MemoryFile, descriptors: Vec<OwnedFd>| {
            let (descriptors, gone) =
                (descriptors.try_into().or(Err(Cause::Protocol))?, Arc::default());
            let link = meeting.link(file, descriptors, socket.peer_process(), Arc::clone(&gone));
            Ok::<Joint, Fault>((Box::new(link.map_err(fault)?), gone))
        };
        match (&mut call.stage, kind) {
            (&mut Stage::Challenge(route, ticket), kind::CHALLENGE) => {
                let hello = local.hello(route, ticket, u64::from_ne_bytes(random()), slot);
                let (challenge, sealed): (Challenge, _) = (random(), hello.seal(&local.key, body));
                socket
                    .send(&[&PREAMBLE, &[kind::DIAL], &challenge, &sealed], &[])
                    .map_err(fault)?;
                Ok(Step::Next(Stage::Answer(Box::new(hello), challenge)))
            }
            (&mut Stage::Dial(challenge), kind::DIAL) => self.answer(slot, call, &challenge, body),
            (Stage::Answer(ours, challenge), kind::ACCEPT) => {
                let theirs = Hello::open(body, &local.key, challenge)?;
                let meeting = Meeting::new(local, Hello::clone(ours), theirs, Side::Dialler)?;
                let file = MemoryFile::adopt(descriptors.pop().ok_or(Cause::Protocol)?);
                let linked = link(&meeting, &file.map_err(fault)?, descriptors)?;
                socket.send(&[&PREAMBLE, &[kind::CONFIRM]], &local.descriptors()).map_err(fault)?;
                Ok(Step::Next(Stage::Ready(Some(linked))))
            }
            (Stage::Answer(..), kind::CROSSED) => Ok(Step::Crossed),
            (Stage::Answer(..), kind::WRONG_KEY) => Err(Cause::WrongKey.into()),
            (Stage::Challenge(..) | Stage::Answer(..) | Stage::Ready(_), kind::EXHAUSTED) => {
                Err(peer_exhausted(body))
            }
            (Stage::Confirm(meeting, file), kind::CONFIRM) => {
                let linked = link(meeting, file, descriptors)?;
                socket.send(&[&PREAMBLE, &[kind::READY]], &[]).map_err(fault)?;
                Ok(Step::Linked(linked))
            }
            (Stage::Ready(linked), kind::READY) => {
                Ok(Step::Linked(linked.take().ok_or(Cause::Protocol)?))
            }
            _ => Err(Cause::Protocol.into()),
        }
    }

    /// Judges a caller's hello.
    fn answer(
        &mut self,
        slot: Slot,
        call: &mut Call,
        challenge: &Challenge,
        body: &[u8],
    ) -> Result<Step, Fault> {
        let (their_challenge, sealed): (&Challenge, _) =
            body.split_first_chunk().ok_or(Cause::Protocol)?;
        let theirs = Hello::open(sealed, &self.local.key, challenge)?;
        let route = theirs.route();
        let ours = self.local.hello(route, theirs.ticket, theirs.name, slot);
        let sealed = ours.seal(&self.local.key, their_challenge);
        let meeting = Meeting::new(&self.local, ours, theirs, Side::Acceptor)?;
        if self.arbiter.incoming(route) == Verdict::Crossed {
            call.socket.send(&[&PREAMBLE, &[kind::CROSSED]], &[]).map_err(fault)?;
            return Ok(Step::Crossed);
        }
        call.route = Some(route);
        // Our own dial gives way. Its wish stays, in case this call comes to nothing.
        if let Some(Attempt::Calling(own)) = self.wishes.get(&route).map(|wish| wish.attempt)
            && let Some(dial) = self.calls.remove(&own)
        {
            self.hang_up(own, dial, None);
            self.arbiter.linked(route);
        }
        let file = MemoryFile::new("tickwire-link", meeting.layout.size()).map_err(fault)?;
        let [doorbell, bell, pool] = self.local.descriptors();
        let descriptors = [doorbell, bell, pool, file.as_fd()];
        call.socket.send(&[&PREAMBLE, &[kind::ACCEPT], &sealed], &descriptors).map_err(fault)?;
        Ok(Step::Next(Stage::Confirm(Box::new(meeting), file)))
    }
}
