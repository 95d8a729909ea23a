//! A single-producer, single-consumer ring of frames of any length.
//!
//! A frame starts on a cache line, with a four-byte header that holds its length and the number of
//! the lap. The header is stored last, so a short frame reaches the consumer in one cache miss. A
//! frame that starts near the end runs on into an overhang, and the next one starts a new lap.
//!
//! Either end may find anything in shared memory. It then reports [`Corrupt`], or passes on
//! nonsense, but stays within its storage.

use crate::sync::{AtomicU32, AtomicU64, Ordering};

/// The unit of the ring.
pub const LINE: usize = 64;
/// The bytes before a frame's payload.
pub const HEADER: usize = 4;

const LENGTH_BITS: u32 = 17;
/// Just short of where the lap's stamp wraps. Zeroed memory does not pass for this lap.
const FIRST_LAP: u64 = (1 << (32 - LENGTH_BITS)) - 2;

/// The memory of one ring.
pub trait Storage {
    /// The first word of a line.
    ///
    /// # Safety
    /// `line` is below the [`Shape`]'s count of lines.
    unsafe fn header(&self, line: usize) -> &AtomicU32;
    /// How many lines the consumer has finished with, ever.
    fn released(&self) -> &AtomicU64;
    /// The ring's dimensions, which never change.
    fn shape(&self) -> Shape;
}

/// The other end wrote something impossible.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

/// A ring's dimensions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The count of lines, a power of two, less one.
    mask: u64,
    frame_bytes: usize,
}

impl Shape {
    /// The shape of a ring of `bytes` for frames of up to `frame_bytes`, if such a ring works.
    pub fn new(bytes: usize, frame_bytes: usize) -> Option<Self> {
        let sound = bytes.is_power_of_two()
            && (4 * LINE..=1 << 30).contains(&bytes)
            && frame_bytes <= (bytes / 4).min(1 << (LENGTH_BITS - 1));
        sound.then(|| Self { mask: (bytes / LINE - 1) as u64, frame_bytes })
    }

    /// The bytes that the ring takes, with its overhang.
    pub fn footprint(self) -> usize {
        (self.lines() + lines_for(self.frame_bytes)) as usize * LINE
    }

    #[inline(always)]
    fn lines(self) -> u64 {
        self.mask + 1
    }
}

#[inline(always)]
fn lines_for(len: usize) -> u64 {
    ((HEADER + LINE - 1 + len) / LINE) as u64
}

/// Where the next frame starts.
#[derive(Clone, Copy)]
struct Place {
    /// In lines since the ring was made.
    position: u64,
    /// The lap's number, shifted to where a header has it.
    stamp: u32,
}

impl Place {
    const START: Self = Self { position: 0, stamp: (FIRST_LAP as u32) << LENGTH_BITS };

    #[inline(always)]
    fn line(self, shape: Shape) -> usize {
        (self.position & shape.mask) as usize
    }

    #[inline(always)]
    fn after(self, len: usize, shape: Shape) -> Self {
        let (position, last) = (self.position + lines_for(len), self.position | shape.mask);
        if position <= last {
            return Self { position, ..self };
        }
        std::hint::cold_path();
        Self { position: last + 1, stamp: self.stamp.wrapping_add(1 << LENGTH_BITS) }
    }

    /// The length that `header` gives, if it belongs to this lap.
    #[inline(always)]
    fn length(self, header: u32) -> Option<usize> {
        let len = header ^ self.stamp;
        (len >> LENGTH_BITS == 0).then_some(len as usize)
    }
}

/// The end that writes.
pub struct Producer<S> {
    storage: S,
    place: Place,
    /// Lines before this position are free, as far as we have looked.
    limit: u64,
    /// From this position on, each line starts with a header of the last lap, never with payload.
    clean_from: u64,
}

impl<S: Storage> Producer<S> {
    /// The producer of a zeroed ring.
    pub fn new(storage: S) -> Self {
        Self { place: Place::START, limit: storage.shape().lines(), clean_from: 0, storage }
    }

