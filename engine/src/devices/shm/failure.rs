//! Why a handshake failed: what the engine is told, and what the other end is.

use std::io;

use rustix::io::Errno;
use tickwire_components::error::{Cause, Fault};

use super::greeting::kind;
use super::layout::Page;
use super::socket::Socket;
use crate::handshake::PREAMBLE;
use crate::shortage::Shortage;

/// What ended a handshake.
#[derive(Debug)]
pub enum Failure {
    /// This end's system refused a step.
    System(Errno),
    /// This end has as many links as it can have.
    Full,
    /// The other end did something, or is gone.
    Peer(Fault),
}

impl From<Cause> for Failure {
    fn from(cause: Cause) -> Self {
        Self::Peer(cause.into())
    }
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::CONNREFUSED => {
                Self::Peer(Fault::new(Cause::Unreachable, "its engine has closed or exited"))
            }
            Errno::PIPE | Errno::CONNRESET => Cause::Died.into(),
            _ => Self::System(errno),
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match Errno::from_io_error(&error) {
            Some(errno) => errno.into(),
            None if error.kind() == io::ErrorKind::UnexpectedEof => Cause::Died.into(),
            // The errors that are not the system's come from our checks of what the peer sent.
            None => Self::Peer(Fault::new(Cause::Protocol, error)),
        }
    }
}

impl Failure {
    /// The failure that a peer's `Refused` tells of.
    pub fn at_peer(body: &[u8]) -> Self {
        let failure = match body.try_into().map(i32::from_le_bytes) {
            Ok(0) => Self::Full,
            Ok(code @ 1..4096) => Self::System(Errno::from_raw_os_error(code)),
            _ => return Cause::Protocol.into(),
        };
        Self::Peer(failure.fault_of("the peer"))
    }

    /// What the engine is told.
    pub fn fault(&self) -> Fault {
        self.fault_of("the process")
    }

    fn fault_of(&self, who: &str) -> Fault {
        let errno = match *self {
            Self::Peer(ref fault) => return fault.clone(),
            Self::Full => {
                let limit = Page::SLOTS;
                let detail = format!("{who} has no room for a link, of which it may have {limit}");
                return Fault::new(Cause::Exhausted, detail);
            }
            Self::System(errno) => errno,
        };
        let error = io::Error::from(errno);
        let (cause, advice) = match Shortage::of(&error) {
            Some(shortage) => (Cause::Exhausted, format!("{who} is {shortage}")),
            // Of the calls made here, only `epoll_ctl` says so.
            None if errno == Errno::NOSPC => {
                (Cause::Exhausted, format!("{who} needs a higher `fs.epoll.max_user_watches`"))
            }
            None => {
                let remedy = "have its seccomp, SELinux or AppArmor policy allow Unix sockets, \
                              memory files and the passing of descriptors";
                (Cause::Unreachable, format!("the system denied that to {who}: {remedy}"))
            }
        };
        Fault::new(cause, format_args!("connecting over shared memory: {error}; {advice}"))
    }

    /// Tells a caller why it gets no link. Without that it would take the closed socket for our
    /// death, and try no other device.
    pub fn tell(&self, caller: &Socket) {
        let refuse = |code: i32| {
            tracing::warn!(fault = %self.fault(), "refused a connection");
            caller.send(&[&PREAMBLE, &[kind::REFUSED], &code.to_le_bytes()], &[])
        };
        // A caller that cannot be told has gone, or is about to see its socket close.
        let _ = match self {
            Self::System(errno) => refuse(errno.raw_os_error()),
            Self::Full => refuse(0),
            Self::Peer(fault) if fault.cause() == Cause::WrongKey => {
                caller.send(&[&PREAMBLE, &[kind::WRONG_KEY]], &[])
            }
            Self::Peer(_) => Ok(()),
        };
    }
}
