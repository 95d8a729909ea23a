//! A rank's session with its launcher, which lasts until the process's exit status is known.
//!
//! `main` drops its job before it returns, whether with `Ok` or with an error, so a drop cannot tell
//! the launcher how the rank fared. An exit handler does: it is given the status.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};
use std::time::Duration;
use std::{ptr, thread};

use super::{BootstrapError, Meeting, Place};
use crate::process::Origin;

/// How many milliseconds the exit handler waits for a lock. Its holder may be waiting for other ranks,
/// or, in a forked child, be a thread that no longer exists.
const LOCK_TRIES: u32 = 1000;

/// The sessions that the exit handler has yet to end.
static OPEN: Mutex<Vec<Arc<Session>>> = Mutex::new(Vec::new());

pub(super) struct Session {
    origin: Origin,
    /// `None` once the launcher has been told.
    meeting: Mutex<Option<Box<dyn Meeting>>>,
    /// Whether the exit handler knows of it.
    ends_at_exit: bool,
    /// Whether the program has dropped its job.
    left: AtomicBool,
}

impl Session {
    /// A session that the exit handler ends, unless it is finalized before. Where there can be no such
    /// handler, it ends when the program leaves it.
    ///
    /// So does that of a job of one. It has no other rank to end, and its launcher may be running an
    /// interactive shell, which an abort would kill.
    pub(super) fn open(meeting: impl Meeting + 'static, place: Place) -> Arc<Self> {
        static HANDLER: OnceLock<bool> = OnceLock::new();
        let session = Arc::new(Self {
            origin: Origin::current(),
            meeting: Mutex::new(Some(Box::new(meeting))),
            ends_at_exit: place.size > 1 && *HANDLER.get_or_init(register_exit_handler),
            left: AtomicBool::new(false),
        });
        if session.ends_at_exit {
            lock(&OPEN).push(session.clone());
        }
        session
    }

    /// Finalizes the sessions that the program has left. It has gone on to another job, so its exit
    /// status says nothing of them, and that job may need their port.
    pub(super) fn finalize_those_left() {
        let open = lock(&OPEN).clone();
        for session in open.iter().filter(|session| session.left.load(Ordering::Relaxed)) {
            let _ = session.finalize();
        }
    }

    /// Calls on the meeting. A forked child may not: the launcher would take it for its parent.
    pub(super) fn with<T>(
        &self,
        call: impl FnOnce(&mut dyn Meeting) -> Result<T, BootstrapError>,
    ) -> Result<T, BootstrapError> {
        if self.origin.is_forked() {
            return Err(BootstrapError::Forked);
        }
        call(lock(&self.meeting).as_deref_mut().ok_or(BootstrapError::Finalized)?)
    }

    /// Tells the launcher now that this rank's exit will be no failure.
    pub(super) fn finalize(&self) -> Result<(), BootstrapError> {
        if self.origin.is_forked() {
            return Err(BootstrapError::Forked);
        }
        // The list is not locked during the call below, which can wait for the launcher.
        lock(&OPEN).retain(|session| !ptr::eq(&**session, self));
        let meeting = lock(&self.meeting).take();
        meeting.map_or(Ok(()), |mut meeting| meeting.finalize())
    }

    /// Notes that the program is done with the job.
    pub(super) fn leave(&self) {
        self.left.store(true, Ordering::Relaxed);
        // A rank that panics has failed, and must not tell the launcher that it is done.
        if !self.ends_at_exit && !thread::panicking() {
            let _ = self.finalize();
        }
    }

    fn end(&self, status: u8) {
        if self.origin.is_forked() {
            return;
        }
        let Some(mut meeting) = lock_soon(&self.meeting).and_then(|mut meeting| meeting.take())
        else {
            return;
        };
        if status != 0 {
            // The launcher may kill this process before the C library gets to its own streams.
            // SAFETY: a null stream stands for all of them.
            unsafe { libc::fflush(ptr::null_mut()) };
            return meeting.fail(status);
        }
        // A job that was not even dropped may have lost messages, so it is not vouched for.
        if self.left.load(Ordering::Relaxed)
            && let Err(error) = meeting.finalize()
        {
            // Not through `tracing`, whose subscribers need thread-locals that are gone by now.
            let line =
                format!("tickwire: cannot tell the launcher that this rank is done: {error}\n");
            crate::stderr::write(&line);
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.origin.is_forked() {
            // Dropping the meeting would hang up the parent's sockets.
            std::mem::forget(std::mem::take(&mut self.meeting));
        }
    }
}

#[cfg(target_env = "gnu")]
fn register_exit_handler() -> bool {
    use std::ffi::{c_int, c_void};

    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn end_sessions(status: c_int, _: *mut c_void) {
        let open = lock_soon(&OPEN).map(|open| open.clone()).unwrap_or_default();
        // A parent sees only the low byte.
        open.iter().for_each(|session| session.end(status as u8));
    }
    // SAFETY: this is glibc's prototype, and the handler ignores its argument.
    unsafe { on_exit(end_sessions, ptr::null_mut()) == 0 }
}

/// Other C libraries tell no handler the exit status.
#[cfg(not(target_env = "gnu"))]
fn register_exit_handler() -> bool {
    false
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn lock_soon<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    for _ in 0..LOCK_TRIES {
        match mutex.try_lock() {
            Ok(guard) => return Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(1)),
        }
    }
    None
}
