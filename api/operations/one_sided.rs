//! Accesses to peers' windows. None of these calls blocks or ticks an engine.

use tickwire_components::memory::Carried;
use tickwire_components::remote::Verb;
use tickwire_components::tables::requests::Report;
use tickwire_engine::Action;

use crate::described::bufferless;
use crate::{
    AsyncHandle, Engine, Error, Handle, Operation, Options, Payload, Peer, Refused, RemoteWindow,
    Request,
};

operations! {
    /// Copies a buffer into a peer's window, at `offset` bytes. The completion means that the bytes
    /// are there. Accesses take effect in any order, unless a [`fence`](Self::fence) parts them.
    fn put(window: &RemoteWindow, offset: usize, buffer: impl Into<Payload>) -> Refused {
        (Ok(window.operation(offset, Verb::Write, None)), buffer.into())
    }

    /// A [`put`](Self::put) and then, if it succeeds, a message with this tag, which a receive of
    /// the peer's takes like any other. The message has the put's offset and length, as two
    /// little-endian `u64`s, and arrives only once the bytes are in the window.
    fn put_notify(
        window: &RemoteWindow,
        offset: usize,
        buffer: impl Into<Payload>,
        notification: impl Into<Options>,
    ) -> Refused {
        let envelope = notification.into().notification(window.peer);
        (envelope.map(|it| window.operation(offset, Verb::Write, Some(it))), buffer.into())
    }

    /// Fills a buffer from a peer's window, at `offset` bytes.
    fn get(window: &RemoteWindow, offset: usize, buffer: impl Into<Payload>) -> Refused {
        let buffer = buffer.into();
        (fillable(&buffer).map(|()| window.operation(offset, Verb::Read, None)), buffer)
    }

    /// Adds to the word at `offset`, a multiple of 8, wrapping.
    /// [`Completion::fetched`](crate::Completion::fetched) gives its earlier value.
    ///
    /// An atomic operation is applied at most once. One that an adapter had on a rail when that failed
    /// completes with [`Error::Indeterminate`].
    fn fetch_add(window: &RemoteWindow, offset: usize, addend: u64) -> Error {
        bufferless(Ok(window.operation(offset, Verb::FetchAdd(addend), None)))
    }

    /// Replaces a word. Otherwise like [`fetch_add`](Self::fetch_add).
    fn swap(window: &RemoteWindow, offset: usize, new: u64) -> Error {
        bufferless(Ok(window.operation(offset, Verb::Swap(new), None)))
    }

    /// Replaces a word if it is `expected`. Otherwise like [`fetch_add`](Self::fetch_add).
    fn compare_swap(window: &RemoteWindow, offset: usize, expected: u64, new: u64) -> Error {
        bufferless(Ok(window.operation(offset, Verb::CompareSwap { expected, new }, None)))
    }

    /// A [`fence`](Self::fence) that completes once the earlier accesses have ended, with the error
    /// of a [`put_copy`](Self::put_copy) that failed. [`flush`](Self::flush) does that too, but also
    /// covers messages and notifications, and so needs the peer to tick.
    fn flush_windows(peer: Peer) -> Error {
        bufferless(Ok(Action::FlushWindows(peer).into()))
    }
}

/// Checks the destination of a get.
#[inline]
fn fillable(buffer: &Payload) -> Result<(), Error> {
    let error = Error::Invalid("a shared buffer cannot be the destination of a get");
    buffer.is_writable().then_some(()).ok_or(error)
}
