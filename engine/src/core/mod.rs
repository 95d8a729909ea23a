//! One engine: its world, its devices, and the tick that runs the systems over them.

mod backoff;
mod open;
mod poison;
mod shut_down;
mod virtual_clock;
mod wait;

use std::time::{Duration, Instant};

use tickwire_components::envelope::{Context, Tag};
use tickwire_components::error::Error;
use tickwire_components::ids::{DeviceIndex, DeviceSet, Peer, Request};
use tickwire_components::link::DeviceKind;
use tickwire_components::time::Time;
use tickwire_systems::device::Device;
use tickwire_systems::protocol::timers::Timer;
use tickwire_systems::protocol::{connect, give_back};
use tickwire_systems::world::World;
use tickwire_systems::{
    coalesce, credit_update, matching, operations, poll_cq, post_sends, refill_srq,
};

pub use self::backoff::Backoff;
pub use self::open::Unused;
pub use self::virtual_clock::VirtualClock;
use crate::address::{Address, AddressExt};
use crate::bootstrap::Offer;
use crate::config::Settings;
use crate::devices::AnyDevice;
use crate::housekeeping::Housekeeper;
use crate::memory::Pool;
use crate::process::Origin;
use crate::stats::{Reporter, Stats};
use crate::wake::{Signal, WakeSet};

/// The longest message that shares one cache line with its headers.
const SHORT_BYTES: usize = 32;

/// The signal that another thread has left messages in the world's `returns`. It is no device's.
const RETURNS: DeviceIndex = DeviceIndex(30);

/// Where an engine's time comes from.
pub enum Clock {
    /// The monotonic clock, counted from this instant.
    Real(Instant),
    /// A simulation's.
    Virtual(Box<dyn VirtualClock>),
}

impl Clock {
    /// The time.
    #[inline(never)]
    pub fn now(&self) -> Time {
        match self {
            Self::Real(epoch) => Time(0) + epoch.elapsed(),
            Self::Virtual(clock) => clock.now(),
        }
    }
}

/// The engine beneath the public API. Its fields are dropped in order: the devices end every
/// access to the buffers that the world holds, and the housekeeping thread outlasts them.
pub struct Core {
    /// The open devices, best first.
    pub devices: Vec<AnyDevice>,
    /// The tables.
    pub world: World,
    /// The buffer pool.
    pub pool: Pool,
    /// The descriptors that wake it.
    pub wake: WakeSet,
    /// Its clock.
    pub clock: Clock,
    /// Whether the devices were told that it would sleep.
    armed: bool,
    /// Whether the next tick must first disarm them, or run the second half of the last one.
    interrupted: bool,
    /// Whether a panic has cut a tick short.
    poisoned: bool,
    /// Whether it has parted from its peers, so that its drop has nothing to wait for.
    is_closed: bool,
    /// When a blocking call that had nothing to wait for last ticked, by the coarse clock.
    ticked_unasked: Duration,
    /// The process that it belongs to.
    pub origin: Origin,
    /// The shared-memory device, if it is open.
    shared_memory: DeviceSet,
    /// The last periodic report, if the next counts from it.
    pub(crate) reported: Option<Box<Stats>>,
    /// Its address.
    pub address: Address,
    /// Its parameters.
    pub settings: Box<Settings>,
    /// The devices that were not opened.
    pub unused: Vec<Unused>,
    /// Its housekeeping thread. A simulated engine has none.
    pub housekeeper: Option<Housekeeper>,
    /// The ports on which it hands out its address.
    pub offers: Vec<Offer>,
}

impl Core {
    /// Runs the six systems once.
    #[inline(never)]
    pub fn tick(&mut self) {
        if self.origin.is_forked() {
            return;
        }
        self.take_in();
        self.give_out();
    }

    /// The first half of a tick.
    #[inline(always)]
    fn take_in(&mut self) {
        let (mut raised, mut now) = (self.wake.take_raised(), None);
        if self.interrupted || !raised.is_empty() || self.world.needs_time() {
            (raised, now) = self.catch_up(raised);
        }
        self.guarded(
            #[inline(always)]
            |Self { world, devices, pool, .. }| {
                let devices = &mut devices[..];
                world.counters.ticks += 1;
                poll_cq::run(world, devices, raised, now);
                matching::run(world, devices, pool);
            },
        );
    }

    /// The second half of a tick. A blocking send runs it alone, to get its message out first.
    #[inline(always)]
    fn give_out(&mut self) {
        self.guarded(
            #[inline(always)]
            |Self { world, devices, .. }| {
                let devices = &mut devices[..];
                credit_update::run(world);
                coalesce::run(world, devices);
                post_sends::run(world, devices);
                refill_srq::run(world, devices);
            },
        );
    }

