//! Operations as futures. The progress thread wakes them, so they need nothing of their executor.

mod one_sided;

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tickwire_components::ids::Id;
use tickwire_engine::rings::{Taker, promise};
use tickwire_systems::operations::completion;

use crate::progress::protocol::bufferless;
use crate::progress::{Awaited, Errand, Hub, Outcome, PostOnce};
use crate::{
    Address, Buffer, Claimed, Completion, Engine, Error, Handle, Options, Payload, Peer, Request,
    Source,
};

/// Tasks' use of an engine that a [`Progress`](crate::Progress) thread drives, on any executor.
///
/// Each call posts its operation at once, so operations start in the order of the calls, and not of
/// the polls. No call blocks or is told to try again: a send waits in its peer's queue. Clones are
/// cheap, and any number of tasks may share one.
///
/// The calls are those of [`Engine`], less the token. For any other, use [`with`](Self::with) or a
/// [`handle`](Self::handle).
///
/// ```
/// use tickwire::{Config, Engine, Progress, Tag};
///
/// let engine = Engine::with_config(&Config::new().set("device.include", "shm")?)?;
/// let progress = Progress::start(engine)?;
/// let wire = progress.async_handle();
/// tokio::runtime::Runtime::new()?.block_on(async {
///     let me = wire.connect(&wire.address()).await?;
///     wire.send(me, Tag(7), vec![10u32, 20]).await.result?;
///     let done = wire.recv(me, Tag(7), vec![0u32; 100]).await;
///     assert_eq!(done.into_received::<u32>()?, [10, 20]);
///     Ok::<(), tickwire::Error>(())
/// })?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct AsyncHandle {
    hub: Arc<Hub>,
}

impl AsyncHandle {
    pub(crate) fn new(hub: Arc<Hub>) -> Self {
        Self { hub }
    }

    /// As [`Engine::address`].
    pub fn address(&self) -> Address {
        self.hub.address.clone()
    }

    /// A new [`Handle`]. Its [`event`](Handle::event) awaits peer events, and the messages of a
    /// [`recv_many`](Handle::recv_many).
    pub fn handle(&self) -> Handle {
        self.hub.handle()
    }

    /// As [`Handle::with`]. `work` is called even if the future is dropped.
    pub fn with<T, F>(&self, work: F) -> impl Future<Output = Result<T, Error>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Engine) -> T + Send + 'static,
    {
        let (giver, mut taker) = promise();
        self.hub.run(|server| giver.give(work(&mut server.engine)));
        let hub = self.hub.clone();
        poll_fn(move |task| {
            ready!(poll(&hub, &mut taker, task)).ok_or_else(|| hub.absence()).into()
        })
    }

    /// As [`Engine::connect`].
    pub fn connect(&self, address: &Address) -> impl Future<Output = Result<Peer, Error>> + use<> {
        let address = address.clone();
        self.with(move |engine| engine.connect(&address))
    }

    /// As [`Engine::allocate`].
    pub fn allocate(&self, len: usize) -> impl Future<Output = Result<Buffer, Error>> + use<> {
        let allocated = self.with(move |engine| engine.allocate(len));
        async { allocated.await? }
    }

    /// As [`Engine::send`]. The buffer cannot be touched until the completion gives it back:
    ///
    /// ```compile_fail,E0382
    /// # async fn change(wire: &tickwire::AsyncHandle, peer: tickwire::Peer) {
    /// let mut data = vec![0u8; 8];
    /// let send = wire.send(peer, tickwire::Tag(1), data);
    /// data[0] = 1;
    /// # }
    /// ```
    pub fn send(
        &self,
        peer: Peer,
        options: impl Into<Options>,
        buffer: impl Into<Payload>,
    ) -> Operation {
        let options = options.into();
        self.defer(buffer.into(), move |engine, buffer, token| {
            engine.send(peer, options, buffer, token)
        })
    }

    /// As [`Engine::recv`]. A future can be forgotten, so it takes no borrowed slice:
    ///
    /// ```compile_fail,E0277
    /// # async fn lend(wire: &tickwire::AsyncHandle, peer: tickwire::Peer, data: &mut [u8]) {
    /// std::mem::forget(wire.recv(peer, tickwire::Tag(1), data));
    /// # }
    /// ```
    pub fn recv(
        &self,
        source: impl Into<Source>,
        options: impl Into<Options>,
        buffer: impl Into<Payload>,
    ) -> Operation {
        let (source, options) = (source.into(), options.into());
        self.defer(buffer.into(), move |engine, buffer, token| {
            engine.recv(source, options, buffer, token)
        })
    }

    /// As [`Engine::recv_sized`].
    pub fn recv_sized(
        &self,
        source: impl Into<Source>,
        options: impl Into<Options>,
        max_len: usize,
    ) -> Operation {
        let (source, options) = (source.into(), options.into());
        let post =
            bufferless(move |engine, token| engine.recv_sized(source, options, max_len, token));
        self.defer(Payload::default(), post)
    }

    /// As [`Engine::recv_claimed`], for a message claimed in [`with`](Self::with).
    pub fn recv_claimed(&self, message: Claimed, buffer: impl Into<Payload>) -> Operation {
        self.defer(buffer.into(), move |engine, buffer, token| {
            engine.recv_claimed(message, buffer, token)
        })
    }

    /// As [`Engine::flush`].
    pub fn flush(&self, peer: Peer) -> Operation {
        self.defer(Payload::default(), bufferless(move |engine, token| engine.flush(peer, token)))
    }

    /// As [`Engine::disconnect`].
    pub fn disconnect(&self, peer: Peer) -> Operation {
        let post = bufferless(move |engine, token| engine.disconnect(peer, token));
        self.defer(Payload::default(), post)
    }

    fn defer(&self, buffer: Payload, post: impl PostOnce) -> Operation {
        let (serial, (giver, taker)) = (self.hub.serial(), promise());
        self.hub.submit(Errand::Start(Awaited { serial, post: Box::new(post), buffer, giver }));
        Operation { hub: self.hub.clone(), serial, taker: Some(taker) }
    }
}

