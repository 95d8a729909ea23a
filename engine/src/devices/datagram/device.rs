//! The device that the engine sees, over any carrier.

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashSet;
use tickwire_components::error::Fault;
use tickwire_components::ids::{DeviceIndex, Identity, LinkId, QueuePairId};
use tickwire_components::link::{Closing, DeviceKind, Dial, PathId, Receipts};
use tickwire_components::memory::{Incoming, Outgoing};
use tickwire_components::poll_batch::{DeviceEvent, PollBatch};
use tickwire_components::time::Time;
use tickwire_systems::device::{Activity, Device, Frames, Rest};

use super::carrier::{Carrier, ControlPort};
use super::control::service::Keeper;
use super::control::{DialOrder, Offer};
use super::deputy::Shared;
use super::pace::{Look, Pace};
use super::reliable::{Channel, Frame};
use super::station::Station;
use crate::devices::Setup;
use crate::shortage::SystemError;
use crate::wake::WakeSet;

/// After this many polls with no sleep, the carrier leaves the wake set, where every arrival would
/// pay for a notification.
const POLLS_IN_WAKE_SET: u32 = 4096;

/// How long the engine may sleep if the carrier cannot join the wake set.
const BLIND_SLEEP: Duration = Duration::from_millis(1);

/// How soon a frame that there was no memory for is tried again.
const MEMORY_RETRY: Duration = Duration::from_millis(10);

/// Reliable links over a carrier's datagrams.
pub struct DatagramDevice<C: Carrier> {
    shared: Arc<Shared<C>>,
    waking: Waking,
    index: DeviceIndex,
    pace: Pace,
    lent: Frame,
    committed: bool,
    /// The queue pairs that were refused a frame for want of memory, and when to tell them of room.
    starved: Option<(Time, HashSet<QueuePairId>)>,
}

/// Whether the carrier's descriptors wake the engine.
struct Waking {
    set: WakeSet,
    /// Zero while they are out of the set.
    polls_left: u32,
}

impl Waking {
    fn join(&mut self, carrier: &impl Carrier) -> bool {
        let joined =
            self.polls_left > 0 || carrier.descriptors().all(|port| self.set.watch(port).is_ok());
        self.polls_left = POLLS_IN_WAKE_SET;
        if !joined {
            self.leave(carrier);
        }
        joined
    }

    fn leave(&mut self, carrier: &impl Carrier) {
        if std::mem::take(&mut self.polls_left) > 0 {
            carrier.descriptors().for_each(|port| self.set.unwatch(port));
        }
    }

    fn count_poll(&mut self, carrier: &impl Carrier) {
        match self.polls_left {
            0 => {}
            1 => self.leave(carrier),
            _ => self.polls_left -= 1,
        }
    }
}

impl<C: Carrier> DatagramDevice<C> {
    /// Makes a device of a carrier and its control port.
    pub fn open(
        setup: &Setup<'_>,
        carrier: C,
        control_port: impl ControlPort,
        eager_limit: usize,
    ) -> Result<Self, SystemError> {
        let offer =
            Offer::new(setup.identity, setup.key, setup.settings, carrier.address(), eager_limit);
        let keeper = Keeper::start(setup, control_port, offer)
            .map_err(|error| SystemError::os("cannot watch its descriptors", error))?;
        Ok(Self {
            shared: Shared::open(setup, Station::new(carrier, keeper)),
            waking: Waking { set: setup.wake.clone(), polls_left: 0 },
            index: setup.index,
            pace: Pace::default(),
            lent: Frame::default(),
            committed: false,
            starved: None,
        })
    }

    /// While the result lives, the device takes in and sends no data. Probes are still answered.
    #[cfg(all(test, not(loom)))]
    pub(super) fn seize(&self) -> std::sync::MutexGuard<'_, Station<C>> {
        self.shared.lock()
    }
}

