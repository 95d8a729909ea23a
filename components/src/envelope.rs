//! What a message is matched by.

use crate::ids::Peer;

/// A message's label, chosen by its sender.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tag(pub u64);

/// A space of tags. Messages match only receives of their own context, as with MPI's communicators.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Context(pub u32);

impl Context {
    /// Contexts from this one up belong to the collectives.
    pub const FIRST_RESERVED: Context = Context(0xffff_ff00);
}

/// What is known of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// Who sent it or, in the completion of a send or flush, whom it went to.
    pub source: Peer,
    /// Its context.
    pub context: Context,
    /// Its tag.
    pub tag: Tag,
    /// Its true length in bytes, even if the receive was shorter.
    pub len: usize,
}

impl Status {
    /// Describes a message.
    #[doc(hidden)]
    #[inline]
    pub fn new(source: Peer, context: Context, tag: Tag, len: usize) -> Self {
        Self { source, context, tag, len }
    }
}
