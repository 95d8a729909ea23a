//! Gives back the room that a collection needed only for a past burst.

use std::collections::{BinaryHeap, VecDeque};
use std::hash::Hash;
use std::time::Duration;

use hashbrown::{HashMap, HashSet};

/// Memory that has not been used for this long is given back. A program that computes between its
/// exchanges for less than this finds its buffers again.
pub const TRIM_PERIOD: Duration = Duration::from_secs(1);

/// Room for this many entries is always kept, so that light traffic allocates nothing.
const KEPT_ENTRIES: usize = 32;

/// A collection that can shrink.
pub trait Trim {
    /// Shrinks it if it is less than a quarter full. It is left half full, so calling this after
    /// every removal costs a constant for each on average.
    fn trim(&mut self);
}

macro_rules! trim {
    ($([$($generics:tt)*] $collection:ty;)*) => {$(
        impl<$($generics)*> Trim for $collection {
            fn trim(&mut self) {
                if self.capacity() > 4 * self.len() + 2 * KEPT_ENTRIES {
                    self.shrink_to(KEPT_ENTRIES.max(2 * self.len()));
                }
            }
        }
    )*};
}

trim! {
    [T] Vec<T>;
    [T] VecDeque<T>;
    [T: Ord] BinaryHeap<T>;
    [T: Eq + Hash] HashSet<T>;
    [K: Eq + Hash, V] HashMap<K, V>;
}
