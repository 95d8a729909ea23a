//! Sleep against wake-up.
//!
//! The sleeper registers, and then looks for work once more. The waker publishes work, and then
//! looks for a sleeper. A fence on each side ensures that at least one sees the other.

use std::sync::OnceLock;
use std::sync::atomic::compiler_fence;
use std::task::Waker;

use rustix::thread::{MembarrierCommand, membarrier};

use crate::sync::{AtomicBool, Mutex, Ordering, fence, lock};

/// Where one thread or task leaves word that it is asleep.
pub struct Sleeper {
    /// Only ever swapped: loom does not order a plain store against another thread's swap.
    asleep: AtomicBool,
    /// Whether the sleeper has the kernel run the wakers' fences for them.
    fences_for_wakers: bool,
    /// Locked only on the way into and out of sleep.
    waker: Mutex<Option<Waker>>,
}

impl Default for Sleeper {
    fn default() -> Self {
        Self { asleep: AtomicBool::new(false), fences_for_wakers: false, waker: Mutex::new(None) }
    }
}

impl Sleeper {
    /// For a thread that is told of work far more often than it sleeps. Where the kernel has
    /// `membarrier`, falling asleep costs a system call, and [`wake`](Self::wake) needs no fence.
    pub fn seldom() -> Self {
        static REGISTERED: OnceLock<bool> = OnceLock::new();
        let register = || membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        Self {
            fences_for_wakers: !cfg!(loom) && *REGISTERED.get_or_init(register),
            ..Self::default()
        }
    }

    /// Asks for `waker` to be woken by the next [`wake`](Self::wake). The caller must look for work
    /// again before it sleeps.
    pub fn register(&self, waker: &Waker) {
        // The old waker is dropped outside the lock, since that can run any code.
        let _old = lock(&self.waker).replace(waker.clone());
        self.asleep.swap(true, Ordering::Release);
        fence(Ordering::SeqCst);
        if self.fences_for_wakers && membarrier(MembarrierCommand::PrivateExpedited).is_err() {
            // A wake-up could be missed, so the sleep must not last.
            waker.wake_by_ref();
        }
    }

    /// Spares wakers the work of waking one that is awake again.
    pub fn withdraw(&self) {
        self.asleep.swap(false, Ordering::Relaxed);
    }

    /// Wakes the sleeper, if there is one. Call it after publishing work.
    #[inline]
    pub fn wake(&self) {
        if self.fences_for_wakers {
            compiler_fence(Ordering::SeqCst);
        } else {
            fence(Ordering::SeqCst);
        }
        if self.asleep.load(Ordering::Relaxed) {
            self.rouse();
        }
    }

    #[cold]
    fn rouse(&self) {
        if self.asleep.swap(false, Ordering::Acquire) {
            let waker = lock(&self.waker).take();
            waker.into_iter().for_each(Waker::wake);
        }
    }
}
