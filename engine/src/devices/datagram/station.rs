//! A device's carrier and links: what the engine drives, and the deputy while the engine does not.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tickwire_components::completions::{Completions, DeviceEvent};
use tickwire_components::error::Fault;
use tickwire_components::ids::DeviceIndex;
use tickwire_components::link::{Closing, LinkInfo};
use tickwire_components::time::Time;

use super::carrier::Carrier;
use super::control::service::{Keeper, Order};
use super::control::{DialOrder, Established, Name, Parting, Report};
use super::links::{Link, Links, Phase};
use super::reliable::Connection;
use crate::handshake::Route;

/// How many polls a failed link waits for the carrier to run dry, if other links keep it from doing
/// so. They are enough to read full buffers, however rarely the engine ticks.
const FAILING_POLLS: u32 = 4096;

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
enum News {
    Up(Box<LinkInfo>),
    DialFailed(DialOrder, Fault),
}

/// Everything that sending and receiving datagrams needs.
pub struct Station<C: Carrier> {
    pub links: Links<C>,
    pub carrier: C,
    pub keeper: Keeper,
    /// The engine may be reading frames in the carrier's memory, so nobody else may receive.
    pub being_read: bool,
    news: VecDeque<News>,
    /// The links that are past [`Phase::Open`], but for those that only wait for `close`.
    ending: Vec<Name>,
}

impl<C: Carrier> Station<C> {
    pub fn new(carrier: C, keeper: Keeper) -> Self {
        let (news, ending) = Default::default();
        Self { links: Links::new(), carrier, keeper, being_read: false, news, ending }
    }

    /// Acts on what the handshakes and probes have found.
    pub fn take_reports(&mut self) {
        while let Some(report) = self.keeper.next_report() {
            match report {
                Report::Up(established) => self.link_up(*established),
                Report::Down(name, fault) => self.link_down(name, fault),
                Report::DialFailed(order, fault) => {
                    self.news.push_back(News::DialFailed(order, fault));
                }
            }
        }
    }

    /// Whether there is something to [`announce`](Self::announce).
    #[inline]
    pub fn has_news(&self) -> bool {
        !self.news.is_empty()
    }

    /// Tells the engine of new links and failed dials.
    pub fn announce(&mut self, device: DeviceIndex, completions: &mut Completions) {
        while let Some(news) = self.news.pop_front() {
            match news {
                News::Up(info) => {
                    self.links.assign(Name(info.name), completions.link_up(device, *info));
                }
                News::DialFailed(DialOrder { peer, path, ticket, .. }, fault) => {
                    completions.event(DeviceEvent::DialFailed { peer, path, ticket, fault });
                }
            }
        }
    }

    pub(super) fn link_up(&mut self, established: Established) {
        let Established { mut info, terms, receive_token } = established;
        let name = Name(info.name);
        // The keeper forgets an ended link's name sooner than an engine that does not tick.
        if self.links.get(name).is_some() {
            return self.keeper.order(Order::Close(name, Parting::Failed));
        }
        let found = self.carrier.route(info.peer, &info.address, info.path);
        let paths = self.carrier.paths(info.peer, &info.address);
        info.replaceable = paths.is_ok_and(|paths| paths.len() > 1);
        info.megabits_per_second = found.as_ref().map_or(1, |(_, speed)| *speed);
        let route = Route { peer: info.peer, path: info.path, round: info.ticket.round };
        let (destination, fault) = match found {
            Ok((destination, _)) => (Some(destination), None),
            Err(fault) => (None, Some(fault)),
        };
        self.news.push_back(News::Up(Box::new(info)));
        self.links.insert(Link {
            id: None,
            name,
            route,
            receive_token,
            destination,
            connection: Connection::new(&terms),
            phase: Phase::Open,
            undelivered: None,
            listed: Default::default(),
        });
        if let Some(fault) = fault {
            self.keeper.order(Order::Close(name, Parting::Failed));
            self.link_down(name, fault);
        }
    }

