//! What a progress thread shares with its handles, and the work that reaches it by no ring.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tickwire_engine::cache::Apart;
use tickwire_engine::config::sections::wait::WaitSettings;
use tickwire_engine::progress::line;
use tickwire_engine::rings::{Mailbox, Sleeper};

use super::{Awaited, Desk, Server};
use crate::{Address, Engine, Error, Handle};

/// Work that reaches the thread by no ring.
pub(crate) enum Errand {
    Run(Box<dyn FnOnce(&mut Server) + Send>),
    Start(Awaited),
}

/// What the thread shares with all its handles.
pub(crate) struct Hub {
    pub address: Address,
    pub copy_limit: usize,
    pub wait: WaitSettings,
    pub(super) ring: u32,
    pub(super) close_timeout: Duration,
    pub(super) cancel_timeout: Duration,
    pub(super) errands: Mailbox<Errand>,
    /// The desks of new handles.
    pub(super) newcomers: Mailbox<Desk>,
    pub(super) sleeper: Arc<Apart<Sleeper>>,
    serials: AtomicU64,
}

impl Hub {
    pub(super) fn new(engine: &Engine) -> Self {
        let settings = &engine.core.settings;
        Self {
            address: engine.address(),
            copy_limit: engine.copy_limit(),
            wait: settings.wait.clone(),
            ring: settings.thread.ring,
            close_timeout: settings.peer.close_timeout,
            cancel_timeout: settings.peer.cancel_timeout,
            errands: Mailbox::default(),
            newcomers: Mailbox::default(),
            sleeper: Arc::new(Apart(Sleeper::seldom())),
            serials: AtomicU64::new(0),
        }
    }

    pub fn handle(self: &Arc<Self>) -> Handle {
        let (client, service) = line(self.ring, self.sleeper.clone());
        let bars = Arc::new(Mailbox::default());
        // If the thread has ended the desk is dropped, which closes its line.
        if self.newcomers.post(Desk::new(service, bars.clone())).is_ok() {
            self.run(Server::admit_newcomers);
        }
        Handle::new(self.clone(), client, bars)
    }

    /// Has the thread call `work`, or drops that if the thread has ended.
    pub fn run(&self, work: impl FnOnce(&mut Server) + Send + 'static) {
        self.submit(Errand::Run(Box::new(work)));
    }

    pub fn submit(&self, errand: Errand) {
        match self.errands.post(errand) {
            Ok(()) => self.sleeper.wake(),
            Err(errand) => errand.refuse(),
        }
    }

    /// A number that is higher than those of all earlier futures.
    pub fn serial(&self) -> u64 {
        self.serials.fetch_add(1, Ordering::Relaxed)
    }
}

impl Errand {
    pub(super) fn refuse(self) {
        if let Self::Start(operation) = self {
            operation.refuse(Error::Stopped);
        }
    }
}
