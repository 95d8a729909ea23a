//! What was accepted for a peer and did not reach it.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::AddAssign;

use crate::error::{Error, Fault};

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

/// What one peer did not get.
#[derive(Clone, Debug, Default)]
pub struct Loss {
    /// How much.
    pub tally: Tally,
    /// How much of that a flush, a disconnect or a close has reported.
    pub told: Tally,
    /// What caused the first of it.
    pub fault: Option<Fault>,
    /// Why a put that has no completion failed, if no flush has reported that.
    pub refusal: Option<Error>,
    /// Whether the application has yet to hear of some of it.
    pub untold: bool,
}

impl Loss {
    /// Whether there is none.
    pub fn is_empty(&self) -> bool {
        self.tally.is_empty() && self.refusal.is_none()
    }
}

/// The losses that only a close reports: above all, those of peers whose rows have gone to others.
#[derive(Debug, Default)]
pub struct Forgotten {
    /// The first one's error.
    pub first: Option<Error>,
    /// What the others did not get.
    pub rest: Tally,
    /// Whether the application has yet to hear of some of it.
    pub untold: bool,
}

impl Forgotten {
    /// Takes over a peer's loss, which has this error.
    pub fn add(&mut self, error: Option<Error>, loss: &Loss) {
        self.untold |= loss.untold;
        if self.first.is_none() {
            self.first = error;
        } else {
            self.rest += loss.tally;
            self.rest.accesses += u64::from(loss.refusal.is_some());
        }
    }
}

/// The ordered frames that are not known to have reached a peer.
#[derive(Clone, Debug, Default)]
pub struct Doubt {
    /// By sequence number: how many messages start in each, and whether it continues one.
    pub frames: BTreeMap<u32, (u64, bool)>,
    /// Whether there may be others, which no device could name.
    pub is_partial: bool,
}
