//! Waiting: spin, then yield, then sleep.

use std::cell::Cell;
use std::time::{Duration, Instant};

use tickwire_components::ids::Request;
use tickwire_systems::device::{Device, Rest};
use tickwire_systems::operations;

use super::Core;
use crate::config::sections::wait::WaitSettings;

/// Ticks between looks at the clock, which costs as much as several idle ticks.
const TICKS_PER_LOOK: u32 = 128;

/// After this long with nothing happening, a process that shares the core gets a turn.
const YIELD_AFTER: Duration = Duration::from_micros(10);

/// A yield that takes this long went to a thread that computes, and not to one that waits.
const SLOW_YIELD: Duration = Duration::from_micros(500);

/// The longest that a thread goes without trying a yield.
const LONGEST_CONTEST: Duration = Duration::from_secs(1);

/// What `wait.spin` is divided by on a contested core.
const CONTESTED_DIVISOR: u32 = 10;

/// A dropped pool buffer wakes nobody, so receives that wait for one are retried this often.
const POOL_RETRY: Duration = Duration::from_millis(1);

/// Decides when a waiter stops spinning.
#[derive(Clone, Copy, Default)]
pub struct Patience {
    /// Since when nothing has happened, and the count of activity that it has stayed at.
    lull: Option<(Instant, u64)>,
}

impl Patience {
    /// Whether it is time to sleep. Before that, it may yield the core. `activity` is any count that
    /// changes when something happens.
    pub fn is_spent(&mut self, settings: &WaitSettings, now: Instant, activity: u64) -> bool {
        let lull = self.lull.filter(|&(_, seen)| seen == activity).unwrap_or((now, activity));
        let idle = now - self.lull.insert(lull).0;
        if !settings.sleep || idle >= settings.spin || idle < YIELD_AFTER {
            return settings.sleep && idle >= settings.spin;
        }
        let contest = CONTEST.get();
        if contest.is_some_and(|contest| now < contest.end) {
            return idle >= settings.spin / CONTESTED_DIVISOR;
        }
        std::thread::yield_now();
        CONTEST.set(Contest::after_yield(contest, now, now.elapsed()));
        false
    }
}

/// A time in which a thread takes its core to be shared with a busy one. A yield would give that a
/// whole time slice, whereas a sleeper gets the core back when it is woken.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Contest {
    end: Instant,
    length: Duration,
}

thread_local! {
    static CONTEST: Cell<Option<Contest>> = const { Cell::new(None) };
}

impl Contest {
    /// One slow yield may be chance, so a contest is short unless it closely follows the `last`.
    fn after_yield(last: Option<Self>, start: Instant, took: Duration) -> Option<Self> {
        if took < SLOW_YIELD {
            return last;
        }
        let recent = last.filter(|last| start < last.end + last.length);
        let length = recent.map_or(took, |last| took.max(4 * last.length)).min(LONGEST_CONTEST);
        Some(Self { end: start + took + length, length })
    }
}

