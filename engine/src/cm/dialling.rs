//! Our dials. Each makes attempts, at one target after another, until its route has a link or its
//! time is up.

use std::collections::VecDeque;
use std::time::Duration;

use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tickwire_components::error::{Cause, Fault, FaultExt};
use tickwire_components::ids::Identity;
use tickwire_components::link::{PathId, Ticket};
use tickwire_components::time::Time;

use super::manager::{Connection, State, Timer};
use super::message::{Body, Challenge, Dismissal, decode, encode};
use super::system::{Whose, system_fault};
use super::{Carrier, ConnectError, ConnectionId, Event, Hello, Liveness, Manager, Route};

/// The first wait before something is tried again. It doubles each time.
const FIRST_BACK_OFF: Duration = Duration::from_millis(2);

/// The longest wait between two attempts on streams.
const MAX_BACK_OFF: Duration = Duration::from_millis(100);

/// An order to connect.
#[derive(Clone, Debug)]
pub struct Dial<T, O> {
    /// The engine to reach.
    pub peer: Identity,
    /// The path that the link is for.
    pub path: PathId,
    /// To be reported with the link, at both ends.
    pub ticket: Ticket,
    /// Where the peer may listen, best first.
    pub targets: Vec<T>,
    /// What we bring to the link.
    pub offer: O,
}

/// A dial that has neither a link nor a verdict yet.
pub(super) struct Pending<T, O> {
    ticket: Ticket,
    offer: O,
    /// The one being tried, and those left.
    targets: VecDeque<T>,
    deadline: Time,
    back_off: Duration,
    /// The most telling failure so far.
    fault: Option<Fault>,
    /// The connection that tries now, up to the end of its set-up.
    pub attempt: Option<ConnectionId>,
}

impl<T, O> Pending<T, O> {
    fn next_back_off(&mut self, longest: Duration) -> Duration {
        let pause = self.back_off.min(longest);
        self.back_off = 2 * pause;
        pause
    }
}

impl<C: Carrier, O: Clone + Serialize + DeserializeOwned> Manager<C, O> {
    /// Starts a dial, unless its route has one or a link already. It ends with an established
    /// connection on the route, whichever end dialled that, or with [`Event::DialFailed`].
    pub fn dial(&mut self, dial: Dial<C::Target, O>) {
        let Dial { peer, path, ticket, targets, offer } = dial;
        let route = Route { peer, path, round: ticket.round };
        let holder = self.routes.get(&route).map(|id| &self.connections[id].state);
        if matches!(holder, Some(State::Established(_))) || self.dials.contains_key(&route) {
            return;
        }
        let pending = Pending {
            ticket,
            offer,
            targets: targets.into(),
            deadline: self.now + self.options.timeout,
            back_off: FIRST_BACK_OFF,
            fault: None,
            attempt: None,
        };
        self.dials.insert(route, pending);
        self.timers.set(Timer::Dial(route), self.now);
    }

    /// Makes a dial's next attempt, or gives the dial up.
    pub(super) fn attempt(&mut self, route: Route) {
        // Dials that may wait for ever go one at a time, so that a stopped peer costs one socket
        // however often the engine gives up on it and starts again.
        let unlimited = self.options.liveness == Liveness::Kernel;
        if self.routes.contains_key(&route)
            || unlimited && self.first_dial(route.peer) != Some(route)
        {
            return;
        }
        let id = self.next_id();
        let Some(dial) = self.dials.get_mut(&route).filter(|dial| dial.attempt.is_none()) else {
            return;
        };
        if unlimited {
            // Whatever has put this dial off has shown that the peer lives.
            dial.deadline = self.now + self.options.timeout;
        }
        let Some(target) = dial.targets.front().filter(|_| self.now < dial.deadline) else {
            let cause = if dial.targets.is_empty() { Cause::Unreachable } else { Cause::TimedOut };
            let fault = dial.fault.take().unwrap_or_else(|| cause.into());
            let ticket = dial.ticket;
            self.settle(route);
            return self.events.push_back(Event::DialFailed { route, ticket, fault });
        };
        let channel = match self.carrier.connect(id, target) {
            Ok(channel) => channel,
            Err(ConnectError::Busy) => return self.attempt_later(route),
            Err(ConnectError::Failed(fault)) => return self.attempt_failed(route, fault),
        };
        // A target that swallows packets must leave time for the others.
        let deadline = self.now + (dial.deadline - self.now) / dial.targets.len() as u32;
        dial.attempt = Some(id);
        let name = u128::from_le_bytes(self.draw()) as u64;
        self.insert(id, channel, State::Calling);
        self.identify(id, route, name);
        self.connection(id).deadline = deadline;
        self.call(id);
    }

    fn first_dial(&self, peer: Identity) -> Option<Route> {
        self.dials.range(Route::all_to(peer)).next().map(|(&route, _)| route)
    }

    /// Forgets a route's dial, if it has one, and lets the peer's next have its turn.
    pub(super) fn settle(&mut self, route: Route) {
        self.timers.cancel(Timer::Dial(route));
        if self.dials.remove(&route).is_some()
            && self.options.liveness == Liveness::Kernel
            && let Some(next) = self.first_dial(route.peer)
        {
            self.timers.set(Timer::Dial(next), self.now);
        }
    }

    fn call(&mut self, id: ConnectionId) {
        self.send(id, Body::Call(Challenge::default()));
        self.check_attempt_later(id);
    }

    fn check_attempt_later(&mut self, id: ConnectionId) {
        let interval = self.probe_interval();
        let Connection { route, deadline, .. } = self.connections[&id];
        let pause = match self.dials.get_mut(&route) {
            Some(dial) if !C::RELIABLE => dial.next_back_off(interval),
            _ => interval,
        };
        self.timers.set(Timer::Connection(id), deadline.min(self.now + pause));
    }

