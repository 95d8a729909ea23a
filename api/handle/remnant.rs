//! What a handle leaves when it is dropped.

use std::sync::Arc;

use tickwire_engine::progress::{Client, Remains};

use super::ledger::Ledger;
use crate::progress::protocol::{Bars, Command, Reply};
use crate::progress::{Hub, Outcome};

pub struct Remnant {
    pub(super) line: Client<Command, Reply>,
    pub(super) ledger: Ledger,
    /// Shared with its desk, and no other.
    pub bars: Arc<Bars>,
}

impl Remnant {
    /// The completions that the handle never took. Its desk has been dropped.
    pub fn into_outcomes(mut self, hub: &Hub) -> Vec<Outcome> {
        if let Some(Remains { replies, commands }) = self.line.remains() {
            replies.into_iter().for_each(|(row, reply)| _ = self.ledger.file(row, reply));
            let is_message = |(label, command): &&(u32, Command)| {
                command.is_copy(*label) || matches!(command, Command::Send { .. })
            };
            hub.report_unserved(commands.iter().filter(is_message).count());
        }
        self.ledger.into_outcomes()
    }
}
