//! What a progress thread needs of the tables beyond the public operations.

use tickwire_components::envelope::{Context, Tag};
use tickwire_components::ids::{Id, Peer, Request};
use tickwire_components::tables::requests::{Kind, Report};
use tickwire_systems::operations;

use crate::Core;

impl Core {
    /// The requests whose completions are on the queue or will be. This visits the whole table.
    pub fn owed(&self) -> impl Iterator<Item = Request> + '_ {
        let requests = &self.world.requests;
        let owed =
            |&row: &usize| matches!(requests.state[row].report, Report::Queue | Report::Queued);
        (0..requests.rows()).filter(owed).map(|row| requests.id(row))
    }

    /// Queues a copy on the heap, for a live peer whose queue or pools have no room for it. If the
    /// poster is to wait for an event that says that there is room, it `awaits_room`.
    pub fn force_copy(
        &mut self,
        to: (Peer, Context, Tag),
        bytes: Vec<u8>,
        awaits_room: bool,
    ) -> Request {
        self.world.endpoints.copied[to.0.row()] += bytes.len();
        if awaits_room {
            operations::refuse(&mut self.world, to.0);
        }
        operations::send(&mut self.world, to, (Kind::SendCopy, Report::Nobody), bytes.into(), 0)
    }
}
