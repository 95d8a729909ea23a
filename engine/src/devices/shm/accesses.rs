//! One link's accesses to its peer's windows.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use tickwire_components::error::Cause;
use tickwire_components::memory::WORD;
use tickwire_components::poll_batch::DeviceEvent;
use tickwire_components::remote::{Operation, Outcome, RemoteKey, Verb};

use super::job::CHUNK_BYTES;
use super::layout::{End, Page, Shared, WindowDirectory};
use super::link::Slot;
use super::reach::{Direction, Reach, Refusal};
use super::transfers::{CopyContext, pop_and_shrink};
use super::windows::is_window;

/// Accesses up to this long are made as they are posted, and not in the next poll.
const AT_ONCE_BYTES: usize = 4096;

/// A part of an access: `len` bytes, `done` from its start.
#[derive(Clone, Copy)]
struct Part {
    verb: Verb,
    remote: RemoteKey,
    local: *mut u8,
    total: usize,
    done: usize,
    len: usize,
}

/// One link's accesses, made one at a time and in order.
pub struct Accesses {
    directory: Shared<WindowDirectory>,
    /// Where to tell the peer that we access its windows, and this link's slot there.
    initiators: (Shared<Page>, Slot),
    queue: VecDeque<Operation>,
    /// How many bytes of the first are done. While any are, we stay in its window.
    done: usize,
}

impl Accesses {
    pub fn new(directory: Shared<WindowDirectory>, initiators: Shared<Page>, slot: Slot) -> Self {
        Self { directory, initiators: (initiators, slot), queue: VecDeque::new(), done: 0 }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Queues an access, and says whether it is best made at once.
    pub fn post(&mut self, operation: Operation) -> bool {
        let short = operation.local.size() <= AT_ONCE_BYTES;
        self.queue.push_back(operation);
        short && self.queue.len() == 1
    }

    /// Makes a whole put, or nothing.
    #[inline]
    pub fn put_now(
        &self,
        reach: &mut Reach,
        theirs: &End,
        remote: RemoteKey,
        bytes: &[u8],
    ) -> bool {
        let (local, len) = (bytes.as_ptr().cast_mut(), bytes.len());
        let part = Part { verb: Verb::Write, remote, local, total: len, done: 0, len };
        // SAFETY: a write only reads its local side.
        self.is_empty() && unsafe { self.access(reach, theirs, part) }.is_ok()
    }

    /// Makes a whole get or atomic operation, or changes nothing at the peer.
    #[inline]
    pub fn fetch_now(
        &self,
        reach: &mut Reach,
        theirs: &End,
        (remote, verb): (RemoteKey, Verb),
        into: &mut [u8],
    ) -> bool {
        let (local, len) = (into.as_mut_ptr(), into.len());
        let part = Part { verb, remote, local, total: len, done: 0, len };
        // SAFETY: the local side is borrowed uniquely, which serves for every verb.
        self.is_empty() && unsafe { self.access(reach, theirs, part) }.is_ok()
    }

    /// Does about a chunk's worth of the queue.
    pub fn advance(
        &mut self,
        reach: &mut Reach,
        theirs: &End,
        copies: &mut CopyContext,
    ) -> Result<(), Cause> {
        let mut budget = CHUNK_BYTES;
        while budget > 0
            && let Some(operation) = self.queue.front()
        {
            let Operation { verb, remote, ref local, .. } = *operation;
            let (total, done) = (local.size(), self.done);
            let len = (total - done).min(CHUNK_BYTES);
            let part = Part { verb, remote, local: local.start(), total, done, len };
            // SAFETY: the engine keeps an operation's span valid until its outcome.
            let result = unsafe { self.access(reach, theirs, part) };
            copies.bytes_copied += result.map_or(0, |()| len as u64);
            (self.done, budget) = (done + len, budget.saturating_sub(len.max(64)));
            if self.done == total || result.is_err() {
                self.done = 0;
                copies.finish(operation, result)?;
                pop_and_shrink(&mut self.queue);
            }
        }
        Ok(())
    }

    /// Makes a part of an access under both guards: the window's, which is held from the first part
    /// to the last, and the link's.
    ///
    /// # Safety
    /// The part's local side is valid for its verb.
    #[inline]
    unsafe fn access(&self, reach: &mut Reach, theirs: &End, part: Part) -> Result<(), Refusal> {
        let (presence, guard) = (&theirs.presence.0, &theirs.copy_guard.0);
        presence.announce(part.remote.key);
        // Passing the guard is the full fence that the directory needs.
        let result = guard.pass(|| {
            let (initiators, Slot(slot)) = &self.initiators;
            presence.be_seen(initiators, *slot);
            if reach.is_gone() {
                Err(Refusal::Gone)
            } else if part.done == 0 && !self.admits(part) {
                Err(Refusal::BadRange)
            } else {
                // SAFETY: the caller's promise.
                unsafe { perform(reach, part) }
            }
        });
        let result = result.unwrap_or(Err(Refusal::Gone));
        if part.done + part.len == part.total || result.is_err() {
            presence.leave();
        }
        result
    }

    /// Whether the whole of an access lies in an open window that allows it.
    #[inline]
    fn admits(&self, Part { verb, remote, total, .. }: Part) -> bool {
        is_window(remote) && self.directory.admits(remote, total, verb)
    }

    /// Reports every access as lost.
    pub fn abandon(&mut self, copies: &mut CopyContext) {
        let lost = |operation: Operation| DeviceEvent::Finished(operation.id, Outcome::Lost);
        copies.events.extend(self.queue.drain(..).map(lost));
    }
}

/// A mapped word is read and written whole, and once.
///
/// # Safety
/// The part's local side is valid for its verb.
#[inline]
unsafe fn perform(reach: &mut Reach, part: Part) -> Result<(), Refusal> {
    let Part { verb, remote, local, total, done, len } = part;
    let target = reach.locate(remote, total)?;
    // SAFETY: the caller's promise; where there is a word, the local side has its eight bytes.
    unsafe {
        match (verb, (total == WORD).then(|| target.word()).flatten()) {
            (Verb::Write, Some(word)) => {
                word.store(local.cast::<u64>().read_unaligned(), Ordering::Release)
            }
            (_, Some(word)) => local.cast::<u64>().write_unaligned(verb.apply(word)),
            (Verb::Write, None) => target.copy(Direction::Out, local, done, len)?,
            (Verb::Read, None) => target.copy(Direction::In, local, done, len)?,
            (_, None) => return Err(Refusal::Forbidden),
        }
    }
    Ok(())
}
