//! Words for a step of connecting that the system refused.

use std::{fmt, io};

use rustix::io::Errno;
use tickwire_components::error::{Cause, Fault, FaultExt};

use crate::shortage::Shortage;

/// Whose system refused, as seen by the user who will read of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Whose {
    /// The reader's own.
    Ours,
    /// That of the reader's peer.
    Peers,
}

impl fmt::Display for Whose {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ours => "the process",
            Self::Peers => "the peer",
        })
    }
}

/// The fault for a system call that failed with `errno` while connecting, with the remedy.
pub fn system_fault(errno: Errno, whose: Whose) -> Fault {
    let error = io::Error::from(errno);
    let (cause, advice) = match Shortage::of(&error) {
        Some(shortage) => (Cause::Exhausted, format!("{whose} is {shortage}")),
        // Of the calls made while connecting, only `epoll_ctl` says so.
        None if errno == Errno::NOSPC => {
            (Cause::Exhausted, format!("{whose} needs a higher `fs.epoll.max_user_watches`"))
        }
        None => {
            let remedy = "have its seccomp, SELinux or AppArmor policy allow sockets, memory files \
                          and the passing of descriptors";
            (Cause::Unreachable, format!("the system denied that to {whose}: {remedy}"))
        }
    };
    Fault::new(cause, format_args!("connecting: {error}; {advice}"))
}
