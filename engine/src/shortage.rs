//! Running out of what the system hands out: noticing it, and saying what to do about it.

use std::fmt::{self, Display};
use std::io;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use tickwire_components::error::{Error, MEMORY_REMEDY, system};

use crate::memory::can_map;

/// The default stack of a thread, and ample room for what the thread allocates as it starts.
const THREAD_BYTES: usize = 3 << 20;

/// What has run out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    /// File descriptors, of the process or of the host.
    Descriptors,
    /// Memory, address space or mappings.
    Memory,
    /// The length that a file may have, which holds for memory files too.
    FileSize,
}

impl Shortage {
    /// The shortage that an error of the system's tells of.
    pub fn of(error: &io::Error) -> Option<Self> {
        match Errno::from_io_error(error)? {
            // Descriptors that are on their way to another process count against the limit too.
            Errno::MFILE | Errno::NFILE | Errno::TOOMANYREFS => Some(Self::Descriptors),
            Errno::NOMEM | Errno::NOBUFS => Some(Self::Memory),
            Errno::FBIG => Some(Self::FileSize),
            _ => None,
        }
    }

    /// The shortage that a failure's words tell of. Devices, libraries and launchers all fail in words
    /// of their own, but each quotes the system's.
    pub fn behind(failure: &str) -> Option<Self> {
        let quotes = |errno| failure.contains(&io::Error::from(errno).to_string());
        // Descriptors that are on their way to another process count against the limit too.
        if [Errno::MFILE, Errno::NFILE, Errno::TOOMANYREFS].into_iter().any(quotes) {
            Some(Self::Descriptors)
        } else {
            (quotes(Errno::NOMEM) || failure.contains(MEMORY_REMEDY)).then_some(Self::Memory)
        }
    }
}

impl Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (state, remedy) = match self {
            Self::Descriptors => {
                ("out of descriptors", "close some descriptors, or raise `ulimit -n`")
            }
            Self::Memory => ("out of memory", MEMORY_REMEDY),
            Self::FileSize => ("limited to short files, in memory too", "raise `ulimit -f`"),
        };
        write!(f, "{state}: {remedy}")
    }
}

/// A failure's words, with the remedy if they tell of a shortage and give none.
pub fn advise(failure: impl Display) -> String {
    let failure = failure.to_string();
    match Shortage::behind(&failure).filter(|_| !failure.contains("`ulimit ")) {
        Some(shortage) => format!("{failure}; the process is {shortage}"),
        None => failure,
    }
}

/// Says what was being done when the system refused, and what to do if it had run out of something.
pub fn refusal(doing: impl Display, failure: impl Display) -> Error {
    system(doing, advise(failure))
}

/// The most descriptors that the process may have.
pub fn descriptor_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Starts a thread that takes none of the process's signals.
///
/// One that got its stack but nothing more would abort the process as it started, so this sees that
/// there is more, and returns only once the thread has taken what it needs.
pub fn spawn<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> io::Result<std::thread::JoinHandle<T>> {
    if !can_map(THREAD_BYTES) {
        return Err(Errno::NOMEM.into());
    }
    let (announce, started) = std::sync::mpsc::channel();
    let body = move || {
        let _ = announce.send(());
        body()
    };
    let blocked = crate::signals::Blocked::new();
    let spawned = std::thread::Builder::new().name(name.into()).spawn(body);
    drop(blocked);
    spawned.inspect(|_| _ = started.recv()).map_err(|error| {
        let remedy = "raise `ulimit -u` or the cgroup's `pids.max`, or free memory for a stack";
        io::Error::other(format!("{error}; the process is out of threads: {remedy}"))
    })
}
