//! Shares a host's cores out among the processes that pin something: progress threads, and `tickwire run`.
//!
//! A claim is a lock on one byte of a namespace's file in `/proc/self/ns`, and the byte's offset names
//! the core. Every user can open those files, containers share them unless they have namespaces of that
//! kind, they are on no disk, and the kernel drops a lock when its holder dies. Claims are advice only.

use std::fs::{File, TryLockError};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use crate::process::Origin;

/// Two processes see each other's claims if they share either. These are the least often unshared.
const NAMESPACES: [&str; 2] = ["/proc/self/ns/time", "/proc/self/ns/user"];

/// How long to wait for another process to finish choosing. It may have been stopped while it did.
const TURN_WAIT: Duration = Duration::from_secs(1);

/// How many pinning launchers a process runs under. Their claims were made for it, so they do not
/// count against it.
const DEPTH_VARIABLE: &str = "_TICKWIRE_PIN_DEPTH";

/// A number that gives a test's processes a set of claims of their own, as if on an idle host.
const SCOPE_VARIABLE: &str = "TICKWIRE_TEST_CORE_SCOPE";

/// An offset has these fields, from the top. Claims on one core differ in a random slot.
const SCOPE_BITS: u32 = 22;
const CORE_BITS: u32 = 16;
const DEPTH_BITS: u32 = 4;
const SLOT_BITS: u32 = 20;

/// A process's turn to choose cores, and after [`claim`](Self::claim) its hold on them until it is dropped.
pub struct CoreClaims {
    files: Vec<File>,
    scope: i64,
    depth: i64,
    origin: Origin,
}

impl CoreClaims {
    /// Waits for the turn, so that processes which start together do not all find the same core free.
    pub fn take_turn() -> Self {
        let number = |name, bits: u32| {
            let number = std::env::var(name).ok().and_then(|text| text.parse().ok());
            number.unwrap_or(0).clamp(0, (1 << bits) - 1)
        };
        let files: Vec<_> = NAMESPACES.iter().filter_map(|path| File::open(path).ok()).collect();
        let deadline = Instant::now() + TURN_WAIT;
        for file in &files {
            while matches!(file.try_lock(), Err(TryLockError::WouldBlock))
                && Instant::now() < deadline
            {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        let (scope, depth) =
            (number(SCOPE_VARIABLE, SCOPE_BITS), number(DEPTH_VARIABLE, DEPTH_BITS));
        Self { files, scope, depth, origin: Origin::current() }
    }

    /// How many claims others have on `core`, or `None` if the system cannot say.
    pub fn load(&self, core: usize) -> Option<usize> {
        let offsets = self.offset(core, self.depth)..self.offset(core + 1, 0);
        self.files.iter().filter_map(|file| count_locks(file, offsets.clone()).ok()).max()
    }

    /// Claims `cores`, and ends the turn.
    pub fn claim(&self, cores: &[usize]) {
        let slot = i64::from(u32::from_ne_bytes(crate::key::random()) % (1 << SLOT_BITS));
        for file in &self.files {
            for offset in cores.iter().map(|&core| self.offset(core, self.depth) + slot) {
                // The file cannot be opened for writing, so only shared locks can be had.
                let _ = lock(file, libc::F_OFD_SETLK, libc::F_RDLCK, offset..offset + 1);
            }
            let _ = file.unlock();
        }
    }

    /// The variable to set for a process that is started on the claimed cores.
    pub fn variable_for_child(&self) -> (&'static str, String) {
        (DEPTH_VARIABLE, (self.depth + 1).to_string())
    }

    fn offset(&self, core: usize, depth: i64) -> i64 {
        ((((self.scope << CORE_BITS) + core as i64) << DEPTH_BITS) + depth) << SLOT_BITS
    }
}

impl Drop for CoreClaims {
    /// A forked child shares the locks. So closing would not release them, and the child must not.
    fn drop(&mut self) {
        for file in self.files.iter().filter(|_| !self.origin.is_forked()) {
            let _ = lock(file, libc::F_OFD_SETLK, libc::F_UNLCK, 0..i64::MAX);
            let _ = file.unlock();
        }
    }
}

/// The kernel names any one lock in a range, so each that is found splits the search in two.
fn count_locks(file: &File, offsets: Range<i64>) -> io::Result<usize> {
    let (mut count, mut unsearched) = (0, vec![offsets]);
    while let Some(range) = unsearched.pop() {
        let found = lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, range.clone())?;
        if i32::from(found.l_type) != libc::F_UNLCK {
            count += 1;
            // A length of zero stands for the rest of the file.
            let end = if found.l_len == 0 {
                range.end
            } else {
                found.l_start.saturating_add(found.l_len)
            };
            let sides = [range.start..found.l_start, end..range.end];
            unsearched.extend(sides.into_iter().filter(|side| !side.is_empty()));
        }
    }
    Ok(count)
}

/// These locks belong to the open file, so two claims of one process see each other too.
fn lock(file: &File, command: i32, kind: i32, range: Range<i64>) -> io::Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: range.start,
        l_len: range.end - range.start,
        l_pid: 0,
    };
    // SAFETY: both commands take a pointer to a `flock`, and this one outlives the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock),
        _ => Err(io::Error::last_os_error()),
    }
}