/// Takes in a batch of datagrams, and says whether every port is now known to be empty.
fn receive<C: Carrier>(
    station: &mut Station<C>,
    pace: &mut Pace,
    now: Time,
    batch: &mut PollBatch,
) -> bool {
    let look = pace.look(now);
    if look == Look::Nowhere || station.links.is_empty() {
        return false;
    }
    let mut count = 0;
    let more = station.carrier.receive(look == Look::Everywhere, |bytes| {
        count += 1;
        // SAFETY: the carrier keeps the bytes until its next `receive`. The engine's is in a later
        // tick, and `being_read` holds off the deputy's.
        unsafe { station.links.receive(bytes, now, Some(batch)) };
    });
    if count > 0 {
        pace.traffic(now);
    }
    // The engine is probably about to reply, and an empty `recv` first would add to the latency.
    if count == 1 {
        pace.lone_arrival();
    }
    look == Look::Everywhere && !more
}

/// Whether the next poll has something to do, whatever arrives.
fn has_work<C: Carrier>(station: &Station<C>) -> bool {
    station.has_report() || station.links.has_datagrams()
}

/// Prepares the descriptors to be waited on, and says whether a link's datagram may have come first.
fn has_missed_arrival<C: Carrier>(station: &mut Station<C>) -> bool {
    !station.links.is_empty() && station.carrier.arm()
}

impl<C: Carrier> Device for DatagramDevice<C> {
    fn kind(&self) -> DeviceKind {
        C::KIND
    }

    fn address(&self) -> Vec<u8> {
        self.shared.lock().carrier.address()
    }

    fn paths(&self, peer: Identity, address: &[u8]) -> Result<Vec<PathId>, Fault> {
        self.shared.lock().carrier.paths(peer, address)
    }

    fn connect(&mut self, dial: Dial<'_>) {
        let Dial { peer, path, ticket, .. } = dial;
        self.shared.lock().dial(DialOrder { peer, address: dial.address.to_vec(), path, ticket });
    }

    fn close(&mut self, id: LinkId, how: Closing) {
        let mut station = self.shared.lock();
        if let Some(name) = station.links.name_of(id) {
            station.close(name, how, self.shared.clock.now());
        }
    }

    fn attend(&mut self, _: &mut PollBatch) {
        self.pace.alert();
        self.shared.lock().take_reports();
    }

    fn arm(&mut self) -> Rest {
        let (station, now) = (&mut *self.shared.lock(), self.shared.clock.now());
        // No frame will leave during the sleep to carry a delayed acknowledgement, so it goes now.
        station.links.expire(now, true);
        station.transmit(now);
        if has_work(station) || has_missed_arrival(station) {
            return Rest::Busy;
        }
        if station.links.is_empty() {
            // Only strays can arrive, and the deputy sees to those.
            self.waking.leave(&station.carrier);
            return Rest::UntilWoken;
        }
        let joined = self.waking.join(&station.carrier);
        let longest = if joined { Rest::UntilWoken } else { Rest::For(BLIND_SLEEP) };
        let retry = self.starved.as_ref().map(|(retry, _)| *retry);
        let deadline = station.links.deadline().into_iter().chain(retry).min();
        deadline.map_or(longest, |deadline| longest.min(Rest::For(deadline - now)))
    }

    fn disarm(&mut self) {
        self.pace.alert();
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let station = self.shared.lock();
        let (links, counters) = (&station.links, &station.links.counters);
        let own = [
            ("datagrams_sent", links.datagrams_sent),
            ("datagrams_received", links.datagrams_received),
            ("joined_receives", links.joined_receives),
            ("acknowledgements", counters.acknowledgements),
            ("retransmits", counters.retransmits),
            ("timeouts", counters.timeouts),
            ("duplicates", counters.duplicates),
            ("checksum_failures", counters.checksum_failures),
            ("mtu_reductions", counters.mtu_reductions),
            ("stray_datagrams", links.strays),
            ("rejected_control_messages", station.keeper.rejected()),
            ("memory_refusals", links.buffers.refusals),
            ("spare_bytes", links.buffers.spare_bytes() as u64),
        ];
        own.into_iter().chain(station.carrier.counters()).collect()
    }

