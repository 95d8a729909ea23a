//! A handle's slots: the ids that it gives out without asking the thread, and the replies that it
//! has read before they were asked for. An operation's state is in the engine's request table alone.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering};

use tickwire_components::envelope::{Ordinal, Status};
use tickwire_components::error::Error;
use tickwire_components::ids::{Id, Peer, Request};
use tickwire_components::memory::Payload;
use tickwire_components::tables::completion_queue::Notice;
use tickwire_systems::operations::{Completion, completion};

use super::command::Outcome;
use crate::cache::Apart;

/// How many peer events wait for a handle that takes none. Older ones are dropped.
pub const EVENTS_KEPT: usize = 1 << 16;

/// Slots come in blocks that have their cache lines to themselves, since their neighbours on the
/// heap may be the engine's tables.
const BLOCK: usize = 8;

#[derive(Clone, Copy)]
struct Slot {
    /// Odd while the slot is in use.
    generation: u32,
    /// Whether its final completion is in `results`.
    done: bool,
    /// The caller's token or, in a free slot, the next free slot.
    token: u64,
}

enum Entry {
    /// A final completion, which stays in its slot. The entry is stale once that is taken by its id.
    Final(Request),
    /// One message of a receive of many, with the engine's request for that receive.
    OneOfMany(Box<Outcome>, Request),
}

#[derive(Default)]
pub struct Slots {
    blocks: Vec<Apart<[Slot; BLOCK]>>,
    /// The first free slot, or the number of slots.
    free: usize,
    results: Vec<Option<(Result<Status, Error>, Payload)>>,
    /// Once the rings are closed: the places of the messages in `results` among their senders'.
    pub ordinals: Vec<Option<Ordinal>>,
    /// Both queues are numbered from `arrivals`, which gives their common order.
    completions: VecDeque<(u64, Entry)>,
    notices: VecDeque<(u64, (Peer, Notice))>,
    arrivals: u64,
    /// How many entries of `completions` are not stale.
    waiting: usize,
}

impl Slots {
    #[inline]
    fn at(&mut self, index: usize) -> &mut Slot {
        &mut self.blocks[index / BLOCK][index % BLOCK]
    }

    /// Takes a free slot.
    #[inline]
    pub fn open(&mut self, token: u64) -> Request {
        let index = self.free;
        if index == self.blocks.len() * BLOCK {
            self.grow();
        }
        let slot = self.at(index);
        slot.generation = slot.generation.wrapping_add(1);
        let request = Request::new(index as u32, slot.generation);
        self.free = std::mem::replace(&mut slot.token, token) as usize;
        request
    }

    #[cold]
    fn grow(&mut self) {
        // Blocks' generations start far apart, so that another handle's request is seen to be stale.
        static BLOCKS: AtomicU32 = AtomicU32::new(1);
        let generation = BLOCKS.fetch_add(1, Ordering::Relaxed).wrapping_mul(0x9e37_79ba);
        let first = self.blocks.len() * BLOCK;
        let slot = |place| Slot { generation, done: false, token: (first + place + 1) as u64 };
        self.blocks.push(Apart(std::array::from_fn(slot)));
        self.results.resize_with(first + BLOCK, || None);
    }

    /// Frees a slot, and returns its request and token.
    #[inline]
    pub fn release(&mut self, index: u32) -> (Request, u64) {
        let next = std::mem::replace(&mut self.free, index as usize);
        let slot = self.at(index as usize);
        let request = Request::new(index, slot.generation);
        (slot.generation, slot.done) = (slot.generation.wrapping_add(1), false);
        (request, std::mem::replace(&mut slot.token, next as u64))
    }

    /// Keeps a final completion for later.
    pub fn end(&mut self, index: u32, result: Result<Status, Error>, buffer: Payload) {
        let slot = self.at(index as usize);
        slot.done = true;
        let request = Request::new(index, slot.generation);
        self.results[index as usize] = Some((result, buffer));
        self.queue(Entry::Final(request));
    }

    /// Fails every operation that has no final completion.
    pub fn end_all(&mut self, error: &Error) {
        for index in 0..self.results.len() {
            let slot = self.at(index);
            if slot.generation % 2 == 1 && !slot.done {
                self.end(index as u32, Err(error.clone()), Payload::default());
            }
        }
    }

    /// Keeps one message of a receive of many for later.
    pub fn add_one_of_many(&mut self, index: u32, (mut done, ordinal): Outcome) {
        let (slot, stream) = (self.at(index as usize), done.request);
        (done.request, done.token) = (Request::new(index, slot.generation), slot.token);
        self.queue(Entry::OneOfMany(Box::new((done, ordinal)), stream));
    }

    fn queue(&mut self, entry: Entry) {
        self.completions.push_back((self.arrivals, entry));
        self.arrivals += 1;
        self.waiting += 1;
    }

    /// Keeps a peer event for later.
    pub fn add_notice(&mut self, peer: Peer, notice: Notice) {
        if self.notices.len() == EVENTS_KEPT {
            self.notices.pop_front();
        }
        self.notices.push_back((self.arrivals, (peer, notice)));
        self.arrivals += 1;
    }

    /// Whether a request's final completion is here.
    #[inline]
    pub fn is_done(&self, request: Request) -> Result<bool, Error> {
        live(&self.blocks, request).map(|slot| slot.done).ok_or(Error::StaleRequest)
    }

    /// Takes the final completion of a live request, if it is here.
    pub fn take(&mut self, request: Request) -> Option<Completion> {
        let (result, buffer) = self.results[request.row()].take()?;
        let (request, token) = self.release(request.row() as u32);
        self.taken();
        Some(completion(request, token, result, buffer))
    }

    /// Leaves a current entry at the front, and bounds the stale ones behind it.
    fn taken(&mut self) {
        self.waiting -= 1;
        let is_current = |(_, entry): &(u64, Entry)| match entry {
            Entry::Final(request) => live(&self.blocks, *request).is_some(),
            Entry::OneOfMany(..) => true,
        };
        while self.completions.pop_front_if(|entry| !is_current(entry)).is_some() {}
        if self.completions.len() > 64 + 2 * self.waiting {
            self.completions.retain(is_current);
        }
    }

    #[inline]
    pub fn has_completions(&self) -> bool {
        self.waiting > 0
    }

    /// The oldest completion. For a message of a receive of many, also the engine's request for that.
    pub fn next_outcome(&mut self) -> Option<(Outcome, Option<Request>)> {
        match self.completions.pop_front()?.1 {
            Entry::Final(request) => {
                let ordinal = self.ordinals.get(request.row()).copied().flatten();
                Some(((self.take(request)?, ordinal), None))
            }
            Entry::OneOfMany(outcome, stream) => {
                self.taken();
                Some((*outcome, Some(stream)))
            }
        }
    }

    /// The oldest peer event, if no completion comes before it.
    pub fn next_notice(&mut self) -> Option<(Peer, Notice)> {
        let first = self.completions.front().map_or(u64::MAX, |(arrival, _)| *arrival);
        self.notices.pop_front_if(|(arrival, _)| *arrival < first).map(|(_, notice)| notice)
    }
}

#[inline]
fn live(blocks: &[Apart<[Slot; BLOCK]>], request: Request) -> Option<&Slot> {
    let slot = &blocks.get(request.row() / BLOCK)?[request.row() % BLOCK];
    (slot.generation == request.generation() && slot.generation % 2 == 1).then_some(slot)
}