    /// Sends what is queued without polling first.
    #[inline(never)]
    pub fn send_now(&mut self) {
        debug_assert!(!self.origin.is_forked());
        if self.armed {
            self.disarm();
        }
        self.interrupted = false;
        self.give_out();
    }

    /// Runs the coalesce system alone. A peer that polls its ring can take the frames at once.
    #[inline(never)]
    pub fn coalesce_now(&mut self) {
        if self.armed {
            self.disarm();
        }
        self.guarded(|core| coalesce::run(&mut core.world, &mut core.devices));
    }

    /// Has the coalesce system take a blocking call's message as it is, and then runs the second half
    /// of a tick. If the message would have to queue, does neither and says so.
    #[inline(never)]
    pub fn send_lone(&mut self, peer: Peer, context: Context, tag: Tag, bytes: &[u8]) -> bool {
        // With the device's type and a bound on the length known, this compiles to half as much.
        let devices = &mut self.devices[..];
        let shm = move |index: usize| match { devices }.get_mut(index) {
            Some(AnyDevice::Shm(shm)) => Some(shm),
            _ => None,
        };
        if bytes.len() <= SHORT_BYTES
            && !self.armed
            && coalesce::lone(&mut self.world, shm, (peer, context, tag), bytes)
        {
            self.send_now();
            return true;
        }
        self.send_lone_anyhow(peer, context, tag, bytes)
    }

    #[inline(never)]
    fn send_lone_anyhow(&mut self, peer: Peer, context: Context, tag: Tag, bytes: &[u8]) -> bool {
        if self.armed {
            self.disarm();
        }
        let devices = &mut self.devices[..];
        let any = move |index: usize| { devices }.get_mut(index);
        let sent = coalesce::lone(&mut self.world, any, (peer, context, tag), bytes);
        if sent {
            self.send_now();
        }
        sent
    }

    /// A tick for a caller that waits for `request`. Once that has completed, a second half with
    /// nothing to do but recycle shared-memory frames is left to the next call, which is often a
    /// send: the reply then leaves before the bookkeeping is done. Says whether it has completed.
    #[inline(always)]
    fn tick_for(&mut self, request: Request) -> bool {
        self.take_in();
        if !self.world.batch.arrivals.is_empty()
            && operations::is_settled(&self.world, request)
            && !self.world.has_work()
            && self.world.work.operations.is_empty()
            && self.world.work.awake == self.shared_memory
        {
            self.interrupted = true;
            return true;
        }
        self.give_out();
        operations::is_settled(&self.world, request)
    }

    /// What few ticks need before they start. Returns the devices to attend to, and the time.
    #[inline(never)]
    fn catch_up(&mut self, mut raised: DeviceSet) -> (DeviceSet, Option<Time>) {
        if self.interrupted {
            self.send_now();
        }
        if raised.remove(Reporter::SIGNAL) {
            self.report();
        }
        if raised.remove(RETURNS) {
            self.guarded(|core| give_back::collect(&mut core.world));
        }
        (raised, self.world.needs_time().then(|| self.clock.now()))
    }

    /// Fails in a forked child, which shares the parent's rings and sockets and must not use them.
    #[inline(always)]
    pub fn check_origin(&self) -> Result<(), Error> {
        if self.origin.is_forked() { Err(Error::Forked) } else { Ok(()) }
    }

    /// What a thread raises once it has left messages in the world's `returns`.
    pub fn returns_signal(&self) -> Signal {
        self.wake.signal(RETURNS)
    }

    /// The peer at an address. Nothing is dialled until it is used.
    pub fn introduce(&mut self, address: &Address) -> Peer {
        connect::introduce(&mut self.world, address.identity(), address.sections().into())
    }

    /// Gives up on a request once `timeout` has passed.
    #[inline(never)]
    pub fn set_timeout(&mut self, request: Request, timeout: Duration) {
        self.world.timers.at(self.clock.now() + timeout, Timer::Deadline(request));
    }

    /// The kind of device that a connected peer is reached by.
    pub fn device_of(&self, peer: Peer) -> Option<DeviceKind> {
        self.device(peer).map(Device::kind)
    }

    /// Whether it pays to send the start of a long batch to a peer while the rest is being posted.
    pub fn sends_on_commit(&self, peer: Peer) -> bool {
        self.device(peer).is_some_and(|device| device.attributes().sends_on_commit)
    }

    fn device(&self, peer: Peer) -> Option<&AnyDevice> {
        let session = self.world.endpoints.session_of(peer)?;
        let device = session.device.filter(|_| session.joined)?;
        Some(&self.devices[usize::from(device.0)])
    }
}
