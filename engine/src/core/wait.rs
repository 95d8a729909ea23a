//! Waiting: spin, then yield, then sleep.

use std::time::{Duration, Instant};

use tickwire_systems::device::{Device, Rest};

use super::Core;

/// Ticks between looks at the clock, which costs as much as several idle ticks.
const TICKS_PER_LOOK: u32 = 128;

/// After this long with nothing happening, a process that shares the core gets a turn.
const YIELD_AFTER: Duration = Duration::from_micros(10);

/// A dropped pool buffer wakes nobody, so receives that wait for one are retried this often.
const POOL_RETRY: Duration = Duration::from_millis(1);

/// Since when nothing has happened, and the count of activity that it has stayed at.
type Lull = Option<(Instant, u64)>;

impl Core {
    /// Ticks until `done` gives a value, or until `deadline` on the real clock.
    #[inline(always)]
    pub fn block<T>(
        &mut self,
        deadline: Option<Instant>,
        mut done: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<T> {
        let (mut ticks, mut lull) = (0, None);
        loop {
            if let Some(value) = done(self) {
                return Some(value);
            }
            if ticks == TICKS_PER_LOOK {
                ticks = self.pace(deadline, &mut lull)?;
            }
            ticks += 1;
            self.tick();
        }
    }

    /// Yields or sleeps if the engine has been idle for long enough. Returns where to resume the
    /// count of ticks, or nothing if the deadline has passed.
    #[inline(never)]
    fn pace(&mut self, deadline: Option<Instant>, lull: &mut Lull) -> Option<u32> {
        let (now, counters) = (Instant::now(), &self.world.counters);
        let left = deadline.map(|deadline| deadline.saturating_duration_since(now));
        if left == Some(Duration::ZERO) {
            return None;
        }
        let activity = counters.poll.frames + counters.poll.events + counters.post.batches;
        let (since, _) =
            *lull.insert(lull.filter(|&(_, seen)| seen == activity).unwrap_or((now, activity)));
        if self.settings.wait.sleep && now - since >= self.settings.wait.spin {
            self.sleep(left);
            // If the wake-up brought nothing, a few ticks show that.
            return Some(TICKS_PER_LOOK - 4);
        }
        if self.settings.wait.sleep && now - since >= YIELD_AFTER {
            std::thread::yield_now();
        }
        Some(0)
    }

    /// Sleeps until a tick may have something to do, or for `limit` at most.
    pub fn sleep(&mut self, limit: Option<Duration>) {
        match self.arm().min(limit.map_or(Rest::UntilWoken, Rest::For)) {
            Rest::Busy => {}
            Rest::For(span) => self.wake.sleep(Some(span)),
            Rest::UntilWoken => self.wake.sleep(None),
        }
    }

    /// Prepares to wait on [`Core::wake`], and says for how long. The next tick undoes it.
    pub fn arm(&mut self) -> Rest {
        if self.armed {
            self.disarm();
        }
        if self.world.has_work() || self.wake.quiet() {
            return Rest::Busy;
        }
        self.armed = true;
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
