//! Windows, and accesses to peers' windows. None of these calls blocks or ticks.

use std::sync::Arc;

use tickwire_components::memory::{Carried, WORD, WindowMemory};
use tickwire_components::remote::Verb;
use tickwire_components::tables::requests::Report;
use tickwire_components::window::WindowKeyExt;
use tickwire_engine::Core;
use tickwire_systems::protocol::one_sided::initiator::{self, Order};
use tickwire_systems::protocol::one_sided::{prompt, window};
use zerocopy::IntoBytes;

use crate::engine::post::within;
use crate::{
    Allow, Buffer, Context, Engine, Error, ForeignWindow, Options, Payload, Peer, Plain, Refused,
    RemoteWindow, Request, Tag, Window,
};

impl Engine {
    /// Opens a buffer to peers. It must not be empty, and must start at a multiple of 8 bytes. One
    /// from [`allocate`](Self::allocate) is the quickest for peers on this host.
    ///
    /// ```
    /// use tickwire::{Allow, Config, Engine, Region, RemoteWindow, WindowKey};
    ///
    /// let mut engine = Engine::with_config(&Config::new().set("device.include", "shm")?)?;
    /// let window = engine.open_window(Region::new(64).into_buffer(), Allow::ALL)?;
    /// let bytes = window.key().to_bytes(); // for a message to a peer
    ///
    /// let peer = engine.connect(&engine.address());
    /// let remote = RemoteWindow::new(peer, WindowKey::from_bytes(&bytes)?);
    /// engine.put_copy(&remote, 8, &[40u64])?;
    /// engine.fence(peer)?;
    /// let add = engine.fetch_add(&remote, 8, 2, 0)?;
    /// assert_eq!(engine.wait(add)?.fetched()?, 40);
    /// assert_eq!(window.load(8)?, 42);
    ///
    /// let close = engine.close_window(window, 0)?;
    /// assert_eq!(engine.wait(close)?.buffer.len(), 64);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn open_window(&mut self, buffer: Buffer, allow: Allow) -> Result<Window, Refused> {
        if let Err(error) = self.core.check_origin() {
            return Err(Refused { error, buffer: buffer.into() });
        }
        let memory = Arc::new(WindowMemory::new(buffer).map_err(|buffer| Refused {
            error: Error::Invalid("a window is not empty, and starts at a multiple of 8 bytes"),
            buffer: buffer.into(),
        })?);
        let Core { world, devices, .. } = &mut self.core;
        let key = Box::new(window::open(world, devices, memory.clone(), allow));
        Ok(Window { memory, key })
    }

    /// Closes a window: accesses that have not reached it fail with
    /// [`Denial::Closed`](crate::Denial::Closed). The completion has the buffer, and comes once
    /// those that have reached it have ended, or their peers have left.
    pub fn close_window(&mut self, window: Window, token: u64) -> Result<Request, ForeignWindow> {
        let Core { world, devices, origin, .. } = &mut self.core;
        if window.key.owner() != world.identity || origin.is_forked() {
            return Err(ForeignWindow(window));
        }
        let id = window.key.id();
        drop(window);
        Ok(window::close(world, devices, id, (Report::Queue, token)))
    }

    /// Copies a buffer into a peer's window, at `offset` bytes. The completion means that the bytes
    /// are there. Accesses take effect in any order, unless a [`fence`](Self::fence) parts them.
    pub fn put(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        buffer: impl Into<Payload>,
        token: u64,
    ) -> Result<Request, Refused> {
        self.access(window, order(window, offset, Verb::Write), buffer.into(), token)
    }

    /// Puts a copy of up to [`copy_limit`](Self::copy_limit) bytes; over shared memory, usually
    /// within the call. There is no completion: a later failure shows in the next flush.
    #[inline]
    pub fn put_copy<T: Plain>(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        data: &[T],
    ) -> Result<(), Error> {
        self.core.check_origin()?;
        let bytes = data.as_bytes();
        within(bytes.len(), self.copy_limit())?;
        let Core { world, devices, .. } = &mut self.core;
        if prompt::put(world, devices, &order(window, offset, Verb::Write), bytes) {
            return Ok(());
        }
        self.put_later(order(window, offset, Verb::Write), bytes)
    }

    /// A [`put`](Self::put) and then, if it succeeds, a message with this tag, which a receive of
    /// the peer's takes like any other. The message has the put's offset and length, as two
    /// little-endian `u64`s, and arrives only once the bytes are in the window.
    pub fn put_notify(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        buffer: impl Into<Payload>,
        notification: impl Into<Options>,
        token: u64,
    ) -> Result<Request, Refused> {
        let buffer = buffer.into();
        let notification = match notification_envelope(window, notification.into()) {
            Ok(envelope) => Some(envelope),
            Err(error) => return Err(Refused { error, buffer }),
        };
        let order = Order { notification, ..order(window, offset, Verb::Write) };
        self.access(window, order, buffer, token)
    }

    /// Fills a buffer from a peer's window, at `offset` bytes.
    pub fn get(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        buffer: impl Into<Payload>,
        token: u64,
    ) -> Result<Request, Refused> {
        let buffer = buffer.into();
        if let Err(error) = fillable(&buffer) {
            return Err(Refused { error, buffer });
        }
        self.access(window, order(window, offset, Verb::Read), buffer, token)
    }

    /// Adds to the word at `offset`, a multiple of 8, wrapping.
    /// [`Completion::fetched`](crate::Completion::fetched) gives its earlier value.
    ///
    /// An atomic operation is applied at most once. One that was on a rail when that failed
    /// completes with [`Error::Indeterminate`].
    pub fn fetch_add(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        addend: u64,
        token: u64,
    ) -> Result<Request, Error> {
        self.atomic(window, offset, Verb::FetchAdd(addend), token)
    }

    /// Replaces a word. Otherwise like [`fetch_add`](Self::fetch_add).
    pub fn swap(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        new: u64,
        token: u64,
    ) -> Result<Request, Error> {
        self.atomic(window, offset, Verb::Swap(new), token)
    }

    /// Replaces a word if it is `expected`. Otherwise like [`fetch_add`](Self::fetch_add).
    pub fn compare_swap(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        expected: u64,
        new: u64,
        token: u64,
    ) -> Result<Request, Error> {
        self.atomic(window, offset, Verb::CompareSwap { expected, new }, token)
    }

    /// Has the accesses to a peer's windows that were posted so far end before any later one
    /// begins. It does not wait, and does not order messages.
    pub fn fence(&mut self, peer: Peer) -> Result<(), Error> {
        self.core.check_origin()?;
        initiator::fence(&mut self.core.world, peer)
    }

    /// A [`fence`](Self::fence) that completes once the earlier accesses have ended, with the error
    /// of a [`put_copy`](Self::put_copy) that failed. [`flush`](Self::flush) does that too, but also
    /// covers messages and notifications, and so needs the peer to tick.
    pub fn flush_windows(&mut self, peer: Peer, token: u64) -> Result<Request, Error> {
        self.core.check_origin()?;
        initiator::settle(&mut self.core.world, peer, Report::Queue, token)
    }

    #[inline(never)]
    fn put_later(&mut self, order: Order<'_>, bytes: &[u8]) -> Result<(), Error> {
        initiator::admit(&mut self.core.world, &order, bytes.len())?;
        let mut copy = self.allocate(bytes.len())?;
        copy.copy_from_slice(bytes);
        initiator::post(&mut self.core.world, order, (copy.into(), Report::Nobody), 0);
        Ok(())
    }

    pub(crate) fn atomic(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        verb: Verb,
        token: u64,
    ) -> Result<Request, Error> {
        self.core.check_origin()?;
        // A vector is the cheapest to make, but only a pool buffer is registered with an adapter.
        let (order, mut result) = (order(window, offset, verb), vec![u64::MAX].into());
        let Core { world, devices, .. } = &mut self.core;
        if let Some(request) = prompt::access(world, devices, &order, &mut result, token) {
            return Ok(request);
        }
        let result = self.allocate(WORD)?.into();
        Ok(self.post_access(window, order, result, token)?)
    }

    fn access(
        &mut self,
        window: &RemoteWindow,
        order: Order<'_>,
        mut buffer: Payload,
        token: u64,
    ) -> Result<Request, Refused> {
        if let Err(error) = self.core.check_origin() {
            return Err(Refused { error, buffer });
        }
        let Core { world, devices, .. } = &mut self.core;
        match prompt::access(world, devices, &order, &mut buffer, token) {
            Some(request) => Ok(request),
            None => self.post_access(window, order, buffer, token),
        }
    }

    #[inline(never)]
    fn post_access(
        &mut self,
        window: &RemoteWindow,
        order: Order<'_>,
        buffer: Payload,
        token: u64,
    ) -> Result<Request, Refused> {
        if let Err(error) = initiator::admit(&mut self.core.world, &order, buffer.len()) {
            return Err(Refused { error, buffer });
        }
        let request = initiator::post(&mut self.core.world, order, (buffer, Report::Queue), token);
        if let Some(timeout) = window.timeout {
            self.core.set_timeout(request, timeout);
        }
        Ok(request)
    }
}

/// The envelope of the message that follows a put.
pub(crate) fn notification_envelope(
    window: &RemoteWindow,
    options: Options,
) -> Result<(Context, Tag), Error> {
    if options.synchronous || options.timeout.is_some() {
        return Err(Error::Invalid("a notification can be neither synchronous nor timed"));
    }
    options.envelope(window.peer).map(|(_, context, tag)| (context, tag))
}

/// Checks the destination of a get.
pub(crate) fn fillable(buffer: &Payload) -> Result<(), Error> {
    let error = Error::Invalid("a shared buffer cannot be the destination of a get");
    buffer.is_writable().then_some(()).ok_or(error)
}

#[inline]
fn order(window: &RemoteWindow, offset: usize, verb: Verb) -> Order<'_> {
    Order { peer: window.peer, window: &window.attachment, offset, verb, notification: None }
}
