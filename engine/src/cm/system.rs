//! Words for a step of connecting that the system refused.

use std::io;

use rustix::io::Errno;
use tickwire_components::error::{Cause, Fault};

use crate::shortage::Shortage;

/// Whose system refused, as seen by the user who will read of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Whose {
    /// The reader's own.
    Ours,
    /// That of the reader's peer.
    Peers,
}

/// The fault for a system call that failed with `errno` while connecting, with the remedy.
pub fn system_fault(errno: Errno, whose: Whose) -> Fault {
    let who = match whose {
        Whose::Ours => "the process",
        Whose::Peers => "the peer",
    };
    let error = io::Error::from(errno);
    let (cause, advice) = match Shortage::of(&error) {
        Some(shortage) => (Cause::Exhausted, format!("{who} is {shortage}")),
        // Of the calls made while connecting, only `epoll_ctl` says so.
        None if errno == Errno::NOSPC => {
            (Cause::Exhausted, format!("{who} needs a higher `fs.epoll.max_user_watches`"))
        }
        None => {
            let remedy = "have its seccomp, SELinux or AppArmor policy allow sockets, memory files \
                          and the passing of descriptors";
            (Cause::Unreachable, format!("the system denied that to {who}: {remedy}"))
        }
    };
    Fault::new(cause, format_args!("connecting: {error}; {advice}"))
}
