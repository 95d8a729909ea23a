//! A handle's own table of requests, and the replies that were read before they were asked for.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering};

use tickwire_components::envelope::{Ordinal, StatusExt};
use tickwire_components::ids::Id;
use tickwire_engine::cache::Apart;
use tickwire_systems::operations::completion;

use super::EVENTS_KEPT;
use crate::progress::Outcome;
use crate::progress::protocol::{Rare, Reply};
use crate::{Completion, Error, Event, Payload, Request, Status};

#[derive(Clone, Copy)]
struct Row {
    /// Odd while the row is in use.
    generation: u32,
    /// Whether its final completion is in `outcomes`.
    done: bool,
    /// The caller's token or, in a free row, the next free row.
    token: u64,
}

/// Rows come in blocks that have their cache lines to themselves, since their neighbours on the heap
/// may be the engine's tables.
#[derive(Default)]
struct Rows(Vec<Apart<[Row; Rows::BLOCK]>>);

impl Rows {
    const BLOCK: usize = 8;

    #[inline(always)]
    fn len(&self) -> usize {
        self.0.len() * Self::BLOCK
    }

    #[inline(always)]
    fn at(&mut self, index: usize) -> &mut Row {
        &mut self.0[index / Self::BLOCK][index % Self::BLOCK]
    }

    #[inline]
    fn live(&self, request: Request) -> Option<&Row> {
        let row = &self.0.get(request.row() / Self::BLOCK)?[request.row() % Self::BLOCK];
        (row.generation == request.generation() && row.generation % 2 == 1).then_some(row)
    }
}

enum Entry {
    /// A final completion, which stays in its row. It is stale once that has been taken by its id.
    Final(Request),
    /// With the engine's request for its receive.
    OneOfMany(Box<Outcome>, Request),
}

pub struct Ledger {
    rows: Rows,
    outcomes: Vec<Option<(Result<Status, Error>, Payload)>>,
    /// Once the desk has gone: the places of the messages in `outcomes` among their senders'.
    ordinals: Vec<Option<Ordinal>>,
    /// The first free row, or the number of rows.
    free: usize,
    first_generation: u32,
    /// Both queues are numbered from `arrivals`, which gives their common order.
    completions: VecDeque<(u64, Entry)>,
    events: VecDeque<(u64, Event)>,
    arrivals: u64,
    /// How many entries of `completions` are not stale.
    waiting: usize,
}

impl Default for Ledger {
    fn default() -> Self {
        // Generations start far apart, so that another handle's request is seen to be stale.
        static LEDGERS: AtomicU32 = AtomicU32::new(1);
        let first_generation = LEDGERS.fetch_add(1, Ordering::Relaxed).wrapping_mul(0x9e37_79ba);
        let (rows, outcomes, free, completions, events) = Default::default();
        Self {
            rows,
            outcomes,
            ordinals: Vec::new(),
            free,
            first_generation,
            completions,
            events,
            arrivals: 0,
            waiting: 0,
        }
    }
}

impl Ledger {
    #[inline(always)]
    pub fn open(&mut self, token: u64) -> Request {
        let index = self.free;
        if index == self.rows.len() {
            self.grow();
        }
        let row = self.rows.at(index);
        self.free = std::mem::replace(&mut row.token, token) as usize;
        row.generation = row.generation.wrapping_add(1);
        Request::new(index as u32, row.generation)
    }

    #[cold]
    fn grow(&mut self) {
        let (first, generation) = (self.rows.len(), self.first_generation);
        let row = |place| Row { generation, done: false, token: (first + place + 1) as u64 };
        self.rows.0.push(Apart(std::array::from_fn(row)));
        self.outcomes.resize_with(self.rows.len(), || None);
    }

    /// Frees a row, and returns its request and token.
    #[inline(always)]
    pub fn release(&mut self, index: u32) -> (Request, u64) {
        let row = self.rows.at(index as usize);
        let request = Request::new(index, row.generation);
        (row.generation, row.done) = (row.generation.wrapping_add(1), false);
        let next = std::mem::replace(&mut self.free, index as usize);
        (request, std::mem::replace(&mut row.token, next as u64))
    }

