//! A set of numbers, kept as ranges.
//!
//! Every datagram adds to one or two of these sets, nearly always at the top. Under callgrind that
//! takes 35 instructions here, 243 with the `range-set` crate and 458 with `rangemap`, which also
//! allocates for each frame that is reassembled.

use std::ops::Range;

use smallvec::SmallVec;

/// Ascending ranges that neither overlap nor touch.
#[derive(Default)]
pub struct Ranges(SmallVec<[Range<u64>; 2]>);

impl Ranges {
    /// Adds numbers, and says whether any of them is new.
    pub fn insert(&mut self, new: Range<u64>) -> bool {
        if let Some(last) = self.0.last_mut().filter(|last| last.end == new.start) {
            last.end = new.end;
            return !new.is_empty();
        }
        // The ranges from `first` up to `after` overlap or touch the new one, and merge with it.
        let first = self.0.partition_point(|range| range.end < new.start);
        let after = self.0.partition_point(|range| range.start <= new.end);
        if first == after {
            self.0.insert(first, new);
            return true;
        }
        let joined = self.0[first].start.min(new.start)..self.0[after - 1].end.max(new.end);
        let grew = joined != self.0[first];
        self.0[first] = joined;
        self.0.drain(first + 1..after);
        grew
    }

    /// Forgets all but the highest `count` ranges.
    pub fn keep_highest(&mut self, count: usize) {
        if self.0.len() > count {
            self.0.drain(..self.0.len() - count);
        }
    }

    /// The ranges, ascending.
    pub fn as_slice(&self) -> &[Range<u64>] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn it_agrees_with_a_set() {
        let mut random = SmallRng::seed_from_u64(1);
        for _ in 0..200 {
            let (mut ranges, mut model) = (Ranges::default(), BTreeSet::new());
            for _ in 0..30 {
                let start = random.random_range(0..100);
                let new = start..start + random.random_range(1..8);
                let before = model.len();
                model.extend(new.clone());
                assert_eq!(ranges.insert(new), model.len() > before);
                assert!(ranges.0.iter().cloned().flatten().eq(model.iter().copied()));
                assert!(ranges.0.windows(2).all(|pair| pair[0].end < pair[1].start));
            }
        }
    }
}
