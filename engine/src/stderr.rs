//! Writing to standard error without the standard library's lock.
//!
//! The program may hold that lock while it calls an engine, and so while it waits for another thread's tick.

use std::fs::File;
use std::io::Write;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;

/// Writes a report. There is nobody to tell if that fails.
pub(crate) fn write(text: &str) {
    // SAFETY: the standard library keeps this descriptor open, and it is not closed here.
    let mut stderr = ManuallyDrop::new(unsafe { File::from_raw_fd(libc::STDERR_FILENO) });
    let _ = stderr.write_all(text.as_bytes());
}
