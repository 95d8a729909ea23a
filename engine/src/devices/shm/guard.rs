//! The guard that lets a window close while peers use it without its owner's help.
//!
//! A visitor names the window on its link, makes a full fence, and looks the window up. The owner
//! strikes the window out, makes a full fence, and looks at every link. So either the visitor stays
//! out or the owner waits. There is no count for a killed visitor to leave wrong: its link ends.

use crate::sync::{AtomicU64, Ordering, fence};

/// The keys of an engine's open windows, each in the row that its low bits give.
#[repr(transparent)]
pub struct Directory<const ROWS: usize>(pub(super) [AtomicU64; ROWS]);

impl<const ROWS: usize> Directory<ROWS> {
    #[inline]
    fn row(&self, key: u64) -> &AtomicU64 {
        &self.0[key as usize % ROWS]
    }

    /// Lets visitors in. The key is not zero, and its row is free.
    pub fn open(&self, key: u64) {
        self.row(key).store(key, Ordering::Release);
    }

    /// Lets no further visit begin.
    pub fn shut(&self, key: u64) {
        self.row(key).store(0, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// Whether a visitor may go in. It has [announced](Presence::announce) itself, and made a full
    /// fence since.
    #[inline]
    pub fn admits(&self, key: u64) -> bool {
        self.row(key).load(Ordering::Acquire) == key
    }
}

/// Which of one end's windows the other end is in.
#[derive(Default)]
#[repr(transparent)]
pub struct Presence(AtomicU64);

impl Presence {
    /// Names the window that is about to be visited.
    #[inline]
    pub fn announce(&self, key: u64) {
        self.0.store(key, Ordering::Release);
    }

    /// Ends the visit.
    #[inline]
    pub fn leave(&self) {
        self.0.store(0, Ordering::Release);
    }

    /// Whether the visitor may still be in a window that has been shut.
    pub fn is_in(&self, key: u64) -> bool {
        self.0.load(Ordering::Acquire) == key
    }
}
