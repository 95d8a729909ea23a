//! Deadlines that can be set, moved and dropped without a look at the others.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::time::Instant;

use hashbrown::HashMap;

use crate::trim::Trim;

/// A time, and a serial number that keeps equal times apart.
type Slot = (Instant, u64);

/// At most one deadline for each key.
pub struct Agenda<K> {
    by_key: HashMap<K, Slot>,
    by_time: BTreeMap<Slot, K>,
    serial: u64,
}

impl<K: Copy + Eq + Hash> Agenda<K> {
    pub fn new() -> Self {
        Self { by_key: HashMap::new(), by_time: BTreeMap::new(), serial: 0 }
    }

    pub fn set(&mut self, key: K, time: Instant) {
        self.serial += 1;
        if let Some(earlier) = self.by_key.insert(key, (time, self.serial)) {
            self.by_time.remove(&earlier);
        }
        self.by_time.insert((time, self.serial), key);
    }

    pub fn get(&self, key: K) -> Option<Instant> {
        self.by_key.get(&key).map(|slot| slot.0)
    }

    /// Says whether the key had a deadline.
    pub fn remove(&mut self, key: K) -> bool {
        let Some(slot) = self.by_key.remove(&key) else { return false };
        self.by_time.remove(&slot);
        self.by_key.trim();
        true
    }

    /// The earliest deadline.
    pub fn next(&self) -> Option<Instant> {
        self.by_time.first_key_value().map(|(slot, _)| slot.0)
    }

    /// Removes a key whose deadline has come.
    pub fn take_due(&mut self, now: Instant) -> Option<K> {
        let (_, &key) = self.by_time.first_key_value().filter(|(slot, _)| slot.0 <= now)?;
        self.remove(key);
        Some(key)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_each_keys_latest_deadline_counts() {
        let (mut agenda, start) = (Agenda::new(), Instant::now());
        let after = |seconds| start + Duration::from_secs(seconds);
        for (key, seconds) in [('a', 1), ('b', 2), ('c', 2), ('d', 2), ('a', 9)] {
            agenda.set(key, after(seconds));
        }
        assert!(agenda.remove('c') && !agenda.remove('c'));
        assert!(std::iter::from_fn(|| agenda.take_due(after(5))).eq(['b', 'd']));
        assert_eq!((agenda.next(), agenda.get('b')), (Some(after(9)), None));
    }
}
