//! Messages that arrived before their receive.
//!
//! They wait in order of arrival. Once a receive passes over the oldest, they are hashed, each once:
//! by tag if it takes any source, and else by source and tag. A row and its share of the two indexes
//! stay under 96 bytes.

use super::chain::{self, Chains, Neighbours};
use super::headroom::Headroom;
use super::{push, set};
use crate::envelope::{ANY_SOURCE, Context, Pattern, Status, Tag};
use crate::ids::{Id, Peer, Request};
use crate::memory::BufferSource;
use crate::remote::RemoteKey;

/// The most that a row and its share of the indexes take.
const ROW_BYTES: usize = 96;

/// Lets the receiver read a message from the sender's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    /// The name of the link that the key is for.
    pub link: u64,
    /// The key to the first byte.
    pub key: RemoteKey,
}

/// What the receiver has of a message, besides its envelope.
#[derive(Debug)]
pub enum Body {
    /// The payload.
    Bytes(Vec<u8>),
    /// The id of the send that holds the payload, in the sender's table.
    Announced(Request, Option<Offer>),
}

impl Body {
    fn payload_len(&self) -> usize {
        if let Body::Bytes(bytes) = self { bytes.len() } else { 0 }
    }

    /// What keeping it costs against the payload budget, with the allocator's overhead.
    fn cost(&self) -> usize {
        match self {
            Body::Bytes(bytes) => bytes.len() + 72,
            Body::Announced(..) => 48,
        }
    }
}

/// Where a row is.
#[derive(Clone, Copy, Default)]
struct Place {
    /// Whether a receive can match it.
    listed: bool,
    /// Whether each of the indexes has it.
    hashed: [bool; 2],
    /// Whether it has an entry in `bodies`.
    has_body: bool,
}

/// The listed messages by pattern, as far as a receive has needed that.
#[derive(Default)]
struct Index {
    chains: Chains,
    oldest_unhashed: Option<u32>,
}

/// A status without its padding.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
struct Packed(Peer, Context, Tag, usize);

impl Packed {
    #[inline]
    fn key(self, any_source: bool) -> Pattern {
        Pattern::new(if any_source { ANY_SOURCE } else { self.0 }, self.1, self.2, u64::MAX)
    }
}

/// The columns.
#[derive(Default)]
pub struct Unexpected {
    status: Vec<Packed>,
    /// The sender's request, or else an index into `bodies`; in a free row, the next free row.
    word: Vec<u64>,
    place: Vec<Place>,
    order: Vec<Neighbours>,
    /// For receives that name a source, and for those that take any.
    indexes: [Index; 2],
    oldest: Option<u32>,
    free: Option<u32>,
    bodies: Vec<Option<Body>>,
    free_bodies: Vec<u32>,
    count: usize,
    bytes: usize,
    headroom: Headroom,
}

