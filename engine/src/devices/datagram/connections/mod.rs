//! The connection manager on a device's control ports.
//!
//! The ports are apart from those for data, so that handshakes and probes go on while the engine does
//! not tick. [`Connections`] is told the time and does its I/O through [`ControlPorts`], so it runs
//! under simulation. [`service`] puts it on the housekeeping thread.

mod offer;
pub mod service;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use tickwire_components::error::{Cause, Fault, FaultExt};
use tickwire_components::ids::Identity;
use tickwire_components::link::{PathId, Ticket};
use tickwire_components::time::Time;

use super::ports::{Capacity, ControlPorts, Notice};
use super::reliable::MIN_DATAGRAM_BYTES;
use crate::cm::{Carrier, ConnectError, ConnectionId, Dial, Event, Hello, Manager, Options, Route};
pub use offer::{Agreement, Negotiator, Offer};

/// The most notices that one run takes, so that a flood cannot hold up the timers.
const MAX_NOTICES: usize = 256;

/// A request to connect.
#[derive(Clone, Debug)]
pub struct DialOrder {
    pub peer: Identity,
    pub address: Vec<u8>,
    pub path: PathId,
    pub ticket: Ticket,
}

impl DialOrder {
    /// What there is at most one link for.
    pub fn route(&self) -> Route {
        Route { peer: self.peer, path: self.path, round: self.ticket.round }
    }
}

/// What the device is told.
pub enum Report {
    Up(ConnectionId, Box<Agreement>),
    DialFailed { route: Route, ticket: Ticket, fault: Fault },
    Down(ConnectionId, Fault),
}

/// Control ports, as the manager's carrier.
struct DatagramCarrier<P> {
    ports: P,
    negotiator: Negotiator,
}

impl<P: ControlPorts> DatagramCarrier<P> {
    fn offer(&self, remote: &P::Remote) -> Offer {
        self.negotiator.offer(self.ports.capacity(remote))
    }
}

impl<P: ControlPorts> Carrier for DatagramCarrier<P> {
    type Target = P::Remote;
    type Channel = P::Remote;
    const RELIABLE: bool = false;

    fn connect(&mut self, _: ConnectionId, remote: &P::Remote) -> Result<P::Remote, ConnectError> {
        Ok(remote.clone())
    }

    fn send(&mut self, remote: &P::Remote, message: &[u8]) {
        self.ports.send(remote, message);
    }

    fn describe(&self, remote: &P::Remote) -> String {
        remote.to_string()
    }
}

/// One device's dials and connections.
struct Connections<P: ControlPorts> {
    manager: Manager<DatagramCarrier<P>, Offer>,
    /// What has happened since the caller last emptied this.
    reports: VecDeque<Report>,
}

impl<P: ControlPorts> Connections<P> {
    fn new(ports: P, negotiator: Negotiator, options: Options, seed: [u8; 16]) -> Self {
        // A cut rail is dialled while its interface is down, when the kernel knows no MTU for it.
        let manager = Manager::new(DatagramCarrier { ports, negotiator }, options, seed)
            .with_late_offers(DatagramCarrier::offer);
        Self { manager, reports: VecDeque::new() }
    }

    /// Starts a dial, unless its route has one or a link already.
    fn dial(&mut self, order: DialOrder) {
        let DialOrder { peer, path, ticket, .. } = order;
        let DatagramCarrier { ports, negotiator } = &self.manager.carrier;
        let Some(remote) = ports.locate(peer, &order.address, path) else {
            let fault = Fault::new(Cause::Unreachable, "its address has no such path");
            return self.reports.push_back(Report::DialFailed {
                route: order.route(),
                ticket,
                fault,
            });
        };
        // The manager replaces this offer once the peer has answered.
        let offer = negotiator.offer(Capacity::default());
        self.manager.dial(Dial { peer, path, ticket, targets: vec![remote], offer });
    }

    /// Deals with what has arrived and what is due, and says when to run again at the latest. The
    /// manager has been told the time.
    fn run(&mut self, now: Time) -> Option<Time> {
        let mut buffer = [0; MIN_DATAGRAM_BYTES];
        let drained = (0..MAX_NOTICES).any(|_| {
            match self.manager.carrier.ports.receive(&mut buffer) {
                Some(Notice::Message(from, len)) => {
                    self.manager.receive_datagram(&from, &buffer[..len]);
                }
                Some(Notice::Bounced(len)) => self.manager.bounced(&buffer[..len]),
                None => return true,
            }
            self.take_events();
            false
        });
        self.manager.expire();
        self.take_events();
        if drained { self.manager.due() } else { Some(now) }
    }

    fn take_events(&mut self) {
        while let Some(event) = self.manager.next_event() {
            let report = match event {
                Event::Request { id, theirs } => {
                    let agreement = self.accept(id, &theirs);
                    self.establish(id, agreement)
                }
                Event::Accepted { id, ours, theirs } => {
                    let agreement = self.manager.carrier.negotiator.agree(&ours.offer, &theirs);
                    self.establish(id, agreement)
                }
                Event::Ended { id, fault } => Some(Report::Down(id, fault)),
                Event::DialFailed { route, ticket, fault } => {
                    Some(Report::DialFailed { route, ticket, fault })
                }
                // Only streams carry data.
                Event::Data { .. } => None,
            };
            self.reports.extend(report);
        }
    }

    fn accept(&mut self, id: ConnectionId, theirs: &Hello<Offer>) -> Option<Agreement> {
        let carrier = &self.manager.carrier;
        let remote = carrier.ports.locate(theirs.from, &theirs.offer.address, theirs.path)?;
        let ours = carrier.offer(&remote);
        let agreement = carrier.negotiator.agree(&ours, theirs)?;
        // Probes must take the path that data will, wherever the request seemed to come from.
        self.manager.redirect(id, remote);
        self.manager.accept(id, &ours);
        Some(agreement)
    }

    /// A link on datagrams has nothing to set up, so it is up as soon as its offers agree.
    fn establish(&mut self, id: ConnectionId, agreement: Option<Agreement>) -> Option<Report> {
        match agreement {
            Some(_) => self.manager.establish(id),
            None => self.manager.close(id, Cause::Protocol.into()),
        }
        Some(Report::Up(id, Box::new(agreement?)))
    }
}
