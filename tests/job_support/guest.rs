//! Checks that a rank makes of its own process, under every launcher.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use rustix::process::{Pid, WaitOptions, waitpid};
use tickwire::{Error, Job};

fn threads() -> BTreeSet<PathBuf> {
    fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path()).collect()
}

fn blocked_signals(thread: PathBuf) -> Option<u64> {
    let status = fs::read_to_string(thread.join("status")).ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap();
    Some(u64::from_str_radix(mask.trim(), 16).unwrap())
}

/// Runs `start`, and checks that each thread which it leaves running blocks the program's signals but
/// not its own faults, and that the caller's mask is as it was.
pub fn with_quiet_threads<T>(start: impl FnOnce() -> T) -> T {
    let own_mask = || blocked_signals("/proc/thread-self".into());
    let (before, mask_before) = (threads(), own_mask());
    let started = start();
    assert_eq!(own_mask(), mask_before);
    let masks = Vec::from_iter(threads().difference(&before).cloned().filter_map(blocked_signals));
    assert!(!masks.is_empty());
    let bits = |signals: &[i32]| signals.iter().map(|signal| 1u64 << (signal - 1)).sum::<u64>();
    let programs =
        bits(&[libc::SIGINT, libc::SIGTERM, libc::SIGUSR1, libc::SIGCHLD, libc::SIGRTMAX()]);
    let faults = bits(&[libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL]);
    assert!(masks.iter().all(|mask| mask & (programs | faults) == programs), "{masks:x?}");
    started
}

/// Has forked children drop the table of ranks and exit, well and badly. Their parent's job must go on.
pub fn outlive_children(job: Job) -> Result<Job, Error> {
    let (engine, ranks) = job.into_parts()?;
    for status in [0, 3] {
        // SAFETY: the child runs only what this test is about: a drop, and the exit handlers.
        let child = unsafe { libc::fork() };
        if child == 0 {
            drop(ranks);
            std::process::exit(status);
        }
        let (_, ended) = waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(ended.exit_status(), Some(status));
    }
    Job::from_parts(engine, ranks)
}
