//! Submitting operations, sending copies and probing through a handle.

use tickwire_engine::refused;
use zerocopy::IntoBytes;

use crate::described::Described;
use crate::engine::post::within;
use crate::{Claimed, Error, Handle, Options, Peer, Plain, Refused, Request, Source, Status};

impl Handle {
    /// Puts an operation on the command ring.
    #[inline]
    pub(crate) fn post(
        &mut self,
        (operation, buffer): Described<'_>,
        token: u64,
    ) -> Result<Request, Refused> {
        match operation {
            Ok(operation) => self.client.submit(operation, buffer, token),
            Err(error) => Err(refused(error, buffer)),
        }
    }

    /// As [`Engine::send_copy`](crate::Engine::send_copy). The bytes travel in the ring.
    #[inline]
    pub fn send_copy<T: Plain>(
        &mut self,
        peer: Peer,
        options: impl Into<Options>,
        data: &[T],
    ) -> Result<(), Error> {
        within(size_of_val(data), self.copy_limit())?;
        self.send_buffered(peer, options, data)
    }

    /// As [`Engine::send_buffered`](crate::Engine::send_buffered).
    #[inline]
    pub fn send_buffered<T: Plain>(
        &mut self,
        peer: Peer,
        options: impl Into<Options>,
        data: &[T],
    ) -> Result<(), Error> {
        self.client.send_copy(options.into().copy_envelope(peer)?, data.as_bytes())
    }

    /// As [`Engine::copy_limit`](crate::Engine::copy_limit).
    #[inline]
    pub fn copy_limit(&self) -> usize {
        self.client.shared().copy_limit
    }

    /// As [`Engine::probe`](crate::Engine::probe).
    pub fn probe(
        &mut self,
        source: impl Into<Source>,
        options: impl Into<Options>,
    ) -> Result<Option<Status>, Error> {
        let (source, options) = (source.into(), options.into());
        self.with(move |engine| engine.probe(source, options))?
    }

    /// As [`Engine::claim`](crate::Engine::claim). Any handle of the engine can receive the message.
    pub fn claim(
        &mut self,
        source: impl Into<Source>,
        options: impl Into<Options>,
    ) -> Result<Option<Claimed>, Error> {
        let (source, options) = (source.into(), options.into());
        self.with(move |engine| engine.claim(source, options))?
    }
}
