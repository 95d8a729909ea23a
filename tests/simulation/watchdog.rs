//! The check that nothing hangs past its time-out.

use std::time::Duration;

use tickwire_components::time::Time;

/// How many chances to tick an engine gets to act on a time-out, and to start the next.
const CHANCES: u32 = 4;

/// Follows an operation through the time-outs that bound it, one after another.
///
/// The clock jumps, and engines are kept from ticking, so each counts from when the engine has had its
/// chances to see the one before it end.
#[derive(Clone, Debug)]
pub struct Watchdog {
    pub due: Time,
    chances: u32,
    timeouts: std::vec::IntoIter<Duration>,
}

impl Watchdog {
    pub fn new(timeouts: impl Into<Vec<Duration>>) -> Self {
        Self { due: Time(0), chances: CHANCES, timeouts: timeouts.into().into_iter() }
    }

    /// Notes a chance to tick, after which the operation has not ended. Says whether it should have.
    pub fn is_overdue(&mut self, now: Time) -> bool {
        self.chances -= u32::from(now >= self.due);
        if self.chances > 0 {
            return false;
        }
        let Some(timeout) = self.timeouts.next() else { return true };
        (self.due, self.chances) = (now + timeout, CHANCES);
        false
    }
}