    /// Keeps a completion for later, and returns any reply that is not about one.
    pub fn file(&mut self, index: u32, reply: Reply) -> Option<Rare> {
        match reply {
            Reply::Done { source, context, tag, len, buffer } => {
                self.end(index, Ok(Status::new(source, context, tag, len as usize)), buffer);
            }
            Reply::Rare(rare) => match *rare {
                Rare::Completed(done) => self.end(index, done.result, done.buffer),
                Rare::OneOfMany(mut done, ordinal) => {
                    let (row, stream) = (self.rows.at(index as usize), done.request);
                    (done.request, done.token) = (Request::new(index, row.generation), row.token);
                    self.queue(Entry::OneOfMany(Box::new((done, ordinal)), stream));
                }
                Rare::Ordinals(ordinals) => self.ordinals = ordinals,
                other => return Some(other),
            },
        }
        None
    }

    /// Keeps a final completion for later.
    pub fn end(&mut self, index: u32, result: Result<Status, Error>, buffer: Payload) {
        let row = self.rows.at(index as usize);
        row.done = true;
        let request = Request::new(index, row.generation);
        self.outcomes[index as usize] = Some((result, buffer));
        self.queue(Entry::Final(request));
    }

    /// Makes a request that has failed already.
    pub fn fail_at_once(&mut self, token: u64, error: Error) -> Request {
        let request = self.open(token);
        self.end(request.row() as u32, Err(error), Payload::default());
        request
    }

    /// Fails every operation that has no final completion.
    pub fn end_all(&mut self, error: &Error) {
        for index in 0..self.rows.len() {
            let row = self.rows.at(index);
            if row.generation % 2 == 1 && !row.done {
                self.end(index as u32, Err(error.clone()), Payload::default());
            }
        }
    }

    fn queue(&mut self, entry: Entry) {
        self.completions.push_back((self.arrivals, entry));
        self.arrivals += 1;
        self.waiting += 1;
    }

    /// Keeps a peer event for later.
    pub fn note(&mut self, event: Event) {
        if self.events.len() == EVENTS_KEPT {
            self.events.pop_front();
        }
        self.events.push_back((self.arrivals, event));
        self.arrivals += 1;
    }

    /// Whether a request's final completion is here.
    #[inline]
    pub fn is_done(&self, request: Request) -> Result<bool, Error> {
        self.rows.live(request).map(|row| row.done).ok_or(Error::StaleRequest)
    }

    /// Takes the final completion of a live request, if it is here.
    pub fn take(&mut self, request: Request) -> Option<Completion> {
        let (result, buffer) = self.outcomes[request.row()].take()?;
        let (request, token) = self.release(request.row() as u32);
        self.waiting -= 1;
        self.sweep();
        Some(completion(request, token, result, buffer))
    }

    /// Leaves a current entry at the front, and bounds the stale ones behind it.
    fn sweep(&mut self) {
        let current = |(_, entry): &(u64, Entry)| match entry {
            Entry::Final(request) => self.rows.live(*request).is_some(),
            Entry::OneOfMany(..) => true,
        };
        while self.completions.pop_front_if(|entry| !current(entry)).is_some() {}
        if self.completions.len() > 64 + 2 * self.waiting {
            self.completions.retain(current);
        }
    }

    #[inline(always)]
    pub fn has_completions(&self) -> bool {
        self.waiting > 0
    }

    /// The oldest completion. For a message of a receive of many, also the engine's request for that.
    pub fn next_completion(&mut self) -> Option<(Completion, Option<Request>)> {
        match self.completions.pop_front()?.1 {
            Entry::Final(request) => Some((self.take(request)?, None)),
            Entry::OneOfMany(outcome, stream) => {
                self.waiting -= 1;
                self.sweep();
                Some((outcome.0, Some(stream)))
            }
        }
    }

    /// The oldest peer event, if no completion comes before it.
    pub fn next_notice(&mut self) -> Option<Event> {
        let first = self.completions.front().map_or(u64::MAX, |(arrival, _)| *arrival);
        self.events.pop_front_if(|(arrival, _)| *arrival < first).map(|(_, event)| event)
    }

    /// Every completion that has not been taken.
    pub fn into_outcomes(mut self) -> Vec<Outcome> {
        let outcome = |(_, entry)| match entry {
            Entry::OneOfMany(outcome, _) => Some(*outcome),
            Entry::Final(request) => {
                self.rows.live(request)?;
                let (result, buffer) = self.outcomes[request.row()].take()?;
                let ordinal = self.ordinals.get(request.row()).copied().flatten();
                Some((completion(request, 0, result, buffer), ordinal))
            }
        };
        self.completions.into_iter().filter_map(outcome).collect()
    }
}
