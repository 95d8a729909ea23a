//! What handles and the progress thread say to each other.
//!
//! An entry's label is the row of its operation in the handle's ledger. The common commands and
//! replies fit one cache line with it, and the rest are boxed.

use std::any::Any;

use tickwire_components::envelope::Ordinal;
use tickwire_components::tables::completion_queue::Notice;
use tickwire_engine::rings::Mailbox;

use super::Server;
use crate::{Completion, Context, Engine, Error, Payload, Peer, Refused, Request, Tag};

/// The bytes of a copied message that its own command holds.
pub const COPY_TAIL: usize = 32;

/// The bytes that each command before it holds.
pub const COPY_PIECE: usize = 48;

const _: () = assert!(size_of::<Command>() <= 56 && size_of::<Reply>() <= 56);

pub enum Command {
    Send {
        peer: Peer,
        context: Context,
        tag: Tag,
        synchronous: bool,
        buffer: Payload,
    },
    /// `source` may be `ANY_SOURCE`.
    Receive {
        source: Peer,
        context: Context,
        tag: Tag,
        any_tag: bool,
        buffer: Payload,
    },
    /// The next bytes of the `Copy` to come.
    Piece {
        len: u8,
        bytes: [u8; COPY_PIECE],
    },
    Copy {
        peer: Peer,
        context: Context,
        tag: Tag,
        len: u8,
        bytes: [u8; COPY_TAIL],
    },
    Post(Box<Deferred>),
    Run(Call),
}

/// The label of a `Run` that sends or puts a copy. Any other's is 0.
pub const CARRIES_COPY: u32 = 1;

/// Work for the thread, which is given the number of the handle's desk.
pub type Call = Box<dyn FnOnce(&mut Server, usize) + Send>;

/// Takes the buffer out of an entry whose variant is known. No path drops the entry, so that it is
/// never put together on the stack.
macro_rules! take_buffer {
    ($front:expr, $variant:path) => {
        match $front.take() {
            $variant { buffer, .. } => buffer,
            other => {
                std::mem::forget(other);
                unreachable!("the entry has changed")
            }
        }
    };
}
pub(crate) use take_buffer;

impl Command {
    /// Whether the command with this label is a copy, which has no completion to fail.
    pub fn is_copy(&self, label: u32) -> bool {
        matches!((self, label), (Self::Copy { .. }, _) | (Self::Run(_), CARRIES_COPY))
    }

    /// The buffer of a command that has a completion.
    pub fn into_buffer(self) -> Option<Payload> {
        match self {
            Self::Send { buffer, .. } | Self::Receive { buffer, .. } => Some(buffer),
            Self::Post(deferred) => Some(deferred.buffer),
            Self::Piece { .. } | Self::Copy { .. } | Self::Run(_) => None,
        }
    }
}

/// A call that posts an operation, given its buffer and token. It is made again after a `TryAgain`.
pub trait Post: Fn(&mut Engine, Payload, u64) -> Result<Request, Refused> + Send + 'static {}

impl<F: Fn(&mut Engine, Payload, u64) -> Result<Request, Refused> + Send + 'static> Post for F {}

/// Adapts a call that takes no buffer.
pub fn bufferless(
    post: impl Fn(&mut Engine, u64) -> Result<Request, Error> + Send + 'static,
) -> impl Post {
    move |engine: &mut Engine, buffer, token| {
        post(engine, token).map_err(|error| Refused { error, buffer })
    }
}

/// Any operation with a completion, for the thread to post.
pub struct Deferred<P: ?Sized = dyn Post> {
    pub buffer: Payload,
    pub post: P,
}

pub enum Reply {
    /// A final completion that is a plain success.
    Done {
        source: Peer,
        context: Context,
        tag: Tag,
        len: u32,
        buffer: Payload,
    },
    Rare(Box<Rare>),
}

pub enum Rare {
    /// A final completion that is no plain success.
    Completed(Completion),
    /// One message of a receive of many, and its place among its sender's.
    OneOfMany(Completion, Option<Ordinal>),
    /// The desk's last word: the places of the messages of the final completions, by row.
    Ordinals(Vec<Option<Ordinal>>),
    Notice(Peer, Notice),
    /// The result of the call that the handle waits in.
    Answer(Box<dyn Any + Send>),
}

impl From<Rare> for Reply {
    #[cold]
    fn from(rare: Rare) -> Self {
        Self::Rare(Box::new(rare))
    }
}

impl From<Completion> for Reply {
    #[inline(always)]
    fn from(done: Completion) -> Self {
        match done.result {
            Ok(status) if status.len <= u32::MAX as usize => Self::Done {
                source: status.source,
                context: status.context,
                tag: status.tag,
                len: status.len as u32,
                buffer: done.buffer,
            },
            _ => Rare::Completed(done).into(),
        }
    }
}

/// Tells a handle to refuse some sends with an error, or to take them again.
pub enum Bar {
    /// Those to one peer.
    Peer(Peer, Option<Error>),
    /// Copies to one peer, until sends to it are taken again.
    CopiesTo(Peer),
    /// Those that need a vbuf.
    Copies(Option<Error>),
}

/// Bars bypass the ring, since a handle that only sends copies reads no reply.
pub type Bars = Mailbox<Bar>;

/// Whose operation it is, as the engine's token.
#[derive(Clone, Copy)]
pub enum Owner {
    Handle { desk: usize, row: u32 },
    Future { serial: u64 },
}

impl Owner {
    const FUTURE: u64 = 1 << 63;

    #[inline(always)]
    pub fn token(self) -> u64 {
        match self {
            Self::Handle { desk, row } => (desk as u64) << 32 | u64::from(row),
            Self::Future { serial } => Self::FUTURE | serial,
        }
    }

    #[inline(always)]
    pub fn of(token: u64) -> Self {
        match token & Self::FUTURE {
            0 => Self::Handle { desk: (token >> 32) as usize, row: token as u32 },
            _ => Self::Future { serial: token ^ Self::FUTURE },
        }
    }
}
