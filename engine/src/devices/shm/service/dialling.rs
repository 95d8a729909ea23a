//! Our own dials: starting them, repeating them, and giving them up.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use tickwire_components::error::Fault;
use tickwire_components::ids::Identity;
use tickwire_components::link::{PathId, Ticket};
use tickwire_components::poll_batch::DeviceEvent;

use super::handshake::Stage;
use super::timers::Timer;
use super::{Notice, Switchboard, backoff};
use crate::devices::shm::failure::Failure;
use crate::devices::shm::link::Slot;
use crate::devices::shm::socket::Socket;
use crate::handshake::Route;

/// The links that the engine wants to one peer. They are dialled one at a time, so a stopped peer
/// costs one socket however often the engine gives up on it and starts again.
#[derive(Default)]
pub(super) struct Dials {
    by_round: BTreeMap<u64, (Route, Ticket)>,
    /// The handshake that is under way for the first.
    pub(super) call: Option<Slot>,
    /// How long the first has been put off so far.
    waited: Duration,
}

impl Switchboard {
    pub(super) fn want(&mut self, peer: Identity, path: PathId, ticket: Ticket) {
        let route = Route { peer, path, round: ticket.round };
        if !self.routes.contains(&(peer, route.round)) {
            let dials = self.dials.entry(peer).or_default();
            dials.by_round.entry(route.round).or_insert((route, ticket));
            self.timers.set(Timer::Dial(peer), Instant::now());
        }
    }

    pub(super) fn dial(&mut self, peer: Identity) {
        let idle = self.dials.get(&peer).filter(|dials| dials.call.is_none());
        let Some(&(route, ticket)) = idle.and_then(|dials| dials.by_round.values().next()) else {
            return;
        };
        if !self.arbiter.dial(route) {
            return self.dial_later(peer);
        }
        let begun = match Socket::connect(peer) {
            // Its backlog is full, so it is there, but stopped or busy.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.arbiter.release(route);
                return self.dial_later(peer);
            }
            connected => connected.map_err(Failure::from).and_then(|socket| {
                let process = self.seat_with_process(&socket)?;
                Ok((socket, process))
            }),
        };
        match begun {
            Ok((socket, (slot, process))) => {
                let call = self.begin(slot, socket, Stage::Challenge(route, ticket));
                (call.route, call.connection.process) = (Some(route), process);
                self.dials.get_mut(&peer).expect("it was just found").call = Some(slot);
            }
            Err(failure) => {
                self.arbiter.release(route);
                self.give_up(route, failure.fault());
            }
        }
    }

    /// Puts a dial off. There is no deadline: the peer lives, and a dial would show it if it did not.
    pub(super) fn dial_later(&mut self, peer: Identity) {
        if let Some(dials) = self.dials.get_mut(&peer) {
            self.timers.set(Timer::Dial(peer), Instant::now() + backoff(&mut dials.waited));
        }
    }

    /// Notes the end of a handshake, and says whether it was our dial.
    pub(super) fn end_call(&mut self, peer: Identity, slot: Slot) -> bool {
        let dials = self.dials.get_mut(&peer);
        dials.and_then(|dials| dials.call.take_if(|call| *call == slot)).is_some()
    }

    /// Stops wanting a route, and goes on to the peer's next. Returns the ticket, if it was wanted.
    pub(super) fn settle(&mut self, route: Route) -> Option<Ticket> {
        let dials = self.dials.get_mut(&route.peer)?;
        let settled = dials.by_round.remove(&route.round);
        if dials.by_round.is_empty() {
            self.dials.remove(&route.peer);
            self.timers.cancel(Timer::Dial(route.peer));
        } else {
            dials.waited = Duration::ZERO;
            self.timers.set(Timer::Dial(route.peer), Instant::now());
        }
        settled.map(|(_, ticket)| ticket)
    }

    pub(super) fn give_up(&mut self, route: Route, fault: Fault) {
        if let Some(ticket) = self.settle(route) {
            let Route { peer, path, .. } = route;
            self.notify(Notice::Failed(DeviceEvent::DialFailed {
                device: crate::kinds::SHM,
                peer,
                path,
                ticket,
                fault,
            }));
        }
    }
}
