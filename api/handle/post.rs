//! Posting operations through a handle.

use tickwire_components::ids::Id;
use tickwire_components::memory::fallible;
use tickwire_systems::protocol::streams;
use zerocopy::IntoBytes;

use crate::engine::post::{within, writable};
use crate::progress::protocol::{
    Bar, CARRIES_COPY, COPY_PIECE, COPY_TAIL, Command, Deferred, Owner, Post, bufferless,
};
use crate::progress::{Desk, Server, lose_send};
use crate::{
    Claimed, Context, Engine, Error, Handle, Options, Payload, Peer, Plain, Refused, Request,
    Source, Status,
};

impl Handle {
    /// As [`Engine::send`]. The buffer cannot be touched until the completion gives it back:
    ///
    /// ```compile_fail,E0382
    /// # fn change(handle: &mut tickwire::Handle, peer: tickwire::Peer) {
    /// let mut data = vec![0u8; 8];
    /// let request = handle.send(peer, tickwire::Tag(1), data, 0);
    /// data[0] = 1;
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
        let (options, buffer) = (options.into(), buffer.into());
        if let Err(error) = options.envelope(peer).and_then(|_| self.admit(Some(peer))) {
            return Err(Refused { error, buffer });
        }
        if !is_compact(&options) {
            return self.defer(Some(peer), buffer, token, move |engine, buffer, token| {
                engine
                    .send(peer, options, buffer, token)
                    .map_err(|refused| lose_send(engine, refused))
            });
        }
        let Options { context, tag, synchronous, .. } = options;
        Ok(self.issue(token, move || Command::Send { peer, context, tag, synchronous, buffer }))
    }

    /// As [`Engine::send_copy`]. The bytes travel in the ring.
    #[inline(always)]
    pub fn send_copy<T: Plain>(
        &mut self,
        peer: Peer,
        options: impl Into<Options>,
        data: &[T],
    ) -> Result<(), Error> {
        let len = size_of_val(data);
        within(len, self.copy_limit())?;
        let (peer, context, tag) = options.into().copy_envelope(peer)?;
        self.admit_copy(peer)?;
        if let Some(error) = &self.copies_barred {
            return Err(error.clone());
        }
        let (pieces, tail) = data.as_bytes().split_at(len.saturating_sub(COPY_TAIL));
        for piece in pieces.chunks(COPY_PIECE) {
            self.line.send(0, || Command::Piece { len: piece.len() as u8, bytes: padded(piece) });
            self.make_room()?;
        }
        let len = tail.len() as u8;
        self.line.send(0, || Command::Copy { peer, context, tag, len, bytes: padded(tail) });
        Ok(())
    }

    /// As [`Engine::send_buffered`].
    pub fn send_buffered<T: Plain>(
        &mut self,
        peer: Peer,
        options: impl Into<Options>,
        data: &[T],
    ) -> Result<(), Error> {
        if size_of_val(data) <= self.copy_limit() {
            return self.send_copy(peer, options, data);
        }
        let to = options.into().copy_envelope(peer)?;
        self.admit_copy(peer)?;
        let bytes = fallible::copied(data.as_bytes(), "the copy of a message")?;
        self.run_labelled(CARRIES_COPY, move |server, desk| {
            let (desk, engine) = server.at(desk);
            desk.copy_long(engine, to, bytes);
        })
    }

    /// As [`Engine::copy_limit`].
    #[inline]
    pub fn copy_limit(&self) -> usize {
        self.hub.copy_limit
    }

    /// As [`Engine::flush`]. Of other handles' sends, it covers those that the thread has taken.
    pub fn flush(&mut self, peer: Peer, token: u64) -> Result<Request, Error> {
        // A flush to a peer that has left succeeds if that peer had everything.
        if let Err(error @ (Error::TryAgain(_) | Error::Stopped | Error::Forked)) =
            self.admit(Some(peer))
        {
            return Err(error);
        }
        self.post_at_desk(token, move |desk, engine, token| {
            desk.insist(engine, |engine| engine.flush(peer, token))
        })
    }

    /// As [`Engine::disconnect`].
    pub fn disconnect(&mut self, peer: Peer, token: u64) -> Result<Request, Error> {
        let post = bufferless(move |engine, token| engine.disconnect(peer, token));
        Ok(self.defer(None, Payload::default(), token, post)?)
    }

    /// As [`Engine::recv`]. No view of the buffer survives the call:
    ///
    /// ```compile_fail,E0505
    /// # fn peek(handle: &mut tickwire::Handle, peer: tickwire::Peer, buffer: tickwire::Buffer) -> u8 {
    /// let view = &buffer[..];
    /// let request = handle.recv(peer, tickwire::Tag(1), buffer, 0);
    /// view[0]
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
        let (source, options, buffer) = (source.into(), options.into(), buffer.into());
        let checked = writable(&buffer).and_then(|()| self.make_room());
        let pattern = match checked.and_then(|()| options.pattern(source)) {
            Ok(pattern) => pattern,
            Err(error) => return Err(Refused { error, buffer }),
        };
        if !is_compact(&options) {
            return self.defer(None, buffer, token, move |engine, buffer, token| {
                engine.recv(source, options, buffer, token)
            });
        }
        let (source, context, tag) = (pattern.source, pattern.context, pattern.tag);
        let any_tag = pattern.mask == 0;
        Ok(self.issue(token, move || Command::Receive { source, context, tag, any_tag, buffer }))
    }

    /// As [`Engine::recv_sized`].
    pub fn recv_sized(
        &mut self,
        source: impl Into<Source>,
        options: impl Into<Options>,
        max_len: usize,
        token: u64,
    ) -> Result<Request, Error> {
        let (source, options) = (source.into(), options.into());
        options.pattern(source)?;
        let post =
            bufferless(move |engine, token| engine.recv_sized(source, options, max_len, token));
        Ok(self.defer(None, Payload::default(), token, post)?)
    }

    /// As [`Engine::recv_many`].
    pub fn recv_many(
        &mut self,
        source: impl Into<Source>,
        options: impl Into<Options>,
        max_len: usize,
        token: u64,
    ) -> Result<Request, Error> {
        let (source, options) = (source.into(), options.into());
        options.pattern(source)?;
        let post = bufferless(move |engine, token| {
            let request = engine.recv_many(source, options, max_len, token)?;
            streams::forward(&mut engine.core.world, request);
            Ok(request)
        });
        Ok(self.defer(None, Payload::default(), token, post)?)
    }

    /// As [`Engine::probe`].
    pub fn probe(
        &mut self,
        source: impl Into<Source>,
        options: impl Into<Options>,
    ) -> Result<Option<Status>, Error> {
        let (source, options) = (source.into(), options.into());
        self.with(move |engine| engine.probe(source, options))?
    }

    /// As [`Engine::claim`]. Any handle of the engine can receive the message.
    pub fn claim(
        &mut self,
        source: impl Into<Source>,
        options: impl Into<Options>,
    ) -> Result<Option<Claimed>, Error> {
        let (source, options) = (source.into(), options.into());
        self.with(move |engine| engine.claim(source, options))?
    }

    /// As [`Engine::recv_claimed`].
    pub fn recv_claimed(
        &mut self,
        message: Claimed,
        buffer: impl Into<Payload>,
        token: u64,
    ) -> Result<Request, Refused> {
        let buffer = buffer.into();
        if let Err(error) = writable(&buffer) {
            return Err(Refused { error, buffer });
        }
        self.defer(None, buffer, token, move |engine, buffer, token| {
            engine.recv_claimed(message, buffer, token)
        })
    }

    /// Has the thread make a call that posts. `queue` is the peer in whose queue the operation waits.
    #[inline(never)]
    pub(super) fn defer(
        &mut self,
        queue: Option<Peer>,
        buffer: Payload,
        token: u64,
        post: impl Post,
    ) -> Result<Request, Refused> {
        match self.admit(queue) {
            Ok(()) => {
                Ok(self.issue(token, move || Command::Post(Box::new(Deferred { buffer, post }))))
            }
            Err(error) => Err(Refused { error, buffer }),
        }
    }

    /// Like [`defer`](Self::defer), for a call that takes no buffer and needs the handle's desk.
    pub(super) fn post_at_desk(
        &mut self,
        token: u64,
        post: impl FnOnce(&mut Desk, &mut Engine, u64) -> Result<Request, Error> + Send + 'static,
    ) -> Result<Request, Error> {
        self.make_room()?;
        let request = self.ledger.open(token);
        let call = move |server: &mut Server, index| {
            let ((desk, engine), row) = (server.at(index), request.row() as u32);
            let posted = post(desk, engine, Owner::Handle { desk: index, row }.token());
            desk.record(row, posted.map_err(|error| Refused { error, buffer: Payload::default() }));
        };
        self.line.send(0, || Command::Run(Box::new(call)));
        Ok(request)
    }

    #[inline(always)]
    fn issue(&mut self, token: u64, command: impl FnOnce() -> Command) -> Request {
        let request = self.ledger.open(token);
        self.line.send(request.row() as u32, command);
        request
    }

    /// Makes room for a command, and checks that the queue that it is for takes more.
    #[inline(always)]
    pub(super) fn admit(&mut self, queue: Option<Peer>) -> Result<(), Error> {
        self.make_room()?;
        match queue {
            Some(peer) if self.bars.has_mail() || !self.barred.is_empty() => self.check_bars(peer),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn admit_copy(&mut self, peer: Peer) -> Result<(), Error> {
        self.admit(Some(peer))?;
        let is_crowded = !self.copies_crowded.is_empty() && self.copies_crowded.contains(&peer);
        if is_crowded { Err(Error::TryAgain(peer)) } else { Ok(()) }
    }

    #[inline(never)]
    pub(super) fn check_bars(&mut self, peer: Peer) -> Result<(), Error> {
        if self.bars.has_mail() {
            for bar in self.bars.collect() {
                match bar {
                    Bar::Peer(peer, Some(error)) => self.bar(peer, error),
                    Bar::Peer(peer, None) => {
                        self.barred.remove(&peer);
                        self.copies_crowded.remove(&peer);
                    }
                    Bar::CopiesTo(peer) => _ = self.copies_crowded.insert(peer),
                    Bar::Copies(error) => self.copies_barred = error,
                }
            }
        }
        self.barred.get(&peer).cloned().map_or(Ok(()), Err)
    }
}

/// Whether a command of one cache line can carry the options.
#[inline(always)]
fn is_compact(options: &Options) -> bool {
    options.timeout.is_none()
        && matches!(options.mask, 0 | u64::MAX)
        && options.context < Context::FIRST_RESERVED
}

#[inline(always)]
fn padded<const LEN: usize>(bytes: &[u8]) -> [u8; LEN] {
    let mut padded = [0; LEN];
    padded[..bytes.len()].copy_from_slice(bytes);
    padded
}
