//! Asynchronous progress: the housekeeping thread drives the links while the engine does not tick.
//!
//! The thread sends what waits for the window, repairs losses, and acknowledges what arrives and keeps
//! it for the engine. It takes over when the device goes dormant, or has given no heartbeat for
//! [`TAKEOVER_DELAY`], and hands back at the engine's next traffic. It never waits for the context's
//! lock, and leaves it alone while the engine handles traffic. An engine that comes back waits for one
//! batch at most.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError, Weak};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use super::context::Context;
use super::ports::DataPorts;
use crate::cm::Clock;
use crate::devices::Setup;
use crate::housekeeping::{Next, Port, Service};
use crate::wake::Signal;

/// How often the thread checks whether the engine still ticks.
const TAKEOVER_DELAY: Duration = Duration::from_millis(10);

/// How soon it tries again when it cannot have the context, or cannot send or wait.
const RETRY: Duration = Duration::from_millis(1);

/// A context, and whose turn it is to drive it.
pub struct Shared<P: DataPorts> {
    context: Mutex<Context<P>>,
    /// Counts the ticks that handled traffic. Only the engine writes it.
    heartbeats: AtomicU64,
    /// Whether the housekeeping thread drives the context. It changes only under the context's lock.
    is_async: AtomicBool,
    port: Port,
    pub clock: Clock,
}

impl<P: DataPorts> Shared<P> {
    /// Starts asynchronous progress, which drives the context until the engine has traffic.
    pub fn open(setup: &Setup<'_>, context: Context<P>) -> Arc<Self> {
        let shared = Arc::new(Self {
            context: Mutex::new(context),
            heartbeats: AtomicU64::new(0),
            is_async: AtomicBool::new(true),
            port: setup.housekeeper.port(),
            clock: Clock::start(),
        });
        shared.port.serve(AsyncProgress {
            shared: Arc::downgrade(&shared),
            signal: setup.wake.signal(setup.index),
            heartbeats: 0,
            last_heartbeat: Instant::now(),
        });
        shared
    }

    /// The context, for the engine.
    pub fn lock(&self) -> MutexGuard<'_, Context<P>> {
        self.context.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Shows that the engine is looking after the traffic.
    #[inline]
    pub fn heartbeat(&self, context: &Context<P>) {
        // There is one writer, so this needs no locked instruction.
        self.heartbeats.store(self.heartbeats.load(Relaxed) + 1, Relaxed);
        if self.is_async.load(Relaxed) {
            self.take_back(context);
        }
    }

    #[cold]
    fn take_back(&self, context: &Context<P>) {
        self.is_async.store(false, Relaxed);
        // Every arrival at a watched descriptor would pay for a notification.
        self.unwatch(context);
        self.port.nudge();
    }

    /// Has the thread take over at once. The caller holds the context.
    pub fn hand_over(&self, _: &Context<P>) {
        if !self.is_async.swap(true, Relaxed) {
            self.port.nudge();
        }
    }

    fn unwatch(&self, context: &Context<P>) {
        context.ports.descriptors().for_each(|port| self.port.unwatch(port));
    }
}

impl<P: DataPorts> Drop for Shared<P> {
    fn drop(&mut self) {
        self.unwatch(&self.lock());
        self.port.nudge();
    }
}

struct AsyncProgress<P: DataPorts> {
    shared: Weak<Shared<P>>,
    signal: Signal,
    heartbeats: u64,
    /// When `heartbeats` was last seen to have changed.
    last_heartbeat: Instant,
}

impl<P: DataPorts> AsyncProgress<P> {
    /// Takes in one batch of datagrams and sends what is due.
    fn serve(shared: &Shared<P>, context: &mut Context<P>) -> Next {
        context.take_reports();
        let now = shared.clock.now();
        context.links.recycle();
        context.links.trim(now);
        let more = context.ports.receive(true, |bytes| context.links.keep(bytes, now));
        context.links.expire(now, false);
        context.transmit(now);
        if more || context.ports.arm() {
            return Next::At(shared.clock.instant(now));
        }
        // One-shot, so that a descriptor which stays readable while the engine has the lock cannot
        // make this thread spin.
        let once = EventFlags::IN | EventFlags::ONESHOT;
        let watching =
            context.ports.descriptors().all(|port| shared.port.watch(port, 0, once).is_ok());
        let retry = (!watching || context.links.has_datagrams()).then_some(now + RETRY);
        let due =
            [retry, context.links.deadline(), context.links.trim_at()].into_iter().flatten().min();
        due.map_or(Next::Idle, |due| Next::At(shared.clock.instant(due)))
    }
}

impl<P: DataPorts> Service for AsyncProgress<P> {
    fn run(&mut self, _: &[u32]) -> Next {
        let Some(shared) = self.shared.upgrade() else { return Next::Done };
        let (now, heartbeats) = (Instant::now(), shared.heartbeats.load(Relaxed));
        if std::mem::replace(&mut self.heartbeats, heartbeats) != heartbeats {
            self.last_heartbeat = now;
        }
        if !shared.is_async.load(Relaxed) && now < self.last_heartbeat + TAKEOVER_DELAY {
            return Next::At(self.last_heartbeat + TAKEOVER_DELAY);
        }
        // The engine may have let go of the lock in mid-tick, with frames in the receive buffers
        // still unread. A receive here would overwrite them.
        let mut context = match shared.context.try_lock() {
            Ok(context) if !context.being_read => context,
            Ok(_) | Err(TryLockError::WouldBlock) => return Next::At(now + RETRY),
            Err(TryLockError::Poisoned(_)) => return Next::Done,
        };
        shared.is_async.store(true, Relaxed);
        let next = Self::serve(&shared, &mut context);
        let has_report = context.has_report();
        // The engine should find the lock free when it wakes.
        drop(context);
        if has_report {
            self.signal.raise();
        }
        next
    }
}
