//! What the engine hands back: events and claimed messages.

use tickwire_components::tables::completion_queue::Notice;
use tickwire_systems::operations::Reported;

use crate::{Completion, Fault, Peer, Request, Status};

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
    /// A peer's queue, which answered [`Error::TryAgain`](crate::Error::TryAgain), has room.
    Room(Peer),
    /// One of a peer's rails has failed. Nothing was lost, and the others carry on.
    RailDown(Peer, Fault),
    /// A rail that had failed is in use again.
    RailUp(Peer),
}

impl Event {
    #[inline]
    pub(crate) fn of(reported: Reported) -> Self {
        let (peer, notice) = match reported {
            Reported::Completion(done) => return Self::Completed(done),
            Reported::Notice(peer, notice) => (peer, notice),
        };
        match notice {
            Notice::Joined => Self::Joined(peer),
            Notice::Left(fault) => Self::Left(peer, fault),
            Notice::Room => Self::Room(peer),
            Notice::RailDown(fault) => Self::RailDown(peer, fault),
            Notice::RailUp => Self::RailUp(peer),
        }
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
