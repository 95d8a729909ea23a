//! How often to look for datagrams: a look costs a system call, which other devices' traffic pays.

use std::time::Duration;

use tickwire_components::time::Time;

/// For this long after any traffic, every tick looks.
const EAGER_SPAN: Duration = Duration::from_micros(200);

/// After that, the gap between looks is this fraction of the time since the traffic.
const BACK_OFF_DIVISOR: u32 = 32;

/// After this long without traffic, the housekeeping thread looks out instead.
const DORMANT_AFTER: Duration = Duration::from_millis(10);

/// How often the ports that have been quiet are looked at while others are busy.
const SWEEP_INTERVAL: Duration = Duration::from_micros(250);

/// A tick this soon after a lone arrival is probably the one that sends the reply.
const REPLY_SPAN: Duration = Duration::from_micros(5);

/// Where to look.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Look {
    Nowhere,
    BusyPorts,
    Everywhere,
}

/// The back-off of one device.
#[derive(Default)]
pub struct Pace {
    /// Nothing, before the first traffic.
    last_traffic: Option<Time>,
    last_look: Time,
    next_sweep: Time,
    skip_one: bool,
}

impl Pace {
    /// Notes that frames were sent, or that something arrived.
    pub fn traffic(&mut self, now: Time) {
        self.last_traffic = Some(now);
    }

    /// When that last was.
    pub fn last_traffic(&self) -> Time {
        self.last_traffic.unwrap_or_default()
    }

    /// Notes that a look found just one datagram, so that the next would likely find none.
    pub fn lone_arrival(&mut self) {
        self.skip_one = true;
    }

    /// Makes the next look a sweep.
    pub fn alert(&mut self) {
        (self.next_sweep, self.last_look, self.skip_one) = (Time(0), Time(0), false);
    }

    /// Where to look in this tick.
    #[inline]
    pub fn look(&mut self, now: Time) -> Look {
        let gap = now - self.last_look;
        let too_soon = self.last_traffic.is_some_and(|traffic| {
            let quiet = now - traffic;
            quiet > EAGER_SPAN && gap < quiet.min(DORMANT_AFTER) / BACK_OFF_DIVISOR
        });
        if std::mem::take(&mut self.skip_one) && gap < REPLY_SPAN || too_soon {
            return Look::Nowhere;
        }
        self.last_look = now;
        if now < self.next_sweep {
            return Look::BusyPorts;
        }
        self.next_sweep = now + SWEEP_INTERVAL;
        Look::Everywhere
    }

    /// Whether it is time to stop looking.
    pub fn is_idle(&self, now: Time) -> bool {
        self.last_traffic.is_none_or(|traffic| now - traffic >= DORMANT_AFTER)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn looks_thin_out_and_then_stop() {
        let mut pace = Pace::default();
        assert!(pace.is_idle(Time(0)));
        pace.traffic(Time(0));
        let mut looks = |micros: std::ops::Range<u64>| {
            micros.filter(|micros| pace.look(Time(micros * 1000)) != Look::Nowhere).count()
        };
        assert_eq!(looks(0..200), 200);
        assert!((100..150).contains(&looks(200..10_000)));
        assert!(!pace.is_idle(Time(9_999_000)) && pace.is_idle(Time(10_000_000)));
    }
}
