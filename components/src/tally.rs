//! Counts of lost messages and accesses, which both tables and errors hold.

use std::fmt;
use std::ops::AddAssign;

/// Counts of what one peer, or several, did not get.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Messages that never left, or that the peer said it did not get.
    pub undelivered: u64,
    /// Messages that left, and that the peer is not known to have had.
    pub unconfirmed: u64,
    /// Messages whose payloads waited for a receive that never came.
    pub unmatched: u64,
    /// Puts, gets and atomic operations that did not complete.
    pub accesses: u64,
}

impl Tally {
    /// Whether it counts nothing.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.undelivered += other.undelivered;
        self.unconfirmed += other.unconfirmed;
        self.unmatched += other.unmatched;
        self.accesses += other.accesses;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Where some are in doubt, one figure for both is what the sender can act on.
        let missing = match self.unconfirmed {
            0 => ["message was not delivered", "messages were not delivered"],
            _ => ["message may not have been delivered", "messages may not have been delivered"],
        };
        let unmatched =
            ["message was never matched by a receive", "messages were never matched by a receive"];
        let accesses =
            ["access to a window did not complete", "accesses to windows did not complete"];
        let parts = [
            (self.undelivered + self.unconfirmed, missing),
            (self.unmatched, unmatched),
            (self.accesses, accesses),
        ];
        for (index, (count, words)) in parts.into_iter().filter(|part| part.0 > 0).enumerate() {
            let joint = if index > 0 { ", and " } else { "" };
            write!(f, "{joint}{count} {}", words[usize::from(count > 1)])?;
        }
        Ok(())
    }
}
