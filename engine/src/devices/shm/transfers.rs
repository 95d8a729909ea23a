//! One link's remote reads and writes, and its help with the peer's reads.

use std::collections::VecDeque;

use tickwire_components::error::Cause;
use tickwire_components::poll_batch::DeviceEvent;
use tickwire_components::remote::{Operation, Outcome, RemoteKey, Rights, Verb};

use super::job::{CHUNK_BYTES, Order, Progress};
use super::layout::{End, JOBS};
use super::reach::{Direction, Reach, Refusal};
use crate::devices::registry::Registry;

/// Shorter reads are over before the source could join in.
const SHARED_FROM: usize = 32 << 10;

/// What a step that copies less counts as, in bytes, since it may take a system call.
const LEAST_COST: usize = 4096;
/// A queue keeps room for this many operations however short it gets.
const KEPT_OPERATIONS: usize = 256;

/// Takes the first of a queue, and gives back the room that a burst has left unused.
pub fn pop_and_shrink<T>(queue: &mut VecDeque<T>) -> Option<T> {
    if queue.capacity() > KEPT_OPERATIONS && queue.len() < queue.capacity() / 4 {
        queue.shrink_to(queue.capacity() / 2);
    }
    queue.pop_front()
}

/// What the device's links share while they copy.
#[derive(Default)]
pub struct CopyContext {
    pub(super) registry: Registry,
    /// For the next poll to report.
    pub events: Vec<DeviceEvent>,
    /// Bytes that we copied for our own operations.
    pub bytes_copied: u64,
    /// Bytes that we copied for peers' reads.
    pub bytes_helped: u64,
    /// Operations that the system did not allow.
    pub refused: u64,
}

impl CopyContext {
    /// Reports an operation's end, unless the peer has gone: then the link's closing does.
    pub fn finish(
        &mut self,
        operation: &Operation,
        result: Result<(), Refusal>,
    ) -> Result<(), Cause> {
        let outcome = match result {
            Ok(()) => Outcome::Done,
            Err(Refusal::Forbidden) => Outcome::Unsupported,
            Err(Refusal::BadRange) => Outcome::Denied,
            Err(Refusal::Gone) => return Err(Cause::Died),
        };
        self.refused += u64::from(outcome == Outcome::Unsupported);
        self.events.push(DeviceEvent::Finished(operation.id, outcome));
        Ok(())
    }
}

/// A read that the peer may help with.
struct SharedRead {
    operation: Operation,
    order: Order,
    claimed: u32,
    result: Result<(), Refusal>,
}

pub struct Transfers {
    pub reach: Reach,
    /// Operations that we do alone, each with the bytes done so far.
    alone: VecDeque<(Operation, usize)>,
    /// The first [`JOBS`] of these are published.
    shared: VecDeque<SharedRead>,
    /// The serial number of the first shared read, which also gives its place among the jobs.
    first_serial: u16,
    published: usize,
    /// The peer's job that we last helped with.
    helping: usize,
}

