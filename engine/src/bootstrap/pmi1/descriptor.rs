//! The socket that a PMI-1 launcher leaves open for a rank, under the number in `PMI_FD`.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::io::FdFlags;
use rustix::net::SocketType;

use crate::bootstrap::BootstrapError;
use crate::shortage::SystemError;

/// The descriptor that this process has claimed.
fn claimed() -> MutexGuard<'static, Option<RawFd>> {
    static CLAIMED: Mutex<Option<RawFd>> = Mutex::new(None);
    CLAIMED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether a launcher's socket has reached this process under that number.
pub(in crate::bootstrap) fn was_inherited(descriptor: RawFd) -> bool {
    let claimed = claimed();
    *claimed == Some(descriptor) || unclaimed(descriptor).is_ok()
}

/// Duplicates the launcher's socket and keeps the original from this process's children.
pub(super) fn claim(descriptor: RawFd) -> Result<UnixStream, BootstrapError> {
    let mut claimed = claimed();
    let unusable = |why: &str| BootstrapError::Environment {
        variable: "PMI_FD",
        problem: format!("is {descriptor}, {why}"),
    };
    let socket = unclaimed(descriptor).map_err(unusable)?;
    *claimed = Some(descriptor);
    let duplicate = || -> io::Result<UnixStream> {
        rustix::io::fcntl_setfd(socket, FdFlags::CLOEXEC)?;
        Ok(socket.try_clone_to_owned()?.into())
    };
    duplicate().map_err(|error| {
        unusable(&SystemError::os("which cannot be duplicated", error).to_string())
    })
}

/// An inherited descriptor is never close-on-exec. One that is has been claimed already, or is some
/// other file that got the number after a wrapper closed it.
fn unclaimed(descriptor: RawFd) -> Result<BorrowedFd<'static>, &'static str> {
    // SAFETY: F_GETFD touches no memory and reports a closed descriptor as an error.
    let flags = unsafe { libc::fcntl(descriptor, libc::F_GETFD) };
    if flags < 0 {
        return Err(
            "which is not open: whatever runs between the launcher and this program must pass it on",
        );
    }
    if flags & libc::FD_CLOEXEC != 0 {
        return Err("which is already in use: a launched process can join its job only once");
    }
    // SAFETY: it is open, and was inherited for this purpose, so nothing in the process owns it or closes it.
    let socket = unsafe { BorrowedFd::borrow_raw(descriptor) };
    if rustix::net::sockopt::socket_type(socket) != Ok(SocketType::STREAM) {
        return Err("which is not a stream socket");
    }
    Ok(socket)
}
