//! A first-in, first-out queue that is always one slice, so that a system can walk it in a plain loop.

use std::ops::Deref;

/// The queue. It reads as a slice, oldest first.
#[derive(Debug)]
pub struct Fifo<T> {
    items: Vec<T>,
    taken: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { items: Vec::new(), taken: 0 }
    }
}

impl<T> Deref for Fifo<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: no method lets `taken` pass the vector's length.
        unsafe { self.items.get_unchecked(self.taken..) }
    }
}

impl<T: Copy> Fifo<T> {
    /// Adds the newest item.
    #[inline(always)]
    pub fn push_back(&mut self, item: T) {
        if self.items.len() == self.items.capacity() {
            self.make_room();
        }
        // SAFETY: there is spare capacity, which the write initialises.
        unsafe {
            let len = self.items.len();
            self.items.as_mut_ptr().add(len).write(item);
            self.items.set_len(len + 1);
        }
    }

    /// Takes the oldest item.
    #[inline(always)]
    pub fn pop_front(&mut self) -> Option<T> {
        let item = *self.items.get(self.taken)?;
        self.taken += 1;
        Some(item)
    }

    /// Takes the oldest item if it passes a test.
    #[inline(always)]
    pub fn pop_front_if(&mut self, test: impl FnOnce(&T) -> bool) -> Option<T> {
        if self.first().is_some_and(test) { self.pop_front() } else { None }
    }

    /// Drops the oldest `count` items, or all if there are fewer.
    #[inline(always)]
    pub fn skip(&mut self, count: usize) {
        self.taken += count.min(self.len());
    }

    /// Takes out the item at a position.
    pub fn remove(&mut self, position: usize) -> T {
        self.items.remove(self.taken.saturating_add(position))
    }

    /// Keeps the items that pass a test.
    pub fn retain(&mut self, test: impl FnMut(&T) -> bool) {
        self.items.drain(..std::mem::take(&mut self.taken));
        self.items.retain(test);
    }

    /// Drops every item.
    pub fn clear(&mut self) {
        self.skip(usize::MAX);
    }

    /// Moves the items to the front, and leaves as much room again, so that each is moved once on average.
    #[cold]
    fn make_room(&mut self) {
        self.items.drain(..std::mem::take(&mut self.taken));
        self.items.reserve(self.items.len().max(64));
    }
}
