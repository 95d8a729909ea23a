//! Our dials: each tries the peer's addresses in turn, and gives way to a dial that crosses it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tickwire_components::error::{Cause, Fault};
use tickwire_components::link::Ticket;

use super::reach::Call;
use super::{Keeper, Notice, Stop};
use crate::devices::verbs::address::{Path, Section};
use crate::devices::verbs::connection::LocalEnd;
use crate::devices::verbs::work_id::Serial;
use crate::handshake::Route;
use crate::shortage::SystemError;

const CROSSED_PAUSE: Duration = Duration::from_millis(50);

enum State {
    /// Its next call is among the keeper's `next_calls`.
    Due,
    Calling(Serial),
    /// The peer's dial was accepted in its place. It goes on if that comes to nothing.
    Parked,
}

/// A dial that has neither a link nor a verdict yet.
pub struct Dialling {
    pub ticket: Ticket,
    pub near: LocalEnd,
    pub deadline: Instant,
    /// The one being tried, and those left.
    calls: VecDeque<Call>,
    state: State,
    /// The most telling failure so far.
    fault: Option<Fault>,
}

impl Dialling {
    /// The address being called, for a fault's text.
    pub fn callee(&self) -> String {
        self.calls.front().map_or_else(String::new, |call| call.to.to_string())
    }

    fn note(&mut self, fault: Fault) {
        if self.fault.as_ref().is_none_or(|known| known.cause() == Cause::Unreachable) {
            self.fault = Some(fault);
        }
    }
}

impl Keeper {
    pub(super) fn dial(&mut self, route: Route, ticket: Ticket, address: &[u8]) {
        let state = match self.arbiter.dial(route) {
            true => State::Due,
            false if self.accepting.contains(&route) && !self.dials.contains_key(&route) => {
                State::Parked
            }
            // It has a dial or a link already.
            false => return,
        };
        let parked = matches!(state, State::Parked);
        match self.plan(route, ticket, address, state) {
            Ok(dial) => {
                self.dials.insert(route, dial);
                if !parked {
                    self.next_calls.set(route, Instant::now());
                }
            }
            Err(fault) => {
                if !parked {
                    self.arbiter.release(route);
                }
                self.notify(Notice::DialFailed(route, ticket, fault));
            }
        }
    }

    fn plan(
        &self,
        route: Route,
        ticket: Ticket,
        address: &[u8],
        state: State,
    ) -> Result<Dialling, Fault> {
        let section = Section::decode(address).ok_or(Cause::Protocol)?;
        let path = Path::from_id(route.path, self.local.identity, route.peer);
        let far = section.ports.get(usize::from(path.far)).ok_or(Cause::Protocol)?;
        let calls = self.reach.calls(&section.listeners, far.gid.ip());
        if calls.is_empty() {
            let why =
                "net.include and net.exclude allow none of the addresses for its verbs handshake";
            return Err(Fault::new(Cause::Unreachable, why));
        }
        let (near, deadline) =
            (LocalEnd::new(&self.local, path)?, Instant::now() + self.local.timeout);
        Ok(Dialling { ticket, near, deadline, calls: calls.into(), state, fault: None })
    }

    /// Makes the calls that are due, and says when the next one is.
    pub(super) fn drive_dials(&mut self, now: Instant) -> Option<Instant> {
        while let Some(route) = self.next_calls.take_due(now) {
            if let Some(dial) = self.dials.remove(&route) {
                self.call(route, dial, now);
            }
        }
        self.next_calls.next()
    }

    fn call(&mut self, route: Route, mut dial: Dialling, now: Instant) {
        while let Some(&call) = dial.calls.front()
            && now < dial.deadline
        {
            // An address that swallows packets must leave time for the others.
            let deadline = now + (dial.deadline - now) / dial.calls.len() as u32;
            match call.start().and_then(|stream| self.open_session(stream, Some(route), deadline)) {
                Ok(serial) => {
                    dial.state = State::Calling(serial);
                    self.dials.insert(route, dial);
                    return;
                }
                Err(error) => {
                    let cause = match error.raw_os_error() {
                        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM) => Cause::Exhausted,
                        _ => Cause::Unreachable,
                    };
                    dial.note(Fault::new(
                        cause,
                        SystemError::os(format_args!("calling {}", call.to), error),
                    ));
                    dial.calls.pop_front();
                }
            }
        }
        self.arbiter.release(route);
        let fault = dial.fault.unwrap_or_else(|| Cause::TimedOut.into());
        self.notify(Notice::DialFailed(route, dial.ticket, fault));
    }

    /// The session of our dial has ended without a link.
    pub(super) fn attempt_failed(&mut self, route: Route, stop: &Stop) {
        let Some(dial) = self.dials.get_mut(&route) else { return };
        dial.state = State::Due;
        self.next_calls.set(route, Instant::now());
        match stop {
            Stop::Crossed => self.next_calls.set(route, Instant::now() + CROSSED_PAUSE),
            // These come from the right peer or from our own adapter: no other address will help.
            Stop::Fault(fault) | Stop::Told(fault)
                if matches!(fault.cause(), Cause::LinkFailed | Cause::Exhausted) =>
            {
                dial.fault = Some(fault.clone());
                dial.calls.clear();
            }
            Stop::Fault(fault) | Stop::Told(fault) => {
                dial.note(fault.clone());
                dial.calls.pop_front();
            }
        }
    }

    /// The peer's dial of the route has been accepted.
    pub(super) fn give_way(&mut self, route: Route) {
        self.accepting.insert(route);
        let Some(dial) = self.dials.get_mut(&route) else { return };
        self.next_calls.remove(route);
        if let State::Calling(serial) = std::mem::replace(&mut dial.state, State::Parked) {
            self.sessions.remove(&serial);
            self.deadlines.remove(serial);
        }
    }

    /// The route's link, or the peer's accepted dial of it, has ended.
    pub(super) fn release(&mut self, route: Route) {
        self.arbiter.release(route);
        self.accepting.remove(&route);
        if let Some(dial) = self.dials.get_mut(&route) {
            self.arbiter.dial(route);
            dial.state = State::Due;
            self.next_calls.set(route, Instant::now());
        }
    }
}