impl Unexpected {
    /// Whether no message waits to be matched.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.oldest.is_none()
    }

    /// How many messages are kept, those set aside included.
    pub fn count(&self) -> usize {
        self.count
    }

    /// What the kept payloads cost.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether memory is so short that senders should keep their payloads, whatever the budget.
    #[inline]
    pub fn is_short_of_memory(&self) -> bool {
        self.headroom.is_scarce()
    }

    /// Says whether there is memory to [`insert`](Self::insert) a message with this body.
    #[inline]
    pub fn make_room(&mut self, body: &Body, system: &dyn BufferSource) -> bool {
        let overhead = self.count * (ROW_BYTES / 2);
        self.headroom.take(ROW_BYTES + body.payload_len(), overhead, |len| system.has_memory(len))
    }

    /// Keeps a message, aside from matching until it is [listed](Self::list).
    pub fn insert(&mut self, status: Status, body: Body) -> u32 {
        let row = self.free.unwrap_or(self.status.len() as u32) as usize;
        if row == self.status.len() {
            push(&mut self.order, Neighbours::default());
        } else {
            self.free = u32::try_from(self.word[row]).ok();
        }
        let (word, has_body) = match body {
            Body::Announced(send, None) => (send.to_bits(), false),
            body => {
                self.bytes += body.cost();
                let index =
                    self.free_bodies.pop().map_or(self.bodies.len(), |index| index as usize);
                set(&mut self.bodies, index, Some(body));
                (index as u64, true)
            }
        };
        set(&mut self.status, row, Packed(status.source, status.context, status.tag, status.len));
        set(&mut self.word, row, word);
        set(&mut self.place, row, Place { has_body, ..Place::default() });
        self.count += 1;
        row as u32
    }

    /// Makes a message the newest that a receive can match.
    pub fn list(&mut self, row: u32) {
        self.place[row as usize].listed = true;
        chain::link(&mut self.order, *self.oldest.get_or_insert(row), row);
        self.indexes.iter_mut().for_each(|index| _ = index.oldest_unhashed.get_or_insert(row));
    }

    /// The oldest listed message that matches. A partial mask costs a scan.
    pub fn find(&mut self, pattern: &Pattern) -> Option<u32> {
        let oldest = self.oldest?;
        if pattern.mask != u64::MAX || pattern.matches(&self.status(oldest)) {
            return self.listed().find(|&row| pattern.matches(&self.status(row)));
        }
        self.oldest_exact(pattern)
    }

    /// The listed announcement of `send`, which has exactly this envelope.
    pub fn find_send(&mut self, envelope: &Pattern, send: Request) -> Option<u32> {
        let first = self.oldest_exact(envelope);
        circle(&self.indexes[0].chains.neighbours, first).find(|&row| self.send(row) == Some(send))
    }

    /// The listed messages, oldest first.
    pub fn listed(&self) -> impl Iterator<Item = u32> + '_ {
        circle(&self.order, self.oldest)
    }

    /// A message's envelope and length.
    #[inline]
    pub fn status(&self, row: u32) -> Status {
        let Packed(source, context, tag, len) = self.status[row as usize];
        Status::new(source, context, tag, len)
    }

    /// The sender's request, if the sender still has the payload.
    pub fn send(&self, row: u32) -> Option<Request> {
        let word = self.word[row as usize];
        if !self.place[row as usize].has_body {
            return Some(Request::from_bits(word));
        }
        match self.bodies[word as usize] {
            Some(Body::Announced(send, _)) => Some(send),
            _ => None,
        }
    }

    /// Takes a message out of matching, but keeps it.
    pub fn set_aside(&mut self, row: u32) {
        let place = &mut self.place[row as usize];
        if !std::mem::take(&mut place.listed) {
            return;
        }
        let next = chain::unlink(&mut self.order, row);
        for (any, index) in [false, true].into_iter().zip(&mut self.indexes) {
            if std::mem::take(&mut place.hashed[usize::from(any)]) {
                index.chains.remove(row, &self.status[row as usize].key(any));
            } else if index.oldest_unhashed == Some(row) {
                index.oldest_unhashed = next.filter(|&next| Some(next) != self.oldest);
            }
        }
        if self.oldest == Some(row) {
            self.oldest = next;
        }
    }

    /// Takes a message out altogether.
    pub fn remove(&mut self, row: u32) -> (Status, Body) {
        self.set_aside(row);
        let next_free = self.free.replace(row).map_or(u64::MAX, u64::from);
        let word = std::mem::replace(&mut self.word[row as usize], next_free);
        self.count -= 1;
        if !self.place[row as usize].has_body {
            self.headroom.give(ROW_BYTES);
            return (self.status(row), Body::Announced(Request::from_bits(word), None));
        }
        let body = self.bodies[word as usize].take().expect("the row has a body");
        self.free_bodies.push(word as u32);
        self.bytes -= body.cost();
        self.headroom.give(ROW_BYTES + body.payload_len());
        (self.status(row), body)
    }

    /// The oldest listed message for a pattern that compares the whole tag.
    fn oldest_exact(&mut self, pattern: &Pattern) -> Option<u32> {
        let any = pattern.source == ANY_SOURCE;
        let Index { chains, oldest_unhashed } = &mut self.indexes[usize::from(any)];
        let key = |row: u32| self.status[row as usize].key(any);
        if chains.neighbours.len() < self.order.len() {
            chains.neighbours.reserve_exact(self.order.capacity() - chains.neighbours.len());
            chains.neighbours.resize(self.order.len(), Neighbours::default());
        }
        while let Some(row) = *oldest_unhashed {
            self.place[row as usize].hashed[usize::from(any)] = true;
            chains.append(row, key);
            let next = Some(self.order[row as usize].next);
            *oldest_unhashed = next.filter(|_| next != self.oldest);
        }
        chains.oldest(pattern, key)
    }
}

fn circle(neighbours: &[Neighbours], first: Option<u32>) -> impl Iterator<Item = u32> + '_ {
    std::iter::successors(first, move |&row| {
        Some(neighbours[row as usize].next).filter(|&next| Some(next) != first)
    })
}
