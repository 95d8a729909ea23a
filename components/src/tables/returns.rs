//! Messages that were received, and whose completions were dropped unread on another thread.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use crate::envelope::{Ordinal, Status};
use crate::memory::Payload;

/// A message that the application has not seen.
#[derive(Debug)]
pub struct Unread {
    /// Its envelope and length.
    pub status: Status,
    /// Its place among its sender's.
    pub ordinal: Ordinal,
    /// The buffer that it was received into.
    pub buffer: Payload,
    /// How much of it the buffer has at most, unless it was lost with its sender.
    pub len: Option<usize>,
}

/// Where any thread can leave such messages, for the engine to match again.
#[derive(Debug, Default)]
pub struct Returns {
    any: AtomicBool,
    messages: Mutex<Vec<Unread>>,
}

impl Returns {
    /// Leaves messages.
    pub fn leave(&self, unread: impl IntoIterator<Item = Unread>) {
        let mut messages = self.messages.lock().unwrap_or_else(PoisonError::into_inner);
        messages.extend(unread);
        self.any.store(!messages.is_empty(), Ordering::Relaxed);
    }

    /// Whether any has been left. This takes no lock.
    #[inline]
    pub fn any(&self) -> bool {
        self.any.load(Ordering::Relaxed)
    }

    /// Takes all that have been left.
    pub fn take(&self) -> Vec<Unread> {
        let mut messages = self.messages.lock().unwrap_or_else(PoisonError::into_inner);
        self.any.store(false, Ordering::Relaxed);
        std::mem::take(&mut messages)
    }
}
