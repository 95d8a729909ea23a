//! How the housekeeping thread knows whether an engine is being ticked.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::time::Duration;

use crate::alarm::Alarm;

/// The shortest pause between two looks. An owner that leaves is replaced after one or two.
pub const FIRST_PAUSE: Duration = Duration::from_millis(3);

/// What a look finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pulse {
    /// There has been no tick since the last look.
    Still,
    /// There has been one.
    Ticked,
    /// The owner sleeps in a blocking call, and will set the timer when it wakes.
    Asleep,
}

/// The owner sleeps, and the thread has seen that and stopped looking.
const UNWATCHED: u8 = Pulse::Asleep as u8 + 1;

/// An engine's sign of life, and the timer by which its owner asks for a look.
#[derive(Debug, Default)]
pub struct Heartbeat {
    pulse: AtomicU8,
    /// Whether the next look may be further off than [`FIRST_PAUSE`].
    is_slack: AtomicBool,
    timer: OnceLock<Alarm>,
}

/// The owner's side.
impl Heartbeat {
    /// Notes a tick.
    #[inline]
    pub fn beat(&self) {
        self.pulse.store(Pulse::Ticked as u8, Relaxed);
    }

    /// Notes that a call leaves work behind, which should not wait long if the owner now stays away.
    #[inline]
    pub fn expect_absence(&self) {
        if self.is_slack.load(Relaxed) {
            self.hurry();
        }
    }

    /// Asks for a look soon. Unlike a wake-up, a timer leaves the caller its core until then.
    #[cold]
    pub fn hurry(&self) {
        self.is_slack.store(false, Relaxed);
        if let Some(timer) = self.timer.get() {
            let _ = timer.set(FIRST_PAUSE);
        }
    }

    /// Runs a sleep of the owner's.
    pub fn during_sleep(&self, sleep: impl FnOnce()) {
        self.pulse.store(Pulse::Asleep as u8, Relaxed);
        sleep();
        if self.pulse.swap(Pulse::Ticked as u8, Relaxed) == UNWATCHED {
            self.hurry();
        }
    }

    /// Whether the housekeeping thread looks at all.
    #[inline]
    pub fn is_watched(&self) -> bool {
        self.timer.get().is_some()
    }
}

/// The housekeeping thread's side.
impl Heartbeat {
    /// Makes the timer, which is readable whenever a look has been asked for.
    pub fn start(&self) -> io::Result<BorrowedFd<'_>> {
        let timer = Alarm::new()?;
        Ok(self.timer.get_or_init(|| timer).as_fd())
    }

    /// Makes the timer unreadable.
    pub fn quiet(&self) {
        self.timer.get().into_iter().for_each(Alarm::quiet);
    }

    /// Says that the next look may be far off.
    pub fn slacken(&self) {
        self.is_slack.store(true, Relaxed);
    }

    /// What has happened since the last look.
    pub fn look(&self) -> Pulse {
        let is_asleep = |pulse| pulse >= Pulse::Asleep as u8;
        let next = |pulse| Some(if is_asleep(pulse) { UNWATCHED } else { Pulse::Still as u8 });
        match self.pulse.fetch_update(Relaxed, Relaxed, next).unwrap_or_else(|pulse| pulse) {
            pulse if is_asleep(pulse) => Pulse::Asleep,
            pulse if pulse == Pulse::Ticked as u8 => Pulse::Ticked,
            _ => Pulse::Still,
        }
    }
}
