//! What a progress thread shares with its handles, and the work that reaches it by no ring.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::Poll;

use tickwire_components::tables::returns::{Returns, Unread};
use tickwire_engine::cache::Apart;
use tickwire_engine::config::sections::log::LogSettings;
use tickwire_engine::config::sections::wait::WaitSettings;
use tickwire_engine::process::Origin;
use tickwire_engine::progress::line;
use tickwire_engine::rings::{Mailbox, Sleeper, Taker};
use tickwire_engine::wake::Signal;
use tickwire_systems::protocol::{give_back, streams};

use super::{Awaited, Desk, Outcome, Server};
use crate::handle::Remnant;
use crate::{Address, Engine, Error, Handle};

/// Work that reaches the thread by no ring.
pub(crate) enum Errand {
    Run(Box<dyn FnOnce(&mut Server) + Send>),
    Start(Awaited),
    /// A future has been dropped.
    Forsake(u64, Taker<Outcome>),
    /// A handle has been dropped.
    Vacate(Box<Remnant>),
}

/// What the thread shares with all its handles.
pub(crate) struct Hub {
    pub address: Address,
    pub copy_limit: usize,
    pub wait: WaitSettings,
    pub origin: Origin,
    /// What the completions of a receive of many cost before a handle says that it has had them.
    pub stream_window: usize,
    log: LogSettings,
    pub(super) ring: u32,
    pub(super) errands: Mailbox<Errand>,
    /// Whether an errand tells of a drop. Commands that were posted after it must not overtake it.
    pub(super) has_drops: Apart<AtomicBool>,
    /// The desks of new handles.
    pub(super) newcomers: Mailbox<Desk>,
    pub(super) sleeper: Arc<Apart<Sleeper>>,
    /// Where dropped receives leave their messages once the thread has ended, and how they say so.
    returns: (Arc<Returns>, Signal),
    serials: AtomicU64,
}

impl Hub {
    pub(super) fn new(engine: &Engine) -> Self {
        let (core, settings) = (&engine.core, &engine.core.settings);
        Self {
            address: engine.address(),
            copy_limit: engine.copy_limit(),
            wait: settings.wait.clone(),
            origin: core.origin,
            stream_window: streams::limit(&core.world) / 4,
            log: settings.log.clone(),
            ring: settings.thread.ring,
            errands: Mailbox::default(),
            has_drops: Apart(AtomicBool::new(false)),
            newcomers: Mailbox::default(),
            sleeper: Arc::new(Apart(Sleeper::seldom())),
            returns: (core.world.returns.clone(), core.returns_signal()),
            serials: AtomicU64::new(0),
        }
    }

    pub fn handle(self: &Arc<Self>) -> Handle {
        let (client, service) = line(self.ring, self.sleeper.clone());
        let bars = Arc::new(Mailbox::default());
        // If the thread has ended the desk is dropped, which closes its line.
        let desk = Desk::new(service, bars.clone());
        if !self.origin.is_forked() && self.newcomers.post(desk).is_ok() {
            self.run(Server::admit_newcomers);
        }
        Handle::new(self.clone(), client, bars)
    }

    /// What calls fail with when there is no thread to serve them.
    pub fn absence(&self) -> Error {
        if self.origin.is_forked() { Error::Forked } else { Error::Stopped }
    }

    /// Has the thread call `work`, or drops that if the thread has ended.
    pub fn run(&self, work: impl FnOnce(&mut Server) + Send + 'static) {
        self.submit(Errand::Run(Box::new(work)));
    }

    pub fn submit(&self, errand: Errand) {
        let is_drop = matches!(errand, Errand::Forsake(..) | Errand::Vacate(_));
        // A forked child has no such thread, and may have inherited the mailbox's lock as held.
        if self.origin.is_forked() {
            return if is_drop { std::mem::forget(errand) } else { self.refuse(errand) };
        }
        if let Err(errand) = self.errands.post(errand) {
            return self.refuse(errand);
        }
        if is_drop {
            self.has_drops.store(true, Ordering::Release);
        }
        self.sleeper.wake();
    }

    /// Does what can be done of an errand without the thread, whose desks and futures have gone.
    pub(super) fn refuse(&self, errand: Errand) {
        match errand {
            Errand::Run(_) => {}
            Errand::Start(operation) => operation.refuse(self.absence()),
            Errand::Forsake(_, mut taker) => {
                if let Poll::Ready(Some((done, ordinal))) = taker.try_take() {
                    self.give_back(give_back::unread(done, ordinal));
                }
            }
            Errand::Vacate(remnant) => {
                let outcomes = remnant.into_outcomes(self).into_iter();
                self.give_back(outcomes.filter_map(|(done, at)| give_back::unread(done, at)));
            }
        }
    }

    /// Reports the sends that a handle accepted in the instant in which the thread stopped taking any.
    pub fn report_unserved(&self, count: usize) {
        if count > 0 {
            self.log.warn(&format!(
                "the progress thread stopped with {count} of a handle's sends unsent"
            ));
        }
    }

    fn give_back(&self, unread: impl IntoIterator<Item = Unread>) {
        let (returns, signal) = &self.returns;
        returns.leave(unread);
        signal.raise();
    }

    /// A number that is higher than those of all earlier futures.
    pub fn serial(&self) -> u64 {
        self.serials.fetch_add(1, Ordering::Relaxed)
    }
}
