//! Deadlines in order, so that a run looks only at those that are due.

use std::collections::{BTreeMap, BTreeSet};

use tickwire_components::time::Time;

/// At most one deadline for each key.
pub struct Timers<K> {
    by_time: BTreeSet<(Time, K)>,
    by_key: BTreeMap<K, Time>,
}

impl<K: Copy + Ord> Timers<K> {
    pub fn new() -> Self {
        Self { by_time: BTreeSet::new(), by_key: BTreeMap::new() }
    }

    /// Sets a timer, or moves it.
    pub fn set(&mut self, key: K, due: Time) {
        if let Some(earlier) = self.by_key.insert(key, due) {
            self.by_time.remove(&(earlier, key));
        }
        self.by_time.insert((due, key));
    }

    pub fn cancel(&mut self, key: K) {
        if let Some(due) = self.by_key.remove(&key) {
            self.by_time.remove(&(due, key));
        }
    }

    /// The earliest deadline.
    pub fn next(&self) -> Option<Time> {
        self.by_time.first().map(|&(due, _)| due)
    }

    /// Takes out the earliest timer, if it is due.
    pub fn pop(&mut self, now: Time) -> Option<K> {
        let &(_, key) = self.by_time.first().filter(|&&(due, _)| due <= now)?;
        self.cancel(key);
        Some(key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_each_keys_latest_deadline_counts() {
        let mut timers = Timers::new();
        for (key, due) in [('a', 1), ('b', 2), ('c', 2), ('d', 2), ('a', 9)] {
            timers.set(key, Time(due));
        }
        timers.cancel('c');
        assert!(std::iter::from_fn(|| timers.pop(Time(5))).eq(['b', 'd']));
        assert_eq!(timers.next(), Some(Time(9)));
    }
}
