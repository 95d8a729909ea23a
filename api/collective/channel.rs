//! The messages of collectives. The application never sees their completions.

use tickwire_components::envelope::{ANY_SOURCE, Pattern};
use tickwire_components::memory::fallible;
use tickwire_engine::Core;
use tickwire_systems::operations::Destination;

use crate::{Context, Error, Job, Plain, Request, Tag};

/// What a collective allocates for.
pub(super) const PURPOSE: &str = "a collective's data";

/// The reserved contexts.
#[derive(Clone, Copy)]
pub(super) enum Channel {
    /// The data of the rounds.
    Data = 0,
    /// Each rank tells the one below what it called.
    Check = 1,
    /// A rank tells its neighbours that it has failed.
    Revoke = 2,
}

impl Channel {
    fn context(self) -> Context {
        Context(Context::FIRST_RESERVED.0 + self as u32)
    }
}

/// Why a collective cannot finish.
#[derive(Clone, Debug)]
pub(super) struct Failure {
    /// The rank that caused it.
    pub(super) rank: usize,
    /// What that rank did, as a sentence about "it".
    pub(super) reason: String,
}

impl Failure {
    pub(super) fn of(rank: usize, error: Error) -> Self {
        match error {
            Error::PeerGone(_, fault) => Self { rank, reason: fault.to_string() },
            other => Self { rank, reason: other.to_string() },
        }
    }
}

impl From<Failure> for Error {
    fn from(Failure { rank, reason }: Failure) -> Self {
        tickwire_components::error::collective(rank, reason)
    }
}

/// A send or receive under way.
#[derive(Clone, Copy)]
pub(super) struct Pending {
    pub(super) request: Request,
    rank: usize,
}

impl Pending {
    pub(super) fn send<T: Plain>(
        job: &mut Job,
        rank: usize,
        (channel, tag): (Channel, Tag),
        data: Vec<T>,
    ) -> Result<Self, Failure> {
        Self::posted(rank, || {
            let to = Destination { peer: job.try_peer(rank)?, context: channel.context(), tag };
            job.engine.worker.enter().send_exempt(to, data.into())
        })
    }

    /// Receives exactly `len` elements.
    pub(super) fn receive<T: Plain + Copy>(
        job: &mut Job,
        rank: usize,
        (channel, tag): (Channel, Tag),
        len: usize,
    ) -> Result<Self, Failure> {
        let buffer: Vec<T> =
            fallible::zeroed(len, PURPOSE).map_err(|error| Failure::of(job.rank(), error))?;
        Self::posted(rank, || {
            let pattern = Pattern::new(job.try_peer(rank)?, channel.context(), tag, u64::MAX);
            job.engine.worker.enter().receive_exempt(pattern, buffer.into())
        })
    }

    fn posted(rank: usize, post: impl FnOnce() -> Result<Request, Error>) -> Result<Self, Failure> {
        post().map(|request| Self { request, rank }).map_err(|error| Failure::of(rank, error))
    }

    /// If the operation in `slot` has completed, empties the slot and returns its buffer.
    pub(super) fn take<T: Plain>(
        slot: &mut Option<Self>,
        job: &mut Job,
    ) -> Result<Option<Vec<T>>, Failure> {
        let Some(Self { request, rank }) = *slot else { return Ok(None) };
        let Some(done) = job.test(request).transpose() else { return Ok(None) };
        *slot = None;
        let done = done.map_err(|error| Failure::of(rank, error))?;
        if done.result.map_err(|error| Failure::of(rank, error))?.len != done.buffer.len() {
            return Err(Failure { rank, reason: "it sent too few bytes".into() });
        }
        Ok(done.buffer.into_vec())
    }
}

fn from_anyone((channel, tag): (Channel, Tag)) -> Pattern {
    Pattern::new(ANY_SOURCE, channel.context(), tag, u64::MAX)
}

/// Whether such a message has arrived from anyone. Probing keeps a wildcard receive out of the
/// application's way between collectives.
pub(super) fn has_arrived(core: &mut Core, envelope: (Channel, Tag)) -> bool {
    core.unexpected(&from_anyone(envelope)).is_some()
}

/// Receives a message that has already arrived from anyone, cut to `max_bytes`.
pub(super) fn receive_arrived(
    job: &mut Job,
    envelope: (Channel, Tag),
    max_bytes: usize,
) -> Option<Request> {
    let (pattern, core) = (from_anyone(envelope), &mut *job.engine.worker.enter());
    let len = core.unexpected(&pattern)?.len.min(max_bytes);
    core.receive_exempt(pattern, vec![0u8; len].into()).ok()
}
