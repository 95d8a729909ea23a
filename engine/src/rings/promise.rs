//! One value, from the thread that makes it to the task that waits for it.

use std::task::{Poll, Waker};

use super::Sleeper;
use crate::sync::{Arc, AtomicBool, Ordering, UnsafeCell};

struct Shared<T> {
    /// The value is the giver's until this is set, and the taker's from then on.
    settled: AtomicBool,
    value: UnsafeCell<Option<T>>,
    taker: Sleeper,
}

// SAFETY: `settled` gives the value to one side at a time.
unsafe impl<T: Send> Sync for Shared<T> {}

/// The two ends of a promise.
pub fn promise<T>() -> (Giver<T>, Taker<T>) {
    let (settled, value) = (AtomicBool::new(false), UnsafeCell::new(None));
    let shared = Arc::new(Shared { settled, value, taker: Sleeper::default() });
    (Giver(shared.clone()), Taker(shared))
}

/// The end that gives the value. Dropping it breaks the promise, and wakes the taker.
pub struct Giver<T>(Arc<Shared<T>>);

impl<T> Giver<T> {
    /// Keeps the promise.
    pub fn give(self, value: T) {
        // SAFETY: the promise is settled only when this giver is dropped.
        self.0.value.with_mut(|place| unsafe { *place = Some(value) });
    }
}

impl<T> Drop for Giver<T> {
    fn drop(&mut self) {
        self.0.settled.store(true, Ordering::Release);
        self.0.taker.wake();
    }
}

/// The end that waits.
pub struct Taker<T>(Arc<Shared<T>>);

impl<T> Taker<T> {
    /// The value, or `None` if the promise was broken or the value has been taken.
    pub fn try_take(&mut self) -> Poll<Option<T>> {
        if !self.0.settled.load(Ordering::Acquire) {
            return Poll::Pending;
        }
        // SAFETY: the promise is settled, and this is the only taker.
        Poll::Ready(self.0.value.with_mut(|place| unsafe { (*place).take() }))
    }

    /// Like [`try_take`](Self::try_take), but has `waker` woken once there is an answer.
    pub fn poll(&mut self, waker: &Waker) -> Poll<Option<T>> {
        if !self.0.settled.load(Ordering::Relaxed) {
            self.0.taker.register(waker);
        }
        self.try_take()
    }
}