impl Transfers {
    pub fn new(reach: Reach) -> Self {
        let (alone, shared) = Default::default();
        Self { reach, alone, shared, first_serial: 0, published: 0, helping: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.alone.is_empty() && self.shared.is_empty()
    }

    pub fn post(&mut self, operation: Operation, to: Option<RemoteKey>) {
        let (from, len) = (operation.remote, operation.local.size());
        let shared = operation.verb == Verb::Read
            && len >= SHARED_FROM
            && self.reach.locate(from, len).is_ok();
        match to.filter(|_| shared) {
            Some(to) => {
                let order = Order { from, to, len };
                self.shared.push_back(SharedRead { operation, order, claimed: 0, result: Ok(()) });
            }
            None => self.alone.push_back((operation, 0)),
        }
    }

    /// Offers waiting reads to the peer, and says whether there was any.
    pub fn publish(&mut self, ours: &End) -> bool {
        let fresh = self.published..self.shared.len().min(JOBS);
        for index in fresh.clone() {
            let serial = self.first_serial.wrapping_add(index as u16);
            ours.jobs[usize::from(serial) % JOBS].publish(serial, &self.shared[index].order);
        }
        self.published = fresh.end;
        !fresh.is_empty()
    }

    /// Whether our operations can get on without the peer.
    pub fn can_advance(&self, ours: &End) -> bool {
        let progress = |index: usize| {
            let job = &ours.jobs[(usize::from(self.first_serial) + index) % JOBS];
            job.progress(self.shared[index].order.chunks())
        };
        !self.alone.is_empty()
            || self.published < self.shared.len().min(JOBS)
            || (self.published > 0 && progress(0) != Progress::Waiting)
            || (1..self.published).any(|index| progress(index) == Progress::Open)
    }

    /// Copies about a chunk's worth for the operations that we do alone.
    pub fn advance_alone(&mut self, theirs: &End, copies: &mut CopyContext) -> Result<(), Cause> {
        let mut budget = CHUNK_BYTES;
        while budget > 0
            && let Some((operation, done)) = self.alone.front_mut()
        {
            let (local, total) = (operation.local.start(), operation.local.size());
            let len = (total - *done).min(CHUNK_BYTES);
            let mut copy = |direction| {
                let target = self.reach.locate(operation.remote, total)?;
                // SAFETY: the engine keeps an operation's span valid until its outcome.
                unsafe { target.copy(direction, local, *done, len) }
            };
            let guard = &theirs.copy_guard.0;
            let result = match operation.verb {
                Verb::Read => Some(copy(Direction::In)).filter(|_| !guard.is_closed()),
                Verb::Write => guard.pass(|| copy(Direction::Out)),
                _ => Some(Err(Refusal::Forbidden)),
            };
            let result = result.ok_or(Cause::Died)?;
            copies.bytes_copied += result.map_or(0, |()| len as u64);
            (*done, budget) = (*done + len, budget.saturating_sub(len.max(LEAST_COST)));
            if *done == total || result.is_err() {
                copies.finish(operation, result)?;
                pop_and_shrink(&mut self.alone);
            }
        }
        Ok(())
    }

    /// Copies about a chunk's worth for the published reads, and retires those that have finished.
    pub fn advance_shared(
        &mut self,
        ours: &End,
        theirs: &End,
        copies: &mut CopyContext,
    ) -> Result<(), Cause> {
        let mut budget = CHUNK_BYTES;
        for (index, read) in self.shared.iter_mut().take(self.published).enumerate() {
            let job = &ours.jobs[(usize::from(self.first_serial) + index) % JOBS];
            let (order, chunks) = (read.order, read.order.chunks());
            while budget > 0 && job.claim_front(read.claimed, chunks).or(Err(Cause::Protocol))? {
                let (offset, len) = order.chunk(read.claimed);
                read.claimed += 1;
                read.result = read.result.and_then(|()| {
                    let target = self.reach.locate(order.from, order.len)?;
                    (budget, copies.bytes_copied) =
                        (budget.saturating_sub(len), copies.bytes_copied + len as u64);
                    // SAFETY: the engine keeps the span valid until the outcome, and the chunk is in it.
                    unsafe { target.copy(Direction::In, read.operation.local.start(), offset, len) }
                });
            }
        }
        while self.published > 0
            && let job = &ours.jobs[usize::from(self.first_serial) % JOBS]
            && let Progress::Finished { intact } = job.progress(self.shared[0].order.chunks())
        {
            if theirs.copy_guard.0.is_closed() {
                return Err(Cause::Died);
            }
            if intact {
                copies.finish(&self.shared[0].operation, self.shared[0].result)?;
            }
            let read = pop_and_shrink(&mut self.shared).filter(|_| !intact);
            self.alone.extend(read.map(|read| (read.operation, 0)));
            self.first_serial = self.first_serial.wrapping_add(1);
            self.published -= 1;
        }
        Ok(())
    }

    /// Copies about a chunk's worth for the peer's reads, and says whether there may be more to do.
    pub fn help(&mut self, theirs: &End, copies: &mut CopyContext) -> bool {
        let (mut budget, mut passed_over, mut forbidden) = (CHUNK_BYTES, 0, false);
        theirs.copy_guard.0.pass(|| {
            while budget > 0 && passed_over < JOBS && !forbidden {
                let (registry, reach) = (&copies.registry, &mut self.reach);
                let helped = theirs.jobs[self.helping].help(
                    |order| {
                        let local = registry.resolve(order.from, order.len, Rights::READ)?;
                        Some((local, { reach }.locate(order.to, order.len).ok()?))
                    },
                    |(local, target), offset, len| {
                        // SAFETY: the chunk lies in a span that is registered for the peer to read.
                        forbidden =
                            unsafe { target.copy(Direction::Out, local, offset, len) }.is_err();
                        !forbidden
                    },
                );
                match helped {
                    Some(len) => {
                        // A lost race costs something too, so that no peer can keep us here.
                        budget = budget.saturating_sub(len.max(LEAST_COST));
                        copies.bytes_helped += len as u64;
                    }
                    None => {
                        (self.helping, passed_over) = ((self.helping + 1) % JOBS, passed_over + 1)
                    }
                }
            }
        });
        if forbidden {
            self.reach.forbid();
        }
        budget < CHUNK_BYTES
    }

    /// Reports every operation as lost. The peer must be unable to write any more.
    pub fn abandon(&mut self, copies: &mut CopyContext) {
        let alone = self.alone.drain(..).map(|(operation, _)| operation);
        let all = alone.chain(self.shared.drain(..).map(|read| read.operation));
        copies
            .events
            .extend(all.map(|operation| DeviceEvent::Finished(operation.id, Outcome::Lost)));
        self.published = 0;
    }
}