    fn gauges(&self) -> &'static [&'static str] {
        &["spare_bytes"]
    }

    fn describe(&self) -> Vec<String> {
        self.shared.lock().carrier.describe()
    }
}

impl<C: Carrier> Frames for DatagramDevice<C> {
    fn undelivered(&mut self, id: LinkId, each: &mut dyn FnMut(Incoming<'_>)) -> Receipts {
        let links = &mut self.shared.lock().links;
        let link = links.name_of(id).and_then(|name| links.get(name));
        let Some(frames) =
            link.filter(|it| !it.swallowed).and_then(|it| it.connection.undelivered())
        else {
            return Receipts::None;
        };
        frames.for_each(|frame| each(frame.into()));
        Receipts::FromDevice
    }

    fn poll(&mut self, batch: &mut PollBatch) -> Activity {
        let (station, pace) = (&mut *self.shared.lock(), &mut self.pace);
        let (now, frames_before) = (self.shared.clock.now(), batch.arrivals.len());
        self.waking.count_poll(&station.carrier);
        if station.has_news() {
            station.announce(self.index, batch);
            pace.traffic(now);
        }
        station.links.recycle();
        station.links.trim(now);
        station.links.report_frames(batch);
        // Frames that were waiting have had the batch first, so new arrivals cannot starve them.
        // Those that this call completes take what room is left.
        let dry = receive(station, pace, now, batch);
        station.links.report_frames(batch);
        station.links.expire(now, false);
        station.being_read = batch.arrivals.len() > frames_before;
        if station.being_read {
            // Acknowledgements wait until this tick's own frames can carry them.
            pace.traffic(now);
        } else {
            station.transmit(now);
        }
        if !pace.is_idle(now) {
            self.shared.visit(station);
        }
        if station.has_ending_link() {
            // A failed link waits for every port to be found empty, which only a sweep can show.
            if station.finish(dry, now, batch) {
                pace.alert();
            }
            // An idle deputy learns of the departed links' memory by taking over again.
            self.shared.visit(station);
        }
        if let Some((_, starved)) = self.starved.take_if(|(retry, _)| *retry <= now) {
            starved.into_iter().for_each(|pair| batch.event(DeviceEvent::Room(pair)));
        }
        if pace.is_idle(now)
            && self.starved.is_none()
            && !has_work(station)
            && !has_missed_arrival(station)
        {
            pace.alert();
            self.shared.hand_over(station);
            return Activity::Dormant;
        }
        Activity::Awake
    }

    fn reserve(&mut self, queue_pair: QueuePairId, len: usize) -> Option<Outgoing<'_>> {
        let Some(frame) = self.shared.lock().links.frame_for(queue_pair.link(), len) else {
            let retry = self.shared.clock.now() + MEMORY_RETRY;
            let (_, starved) = self.starved.get_or_insert((retry, HashSet::new()));
            starved.insert(queue_pair);
            return None;
        };
        self.lent = frame;
        Some(self.lent.bytes_mut().into())
    }

    fn commit(&mut self, queue_pair: QueuePairId, len: usize) {
        let mut frame = std::mem::take(&mut self.lent);
        frame.truncate(len);
        self.shared.lock().links.send(queue_pair.link(), Channel::ALL[queue_pair.queue()], frame);
        self.committed = true;
    }

    fn submit(&mut self) {
        if std::mem::take(&mut self.committed) {
            let (mut station, now) = (self.shared.lock(), self.shared.clock.now());
            station.transmit(now);
            self.pace.traffic(now);
            self.shared.visit(&station);
        }
    }

    fn refill(&mut self) {
        let mut station = self.shared.lock();
        station.being_read = false;
        // The time of this tick's poll or submit is near enough, and the clock is not free.
        station.transmit(self.pace.last_traffic());
    }
}

impl<C: Carrier> Drop for DatagramDevice<C> {
    fn drop(&mut self) {
        self.waking.leave(&self.shared.lock().carrier);
    }
}
