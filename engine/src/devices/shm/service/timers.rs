//! The service's deadlines, in order, so that a run looks only at those that are due.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use tickwire_components::ids::Identity;

use crate::devices::shm::link::Slot;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    /// Dial this engine.
    Dial(Identity),
    /// See whether the other end of a handshake or a link is still worth waiting for.
    Check(Slot),
    /// Try again to send a handshake's descriptors.
    Resend(Slot),
    /// Watch the listener again.
    Listen,
}

#[derive(Default)]
pub(super) struct Timers {
    in_order: BTreeSet<(Instant, Timer)>,
    due: BTreeMap<Timer, Instant>,
}

impl Timers {
    /// Sets a timer, or moves it.
    pub(super) fn set(&mut self, timer: Timer, due: Instant) {
        self.cancel(timer);
        self.due.insert(timer, due);
        self.in_order.insert((due, timer));
    }

    pub(super) fn cancel(&mut self, timer: Timer) {
        if let Some(due) = self.due.remove(&timer) {
            self.in_order.remove(&(due, timer));
        }
    }

    pub(super) fn next(&self) -> Option<Instant> {
        self.in_order.first().map(|&(due, _)| due)
    }

    /// Takes out the first timer, if it is due.
    pub(super) fn pop(&mut self, now: Instant) -> Option<Timer> {
        let &(_, timer) = self.in_order.first().filter(|&&(due, _)| due <= now)?;
        self.cancel(timer);
        Some(timer)
    }
}
