//! Whether a lingering close has delivered a link's frames.
//!
//! An adapter acknowledges frames for as long as its queue pair can send, so also for an engine that
//! has closed the link and lingers. And a halted one reports no completion for the unsignalled sends
//! that did arrive. So each end counts frames, and tells the other its count when it closes.

use tickwire_components::error::{Cause, Fault};

/// What one end knows of a link's frames.
#[derive(Default)]
pub struct Delivery {
    /// How many frames our engine has committed.
    pub committed: u64,
    /// How many frames it has been given.
    pub reported: u64,
    /// How many the peer's engine had been given when it closed the link, if it has said.
    pub taken: Option<u64>,
    /// Whether our engine has closed the link, and waits to hear if its frames were delivered.
    pub awaited: bool,
    /// Why the link ended, unless all its sends completed.
    pub interruption: Option<Fault>,
}

impl Delivery {
    /// What to report before `Closed`, if frames may not have been delivered.
    pub fn failure(&mut self) -> Option<Fault> {
        let interruption = self.interruption.take();
        match self.taken {
            _ if !self.awaited => None,
            Some(taken) => (taken != self.committed).then(|| Cause::Closed.into()),
            None => interruption,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peers_count_outweighs_the_adapters_word() {
        for (taken, interruption, expected) in [
            (None, None, None),
            (None, Some(Cause::Died), Some(Cause::Died)),
            (Some(3), Some(Cause::Died), None),
            (Some(2), None, Some(Cause::Closed)),
        ] {
            let interruption = interruption.map(Fault::from);
            let mut delivery =
                Delivery { committed: 3, reported: 0, taken, awaited: true, interruption };
            assert_eq!(delivery.failure().map(|fault| fault.cause()), expected);
        }
    }
}
