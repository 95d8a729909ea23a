//! Posting operations. None of these calls blocks or ticks.

use tickwire_components::envelope::Pattern;
use tickwire_components::error::too_long;
use tickwire_components::memory::Carried;
use tickwire_components::tables::requests::{Kind, Report};
use tickwire_systems::operations;
use zerocopy::IntoBytes;

use crate::{
    Claimed, Engine, Error, Options, Payload, Peer, Plain, Refused, Request, Source, Status,
};

impl Engine {
    /// Sends a buffer: a `Vec` of plain data, a [`Buffer`](crate::Buffer), a
    /// [`SharedBuffer`](crate::SharedBuffer) or any [`Payload`].
    ///
    /// The completion means that the buffer is free, not that the peer has the message: for that,
    /// [`flush`](Self::flush) or make the send [`synchronous`](Options::synchronous).
    ///
    /// The engine owns the buffer until then, so it cannot be touched in flight:
    ///
    /// ```compile_fail,E0382
    /// # fn change(engine: &mut tickwire::Engine, peer: tickwire::Peer) {
    /// let mut data = vec![0u8; 8];
    /// let request = engine.send(peer, tickwire::Tag(1), data, 0);
    /// data[0] = 1;
    /// # }
    /// ```
    ///
    /// Nor is a borrowed slice a buffer: [`send_blocking`](Self::send_blocking) takes those.
    ///
    /// ```compile_fail,E0277
    /// # fn lend(engine: &mut tickwire::Engine, peer: tickwire::Peer, data: &[u8]) {
    /// let request = engine.send(peer, tickwire::Tag(1), data, 0);
    /// # }
    /// ```
    ///
    /// A shared buffer stays in the caller's hands, but only to be read:
    ///
    /// ```compile_fail,E0594
    /// # fn change(engine: &mut tickwire::Engine, peer: tickwire::Peer) {
    /// let mut shared = tickwire::Region::new(8).into_buffer().into_shared();
    /// let request = engine.send(peer, tickwire::Tag(1), shared.clone(), 0);
    /// shared[0] = 1;
    /// # }
    /// ```
    #[inline(always)]
    pub fn send(
        &mut self,
        peer: Peer,
        options: impl Into<Options>,
        buffer: impl Into<Payload>,
        token: u64,
    ) -> Result<Request, Refused> {
        self.post_send(peer, options.into(), buffer.into(), Report::Queue, token)
    }

    /// Sends a copy of up to [`copy_limit`](Self::copy_limit) bytes, without allocating. There is
    /// no completion: a failure shows in the next [`flush`](Self::flush),
    /// [`disconnect`](Self::disconnect) or [`close`](Self::close).
    #[inline(always)]
    pub fn send_copy<T: Plain>(
        &mut self,
        peer: Peer,
        options: impl Into<Options>,
        data: &[T],
    ) -> Result<(), Error> {
        within(size_of_val(data), self.copy_limit())?;
        self.send_buffered(peer, options, data)
    }

    /// Like [`send_copy`](Self::send_copy), for any size: a long message is copied to the heap,
    /// and counts against `peer.max_copied` until the peer has it.
    #[inline(always)]
    pub fn send_buffered<T: Plain>(
        &mut self,
        peer: Peer,
        options: impl Into<Options>,
        data: &[T],
    ) -> Result<(), Error> {
        self.core.check_origin()?;
        let to = options.into().copy_envelope(peer)?;
        operations::send_copy(&mut self.core.world, to, data.as_bytes())
    }

    /// The most bytes that [`send_copy`](Self::send_copy) takes: the parameter `vbuf.size`.
    #[inline]
    pub fn copy_limit(&self) -> usize {
        self.core.world.vbufs.size()
    }

    /// Completes once the peer's engine has every message sent to it so far. One that went by
    /// rendezvous stays here until a receive matches it, so the flush waits for that.
    /// It covers accesses to the peer's windows too, and is a [`fence`](Self::fence) for them.
    pub fn flush(&mut self, peer: Peer, token: u64) -> Result<Request, Error> {
        self.core.check_origin()?;
        operations::flush(&mut self.core.world, peer, Report::Queue, token)
    }

    /// Receives the oldest matching message into a buffer, filling up to its length. A longer
    /// message fills it and completes with [`Error::Truncated`].
    ///
    /// No view of the buffer survives the call:
    ///
    /// ```compile_fail,E0505
    /// # fn peek(engine: &mut tickwire::Engine, peer: tickwire::Peer) -> u8 {
    /// let buffer = tickwire::Region::new(8).into_buffer();
    /// let view = &buffer[..];
    /// let request = engine.recv(peer, tickwire::Tag(1), buffer, 0);
    /// view[0]
    /// # }
    /// ```
    ///
    /// The elements must be [`Plain`], since a peer may send any bytes:
    ///
    /// ```compile_fail,E0277
    /// # fn flags(engine: &mut tickwire::Engine, peer: tickwire::Peer) {
    /// let request = engine.recv(peer, tickwire::Tag(1), vec![false; 8], 0);
    /// # }
    /// ```
    #[inline(always)]
    pub fn recv(
        &mut self,
        source: impl Into<Source>,
        options: impl Into<Options>,
        buffer: impl Into<Payload>,
        token: u64,
    ) -> Result<Request, Refused> {
        self.post_receive(source.into(), options.into(), buffer.into(), Report::Queue, token)
    }

    /// Receives one message of up to `max_len` bytes into a pool [`Buffer`](crate::Buffer) of its
    /// own length. If the pool is at its maximum or the system is out of memory, the message waits.
    /// One that `pool.max` or the address space could never hold is dropped, and completes with
    /// [`Error::PoolFull`] or [`Error::OutOfMemory`].
    pub fn recv_sized(
        &mut self,
        source: impl Into<Source>,
        options: impl Into<Options>,
        max_len: usize,
        token: u64,
    ) -> Result<Request, Error> {
        self.post_sized(source.into(), options.into(), Kind::ReceiveSized, max_len, token)
    }

