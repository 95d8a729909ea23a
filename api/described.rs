//! What a call that posts makes of its arguments, for an engine, a handle or a future to submit.

use tickwire_engine::Borrowed;

use crate::{Error, Payload};

/// An operation, or what is wrong with its arguments, and the buffer, which goes back either way.
pub(crate) type Described<'a> = (Result<Borrowed<'a>, Error>, Payload);

#[inline]
pub(crate) fn bufferless(operation: Result<Borrowed<'_>, Error>) -> Described<'_> {
    (operation, Payload::default())
}