    fn link_down(&mut self, name: Name, fault: Fault) {
        let Some(link) = self.links.get(name) else { return };
        link.destination = None;
        if matches!(link.phase, Phase::Open) {
            link.phase = Phase::Failing(fault, FAILING_POLLS);
            self.ending.push(name);
        } else if matches!(link.phase, Phase::Lingering(_)) && !link.connection.is_drained() {
            link.undelivered = Some(fault);
        }
    }

    /// Starts a dial, or has it wait for the link that still lingers on its route.
    pub fn dial(&mut self, order: DialOrder) {
        for &name in &self.ending {
            if let Some(link) = self.links.get(name).filter(|link| link.route == order.route())
                && let Phase::Lingering(waiting) = &mut link.phase
            {
                *waiting = Some(order);
                return;
            }
        }
        self.keeper.order(Order::Dial(order));
    }

    /// As `Device::close`.
    pub fn close(&mut self, name: Name, how: Closing, now: Time) {
        let Some(link) = self.links.get(name) else { return };
        if matches!(link.phase, Phase::Open | Phase::Down) {
            self.ending.push(name);
        }
        if let (Phase::Failing(fault, _), Closing::Linger) = (&link.phase, how) {
            link.undelivered = (!link.connection.is_drained()).then(|| fault.clone());
        }
        match how {
            Closing::Linger if link.is_delivering() => link.phase = Phase::Lingering(None),
            Closing::Linger => self.end(name, Parting::Closed, now),
            Closing::Abort => self.end(name, Parting::Aborted, now),
        }
    }

    /// Whether [`finish`](Self::finish) has any link to look at.
    pub fn has_ending_link(&self) -> bool {
        !self.ending.is_empty()
    }

    /// Moves the links that are ending on by a phase, where they can be. `dry` says that every port
    /// has just been found empty. Returns whether a failed link is still waiting for that.
    pub fn finish(&mut self, dry: bool, now: Time, completions: &mut Completions) -> bool {
        let (mut ending, mut failing) = (std::mem::take(&mut self.ending), false);
        ending.retain(|&name| {
            let Some(link) = self.links.get(name) else { return false };
            let (Some(id), delivering) = (link.id, link.is_delivering()) else { return true };
            match &mut link.phase {
                Phase::Failing(fault, polls) => {
                    *polls = if dry { 0 } else { polls.saturating_sub(1) };
                    if *polls > 0 || link.connection.has_frame() {
                        failing = true;
                        return true;
                    }
                    completions.event(DeviceEvent::Down(id, fault.clone()));
                    link.phase = Phase::Down;
                }
                Phase::Lingering(_) if delivering => return true,
                Phase::Lingering(_) => {
                    self.end(name, Parting::Closed, now);
                    self.links.remove(name, completions);
                }
                Phase::Closed => self.links.remove(name, completions),
                Phase::Open | Phase::Down => {}
            }
            false
        });
        self.ending = ending;
        failing
    }

    /// Ends a link that the engine has closed, and tells the peer.
    fn end(&mut self, name: Name, parting: Parting, now: Time) {
        self.links.acknowledge_now(name, &mut self.carrier, now);
        let Some(link) = self.links.get(name) else { return };
        link.destination = None;
        self.keeper.order(Order::Close(name, parting));
        if let Phase::Lingering(Some(order)) = std::mem::replace(&mut link.phase, Phase::Closed) {
            self.keeper.order(Order::Dial(order));
        }
    }

    /// Sends what is due on the links that were touched.
    pub fn transmit(&mut self, now: Time) {
        self.links.transmit(&mut self.carrier, now);
    }

    /// Whether the engine's next poll has something to report, whatever arrives.
    pub fn has_report(&mut self) -> bool {
        let waits = |link: &mut Link<C::Route>| {
            matches!(link.phase, Phase::Lingering(_)) && link.is_delivering()
        };
        self.links.has_frames()
            || self.has_news()
            || self.ending.iter().any(|&name| !self.links.get(name).is_some_and(waits))
    }
}
