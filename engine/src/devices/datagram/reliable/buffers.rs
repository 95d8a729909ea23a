//! Memory for frames that wait to be acknowledged, completed or read. All links share it.

use tickwire_components::memory::fallible;
use zerocopy::FromZeros;

use crate::trim::Trim;

/// The two sizes of buffer. The pages of a large one cost nothing until they are touched.
const SIZES: [usize; 2] = [2048, 65_536];

/// How many free buffers of each size are kept for reuse.
const MAX_SPARE: [usize; 2] = [1024, 256];

/// How many are kept however long they go unused.
const MIN_SPARE: [usize; 2] = [32, 4];

/// A frame in a buffer from [`Buffers`]. Its bytes stay where they are when it is moved.
#[derive(Default)]
pub struct Frame {
    buffer: Vec<u8>,
    len: usize,
}

impl Frame {
    /// The frame.
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[..self.len]
    }

    /// The frame, to be filled in.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.buffer[..self.len]
    }

    /// Keeps the first `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }
}

/// Free buffers. The one used last is used first, since it is still in the cache.
#[derive(Default)]
pub struct Buffers {
    spare: [Vec<Vec<u8>>; 2],
    /// The fewest that there have been since the last [`trim`](Self::trim). So many went unused.
    unused: [usize; 2],
    /// How often there was no memory for a buffer.
    pub refusals: u64,
}

impl Buffers {
    /// A frame of `len` bytes, at most 64 KiB, with whatever content. Nothing, if there is no memory.
    ///
    /// A `vital` frame is one without which its link cannot move. It may use the heap's margin, since
    /// the memory that is short may be held by the very messages that wait to leave.
    pub fn take(&mut self, len: usize, vital: impl FnOnce() -> bool) -> Option<Frame> {
        let class = usize::from(len > SIZES[0]);
        let buffer = self.spare[class].pop().or_else(|| self.allocate(SIZES[class], vital()))?;
        self.unused[class] = self.unused[class].min(self.spare[class].len());
        Some(Frame { buffer, len })
    }

    #[cold]
    fn allocate(&mut self, size: usize, vital: bool) -> Option<Vec<u8>> {
        let buffer = u8::new_vec_zeroed(size).ok().filter(|_| vital || fallible::has_room(0));
        self.refusals += u64::from(buffer.is_none());
        buffer
    }

    /// Frees the buffers that have gone unused since the last call. Says whether a later call may
    /// free more.
    pub fn trim(&mut self) -> bool {
        for (class, spare) in self.spare.iter_mut().enumerate() {
            // The oldest are at the front, and are the least likely to be in the cache.
            spare.drain(..self.unused[class].min(spare.len().saturating_sub(MIN_SPARE[class])));
            spare.trim();
            self.unused[class] = spare.len();
        }
        self.spare.iter().zip(MIN_SPARE).any(|(spare, least)| spare.len() > least)
    }

    /// The memory in the free buffers.
    pub fn spare_bytes(&self) -> usize {
        self.spare.iter().zip(SIZES).map(|(spare, size)| spare.len() * size).sum()
    }

    /// Takes back a frame's buffer.
    pub fn give(&mut self, frame: Frame) {
        if let Some(class) = SIZES.iter().position(|&size| size == frame.buffer.len())
            && self.spare[class].len() < MAX_SPARE[class]
        {
            self.spare[class].push(frame.buffer);
        }
    }
}
