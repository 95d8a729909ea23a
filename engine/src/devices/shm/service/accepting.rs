//! Letting callers in, so that those who never prove the key keep nobody else out.

use std::io;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use super::handshake::Stage;
use super::timers::Timer;
use super::{Call, LISTENER, RETRY, Switchboard};
use crate::devices::shm::failure::Failure;
use crate::devices::shm::greeting::{Challenge, kind};
use crate::devices::shm::link::Slot;
use crate::handshake::PREAMBLE;
use crate::key::random;
use crate::wake::Bell;

/// The pause after an accept that failed.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// How many callers may be yet to prove the key. Others wait in the listener's backlog.
pub(super) const MAX_UNPROVEN: usize = 256;
/// How long such a caller keeps its place while others wait for one.
const GRACE: Duration = Duration::from_millis(250);

impl Switchboard {
    /// Takes the callers that wait, of which there is at least one.
    pub(super) fn accept(&mut self, now: Instant) {
        if self.unproven.len() >= MAX_UNPROVEN {
            match self.unproven.first() {
                Some(&(began, slot)) if began + GRACE <= now => {
                    let call = self.calls.remove(&slot).expect("a listed caller has a call");
                    self.dismiss(slot, call);
                }
                _ => return self.pause(now + RETRY),
            }
        }
        let greeted = (self.unproven.len()..MAX_UNPROVEN).try_for_each(|_| self.greet());
        if greeted.is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock) {
            self.pause(now + ACCEPT_PAUSE);
        }
    }

    fn pause(&mut self, until: Instant) {
        self.port.unwatch(&self.listener);
        self.timers.set(Timer::Listen, until);
    }

    pub(super) fn resume(&mut self, now: Instant) {
        if self.port.watch(&self.listener, LISTENER, EventFlags::IN).is_err() {
            self.timers.set(Timer::Listen, now + ACCEPT_PAUSE);
        }
    }

    /// Challenges the next caller, or turns it away.
    fn greet(&mut self) -> io::Result<()> {
        self.spare = self.spare.take().or_else(|| Bell::new().ok());
        let socket = match self.listener.accept() {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock && self.spare.is_some() => {
                self.spare = None;
                let refused = self.listener.accept().map(|to| Failure::from(error).tell(&to));
                self.spare = Bell::new().ok();
                return refused;
            }
            accepted => accepted?,
        };
        match self.seat(&socket) {
            Ok(slot) => {
                let challenge: Challenge = random();
                // A caller that has gone already is noticed like any other.
                let _ = socket.send(&[&PREAMBLE, &[kind::CHALLENGE], &challenge], &[]);
                let began = self.begin(slot, socket, Stage::Dial(challenge)).began;
                self.unproven.insert((began, slot));
            }
            Err(failure) => failure.tell(&socket),
        }
        Ok(())
    }

    /// Hangs up on a caller that has been silent. It may be a peer that is stopped, which dials again
    /// when it runs and reads this.
    pub(super) fn dismiss(&mut self, slot: Slot, call: Call) {
        let _ = call.connection.socket.send(&[&PREAMBLE, &[kind::AGAIN]], &[]);
        self.hang_up(slot, call, None);
    }
}