    /// The ring's memory.
    #[inline(always)]
    pub fn storage(&self) -> &S {
        &self.storage
    }

    /// Whether there is known to be room for a frame of `len` bytes.
    #[inline(always)]
    pub fn has_room(&self, len: usize) -> bool {
        // One more line than the frame takes must be free: `commit` may write the next header.
        self.place.position + lines_for(len) < self.limit
    }

    /// The line where a frame of `len` bytes may be written, if there is known to be room. The
    /// frame then lies within the ring's footprint. Panics if `len` is above the frame limit.
    #[inline(always)]
    pub fn reserve(&self, len: usize) -> Option<usize> {
        let shape = self.storage.shape();
        assert!(len <= shape.frame_bytes, "a frame is above the ring's limit");
        self.has_room(len).then(|| self.place.line(shape))
    }

    /// Looks at how far the consumer has got.
    pub fn refresh(&mut self) -> Result<(), Corrupt> {
        let released = self.storage.released().load(Ordering::Acquire);
        let limit = released.wrapping_add(self.storage.shape().lines());
        if released > self.place.position || limit < self.limit {
            return Err(Corrupt);
        }
        self.limit = limit;
        Ok(())
    }

    /// Publishes a frame no longer than what was just reserved. Nothing was written beyond it.
    #[inline(always)]
    pub fn commit(&mut self, len: usize) {
        let (shape, place) = (self.storage.shape(), self.place);
        let next = place.after(len, shape);
        if next.position < self.clean_from {
            // Old payload must not pass for the next header. Clearing it regardless would take the
            // line out of the consumer's cache just before the consumer looks at it.
            // SAFETY: `line` masks the position.
            let stale = unsafe { self.storage.header(next.line(shape)) };
            if next.length(stale.load(Ordering::Relaxed)).is_some() {
                stale.store(!next.stamp, Ordering::Relaxed);
            }
        }
        // SAFETY: `line` masks the position.
        let header = unsafe { self.storage.header(place.line(shape)) };
        header.store(place.stamp | len as u32, Ordering::Release);
        self.place = next;
        if len > LINE - HEADER {
            self.clean_from = next.position + shape.lines();
        }
    }
}

/// The end that reads.
pub struct Consumer<S> {
    storage: S,
    place: Place,
    /// The position from which a release is worth its cache miss.
    release_at: u64,
}

impl<S: Storage> Consumer<S> {
    /// The consumer of a zeroed ring.
    pub fn new(storage: S) -> Self {
        Self { place: Place::START, release_at: storage.shape().lines() / 4, storage }
    }

    /// The ring's memory.
    #[inline(always)]
    pub fn storage(&self) -> &S {
        &self.storage
    }

    /// The length that the next frame claims, if there is one.
    #[inline(always)]
    pub fn peek(&self) -> Option<usize> {
        // SAFETY: `line` masks the position.
        let header = unsafe { self.storage.header(self.place.line(self.storage.shape())) };
        self.place.length(header.load(Ordering::Acquire))
    }

    /// Steps over the frame of `len` bytes that `peek` found, and returns its line. The frame lies
    /// within the ring's footprint, and stays as it is until `release`.
    #[inline(always)]
    pub fn take(&mut self, len: usize) -> Result<usize, Corrupt> {
        let (shape, place) = (self.storage.shape(), self.place);
        if len > shape.frame_bytes {
            return Err(Corrupt);
        }
        self.place = place.after(len, shape);
        Ok(place.line(shape))
    }

    /// Whether a quarter of the ring waits to be released. A producer never stalls on less.
    #[inline(always)]
    pub fn release_is_due(&self) -> bool {
        self.place.position >= self.release_at
    }

    /// Lets the producer reuse every frame taken so far.
    pub fn release(&mut self) {
        self.storage.released().store(self.place.position, Ordering::Release);
        self.release_at = self.place.position + self.storage.shape().lines() / 4;
    }
}
