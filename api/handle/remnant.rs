//! What a handle leaves when it is dropped.

use std::sync::Arc;

use tickwire_engine::progress::Client;

use super::ledger::Ledger;
use crate::progress::Outcome;
use crate::progress::protocol::{Bars, Command, Reply};

pub struct Remnant {
    pub(super) line: Client<Command, Reply>,
    pub(super) ledger: Ledger,
    /// Shared with its desk, and no other.
    pub bars: Arc<Bars>,
}

impl Remnant {
    /// The completions that the handle never took. Its desk has been dropped.
    pub fn into_outcomes(mut self) -> Vec<Outcome> {
        for (row, reply) in self.line.remains().map(|remains| remains.replies).unwrap_or_default() {
            self.ledger.file(row, reply);
        }
        self.ledger.into_outcomes()
    }
}
