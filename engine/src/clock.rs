//! An engine's clock, real or a simulation's, and how a blocking call waits by it.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use tickwire_components::time::Time;
use tickwire_systems::device::Rest;

/// The instant that stands for a virtual clock's zero.
static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Where an engine's time comes from.
pub enum Clock {
    /// The monotonic clock, counted from this instant.
    Real(Instant),
    /// A simulation's.
    Virtual(Box<dyn VirtualClock>),
}

/// A clock that a simulation moves.
pub trait VirtualClock: Send {
    /// The time.
    fn now(&self) -> Time;

    /// Whether the simulation is stepping through the current call, so that time can pass in it.
    fn is_stepped(&self) -> bool {
        false
    }

    /// Lets the rest of the simulation run, between two ticks of a call that is stepped. `rest` is
    /// how long the engine would sleep.
    fn pause(&self, _rest: Rest) {}
}

impl<F: Fn() -> Time + Send> VirtualClock for F {
    fn now(&self) -> Time {
        self()
    }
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

    /// The simulation's clock, if it is stepping through the current call.
    pub(crate) fn stepped(&self) -> Option<&dyn VirtualClock> {
        match self {
            Self::Virtual(clock) if clock.is_stepped() => Some(&**clock),
            _ => None,
        }
    }

    /// Whether time passes while the current call waits.
    pub fn can_wait(&self) -> bool {
        matches!(self, Self::Real(_)) || self.stepped().is_some()
    }

    /// The present, as a blocking call's deadline is compared with it.
    pub fn instant(&self) -> Instant {
        self.stepped().map_or_else(Instant::now, |clock| *ORIGIN + (clock.now() - Time(0)))
    }

    /// The deadline of a blocking call that may take `timeout`.
    pub fn deadline(&self, timeout: Duration) -> Option<Instant> {
        self.instant().checked_add(timeout)
    }
}
