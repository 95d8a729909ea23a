//! Keeps the process's signals away from Tickwire's threads.
//!
//! The kernel gives a signal to any thread that does not block it. A program that blocks one in its
//! own threads, to take it with `sigwait` or a `signalfd`, would be killed through a thread of ours.

use std::mem::MaybeUninit;
use std::ptr;

/// These report a thread's own fault. Blocked, they would kill the process without running its handler.
const SYNCHRONOUS: [libc::c_int; 7] = [
    libc::SIGABRT,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGSEGV,
    libc::SIGSYS,
    libc::SIGTRAP,
];

/// Blocks every other signal on the calling thread until it is dropped. A thread that is started
/// meanwhile inherits the mask, so there is no moment at which it could take one.
pub(crate) struct Blocked {
    original: libc::sigset_t,
}

impl Blocked {
    pub(crate) fn new() -> Self {
        let (mut blocked, mut original) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
        // SAFETY: both sets are writable, and zeroes are a valid set. With these arguments no call fails.
        unsafe {
            libc::sigfillset(blocked.as_mut_ptr());
            for signal in SYNCHRONOUS {
                libc::sigdelset(blocked.as_mut_ptr(), signal);
            }
            libc::pthread_sigmask(libc::SIG_SETMASK, blocked.as_ptr(), original.as_mut_ptr());
            Self { original: original.assume_init() }
        }
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        // SAFETY: the set is initialised.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.original, ptr::null_mut()) };
    }
}
