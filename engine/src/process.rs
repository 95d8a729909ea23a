//! Tells the process that made a value from a forked child that holds a copy of it.
//!
//! A child shares its parent's sockets and shared memory, but has none of its other threads. So it must
//! not use such a copy, nor tear it down: it would speak for the parent, or wait for a thread that is gone.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

/// Greater in a child than in each of its ancestors. It changes only while the process has one thread.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The process in which a value was made.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Origin(u32);

impl Origin {
    /// The calling process.
    pub fn current() -> Self {
        extern "C" fn in_child() {
            GENERATION.fetch_add(1, Ordering::Relaxed);
        }
        // Not a `Once`, which a fork at the wrong moment would leave locked in the child. Two threads
        // may both register the handler, and then each fork counts twice, which does no harm.
        static REGISTERED: AtomicBool = AtomicBool::new(false);
        // SAFETY: the handler only adds to an atomic, which a forked child may do.
        let register = || unsafe { libc::pthread_atfork(None, None, Some(in_child)) } == 0;
        if !REGISTERED.load(Ordering::Acquire) && register() {
            REGISTERED.store(true, Ordering::Release);
        }
        Self(GENERATION.load(Ordering::Relaxed))
    }

    /// Whether the caller is a forked descendant of that process.
    #[inline]
    pub fn is_forked(self) -> bool {
        GENERATION.load(Ordering::Relaxed) != self.0
    }
}

#[cfg(test)]
mod tests {
    use rustix::process::{Pid, WaitOptions, waitpid};

    use super::*;

    #[test]
    fn only_a_child_sees_its_parents_values_as_forked() {
        let parent = Origin::current();
        // SAFETY: the child only reads atomics, and exits.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let right = parent.is_forked() && !Origin::current().is_forked();
            // SAFETY: `_exit` has no preconditions.
            unsafe { libc::_exit((!right).into()) }
        }
        let (_, status) = waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));
        assert!(!parent.is_forked());
    }
}
