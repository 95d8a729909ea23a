//! An unbounded queue from any thread to one, for what is rare or must never wait for room.

use crate::sync::{AtomicBool, Mutex, Ordering, lock};

/// Letters behind a lock, and a flag that spares the reader the lock while there are none.
/// The flag is polled, so nothing else is in its cache line.
#[repr(align(128))]
pub struct Mailbox<T> {
    flag: AtomicBool,
    /// `None` once closed.
    letters: Mutex<Option<Vec<T>>>,
}

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        Self { flag: AtomicBool::new(false), letters: Mutex::new(Some(Vec::new())) }
    }
}

impl<T> Mailbox<T> {
    /// Adds a letter, or gives it back if the mailbox is closed.
    pub fn post(&self, letter: T) -> Result<(), T> {
        let mut guard = lock(&self.letters);
        let Some(letters) = guard.as_mut() else { return Err(letter) };
        letters.push(letter);
        self.flag.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Whether there are letters.
    #[inline(always)]
    pub fn has_mail(&self) -> bool {
        self.flag.load(Ordering::Relaxed)
    }

    /// Takes the letters, oldest first.
    pub fn collect(&self) -> Vec<T> {
        let mut guard = lock(&self.letters);
        self.flag.store(false, Ordering::Relaxed);
        guard.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Takes the last letters, and refuses all later ones.
    pub fn close(&self) -> Vec<T> {
        lock(&self.letters).take().unwrap_or_default()
    }
}
