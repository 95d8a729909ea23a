//! What each message of a handshake does to a call. `greeting` gives their order.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rustix::io::Errno;
use tickwire_components::error::Cause;
use tickwire_components::link::{LinkInfo, Ticket};

use super::{Call, Connection, Switchboard};
use crate::devices::shm::failure::Failure;
use crate::devices::shm::greeting::{Challenge, Meeting, kind};
use crate::devices::shm::layout::Side;
use crate::devices::shm::link::{Parts, Slot};
use crate::devices::shm::socket::Message;
use crate::handshake::{Hello, PREAMBLE, Route, Verdict, check_preamble};
use crate::key::random;
use crate::memory::MemoryFile;

/// A link, and the flag that tells it of its peer's end.
pub(super) type Joint = (Box<(LinkInfo, Parts)>, Arc<AtomicBool>);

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
    /// The same, and this message is to be sent with our descriptors.
    HandOver(Stage, Vec<u8>),
    Linked(Joint),
    /// The call is over, and the dialler is to make another.
    Again,
}

impl Switchboard {
    pub(super) fn step(
        &mut self,
        slot: Slot,
        call: &mut Call,
        message: Message,
    ) -> Result<Step, Failure> {
        let Message { bytes, mut descriptors } = message;
        let (&kind, body) = check_preamble(&bytes)?.split_first().ok_or(Cause::Protocol)?;
        let (local, Connection { socket, process }) = (&*self.local, &call.connection);
        let link = |meeting: &Meeting, file: &MemoryFile, descriptors: Vec<OwnedFd>| {
            let descriptors = descriptors.try_into().or(Err(Cause::Protocol))?;
            let gone = Arc::default();
            let link = meeting.link(local, file, descriptors, process.id, Arc::clone(&gone))?;
            Ok::<Joint, Failure>((Box::new(link), gone))
        };
        match (&mut call.stage, kind) {
            (&mut Stage::Challenge(route, ticket), kind::CHALLENGE) => {
                let hello = local.hello(route, ticket, u64::from_ne_bytes(random()), slot);
                let (challenge, sealed): (Challenge, _) = (random(), hello.seal(&local.key, body));
                match socket.send(&[&PREAMBLE, &[kind::DIAL], &challenge, &sealed], &[]) {
                    // If it hung up while we were stopped, its next message says to dial again.
                    Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => {}
                    Err(errno) => return Err(errno.into()),
                }
                Ok(Step::Next(Stage::Answer(Box::new(hello), challenge)))
            }
            (&mut Stage::Dial(challenge), kind::DIAL) => self.answer(slot, call, &challenge, body),
            (Stage::Answer(ours, challenge), kind::ACCEPT) => {
                let theirs = Hello::open(body, &local.key, challenge)?;
                let meeting = Meeting::new(Hello::clone(ours), theirs, Side::Dialler)?;
                let file = MemoryFile::adopt(descriptors.pop().ok_or(Cause::Protocol)?)?;
                let linked = link(&meeting, &file, descriptors)?;
                let message = [&PREAMBLE[..], &[kind::CONFIRM]].concat();
                Ok(Step::HandOver(Stage::Ready(Some(linked)), message))
            }
            (Stage::Answer(..), kind::AGAIN) => Ok(Step::Again),
            (Stage::Answer(..), kind::WRONG_KEY) => Err(Cause::WrongKey.into()),
            (Stage::Challenge(..) | Stage::Answer(..) | Stage::Ready(_), kind::REFUSED) => {
                Err(Failure::at_peer(body))
            }
            (Stage::Confirm(meeting, file), kind::CONFIRM) => {
                let linked = link(meeting, file, descriptors)?;
                socket.send(&[&PREAMBLE, &[kind::READY]], &[])?;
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
    ) -> Result<Step, Failure> {
        let (their_challenge, sealed): (&Challenge, _) =
            body.split_first_chunk().ok_or(Cause::Protocol)?;
        let theirs = Hello::open(sealed, &self.local.key, challenge)?;
        let route = theirs.route();
        let ours = self.local.hello(route, theirs.ticket, theirs.name, slot);
        let sealed = ours.seal(&self.local.key, their_challenge);
        let meeting = Meeting::new(ours, theirs, Side::Acceptor)?;
        if self.arbiter.incoming(route) == Verdict::Crossed {
            call.connection.socket.send(&[&PREAMBLE, &[kind::AGAIN]], &[])?;
            return Ok(Step::Again);
        }
        call.route = Some(route);
        self.unproven.remove(&(call.began, slot));
        // Our own dial gives way. The route stays wanted, in case this call comes to nothing.
        if let Some(own) = self.dials.get(&route.peer).and_then(|dials| dials.call)
            && self.calls.get(&own).is_some_and(|dial| dial.route == Some(route))
            && let Some(dial) = self.calls.remove(&own)
        {
            self.hang_up(own, dial, None);
            self.arbiter.linked(route);
        }
        call.connection.process = self.watch_process(slot, &call.connection.socket)?;
        let file = MemoryFile::new("tickwire-link", meeting.layout.size())?;
        let message = [&PREAMBLE[..], &[kind::ACCEPT], &sealed].concat();
        Ok(Step::HandOver(Stage::Confirm(Box::new(meeting), file), message))
    }
}
