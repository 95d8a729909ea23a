//! The device that the engine sees, over any carrier.

use std::time::{Duration, Instant};

use tickwire_components::completions::{Completions, DeviceEvent};
use tickwire_components::error::{Cause, Fault};
use tickwire_components::ids::{DeviceIndex, Identity, LinkId, QueuePairId};
use tickwire_components::link::{Closing, DeviceKind, Dial, PathId};
use tickwire_components::memory::{Outgoing, Span};
use tickwire_components::remote::{Domain, Operation, OperationId, Outcome, Registration, Rights};
use tickwire_components::time::Time;
use tickwire_systems::device::{Activity, Device, Rest};

use super::carrier::{Carrier, ControlPort};
use super::control::service::{Keeper, Order};
use super::control::{DialOrder, Established, Name, Offer, Parting, Report};
use super::links::{Link, Links, Phase};
use super::pace::{Look, Pace};
use super::reliable::{Channel, Connection, Frame};
use crate::devices::Setup;
use crate::handshake::Route;
use crate::wake::WakeSet;

/// How many polls a failed link waits for the carrier to run dry, if other links keep it from doing
/// so. They are enough to read full buffers, however rarely the engine ticks.
const FAILING_POLLS: u32 = 4096;

/// After this many polls with no sleep, the carrier leaves the wake set, where every arrival would
/// pay for a notification.
const POLLS_IN_WAKE_SET: u32 = 4096;

/// How long the engine may sleep if the carrier cannot join the wake set.
const BLIND_SLEEP: Duration = Duration::from_millis(1);

/// Reliable links over a carrier's datagrams.
pub struct DatagramDevice<C: Carrier> {
    links: Links<C>,
    carrier: C,
    keeper: Keeper,
    wake: WakeSet,
    /// Zero while the carrier is out of the wake set.
    polls_in_wake_set: u32,
    index: DeviceIndex,
    epoch: Instant,
    pace: Pace,
    lent: Frame,
    committed: bool,
    /// The links that are past [`Phase::Open`], but for those that only wait for `close`.
    ending: Vec<LinkId>,
    unsupported: Vec<OperationId>,
}

impl<C: Carrier> DatagramDevice<C> {
    /// Makes a device of a carrier and its control port.
    pub fn open(
        setup: &Setup<'_>,
        carrier: C,
        control_port: impl ControlPort,
        eager_limit: usize,
    ) -> Result<Self, String> {
        let offer =
            Offer::new(setup.identity, setup.key, setup.settings, carrier.address(), eager_limit);
        let cannot_watch = |error| format!("cannot watch its descriptors: {error}");
        let device = Self {
            links: Links::new(),
            keeper: Keeper::start(setup, control_port, offer).map_err(cannot_watch)?,
            carrier,
            wake: setup.wake.clone(),
            polls_in_wake_set: 0,
            index: setup.index,
            epoch: Instant::now(),
            pace: Pace::default(),
            lent: Frame::default(),
            committed: false,
            ending: Vec::new(),
            unsupported: Vec::new(),
        };
        for descriptor in device.carrier.descriptors() {
            device.keeper.watch_once(descriptor).map_err(cannot_watch)?;
        }
        Ok(device)
    }

    fn now(&self) -> Time {
        Time(0) + self.epoch.elapsed()
    }