impl Core {
    /// Ticks until `done` gives a value, or until `deadline` on the real clock.
    #[inline(always)]
    pub fn block<T>(
        &mut self,
        deadline: Option<Instant>,
        mut done: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<T> {
        done(self).or_else(|| {
            self.tick_until(deadline, |core| {
                core.tick();
                done(core)
            })
        })
    }

    /// Ticks until a request has completed, or turns out to be stale.
    #[inline(never)]
    pub fn block_on(&mut self, request: Request) {
        if !operations::is_settled(&self.world, request) {
            self.tick_until(None, |core| core.tick_for(request).then_some(()));
        }
    }

    #[inline(always)]
    fn tick_until<T>(
        &mut self,
        deadline: Option<Instant>,
        mut tick: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<T> {
        let (mut ticks, mut patience) = (0, Patience::default());
        loop {
            if ticks == TICKS_PER_LOOK {
                ticks = self.pace(deadline, &mut patience)?;
            }
            ticks += 1;
            if let Some(value) = tick(self) {
                return Some(value);
            }
        }
    }

    /// Yields or sleeps if the engine has been idle for long enough. Returns where to resume the
    /// count of ticks, or nothing if the deadline has passed.
    #[inline(never)]
    fn pace(&mut self, deadline: Option<Instant>, patience: &mut Patience) -> Option<u32> {
        let now = Instant::now();
        let left = deadline.map(|deadline| deadline.saturating_duration_since(now));
        if left == Some(Duration::ZERO) {
            return None;
        }
        if patience.is_spent(&self.settings.wait, now, self.activity()) {
            self.sleep(left);
            // If the wake-up brought nothing, a few ticks show that.
            return Some(TICKS_PER_LOOK - 4);
        }
        Some(0)
    }

    /// A count that changes whenever a tick does something.
    pub fn activity(&self) -> u64 {
        let counters = &self.world.counters;
        counters.poll.frames + counters.poll.events + counters.post.batches
    }

    /// Sleeps until a tick may have something to do, or for `limit` at most.
    pub fn sleep(&mut self, limit: Option<Duration>) {
        let rest = self.arm().min(limit.map_or(Rest::UntilWoken, Rest::For));
        self.rest(rest);
    }

    /// Sleeps as [`arm`](Self::arm) has allowed.
    pub fn rest(&self, rest: Rest) {
        match rest {
            Rest::Busy => {}
            Rest::For(span) => self.wake.sleep(Some(span)),
            Rest::UntilWoken => self.wake.sleep(None),
        }
    }

    /// Prepares to wait on [`Core::wake`], and says for how long. The next tick undoes it.
    pub fn arm(&mut self) -> Rest {
        if self.interrupted {
            self.send_now();
        }
        if self.world.has_work() || self.wake.quiet() {
            return Rest::Busy;
        }
        (self.armed, self.interrupted) = (true, true);
        let timer = self.world.timers.next().map(|due| due - self.clock.now());
        let pool = (!self.world.work.starved.is_empty()).then_some(POOL_RETRY);
        let own = timer
            .into_iter()
            .chain(pool)
            .map(|span| if span.is_zero() { Rest::Busy } else { Rest::For(span) });
        self.devices.iter_mut().map(Device::arm).chain(own).min().unwrap_or(Rest::UntilWoken)
    }

    #[cold]
    pub(super) fn disarm(&mut self) {
        self.armed = false;
        self.devices.iter_mut().for_each(Device::disarm);
        self.wake_devices();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLICE: Duration = Duration::from_millis(3);

    #[test]
    fn slow_yields_become_rare_while_they_last_and_are_forgotten_afterwards() {
        let mut contest = Contest::after_yield(None, Instant::now(), SLICE).unwrap();
        assert_eq!(contest.length, SLICE);
        for _ in 0..5 {
            contest = Contest::after_yield(Some(contest), contest.end, SLICE).unwrap();
        }
        assert_eq!(contest.length, LONGEST_CONTEST);
        assert_eq!(Contest::after_yield(Some(contest), contest.end, YIELD_AFTER), Some(contest));
        let much_later = contest.end + 2 * LONGEST_CONTEST;
        assert_eq!(Contest::after_yield(Some(contest), much_later, SLICE).unwrap().length, SLICE);
    }

    #[test]
    fn a_waiter_on_a_contested_core_sleeps_sooner() {
        let (settings, start) = (WaitSettings { sleep: true, spin: SLICE }, Instant::now());
        let spent_after = |idle| {
            let mut patience = Patience::default();
            patience.is_spent(&settings, start, 0) || patience.is_spent(&settings, start + idle, 0)
        };
        CONTEST.set(Some(Contest { end: start + LONGEST_CONTEST, length: LONGEST_CONTEST }));
        assert_eq!([SLICE / 20, SLICE / 5].map(spent_after), [false, true]);
        CONTEST.set(None);
        assert_eq!([SLICE / 5, SLICE].map(spent_after), [false, true]);
    }
}