    /// Like [`recv_sized`](Self::recv_sized), but stays posted until it is cancelled, times out or
    /// loses the peer that it names. Each message has a completion with `more` set; the final one
    /// has the reason for the end. Messages match in order, but a short one may complete before a
    /// long one that came first. After a cancel or a time-out, those that are still on their way
    /// get `peer.cancel_timeout` to arrive, and then complete with [`Error::Abandoned`] and go to the
    /// next receive.
    ///
    /// Once the completions that have not been taken hold `unexpected.budget`, it holds further
    /// messages back, and so their senders.
    pub fn recv_many(
        &mut self,
        source: impl Into<Source>,
        options: impl Into<Options>,
        max_len: usize,
        token: u64,
    ) -> Result<Request, Error> {
        self.post_sized(source.into(), options.into(), Kind::ReceiveMany, max_len, token)
    }

    /// Describes the message that such a receive would take now, if one has arrived.
    pub fn probe(
        &mut self,
        source: impl Into<Source>,
        options: impl Into<Options>,
    ) -> Result<Option<Status>, Error> {
        self.core.check_origin()?;
        operations::probe(&mut self.core.world, options.into().pattern(source.into())?)
    }

    /// A matched probe: like [`probe`](Self::probe), but no other receive can then take the message.
    pub fn claim(
        &mut self,
        source: impl Into<Source>,
        options: impl Into<Options>,
    ) -> Result<Option<Claimed>, Error> {
        self.core.check_origin()?;
        let claimed =
            operations::claim(&mut self.core.world, &options.into().pattern(source.into())?)?;
        Ok(claimed.map(|(claim, status)| Claimed { claim, status }))
    }

    /// Receives a claimed message.
    pub fn recv_claimed(
        &mut self,
        message: Claimed,
        buffer: impl Into<Payload>,
        token: u64,
    ) -> Result<Request, Refused> {
        let buffer = buffer.into();
        match (self.core.check_origin().and_then(|()| writable(&buffer)))
            .and_then(|()| operations::redeem(&mut self.core.world, message.claim))
        {
            Ok((pattern, found)) => {
                Ok(self.accept_receive((&pattern, found), buffer, Report::Queue, token))
            }
            Err(error) => Err(Refused { error, buffer }),
        }
    }

    #[inline(always)]
    pub(crate) fn post_send(
        &mut self,
        peer: Peer,
        options: Options,
        buffer: Payload,
        report: Report,
        token: u64,
    ) -> Result<Request, Refused> {
        if let Err(error) = self.core.check_origin() {
            return Err(Refused { error, buffer });
        }
        let world = &mut self.core.world;
        let envelope = match options.envelope(peer) {
            Ok(envelope) => envelope,
            Err(error) => return Err(Refused { error, buffer }),
        };
        if let Err(error) = operations::admit_send(world, peer) {
            return Err(Refused { error, buffer });
        }
        let kind = if options.synchronous { Kind::SendSynchronous } else { Kind::Send };
        let request = operations::send(world, envelope, (kind, report), buffer, token);
        Ok(self.timed(request, &options))
    }

    #[inline(always)]
    pub(crate) fn post_receive(
        &mut self,
        source: Source,
        options: Options,
        buffer: Payload,
        report: Report,
        token: u64,
    ) -> Result<Request, Refused> {
        if let Err(error) = self.core.check_origin() {
            return Err(Refused { error, buffer });
        }
        let pattern = match writable(&buffer).and_then(|()| options.pattern(source)) {
            Ok(pattern) => pattern,
            Err(error) => return Err(Refused { error, buffer }),
        };
        match operations::admit_receive(&mut self.core.world, &pattern) {
            Ok(found) => {
                let request = self.accept_receive((&pattern, found), buffer, report, token);
                Ok(self.timed(request, &options))
            }
            Err(error) => Err(Refused { error, buffer }),
        }
    }

    #[inline(always)]
    fn accept_receive(
        &mut self,
        admitted: (&Pattern, Option<u32>),
        buffer: Payload,
        report: Report,
        token: u64,
    ) -> Request {
        let capacity = buffer.len();
        operations::receive(
            &mut self.core.world,
            admitted,
            (Kind::Receive, report),
            (buffer, capacity),
            token,
        )
    }

    fn post_sized(
        &mut self,
        source: Source,
        options: Options,
        kind: Kind,
        max_len: usize,
        token: u64,
    ) -> Result<Request, Error> {
        self.core.check_origin()?;
        let (world, pattern) = (&mut self.core.world, options.pattern(source)?);
        let found = operations::admit_receive(world, &pattern)?;
        let buffer = (Payload::default(), max_len);
        let request =
            operations::receive(world, (&pattern, found), (kind, Report::Queue), buffer, token);
        Ok(self.timed(request, &options))
    }

    #[inline(always)]
    fn timed(&mut self, request: Request, options: &Options) -> Request {
        if let Some(timeout) = options.timeout {
            self.core.set_timeout(request, timeout);
        }
        request
    }
}

#[inline(always)]
pub(crate) fn writable(buffer: &Payload) -> Result<(), Error> {
    if buffer.is_writable() {
        Ok(())
    } else {
        Err(Error::Invalid("a shared buffer cannot be received into"))
    }
}

/// Checks the length of a copy.
#[inline(always)]
pub(crate) fn within(len: usize, limit: usize) -> Result<(), Error> {
    if len > limit { Err(too_long(len, limit)) } else { Ok(()) }
}
