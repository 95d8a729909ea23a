//! Stands in for an engine that is not ticking, on the housekeeping thread.
//!
//! It sends what waits for the window, repairs losses, and acknowledges what arrives and keeps it
//! for the engine. It takes over when the device goes dormant, or has had no visit for [`PATIENCE`],
//! and hands back at the engine's next traffic. It never waits for the station's lock, and leaves it
//! alone while the engine handles traffic. An engine that comes back waits for one batch at most.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError, Weak};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use super::carrier::Carrier;
use super::station::{Clock, Station};
use crate::devices::Setup;
use crate::housekeeping::{Next, Port, Service};
use crate::wake::Signal;

/// How often the deputy looks whether the engine still ticks.
const PATIENCE: Duration = Duration::from_millis(10);

/// How soon it tries again when it cannot have the station, or cannot send or wait.
const RETRY: Duration = Duration::from_millis(1);

/// A station, and whose turn it is to drive it.
pub struct Shared<C: Carrier> {
    station: Mutex<Station<C>>,
    /// Only the engine writes it.
    visits: AtomicU64,
    /// It changes only under the station's lock.
    deputy_on_duty: AtomicBool,
    port: Port,
    pub clock: Clock,
}

impl<C: Carrier> Shared<C> {
    /// Starts a deputy, which has the duty at first.
    pub fn open(setup: &Setup<'_>, station: Station<C>) -> Arc<Self> {
        let shared = Arc::new(Self {
            station: Mutex::new(station),
            visits: AtomicU64::new(0),
            deputy_on_duty: AtomicBool::new(true),
            port: setup.housekeeper.port(),
            clock: Clock::start(),
        });
        shared.port.serve(Deputy {
            shared: Arc::downgrade(&shared),
            signal: setup.wake.signal(setup.index),
            visits: 0,
            last_visit: Instant::now(),
        });
        shared
    }

    /// The station, for the engine.
    pub fn lock(&self) -> MutexGuard<'_, Station<C>> {
        self.station.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Shows that the engine is looking after the traffic.
    #[inline]
    pub fn visit(&self, station: &Station<C>) {
        // There is one writer, so this needs no locked instruction.
        self.visits.store(self.visits.load(Relaxed) + 1, Relaxed);
        if self.deputy_on_duty.load(Relaxed) {
            self.relieve_deputy(station);
        }
    }

    #[cold]
    fn relieve_deputy(&self, station: &Station<C>) {
        self.deputy_on_duty.store(false, Relaxed);
        // Every arrival at a watched descriptor would pay for a notification.
        self.unwatch(station);
        self.port.nudge();
    }

    /// Has the deputy take over at once. The caller holds the station.
    pub fn hand_over(&self, _: &Station<C>) {
        if !self.deputy_on_duty.swap(true, Relaxed) {
            self.port.nudge();
        }
    }

    fn unwatch(&self, station: &Station<C>) {
        station.carrier.descriptors().for_each(|port| self.port.unwatch(port));
    }
}

impl<C: Carrier> Drop for Shared<C> {
    fn drop(&mut self) {
        self.unwatch(&self.lock());
        self.port.nudge();
    }
}

struct Deputy<C: Carrier> {
    shared: Weak<Shared<C>>,
    signal: Signal,
    visits: u64,
    /// When `visits` was last seen to have changed.
    last_visit: Instant,
}

impl<C: Carrier> Deputy<C> {
    /// Takes in one batch of datagrams and sends what is due.
    fn serve(shared: &Shared<C>, station: &mut Station<C>) -> Next {
        station.take_reports();
        let now = shared.clock.now();
        station.links.recycle();
        station.links.trim(now);
        let more = station.carrier.receive(true, |bytes| station.links.keep(bytes, now));
        station.links.expire(now, false);
        station.transmit(now);
        if more || station.carrier.arm() {
            return Next::At(shared.clock.instant(now));
        }
        // One-shot, so that a descriptor which stays readable while the engine has the lock cannot
        // make this thread spin.
        let once = EventFlags::IN | EventFlags::ONESHOT;
        let watching =
            station.carrier.descriptors().all(|port| shared.port.watch(port, 0, once).is_ok());
        let retry = (!watching || station.links.has_datagrams()).then_some(now + RETRY);
        let due =
            [retry, station.links.deadline(), station.links.trim_at()].into_iter().flatten().min();
        due.map_or(Next::Idle, |due| Next::At(shared.clock.instant(due)))
    }
}

impl<C: Carrier> Service for Deputy<C> {
    fn run(&mut self, _: &[u32]) -> Next {
        let Some(shared) = self.shared.upgrade() else { return Next::Done };
        let (now, visits) = (Instant::now(), shared.visits.load(Relaxed));
        if std::mem::replace(&mut self.visits, visits) != visits {
            self.last_visit = now;
        }
        if !shared.deputy_on_duty.load(Relaxed) && now < self.last_visit + PATIENCE {
            return Next::At(self.last_visit + PATIENCE);
        }
        // The engine may have let go of the lock in mid-tick, with frames in the receive buffers
        // still unread. A receive here would overwrite them.
        let mut station = match shared.station.try_lock() {
            Ok(station) if !station.being_read => station,
            Ok(_) | Err(TryLockError::WouldBlock) => return Next::At(now + RETRY),
            Err(TryLockError::Poisoned(_)) => return Next::Done,
        };
        shared.deputy_on_duty.store(true, Relaxed);
        let next = Self::serve(&shared, &mut station);
        let has_report = station.has_report();
        // The engine should find the lock free when it wakes.
        drop(station);
        if has_report {
            self.signal.raise();
        }
        next
    }
}
