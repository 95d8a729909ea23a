//! What the system refuses: the error for it, what has run out, and what to do about that.

use std::fmt::{self, Display};
use std::io;

use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use tickwire_components::error::{Error, MEMORY_REMEDY};

/// The default stack of a thread, and ample room for what the thread allocates as it starts.
const THREAD_BYTES: usize = 3 << 20;

/// What has run out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Shortage {
    /// File descriptors, of the process or of the host.
    #[error("out of descriptors: close some descriptors, or raise `ulimit -n`")]
    Descriptors,
    /// Memory, address space or mappings.
    #[error("out of memory: {MEMORY_REMEDY}")]
    Memory,
    /// Memory that an adapter may pin.
    #[error("out of lockable memory: raise `ulimit -l`")]
    LockedMemory,
    /// The length that a file may have, which holds for memory files too.
    #[error("limited to short files, in memory too: raise `ulimit -f`")]
    FileSize,
    /// Threads, or room for their stacks.
    #[error(
        "out of threads: raise `ulimit -u` or the cgroup's `pids.max`, or free memory for a stack"
    )]
    Threads,
}

impl Shortage {
    /// The shortage that an error tells of, by its number or by the [`SystemError`] inside it.
    pub fn of(error: &io::Error) -> Option<Self> {
        if let Some(inner) = SystemError::inside(error) {
            return inner.shortage;
        }
        match Errno::from_io_error(error)? {
            // Descriptors that are on their way to another process count against the limit too.
            Errno::MFILE | Errno::NFILE | Errno::TOOMANYREFS => Some(Self::Descriptors),
            Errno::NOMEM | Errno::NOBUFS => Some(Self::Memory),
            Errno::FBIG => Some(Self::FileSize),
            _ => None,
        }
    }

    /// Whether it may be over a moment later. The others are limits that a process lives under.
    pub fn is_transient(self) -> bool {
        matches!(self, Self::Descriptors | Self::Memory)
    }
}

/// Why a device cannot be opened, or the system refused a step.
///
/// The words are for people. Code decides by [`shortage`](Self::shortage), so an `io::Error` must
/// come in through [`os`](Self::os) or `From`, and never as part of a string.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SystemError {
    words: String,
    shortage: Option<Shortage>,
    /// Whether the words already say what to do about the shortage.
    has_remedy: bool,
}

impl SystemError {
    /// A failure for which nothing has run out.
    pub fn new(words: impl Display) -> Self {
        Self { words: words.to_string(), shortage: None, has_remedy: false }
    }

    /// The system's answer while `doing` something.
    pub fn os(doing: impl Display, error: impl Into<io::Error>) -> Self {
        Self::from(error.into()).context(doing)
    }

    /// A shortage, in words that give their own remedy.
    pub fn short_of(shortage: Shortage, words: impl Display) -> Self {
        Self { words: words.to_string(), shortage: Some(shortage), has_remedy: true }
    }

    /// A failure that these errors add up to. It has the shortage of the first that has one.
    pub fn all_of(summary: impl Display, parts: &[Self]) -> Self {
        let words = Vec::from_iter(parts.iter().map(|part| part.words.as_str())).join("; ");
        let short = parts.iter().find(|part| part.shortage.is_some());
        Self {
            words: format!("{summary} ({words})"),
            shortage: short.and_then(Self::shortage),
            has_remedy: short.is_some_and(|part| part.has_remedy),
        }
    }

    /// Puts what was being done in front.
    pub fn context(self, doing: impl Display) -> Self {
        Self { words: format!("{doing}: {}", self.words), ..self }
    }

    /// Sets what has run out. The remedy for it follows the words.
    pub fn because_of(self, shortage: Option<Shortage>) -> Self {
        Self { shortage, ..self }
    }

    /// What has run out, if anything.
    pub fn shortage(&self) -> Option<Shortage> {
        self.shortage
    }

    fn inside(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }
}

impl Display for SystemError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.shortage.filter(|_| !self.has_remedy) {
            Some(shortage) => write!(f, "{}; the process is {shortage}", self.words),
            None => f.write_str(&self.words),
        }
    }
}

impl std::error::Error for SystemError {}

impl From<io::Error> for SystemError {
    fn from(error: io::Error) -> Self {
        let plain = || Self::new(&error).because_of(Shortage::of(&error));
        Self::inside(&error).map_or_else(plain, Self::clone)
    }
}

impl From<String> for SystemError {
    fn from(words: String) -> Self {
        Self::new(words)
    }
}

impl From<&str> for SystemError {
    fn from(words: &str) -> Self {
        Self::new(words)
    }
}

impl From<SystemError> for io::Error {
    fn from(error: SystemError) -> Self {
        Self::other(error)
    }
}

#[doc(hidden)]
impl From<SystemError> for Error {
    fn from(error: SystemError) -> Self {
        Self::System(error.to_string().into())
    }
}

/// The caller's error for the system's answer while `doing` something.
pub fn refusal(doing: impl Display, error: impl Into<io::Error>) -> Error {
    SystemError::os(doing, error).into()
}

/// The most descriptors that the process may have.
pub fn descriptor_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Whether the system would give the process `len` more bytes of private memory now.
pub fn can_map(len: usize) -> bool {
    let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE);
    // SAFETY: the kernel picks an unused address, and only that new range is unmapped.
    unsafe {
        let start = mm::mmap_anonymous(std::ptr::null_mut(), len, access, flags);
        start.map(|start| mm::munmap(start, len)).is_ok()
    }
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
    // A thread inherits its creator's mask, so it never has a moment in which it could take a
    // signal.
    let blocked = crate::signals::Blocked::new();
    let spawned = std::thread::Builder::new().name(name.into()).spawn(body);
    drop(blocked);
    let short = |error| SystemError::new(error).because_of(Some(Shortage::Threads)).into();
    spawned.inspect(|_| _ = started.recv()).map_err(short)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortage_survives_every_wrapping_and_its_remedy_is_said_once() {
        let inner = SystemError::os("binding", Errno::MFILE);
        let listed = SystemError::all_of("no port is usable", &["down".into(), inner]);
        let outer = SystemError::os("opening", io::Error::from(listed));
        assert_eq!(outer.shortage(), Some(Shortage::Descriptors));
        let text = outer.to_string();
        assert!(text.starts_with("opening: no port is usable (down; binding: "), "{text}");
        assert_eq!(text.matches("`ulimit -n`").count(), 1, "{text}");
    }

    #[test]
    fn words_that_quote_the_system_are_no_shortage() {
        let quoted = SystemError::new(io::Error::from(Errno::MFILE));
        assert_eq!(Shortage::of(&quoted.into()), None);
    }
}
