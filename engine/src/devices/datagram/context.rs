//! A device's data ports and links. The engine drives them, or else the housekeeping thread.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use tickwire_components::error::{Cause, Fault};
use tickwire_components::ids::DeviceIndex;
use tickwire_components::link::{Closing, LinkInfo};
use tickwire_components::poll_batch::{DeviceEvent, PollBatch};
use tickwire_components::time::Time;

use super::control::service::{Keeper, Order};
use super::control::{DialOrder, Established, Name, Parting, Report};
use super::link::{Failure, Link, LinkState};
use super::links::Links;
use super::ports::DataPorts;
use super::reliable::Connection;
use crate::handshake::Route;
use crate::trim::Trim;

/// How many polls a failed link waits for the ports to run dry, if other links keep it from doing
/// so. They are enough to read full buffers, however rarely the engine ticks.
const FAILING_POLLS: u64 = 4096;

/// The clock of one device.
#[derive(Clone, Copy)]
pub struct Clock(Instant);

impl Clock {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    #[inline]
    pub fn now(self) -> Time {
        Time(0) + self.0.elapsed()
    }

    pub fn instant(self, time: Time) -> Instant {
        self.0 + Duration::from_nanos(time.0)
    }
}

/// What the engine has yet to hear of.
enum PendingEvent {
    Up(Box<LinkInfo>),
    DialFailed(DialOrder, Fault),
}

/// Everything that sending and receiving datagrams needs.
pub struct Context<P: DataPorts> {
    pub links: Links<P>,
    pub ports: P,
    pub keeper: Keeper,
    /// The engine may be reading frames in the ports' memory, so nobody else may receive.
    pub being_read: bool,
    events: VecDeque<PendingEvent>,
    /// Links whose [`Failure`] is not settled, oldest first, each with the poll that it stops
    /// waiting at.
    failing: VecDeque<(u64, Name)>,
    /// Counts the polls in which a link was ending.
    polls: u64,
    /// The link that lingers on each route.
    lingering: HashMap<Route, Name>,
}

impl<P: DataPorts> Context<P> {
    pub fn new(ports: P, keeper: Keeper) -> Self {
        let (events, failing, lingering) = Default::default();
        let links = Links::new();
        Self { links, ports, keeper, being_read: false, events, failing, polls: 0, lingering }
    }

    /// Acts on what the handshakes and probes have found.
    pub fn take_reports(&mut self) {
        while let Some(report) = self.keeper.next_report() {
            match report {
                Report::Up(established) => self.link_up(*established),
                Report::Down(name, fault) => self.link_down(name, fault),
                Report::DialFailed(order, fault) => {
                    self.events.push_back(PendingEvent::DialFailed(order, fault));
                }
            }
        }
    }

    /// Whether there is something to [`announce`](Self::announce).
    #[inline]
    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    /// Tells the engine of new links and failed dials.
    pub fn announce(&mut self, device: DeviceIndex, batch: &mut PollBatch) {
        while let Some(event) = self.events.pop_front() {
            match event {
                PendingEvent::Up(info) => {
                    self.links.assign(Name(info.name), batch.link_up(device, *info));
                }
                PendingEvent::DialFailed(DialOrder { peer, path, ticket, .. }, fault) => {
                    batch.event(DeviceEvent::DialFailed {
                        device: P::KIND,
                        peer,
                        path,
                        ticket,
                        fault,
                    });
                }
            }
        }
        self.events.trim();
    }

    pub(super) fn link_up(&mut self, established: Established) {
        let Established { mut info, terms, receive_token } = established;
        let name = Name(info.name);
        // The keeper forgets an ended link's name sooner than an engine that does not tick.
        if self.links.get(name).is_some() {
            return self.keeper.order(Order::Close(name, Parting::Failed));
        }
        let found = self.ports.destination(info.peer, &info.address, info.path);
        let paths = self.ports.paths(info.peer, &info.address);
        info.replaceable = paths.is_ok_and(|paths| paths.len() > 1);
        info.megabits_per_second = found.as_ref().map_or(1, |(_, speed)| *speed);
        let route = Route { peer: info.peer, path: info.path, round: info.ticket.round };
        let (destination, fault) = match found {
            Ok((destination, _)) => (Some(destination), None),
            Err(fault) => (None, Some(fault)),
        };
        self.events.push_back(PendingEvent::Up(Box::new(info)));
        self.links.insert(Link {
            id: None,
            name,
            route,
            receive_token,
            send_queue: destination.as_ref().map_or(0, P::send_queue),
            destination,
            connection: Connection::new(&terms),
            state: LinkState::Open,
            failure: None,
            discarded: false,
            listed: Default::default(),
        });
        if let Some(fault) = fault {
            self.keeper.order(Order::Close(name, Parting::Failed));
            self.link_down(name, fault);
        }
    }

