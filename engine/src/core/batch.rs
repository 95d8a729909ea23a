//! Submitting and reaping many operations in one call.
//!
//! Plain items go through the tight loops of [`batches`]. Whatever those stop at is submitted as a
//! single operation, which finds out what is wrong with it or grows the table.

use tickwire_components::error::Error;
use tickwire_components::ids::{Id, Peer};
use tickwire_components::memory::Payload;
use tickwire_components::tables::requests::Report;
use tickwire_systems::batches::{self, Item, Stop};
use tickwire_systems::operations::{Completion, Destination};

use super::{Borrowed, Core, Refused};

/// How many sends are posted before the first frame of a long batch leaves. That doubles with each
/// frame, up to the last figure.
const FIRST_STRIDE: usize = 16;
const LAST_STRIDE: usize = 254;

impl Core {
    /// Sends each item to `peer`, up to the first that is refused. `plain` gives the envelope of an
    /// item whose options say no more than that, and `describe` gives any item's operation.
    #[inline]
    pub fn send_batch<O>(
        &mut self,
        peer: Peer,
        mut items: impl Iterator<Item = Item<O>>,
        plain: impl Fn(&O) -> Option<Destination> + Copy,
        describe: impl Fn(O) -> Result<Borrowed<'static>, Error>,
    ) -> Result<(), Refused> {
        self.refuse_if_forked(&mut items)?;
        let overlaps = self.sends_on_commit(peer);
        let mut stride = if overlaps { FIRST_STRIDE } else { usize::MAX };
        let endpoints = self.world.endpoints.view();
        let is_open = endpoints.is_connected(peer);
        let was_idle =
            is_open && endpoints.send_queue[peer.row()].is_empty() && self.finds_idle(peer);
        let (mut has_begun, mut result) = (was_idle, Ok(()));
        while result.is_ok()
            && let stop = batches::send(&mut self.world, (peer, stride), &mut items, plain)
            && let is_full = matches!(stop, Stop::Full)
            && let Some((options, buffer, token)) = stop.next(&mut items)
        {
            if overlaps && is_full {
                self.send_now();
                (has_begun, stride) = (true, LAST_STRIDE.min(2 * stride));
            }
            result = self.submit_item(describe(options), buffer, token);
        }
        // Some sends may have completed, and those must not wait for a tick to ring the peer.
        if self.world.endpoints.slots.contains(peer) {
            self.leave_queued(peer, has_begun);
        }
        result
    }

    /// Posts a receive from `source` for each item, likewise.
    #[inline]
    pub fn receive_batch<O>(
        &mut self,
        source: Peer,
        mut items: impl Iterator<Item = Item<O>>,
        plain: impl Fn(&O) -> Option<Destination> + Copy,
        describe: impl Fn(O, &Payload) -> Result<Borrowed<'static>, Error>,
    ) -> Result<(), Refused> {
        self.refuse_if_forked(&mut items)?;
        self.wake.heartbeat().expect_absence();
        while let Some((options, buffer, token)) =
            batches::receive(&mut self.world, source, &mut items, plain).next(&mut items)
        {
            self.submit_item(describe(options, &buffer), buffer, token)?;
        }
        Ok(())
    }

    /// Hands over every queued completion, oldest first, and returns how many there were.
    #[inline]
    pub fn take_completions(&mut self, each: impl FnMut(Completion)) -> usize {
        batches::take(&mut self.world, each)
    }

    #[inline(always)]
    fn submit_item(
        &mut self,
        operation: Result<Borrowed<'_>, Error>,
        buffer: Payload,
        token: u64,
    ) -> Result<(), Refused> {
        match operation {
            Ok(operation) => self.submit(&operation, buffer, Report::Queue, token).map(drop),
            Err(error) => Err(Refused { error, buffer }),
        }
    }

    #[inline]
    fn refuse_if_forked<O>(
        &self,
        items: &mut impl Iterator<Item = Item<O>>,
    ) -> Result<(), Refused> {
        let Err(error) = self.check_origin() else { return Ok(()) };
        Err(Refused { error, buffer: items.next().map(|item| item.1).unwrap_or_default() })
    }
}
