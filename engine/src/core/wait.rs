//! Waiting: spin, then yield, then sleep.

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
        if settings.sleep && (YIELD_AFTER..settings.spin).contains(&idle) {
            std::thread::yield_now();
        }
        settings.sleep && idle >= settings.spin
    }
}

impl Core {
    /// Ticks until `done` gives a value, or until `deadline` on the real clock.
    #[inline(always)]
    pub fn block<T>(
        &mut self,
        deadline: Option<Instant>,
        done: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<T> {
        self.block_with(deadline, done, Self::tick)
    }

    /// Ticks until a request has completed, or turns out to be stale.
    #[inline(never)]
    pub fn block_on(&mut self, request: Request) {
        let settled = |core: &mut Self| operations::is_settled(&core.world, request).then_some(());
        self.block_with(None, settled, |core| core.tick_for(request));
    }

    #[inline(always)]
    fn block_with<T>(
        &mut self,
        deadline: Option<Instant>,
        mut done: impl FnMut(&mut Self) -> Option<T>,
        tick: impl Fn(&mut Self),
    ) -> Option<T> {
        let (mut ticks, mut patience) = (0, Patience::default());
        loop {
            if let Some(value) = done(self) {
                return Some(value);
            }
            if ticks == TICKS_PER_LOOK {
                ticks = self.pace(deadline, &mut patience)?;
            }
            ticks += 1;
            tick(self);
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
