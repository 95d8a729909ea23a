//! A read that both ends work on: the reader claims chunks from the front, the source from the back.

use tickwire_components::remote::RemoteKey;

use super::ring::Corrupt;
use crate::sync::{AtomicU32, AtomicU64, Ordering};

/// The most that one end copies at a go, so that a tick stays short and the two ends finish together.
pub const CHUNK_BYTES: usize = 256 << 10;

const INDEX_BITS: u32 = 24;
const INDEX_MASK: u64 = (1 << INDEX_BITS) - 1;

/// What to copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Order {
    /// In the source's memory.
    pub from: RemoteKey,
    /// In the reader's memory.
    pub to: RemoteKey,
    /// In bytes.
    pub len: usize,
}

impl Order {
    fn chunk_bytes(&self) -> usize {
        let even = (self.len / 2).clamp(1, CHUNK_BYTES).next_multiple_of(4096);
        even.max(self.len >> (INDEX_BITS - 1))
    }

    /// How many chunks it has.
    pub fn chunks(&self) -> u32 {
        self.len.div_ceil(self.chunk_bytes()) as u32
    }

    /// The offset and length of a chunk, which must exist.
    pub fn chunk(&self, index: u32) -> (usize, usize) {
        let offset = index as usize * self.chunk_bytes();
        (offset, self.chunk_bytes().min(self.len - offset))
    }
}

/// A job's serial number and the unclaimed chunks, `front..back`, in one word.
#[derive(Clone, Copy)]
struct Claims(u64);

impl Claims {
    fn front(self) -> u32 {
        (self.0 >> INDEX_BITS & INDEX_MASK) as u32
    }

    fn back(self) -> u32 {
        (self.0 & INDEX_MASK) as u32
    }
}

/// How far a job has got, as its reader sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Some chunks are unclaimed.
    Open,
    /// The source is still copying a chunk.
    Waiting,
    /// The source has done with the job.
    Finished {
        /// Whether all of the source's copies worked.
        intact: bool,
    },
}

/// A place for one job in a link's shared page.
#[derive(Default)]
#[repr(C, align(64))]
pub struct Job {
    claims: AtomicU64,
    order: [AtomicU64; 5],
    helped: AtomicU32,
    failed: AtomicU32,
}

impl Job {
    /// Offers a job, once the last one here has finished. Each has another `serial`.
    pub fn publish(&self, serial: u16, order: &Order) {
        let Order { from, to, len } = *order;
        let values = [from.address, from.key, to.address, to.key, len as u64];
        self.order
            .iter()
            .zip(values)
            .for_each(|(word, value)| word.store(value, Ordering::Relaxed));
        self.helped.store(0, Ordering::Relaxed);
        self.failed.store(0, Ordering::Relaxed);
        let claims = u64::from(serial) << (2 * INDEX_BITS) | u64::from(order.chunks());
        self.claims.store(claims, Ordering::Release);
    }

    /// Tries to claim chunk `next` of `chunks` for the reader, who has claimed all before it.
    pub fn claim_front(&self, next: u32, chunks: u32) -> Result<bool, Corrupt> {
        let seen = Claims(self.claims.load(Ordering::Relaxed));
        if seen.front() != next || !(next..=chunks).contains(&seen.back()) {
            return Err(Corrupt);
        }
        Ok(next < seen.back() && self.replace(seen, seen.0 + (1 << INDEX_BITS)))
    }

    /// How far a job of `chunks` has got.
    pub fn progress(&self, chunks: u32) -> Progress {
        let seen = Claims(self.claims.load(Ordering::Acquire));
        if seen.front() != seen.back() {
            Progress::Open
        } else if self.helped.load(Ordering::Acquire) != chunks.wrapping_sub(seen.back()) {
            Progress::Waiting
        } else {
            Progress::Finished { intact: self.failed.load(Ordering::Relaxed) == 0 }
        }
    }

    /// Claims the last chunk for the source, and has `copy` move it, if `prepare` takes the order.
    /// Returns the chunk's length, or zero if the reader was quicker.
    pub fn help<T>(
        &self,
        prepare: impl FnOnce(&Order) -> Option<T>,
        copy: impl FnOnce(T, usize, usize) -> bool,
    ) -> Option<usize> {
        let (seen, order) = self.offer()?;
        let prepared = prepare(&order)?;
        // If the word is unchanged, the job is still open, so the order was not being rewritten.
        if !self.replace(seen, seen.0 - 1) {
            return Some(0);
        }
        let (offset, len) = order.chunk(seen.back() - 1);
        if !copy(prepared, offset, len) {
            self.failed.store(1, Ordering::Relaxed);
        }
        self.helped.fetch_add(1, Ordering::Release);
        Some(len)
    }

    fn offer(&self) -> Option<(Claims, Order)> {
        let seen = Claims(self.claims.load(Ordering::Acquire));
        if seen.front() >= seen.back() {
            return None;
        }
        let word = |index: usize| self.order[index].load(Ordering::Relaxed);
        let key = |index| RemoteKey { address: word(index), key: word(index + 1) };
        let order = Order { from: key(0), to: key(2), len: word(4) as usize };
        (seen.back() <= order.chunks()).then_some((seen, order))
    }

    fn replace(&self, seen: Claims, new: u64) -> bool {
        self.claims.compare_exchange(seen.0, new, Ordering::AcqRel, Ordering::Relaxed).is_ok()
    }
}