/// Polls a promise of the thread's. In a forked child, one that has not been kept never will be.
fn poll<T>(hub: &Hub, taker: &mut Taker<T>, task: &Context<'_>) -> Poll<Option<T>> {
    match taker.try_take() {
        Poll::Pending if hub.origin.is_forked() => Poll::Ready(None),
        Poll::Pending => taker.poll(task.waker()),
        ready => ready,
    }
}

impl fmt::Debug for AsyncHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AsyncHandle").field(&self.hub.address).finish()
    }
}

/// An operation that an [`AsyncHandle`] has posted. It ends in a [`Completion`], even if it was
/// refused; that has token 0, and a request that names nothing.
///
/// Dropping it cancels the operation, and frees the buffer once the engine has done with it. A send
/// may have left already. If a receive has matched already, its message goes to the next receive
/// of any kind that matches it, in its place among its sender's messages. So a receive can lose a
/// `select!` or a time-out again and again, and no message is lost or reordered. Until then the message
/// counts against `unexpected.budget`, so [`discard`](Self::discard) one that nobody will ask for.
#[must_use = "dropping an operation cancels it"]
pub struct Operation {
    hub: Arc<Hub>,
    serial: u64,
    /// There until the completion has been returned.
    taker: Option<Taker<Outcome>>,
}

impl Operation {
    /// As [`Engine::cancel`], without waiting. The completion says what happened, and has the buffer.
    pub fn cancel(&self) {
        let serial = self.serial;
        self.hub.run(move |server| server.futures.cancel(&mut server.engine, serial));
    }

    /// As [`Engine::discard`], without waiting: a receive throws its message away, now or when it
    /// comes. For any other operation it is the same as a drop.
    pub fn discard(mut self) {
        if let Some(taker) = self.taker.take() {
            let serial = self.serial;
            self.hub.run(move |server| server.futures.discard(&mut server.engine, serial, taker));
        }
    }
}

impl Future for Operation {
    type Output = Completion;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Completion> {
        let Self { hub, taker, .. } = &mut *self;
        let taker = taker.as_mut().expect("an operation was polled after it completed");
        let (result, buffer) = match ready!(poll(hub, taker, task)) {
            Some((done, _)) => (done.result, done.buffer),
            None => (Err(hub.absence()), Payload::default()),
        };
        self.taker = None;
        Poll::Ready(completion(Request::NONE, 0, result, buffer))
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        if let Some(taker) = self.taker.take() {
            self.hub.submit(Errand::Forsake(self.serial, taker));
        }
    }
}

impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Operation").field(&self.serial).finish()
    }
}
