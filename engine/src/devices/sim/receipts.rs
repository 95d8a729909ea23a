//! What a sender can know of its frames' fate, as on each kind of real device.
//!
//! | Link | Like | `Device::undelivered` | A lingering close fails if |
//! |---|---|---|---|
//! | Plain | `verbs` | Does not know | A frame did not arrive, or the peer closed without taking it |
//! | Datagrams | `udp`, `ud` | Unacknowledged frames | A frame is unacknowledged, or the peer refused it |
//! | Shared memory | `shm` | Frames that the peer's engine has not taken | A cut swallowed a frame |

use tickwire_components::error::Cause;
use tickwire_components::link::Receipts;
use tickwire_components::memory::Incoming;

use super::connection::{Connection, EndId, Phase};
use super::network::Network;

/// One end's counts of frames.
#[derive(Default)]
pub struct Counts {
    /// Those that its engine has committed.
    pub committed: u64,
    /// Those that have reached its device, unless they came in datagrams.
    pub arrived: u64,
    /// Those that its engine has been given.
    pub taken: u64,
    /// Whether it closed while the link worked, and so has told the other end what it had taken.
    pub is_told: bool,
}

impl Connection {
    /// How the lingering of one side ends, once that is known.
    pub fn linger_outcome(&self, side: usize) -> Option<Result<(), Cause>> {
        let (ours, theirs) = (&self.ends[side], &self.ends[1 - side]);
        let has_arrived = theirs.counts.arrived == ours.counts.committed;
        let (is_delivered, is_refused) = match &ours.reliable {
            Some(reliable) => (reliable.connection.is_drained(), reliable.connection.is_refused()),
            None if self.is_in_memory => (has_arrived || self.cause != Cause::LinkFailed, false),
            None if theirs.counts.is_told => (theirs.counts.taken == ours.counts.committed, true),
            None => (has_arrived, false),
        };
        match () {
            _ if is_delivered => Some(Ok(())),
            _ if is_refused => Some(Err(Cause::Closed)),
            _ => self.severed.then_some(Err(self.cause)),
        }
    }
}

impl Network {
    /// As `Device::undelivered`.
    pub fn undelivered(&self, id: EndId, each: &mut dyn FnMut(Incoming<'_>)) -> Receipts {
        let Some(link) = self.connections.get(&id.name) else { return Receipts::None };
        let ours = &link.ends[id.side];
        if let Some(frames) = ours.reliable.as_ref().and_then(|it| it.connection.undelivered()) {
            frames.for_each(|frame| each(frame.into()));
            return Receipts::FromDevice;
        }
        if !link.is_in_memory {
            return Receipts::None;
        }
        ours.untaken.iter().for_each(|frame| each(frame[..].into()));
        // What a peer that has left did not take, it never will.
        if link.severed { Receipts::FromDevice } else { Receipts::FromEngine }
    }

    /// Notes that an end's engine has been given its oldest frame.
    pub fn note_taken(&mut self, id: EndId) {
        let ends = &mut self.connections.get_mut(&id.name).expect("the link is open").ends;
        ends[id.side].counts.taken += 1;
        ends[1 - id.side].untaken.pop_front();
    }

    /// Notes it if an end that closes or dies has frames which its engine never took. An engine that
    /// closes a link which `is_fresh` may be refusing it, with the frames that came in the same poll.
    pub fn note_dropped(&mut self, id: EndId, is_fresh: bool) {
        let Some(end) = self.end(id).filter(|end| end.phase <= Phase::Down) else { return };
        let has_frames = match &end.reliable {
            Some(reliable) => reliable.connection.has_frame(),
            None => end.counts.arrived > end.counts.taken,
        };
        let (node, sender) = (end.node, end.route.peer);
        if has_frames || is_fresh && end.counts.taken > 0 {
            self.dropped.insert((sender, self.nodes[node].identity));
        }
    }
}