    pub(super) fn link_down(&mut self, name: Name, fault: Fault) {
        let Some(link) = self.links.get(name).filter(|link| link.failure.is_none()) else { return };
        link.destination = None;
        link.failure = Some(Failure { fault, settled: false });
        self.failing.push_back((self.polls + FAILING_POLLS, name));
    }

    /// Starts a dial, or has it wait for the link that still lingers on its route.
    pub fn dial(&mut self, order: DialOrder) {
        let link = self.lingering.get(&order.route()).and_then(|&name| self.links.get(name));
        match link.map(|link| &mut link.state) {
            Some(LinkState::Lingering(waiting)) => *waiting = Some(order),
            _ => self.keeper.order(Order::Dial(order)),
        }
    }

    /// As `Device::close`.
    pub fn close(&mut self, name: Name, how: Closing, now: Time) {
        self.links.stop_receiving(name);
        let Some(link) = self.links.get(name) else { return };
        match how {
            Closing::Linger if link.has_delivered() => self.end(name, Parting::Closed, now),
            Closing::Linger => {
                link.state = LinkState::Lingering(None);
                self.lingering.insert(link.route, name);
            }
            Closing::Abort => self.end(name, Parting::Aborted, now),
        }
        self.links.mark_ending(name);
    }

    /// Whether [`finish`](Self::finish) has any link to look at.
    pub fn has_ending_link(&self) -> bool {
        self.links.has_ending() || !self.failing.is_empty()
    }

    /// Moves the links that are ending on by a step, where they can be. `dry` says that every port
    /// has just been found empty. Returns whether a failed link is still waiting for that.
    pub fn finish(&mut self, dry: bool, now: Time, batch: &mut PollBatch) -> bool {
        self.polls += 1;
        while let Some((_, name)) =
            self.failing.pop_front_if(|(last, _)| dry || *last <= self.polls)
        {
            if let Some(failure) = self.links.get(name).and_then(|link| link.failure.as_mut()) {
                failure.settled = true;
                self.links.mark_ending(name);
            }
        }
        self.failing.trim();
        while let Some(name) = self.links.next_ending() {
            self.advance_close(name, now, batch);
        }
        !self.failing.is_empty()
    }

    /// Moves an ending link to its next state, if it can. If not, whatever it waits for lists it again.
    fn advance_close(&mut self, name: Name, now: Time, batch: &mut PollBatch) {
        let Some(link) = self.links.get(name) else { return };
        let id = link.id.expect("a poll announces new links before it ends any");
        match (&link.state, link.settled_fault()) {
            // The peer was told that these frames had arrived, so the engine gets them first.
            (LinkState::Open, Some(_)) if link.connection.has_frame() => return,
            (LinkState::Open, Some(fault)) => {
                batch.event(DeviceEvent::Down(id, fault.clone()));
                link.state = LinkState::Down;
                return self.links.stop_receiving(name);
            }
            (LinkState::Lingering(_), _) if link.has_delivered() => {
                self.end(name, Parting::Closed, now);
            }
            (LinkState::Lingering(_), _) if link.connection.is_refused() => {
                batch.event(DeviceEvent::Down(id, Cause::Closed.into()));
                self.end(name, Parting::Closed, now);
            }
            (LinkState::Lingering(_), Some(fault)) => {
                batch.event(DeviceEvent::Down(id, fault.clone()));
                self.end(name, Parting::Failed, now);
            }
            (LinkState::Closed, _) => {}
            (LinkState::Open | LinkState::Lingering(_), None) | (LinkState::Down, _) => return,
        }
        self.links.remove(name, now);
        batch.event(DeviceEvent::Closed(id));
    }

    /// Ends a link that the engine has closed, and tells the peer.
    fn end(&mut self, name: Name, parting: Parting, now: Time) {
        self.links.acknowledge_now(name, &mut self.ports, now);
        let Some(link) = self.links.get(name) else { return };
        link.destination = None;
        self.keeper.order(Order::Close(name, parting));
        if self.lingering.get(&link.route) == Some(&name) {
            self.lingering.remove(&link.route);
            self.lingering.trim();
        }
        if let LinkState::Lingering(Some(order)) =
            std::mem::replace(&mut link.state, LinkState::Closed)
        {
            self.keeper.order(Order::Dial(order));
        }
    }

    /// Sends what is due.
    pub fn transmit(&mut self, now: Time) {
        self.links.transmit(&mut self.ports, now);
    }

    /// Whether the engine's next poll has something to report, whatever arrives.
    pub fn has_report(&self) -> bool {
        self.links.has_frames() || self.has_events() || self.has_ending_link()
    }
}