    fn link_up(&mut self, established: Established, completions: &mut Completions) {
        let Established { mut info, terms, receive_token } = established;
        let found = self.carrier.route(info.peer, &info.address, info.path);
        let paths = self.carrier.paths(info.peer, &info.address);
        info.replaceable = paths.is_ok_and(|paths| paths.len() > 1);
        info.megabits_per_second = found.as_ref().map_or(1, |(_, speed)| *speed);
        let name = Name(info.name);
        let route = Route { peer: info.peer, path: info.path, round: info.ticket.round };
        let (destination, fault) = match found {
            Ok((destination, _)) => (Some(destination), None),
            Err(fault) => (None, Some(fault)),
        };
        self.links.insert(Link {
            id: completions.link_up(self.index, info),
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
        let Some(link) = self.links.named(name) else { return };
        link.destination = None;
        if matches!(link.phase, Phase::Open) {
            link.phase = Phase::Failing(fault, FAILING_POLLS);
            self.ending.push(link.id);
        } else if matches!(link.phase, Phase::Lingering(_)) && !link.connection.is_drained() {
            link.undelivered = Some(fault);
        }
    }

    /// Takes in a batch of datagrams, and says whether every port is now known to be empty.
    fn receive(&mut self, now: Time, completions: &mut Completions) -> bool {
        let look = self.pace.look(now);
        if look == Look::Nowhere {
            return false;
        }
        let mut count = 0;
        let more = self.carrier.receive(look == Look::Everywhere, |datagram| {
            count += 1;
            // SAFETY: the carrier keeps the datagram until its next `receive`, in a later tick.
            unsafe { self.links.receive(datagram, now, completions) };
        });
        if count > 0 {
            self.pace.traffic(now);
        }
        if count == 1 {
            self.pace.lone_arrival();
        }
        look == Look::Everywhere && !more
    }

    /// Moves the links that are ending on by a phase, where they can be.
    fn finish(&mut self, dry: bool, completions: &mut Completions) {
        let mut ending = std::mem::take(&mut self.ending);
        ending.retain(|&id| {
            let Some(link) = self.links.get(id) else { return false };
            match &mut link.phase {
                Phase::Failing(fault, polls) => {
                    *polls = if dry { 0 } else { polls.saturating_sub(1) };
                    if *polls > 0 || link.connection.has_frame() {
                        self.pace.alert();
                        return true;
                    }
                    completions.event(DeviceEvent::Down(id, fault.clone()));
                    link.phase = Phase::Down;
                }
                Phase::Lingering(_)
                    if link.destination.is_some() && !link.connection.is_drained() =>
                {
                    return true;
                }
                Phase::Lingering(_) => {
                    self.end(id, Parting::Closed);
                    self.links.remove(id, completions);
                }
                Phase::Closed => self.links.remove(id, completions),
                Phase::Open | Phase::Down => {}
            }
            false
        });
        self.ending = ending;
    }

    /// Ends a link that the engine has closed, and tells the peer.
    fn end(&mut self, id: LinkId, parting: Parting) {
        let now = self.now();
        self.links.acknowledge_now(id, &mut self.carrier, now);
        let Some(link) = self.links.get(id) else { return };
        link.destination = None;
        self.keeper.order(Order::Close(link.name, parting));
        if let Phase::Lingering(Some(order)) = std::mem::replace(&mut link.phase, Phase::Closed) {
            self.keeper.order(Order::Dial(order));
        }
    }

    /// Whether the next poll has something to do, whatever arrives.
    fn has_work(&mut self) -> bool {
        let waits = |link: &mut Link<C::Route>| {
            matches!(link.phase, Phase::Lingering(_))
                && link.destination.is_some()
                && !link.connection.is_drained()
        };
        self.links.has_work()
            || !self.unsupported.is_empty()
            || self.ending.iter().any(|&id| !self.links.get(id).is_some_and(waits))
    }

    /// Has the housekeeping thread look out for datagrams and deadlines, and says whether it does.
    fn hand_over(&mut self) -> bool {
        if let Some(deadline) = self.links.deadline() {
            self.keeper.order(Order::Alarm(self.epoch + Duration::from_nanos(deadline.0)));
        }
        self.pace.alert();
        !self.carrier.arm()
            && self
                .carrier
                .descriptors()
                .into_iter()
                .all(|port| self.keeper.watch_once(port).is_ok())
    }

    fn join_wake_set(&mut self) -> bool {
        let joined = self.polls_in_wake_set > 0
            || self.carrier.descriptors().into_iter().all(|port| self.wake.watch(port).is_ok());
        self.polls_in_wake_set = POLLS_IN_WAKE_SET;
        if !joined {
            self.leave_wake_set();
        }
        joined
    }

    fn leave_wake_set(&mut self) {
        self.polls_in_wake_set = 0;
        self.carrier.descriptors().into_iter().for_each(|port| self.wake.unwatch(port));
    }

    fn transmit(&mut self) {
        if self.links.has_work() {
            let now = self.now();
            self.links.transmit(&mut self.carrier, now);
        }
    }
}

impl<C: Carrier> Device for DatagramDevice<C> {
    fn kind(&self) -> DeviceKind {
        C::KIND
    }

    fn address(&self) -> Vec<u8> {
        self.carrier.address()
    }

    fn paths(&self, peer: Identity, address: &[u8]) -> Result<Vec<PathId>, Fault> {
        self.carrier.paths(peer, address)
    }

    fn connect(&mut self, dial: Dial<'_>) {
        let Dial { peer, path, ticket, .. } = dial;
        let order = DialOrder { peer, address: dial.address.to_vec(), path, ticket };
        for &id in &self.ending {
            if let Some(link) = self.links.get(id).filter(|link| link.route == order.route())
                && let Phase::Lingering(waiting) = &mut link.phase
            {
                *waiting = Some(order);
                return;
            }
        }
        self.keeper.order(Order::Dial(order));
    }

    fn close(&mut self, id: LinkId, how: Closing) {
        let Some(link) = self.links.get(id) else { return };
        if matches!(link.phase, Phase::Open | Phase::Down) {
            self.ending.push(id);
        }
        if let (Phase::Failing(fault, _), Closing::Linger) = (&link.phase, how) {
            link.undelivered = (!link.connection.is_drained()).then(|| fault.clone());
        }
        match how {
            Closing::Linger if link.destination.is_some() && !link.connection.is_drained() => {
                link.phase = Phase::Lingering(None);
            }
            Closing::Linger => self.end(id, Parting::Closed),
            Closing::Abort => self.end(id, Parting::Aborted),
        }
    }

    fn attend(&mut self, completions: &mut Completions) {
        let now = self.now();
        self.pace.alert();
        while let Some(report) = self.keeper.next_report() {
            match report {
                Report::Up(established) => {
                    self.pace.traffic(now);
                    self.link_up(*established, completions);
                }
                Report::Down(name, fault) => self.link_down(name, fault),
                Report::DialFailed(DialOrder { peer, path, ticket, .. }, fault) => {
                    completions.event(DeviceEvent::DialFailed { peer, path, ticket, fault });
                }
            }
        }
    }

    fn poll(&mut self, completions: &mut Completions) -> Activity {
        let (now, frames_before) = (self.now(), completions.arrivals.len());
        match self.polls_in_wake_set {
            0 => {}
            1 => self.leave_wake_set(),
            _ => self.polls_in_wake_set -= 1,
        }
        self.links.recycle();
        self.links.report_frames(completions);
        let dry = self.receive(now, completions);
        self.links.report_frames(completions);
        self.links.expire(now, false);
        // With frames to read, acknowledgements wait until this tick's own frames can carry them.
        if completions.arrivals.len() == frames_before {
            self.links.transmit(&mut self.carrier, now);
        }
        if !self.ending.is_empty() {
            self.finish(dry, completions);
        }
        for id in self.unsupported.drain(..) {
            completions.event(DeviceEvent::Finished(id, Outcome::Unsupported));
        }
        let quiet = completions.arrivals.len() == frames_before && self.pace.is_idle(now);
        if quiet && !self.has_work() && self.hand_over() {
            return Activity::Dormant;
        }
        Activity::Awake
    }

    fn lend(&mut self, _queue_pair: QueuePairId, len: usize) -> Option<Outgoing<'_>> {
        self.lent = self.links.buffers.take(len);
        Some(self.lent.bytes_mut().into())
    }

    fn commit(&mut self, queue_pair: QueuePairId, len: usize) {
        let mut frame = std::mem::take(&mut self.lent);
        frame.truncate(len);
        self.links.send(queue_pair.link(), Channel::ALL[queue_pair.queue()], frame);
        self.committed = true;
    }

    fn post(&mut self, operation: Operation) {
        self.unsupported.push(operation.id);
    }

    fn submit(&mut self) {
        if std::mem::take(&mut self.committed) {
            let now = self.now();
            self.pace.traffic(now);
            self.links.transmit(&mut self.carrier, now);
        }
    }

    fn refill(&mut self) {
        self.transmit();
    }

    fn register(&mut self, _: Domain, _: &Span, _: Rights) -> Result<Registration, Fault> {
        Err(Fault::new(Cause::Unreachable, "datagram devices cannot reach remote memory"))
    }

    fn deregister(&mut self, _registration: Registration) {}

    fn arm(&mut self) -> Rest {
        let now = self.now();
        self.links.expire(now, true);
        self.links.transmit(&mut self.carrier, now);
        if self.has_work() || self.carrier.arm() {
            return Rest::Busy;
        }
        let longest = if self.join_wake_set() { Rest::UntilWoken } else { Rest::For(BLIND_SLEEP) };
        self.links.deadline().map_or(longest, |deadline| longest.min(Rest::For(deadline - now)))
    }

    fn disarm(&mut self) {
        self.pace.alert();
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let (links, counters) = (&self.links, &self.links.counters);
        let own = [
            ("datagrams_sent", links.datagrams_sent),
            ("datagrams_received", links.datagrams_received),
            ("acknowledgements", counters.acknowledgements),
            ("retransmits", counters.retransmits),
            ("timeouts", counters.timeouts),
            ("duplicates", counters.duplicates),
            ("checksum_failures", counters.checksum_failures),
            ("mtu_reductions", counters.mtu_reductions),
            ("stray_datagrams", links.strays),
            ("rejected_control_messages", self.keeper.rejected()),
        ];
        own.into_iter().chain(self.carrier.counters()).collect()
    }

    fn describe(&self) -> Vec<String> {
        self.carrier.describe()
    }
}

impl<C: Carrier> Drop for DatagramDevice<C> {
    fn drop(&mut self) {
        self.leave_wake_set();
        self.carrier.descriptors().into_iter().for_each(|port| self.keeper.unwatch(port));
    }
}
