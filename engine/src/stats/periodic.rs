//! The periodic report. The housekeeping thread keeps its time, so that ticks need not.

use std::time::{Duration, Instant};

use tickwire_components::ids::DeviceIndex;

use crate::housekeeping::{Housekeeper, Next, Service};
use crate::wake::{Signal, WakeSet};

/// Raises a signal whenever a report is due.
pub(crate) struct Reporter {
    signal: Signal,
    period: Duration,
    due: Instant,
}

impl Reporter {
    /// The signal, which is no device's.
    pub(crate) const SIGNAL: DeviceIndex = DeviceIndex(31);

    pub(crate) fn start(housekeeper: &Housekeeper, wake: &WakeSet, period: Duration) {
        housekeeper.port().serve(Self {
            signal: wake.signal(Self::SIGNAL),
            period,
            due: Instant::now() + period,
        });
    }
}

impl Service for Reporter {
    fn run(&mut self, _: &[u32]) -> Next {
        if Instant::now() >= self.due {
            self.due = Instant::now() + self.period;
            self.signal.raise();
        }
        Next::At(self.due)
    }
}
