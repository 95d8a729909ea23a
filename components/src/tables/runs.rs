//! Which of a stream's numbers have arrived.

use std::collections::BTreeMap;

/// A set of numbers that fills up from zero. It costs memory for each gap, and none for each number.
#[derive(Debug, Default)]
pub struct Runs {
    first_missing: u64,
    /// The start and end of each run beyond that.
    later: BTreeMap<u64, u64>,
}

impl Runs {
    /// The lowest number that is not in the set.
    #[inline]
    pub fn first_missing(&self) -> u64 {
        self.first_missing
    }

    /// How many stretches are missing below the highest number.
    #[inline]
    pub fn gaps(&self) -> usize {
        self.later.len()
    }

    /// Adds a number, and says whether it is new.
    #[inline]
    pub fn insert(&mut self, number: u64) -> bool {
        if number == self.first_missing {
            self.first_missing = self.later.remove(&(number + 1)).unwrap_or(number + 1);
            return true;
        }
        number > self.first_missing && self.insert_later(number)
    }

    fn insert_later(&mut self, number: u64) -> bool {
        let start = match self.later.range(..=number).next_back() {
            Some((_, &end)) if number < end => return false,
            Some((&start, &end)) if number == end => start,
            _ => number,
        };
        let end = self.later.remove(&(number + 1)).unwrap_or(number + 1);
        self.later.insert(start, end);
        true
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_set_for_every_short_stream() {
        for stream in 0..5u64.pow(6) {
            let (mut runs, mut set) = (Runs::default(), BTreeSet::new());
            for number in (0..6).map(|place| stream / 5u64.pow(place) % 5) {
                assert_eq!(runs.insert(number), set.insert(number));
                assert_eq!(Some(runs.first_missing()), (0..).find(|next| !set.contains(next)));
                let after_gaps = set.iter().filter(|&&at| at > 0 && !set.contains(&(at - 1)));
                assert_eq!(runs.gaps(), after_gaps.count());
            }
        }
    }
}
