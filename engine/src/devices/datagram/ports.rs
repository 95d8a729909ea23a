//! What the reliability layer needs of a network: ports for data, and ports for control.

use std::os::fd::BorrowedFd;

use tickwire_components::error::Fault;
use tickwire_components::ids::Identity;
use tickwire_components::link::{DeviceKind, PathId};

use super::reliable::Datagram;

/// What became of some datagrams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    /// They have left, or were dropped as the network might have dropped them.
    Taken,
    /// Some were dropped, since the path now carries no more than this many bytes.
    TooLong(usize),
}

/// The data side, which one thread at a time drives.
///
/// # Safety
/// The datagrams that `receive` shows stay readable and unchanged until the next `receive`, or
/// until the ports are dropped.
pub unsafe trait DataPorts: Send + 'static {
    /// The device that it makes.
    const KIND: DeviceKind;

    /// Where one link's datagrams go.
    type Destination: Send;

    /// As `Device::address`.
    fn address(&self) -> Vec<u8>;

    /// As `Device::paths`.
    fn paths(&self, peer: Identity, address: &[u8]) -> Result<Vec<PathId>, Fault>;

    /// The far end of a path, and the path's nominal speed in megabits a second.
    fn destination(
        &mut self,
        peer: Identity,
        address: &[u8],
        path: PathId,
    ) -> Result<(Self::Destination, u32), Fault>;

    /// Which send queue a destination uses. Those that share one have the same [`room`](Self::room).
    fn send_queue(_to: &Self::Destination) -> usize {
        0
    }

    /// How many datagrams `send` takes now.
    fn room(&mut self, _to: &Self::Destination) -> usize {
        usize::MAX
    }

    /// Sends datagrams, without blocking.
    fn send(&mut self, to: &Self::Destination, datagrams: &[Datagram<'_>]) -> Sent;

    /// Shows a batch of arrived datagrams, and says whether there may be more. Several from one sender
    /// may be shown joined. Ports that have been quiet need only be looked at in a `sweep`.
    fn receive(&mut self, sweep: bool, each: impl FnMut(&[u8])) -> bool;

    /// The descriptors that are readable after [`arm`](Self::arm) once a datagram has arrived.
    fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>>;

    /// Prepares the descriptors to be waited on. Says whether a datagram has come that they miss.
    fn arm(&mut self) -> bool {
        false
    }

    /// As `Device::counters`.
    fn counters(&self) -> Vec<(&'static str, u64)>;

    /// As `Device::describe`.
    fn describe(&self) -> Vec<String>;
}

/// What one end can take on a path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    /// The longest datagram.
    pub datagram_bytes: usize,
    /// The bytes that its buffers hold.
    pub buffer_bytes: usize,
}

/// What a control port has received. The length is that of the message in the caller's buffer.
pub enum Notice<Remote> {
    /// A message.
    Message(Remote, usize),
    /// One of our messages has come back, since nothing listens where it went.
    Bounced(usize),
}

/// The control side, which the housekeeping thread drives.
pub trait ControlPorts: Send + 'static {
    /// Another engine's control port, and the way to it.
    type Remote: Clone + PartialEq + std::fmt::Display + Send;

    /// What to check when a dial gets no answer.
    const ADVICE: &'static str;

    /// The far end of a path. The address section is untrusted.
    fn locate(&self, peer: Identity, address: &[u8], path: PathId) -> Option<Self::Remote>;

    /// What this end can take on the path to `remote`.
    fn capacity(&self, remote: &Self::Remote) -> Capacity;

    /// Sends a message, or drops it.
    fn send(&mut self, to: &Self::Remote, message: &[u8]);

    /// The next notice. Once there is none, the descriptors are ready to be waited on.
    fn receive(&mut self, buffer: &mut [u8]) -> Option<Notice<Self::Remote>>;

    /// The descriptors that are readable when there is a notice.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;
}
