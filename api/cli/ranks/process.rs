//! The system calls behind starting ranks that have no safe form: signal masks, `fork` and `pre_exec`.

use std::io::{self, PipeReader, PipeWriter, Read};
use std::mem::MaybeUninit;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::ptr;
use std::time::Duration;

use rustix::process::{self, Pid, Signal, WaitOptions};
use rustix::thread::{CpuSet, sched_setaffinity};

/// The signals that are passed on to ranks.
const RELAYED: [Signal; 8] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
    Signal::TSTP,
    Signal::CONT,
];

/// Holds back the relayed signals and `SIGCHLD`, to be taken one by one, until dropped.
pub struct Signals {
    wanted: libc::sigset_t,
    original_mask: libc::sigset_t,
}

impl Signals {
    pub fn intercept() -> io::Result<Self> {
        let wanted = signal_set(RELAYED.into_iter().chain([Signal::CHILD]));
        let mut original_mask = signal_set([]);
        // SAFETY: the sets are initialised, and restoring a default action installs no handler.
        let error = unsafe {
            // If `SIGCHLD` was inherited as ignored, the kernel would discard the ranks' exit statuses.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            libc::pthread_sigmask(libc::SIG_BLOCK, &wanted, &mut original_mask);
            // Reading the terminal from the background then fails, and does not stop us.
            libc::pthread_sigmask(libc::SIG_BLOCK, &signal_set([Signal::TTIN]), ptr::null_mut())
        };
        if error == 0 {
            Ok(Self { wanted, original_mask })
        } else {
            Err(io::Error::from_raw_os_error(error))
        }
    }

    /// The next signal, or `None` once `patience` has run out or the wait was interrupted.
    pub fn next(&self, patience: Option<Duration>) -> Option<Signal> {
        let timeout = patience.map(|left| libc::timespec {
            tv_sec: left.as_secs() as _,
            tv_nsec: left.subsec_nanos().into(),
        });
        // SAFETY: the set is initialised, and the time-out is null or outlives the call.
        let number = unsafe {
            libc::sigtimedwait(
                &self.wanted,
                ptr::null_mut(),
                timeout.as_ref().map_or(ptr::null(), ptr::from_ref),
            )
        };
        Signal::from_named_raw(number)
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        set_mask(&self.original_mask);
    }
}

fn signal_set(signals: impl IntoIterator<Item = Signal>) -> libc::sigset_t {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: `sigemptyset` initialises the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal.as_raw());
        }
        set.assume_init()
    }
}

fn set_mask(mask: &libc::sigset_t) {
    // SAFETY: the set is initialised.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, mask, ptr::null_mut()) };
}

/// A process that kills the ranks' process groups once it is dropped, or we die, however we do.
///
/// The kernel's parent-death signal reaches the ranks alone, and not what a wrapper script has started.
pub struct Reaper {
    pid: Pid,
    /// Each rank writes its process id here. The reaper acts when the pipe closes.
    roll: Option<PipeWriter>,
}

impl Reaper {
    /// Call it once [`Signals`] are held back, so that the reaper never receives them.
    pub fn start(ranks: u32) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        let mut groups = vec![0; ranks as usize];
        // SAFETY: the child only makes system calls, with memory allocated beforehand, and never returns.
        let forked = unsafe { libc::fork() };
        if forked == 0 {
            drop(writer);
            reap(reader, &mut groups);
        }
        let pid = Pid::from_raw(forked.max(0)).ok_or_else(io::Error::last_os_error)?;
        let reaper = Self { pid, roll: Some(writer) };
        // In a group of its own, it outlives a signal sent to the whole of ours.
        process::setpgid(Some(pid), None)?;
        Ok(reaper)
    }
}

fn reap(mut roll: PipeReader, groups: &mut [i32]) -> ! {
    let mut id = [0; size_of::<i32>()];
    let mut free = groups.iter_mut();
    while roll.read_exact(&mut id).is_ok() {
        if let Some(group) = free.next() {
            *group = i32::from_ne_bytes(id);
        }
    }
    for group in groups.iter().filter_map(|&group| Pid::from_raw(group)) {
        let _ = process::kill_process_group(group, Signal::KILL);
    }
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(0) }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        self.roll = None;
        let _ = process::waitpid(Some(self.pid), WaitOptions::empty());
    }
}

/// Starts `command` pinned, in a process group that the reaper knows, with the signal mask that we were given.
pub fn spawn(
    mut command: Command,
    cores: CpuSet,
    signals: &Signals,
    reaper: &Reaper,
) -> io::Result<Child> {
    let (mask, parent) = (signals.original_mask, process::getpid());
    let roll = reaper.roll.as_ref().ok_or(io::ErrorKind::BrokenPipe)?.try_clone()?;
    let in_child = move || {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if process::getppid() != Some(parent) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        rustix::io::write(&roll, &process::getpid().as_raw_nonzero().get().to_ne_bytes())?;
        sched_setaffinity(None, &cores)?;
        set_mask(&mask);
        Ok(())
    };
    // SAFETY: the closure only makes system calls: it neither allocates nor locks.
    unsafe { command.process_group(0).pre_exec(in_child) }.spawn()
}