    /// Looks at an attempt that has not been accepted yet.
    pub(super) fn check_attempt(&mut self, id: ConnectionId) {
        let connection = self.connections.get_mut(&id).expect("a timer has a connection");
        if self.carrier.may_be_stopped(&connection.channel) {
            connection.deadline = self.now + self.options.timeout;
        }
        if self.now >= connection.deadline {
            let (far_end, advice) =
                (self.carrier.describe(&connection.channel), self.options.advice);
            let detail = format!("no answer from {far_end} within peer.timeout: {advice}");
            self.lost(id, Fault::new(Cause::TimedOut, detail));
        } else if C::RELIABLE {
            self.check_attempt_later(id);
        } else {
            // Whichever message was lost, a new call brings a fresh challenge and a new request.
            self.call(id);
        }
    }

    /// Acts on the acceptor's answer to an attempt.
    pub(super) fn answered(&mut self, id: ConnectionId, body: Body<'_>) -> Result<(), Cause> {
        let connection = self.connections.get_mut(&id).expect("the connection was just found");
        let Connection { route, name, .. } = *connection;
        let dial = self.dials.get_mut(&route).expect("an attempt has a dial");
        match (&connection.state, body) {
            (State::Requesting, Body::Challenge(_)) if C::RELIABLE => return Err(Cause::Protocol),
            (_, Body::Challenge(challenge)) => {
                // The right peer is there, so this target gets all the time that is left.
                connection.deadline = connection.deadline.max(dial.deadline);
                // Any copy of the request may be the one accepted, so all carry the same offer.
                if let (State::Calling, Some(make)) = (&connection.state, self.late_offer) {
                    dial.offer = make(&self.carrier, &connection.channel);
                }
                connection.state = State::Requesting;
                let (Ticket { round, resume }, path) = (dial.ticket, route.path.0);
                let offer = &encode(&dial.offer);
                self.send(id, Body::Request { challenge, path, round, resume, offer });
            }
            (State::Requesting, Body::Accept(offer)) => {
                let ours = Hello {
                    from: self.options.identity,
                    to: route.peer,
                    ticket: dial.ticket,
                    path: route.path,
                    name,
                    offer: dial.offer.clone(),
                };
                let theirs = ours.answer(decode(offer)?);
                connection.state = State::SettingUp(None);
                self.routes.insert(route, id);
                self.check_set_up_later(id);
                self.events.push_back(Event::Accepted { id, ours, theirs });
            }
            (State::Requesting, Body::Refused(reason)) => self.lost(id, reason.fault()),
            // On datagrams the attempt goes on under its name, and its timer repeats it. A new name
            // would let a delayed copy of the old request make a second link.
            (State::Requesting, Body::Again) if !C::RELIABLE => {}
            // An acceptor may probe before its acceptance has got through.
            (State::Requesting, Body::Ping(_)) if !C::RELIABLE => {}
            // After `End` the acceptor has had a connection of this name, and takes it no more.
            (State::Requesting, Body::Again | Body::End(_)) => self.abandon(id),
            _ => return Err(Cause::Protocol),
        }
        Ok(())
    }

    /// Acts on a refusal that came without a proof.
    pub(super) fn dismissed(&mut self, id: ConnectionId, why: Dismissal) {
        let fault = match why {
            Dismissal::Late => return self.abandon(id),
            Dismissal::WrongKey => Cause::WrongKey.into(),
            Dismissal::WrongEngine => {
                let far_end = self.carrier.describe(&self.connections[&id].channel);
                let detail = format!("another engine than the one meant answers at {far_end}");
                Fault::new(Cause::Unreachable, detail)
            }
            Dismissal::System(code @ 1..4096) => {
                system_fault(Errno::from_raw_os_error(code.into()), Whose::Peers)
            }
            Dismissal::System(_) => Cause::Protocol.into(),
        };
        self.lost(id, fault);
    }

    /// Drops an attempt, and makes another at the same target shortly.
    fn abandon(&mut self, id: ConnectionId) {
        if let Some(route) = self.remove(id, Cause::Closed) {
            self.attempt_later(route);
        }
    }

    fn attempt_later(&mut self, route: Route) {
        if let Some(dial) = self.dials.get_mut(&route) {
            let due = self.now + dial.next_back_off(MAX_BACK_OFF);
            self.timers.set(Timer::Dial(route), due.min(dial.deadline));
        }
    }

    /// Goes on to a dial's next target.
    pub(super) fn attempt_failed(&mut self, route: Route, fault: Fault) {
        let Some(dial) = self.dials.get_mut(&route) else { return };
        dial.targets.pop_front();
        if let Cause::LinkFailed | Cause::Exhausted = fault.cause() {
            // These come from the right peer or from our own host, so no other target would help.
            dial.targets.clear();
            dial.fault = None;
        }
        if dial.fault.as_ref().is_none_or(|known| known.cause() == Cause::Unreachable) {
            dial.fault = Some(fault);
        }
        self.timers.set(Timer::Dial(route), self.now);
    }

    /// Fails the attempts that use a datagram channel, where there is no name to go by.
    pub(super) fn fail_attempts_on(&mut self, channel: &C::Channel, cause: Cause) {
        let attempts = self.dials.values().filter_map(|dial| dial.attempt);
        let failed = Vec::from_iter(attempts.filter(|id| self.connections[id].channel == *channel));
        failed.into_iter().for_each(|id| self.lost(id, cause.into()));
    }
}
