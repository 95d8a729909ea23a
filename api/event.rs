//! What the engine hands back: events, refusals and probed messages.

use std::fmt;

use tickwire_components::tables::completion_queue::Notice;

use crate::{Completion, Error, Fault, Payload, Peer, Request, Status};

/// A completion, or news of a peer. A peer's events are in order with its messages: `Joined` comes
/// before the first, and `Left` once the last has been matched or kept for a later receive.
///
/// ```no_run
/// use tickwire::{Engine, Event};
///
/// let mut engine = Engine::new()?;
/// loop {
///     match engine.wait_event(None)? {
///         Event::Completed(done) => println!("operation {}: {:?}", done.token, done.result),
///         Event::Left(peer, fault) => println!("{peer:?} has left: {fault}"),
///         _ => {}
///     }
/// }
/// # Ok::<(), tickwire::Error>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// An operation has completed.
    Completed(Completion),
    /// A peer is connected, whichever end began it.
    Joined(Peer),
    /// A peer has left, or could not be reached.
    Left(Peer, Fault),
    /// A peer's queue, which answered [`Error::TryAgain`], has room.
    Room(Peer),
    /// One of a peer's rails has failed. Nothing was lost, and the others carry on.
    RailDown(Peer, Fault),
    /// A rail that had failed is in use again.
    RailUp(Peer),
}

impl Event {
    pub(crate) fn from_notice((peer, notice): (Peer, Notice)) -> Self {
        match notice {
            Notice::Joined => Self::Joined(peer),
            Notice::Left(fault) => Self::Left(peer, fault),
            Notice::Room => Self::Room(peer),
            Notice::RailDown(fault) => Self::RailDown(peer, fault),
            Notice::RailUp => Self::RailUp(peer),
        }
    }
}

/// An operation that was not accepted, with its buffer. `?` turns it into its [`Error`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Refused {
    /// Why.
    pub error: Error,
    /// The buffer, untouched.
    pub buffer: Payload,
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for Refused {}

impl From<Refused> for Error {
    fn from(refused: Refused) -> Self {
        refused.error
    }
}

/// A message that [`Engine::claim`](crate::Engine::claim) took out of matching. The engine keeps it
/// until it is passed to [`Engine::recv_claimed`](crate::Engine::recv_claimed).
#[derive(Clone, Copy, Debug)]
#[must_use = "a claimed message is kept until it is received"]
pub struct Claimed {
    pub(crate) claim: Request,
    pub(crate) status: Status,
}

impl Claimed {
    /// The message's source, envelope and length.
    pub fn status(&self) -> Status {
        self.status
    }
}
