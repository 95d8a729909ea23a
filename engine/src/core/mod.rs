//! One engine: its world, its devices, and the tick that runs the systems over them.

mod open;
mod shut_down;
mod wait;

use std::time::{Duration, Instant};

use tickwire_components::ids::{Id, Peer, Request};
use tickwire_components::link::DeviceKind;
use tickwire_components::time::Time;
use tickwire_systems::device::Device;
use tickwire_systems::protocol::connect;
use tickwire_systems::protocol::timers::Timer;
use tickwire_systems::world::World;
use tickwire_systems::{coalesce, credit_update, matching, poll_cq, post_sends, refill_srq};

pub use self::open::Unused;
pub use self::wait::Patience;
use crate::address::Address;
use crate::bootstrap::Offer;
use crate::config::Settings;
use crate::devices::AnyDevice;
use crate::housekeeping::Housekeeper;
use crate::memory::Pool;
use crate::stats::{Reporter, Stats};
use crate::wake::WakeSet;

/// Where an engine's time comes from.
pub enum Clock {
    /// The monotonic clock, counted from this instant.
    Real(Instant),
    /// A simulation's.
    Virtual(Box<dyn Fn() -> Time + Send>),
}

impl Clock {
    /// The time.
    #[inline(never)]
    pub fn now(&self) -> Time {
        match self {
            Self::Real(epoch) => Time(0) + epoch.elapsed(),
            Self::Virtual(now) => now(),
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
        if self.armed {
            self.disarm();
        }
        let mut raised = self.wake.take_raised();
        if raised.remove(Reporter::SIGNAL) {
            self.report();
        }
        let (world, devices) = (&mut self.world, &mut self.devices[..]);
        let now = world.needs_time().then(|| self.clock.now());
        world.counters.ticks += 1;

        poll_cq::run(world, devices, raised, now);
        matching::run(world, devices, &mut self.pool);
        credit_update::run(world);
        coalesce::run(world, devices);
        post_sends::run(world, devices);
        refill_srq::run(world, devices);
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
        let endpoints = &self.world.endpoints;
        let session =
            endpoints.slots.contains(peer).then(|| endpoints.session[peer.row()].as_ref())??;
        let device = session.device.filter(|_| session.joined)?;
        Some(self.devices[usize::from(device.0)].kind())
    }
}
