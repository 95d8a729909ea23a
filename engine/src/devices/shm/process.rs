//! The process at the other end of a socket: whether it has exited, and whether it is stopped.
//!
//! The socket's own end does not tell of an exit while a forked child holds a copy of it.

use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open, test_kill_process};
use tickwire_components::error::Cause;

use super::failure::Failure;
use super::socket::Socket;

/// As much of a peer's process as its container and ours let us see.
#[derive(Default)]
pub struct Process {
    /// Its id, unless it is outside our PID namespace.
    pub id: Option<Pid>,
    /// Readable once it has exited.
    pub pidfd: Option<OwnedFd>,
}

impl Process {
    /// The process that made the other end of `socket`.
    pub fn behind(socket: &Socket) -> Result<Self, Failure> {
        let id = socket.peer_process();
        // The socket's own answer holds across PID namespaces, but needs Linux 6.5.
        let opened = socket.peer_pidfd().or_else(|errno| match id {
            Some(id) if errno != Errno::SRCH => pidfd_open(id, PidfdFlags::empty()),
            _ => Err(errno),
        });
        match opened {
            Err(Errno::SRCH) => Err(Cause::Died.into()),
            Err(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => Err(errno.into()),
            opened => Ok(Self { id, pidfd: opened.ok() }),
        }
    }

    /// Whether only asking again and again would show its exit.
    pub fn needs_polling(&self) -> bool {
        self.pidfd.is_none() && self.id.is_some()
    }

    /// Whether it is known to have exited and been reaped.
    pub fn is_reaped(&self) -> bool {
        self.id.is_some_and(|id| test_kill_process(id) == Err(Errno::SRCH))
    }

    /// Whether it is known to be running or asleep, and so not stopped by a signal or a debugger.
    pub fn is_running(&self) -> bool {
        // A `/proc` of another PID namespace has some other process under that id.
        let own_id = std::process::id().to_string();
        let is_ours = std::fs::read_link("/proc/self").is_ok_and(|own| own == Path::new(&own_id));
        let Some(id) = self.id.filter(|_| is_ours) else { return false };
        let stat = std::fs::read(format!("/proc/{}/stat", id.as_raw_pid())).unwrap_or_default();
        // The state follows the program's name, which is in brackets and may hold anything.
        matches!(stat.rsplit(|&byte| byte == b')').next(), Some([b' ', b'R' | b'S', ..]))
    }
}
