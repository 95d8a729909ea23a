//! The endpoint table: one row for each peer that the engine knows of.

use std::collections::VecDeque;

use hashbrown::HashTable;

use super::fifo::Fifo;
use super::session::Session;
use super::set;
use crate::envelope::fold;
use crate::error::{Cause, Error, Fault};
use crate::ids::{Id, Identity, Peer, QueuePairId, Slots};
use crate::link::DeviceKind;
use crate::memory::Staging;
use crate::wire::FIRST_COUNT;

/// How many departed peers keep their rows, so that errors can still say why each left.
const DEPARTED_KEPT: usize = 1024;

/// Where a peer stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    /// It has a link, or has had one and may get another.
    Connected,
    /// It is being dialled.
    Connecting,
    /// Only its address is known.
    Known,
    /// It takes no new operation, and is disconnected once the earlier ones have ended.
    Draining,
    /// It has left.
    Gone,
}

/// What a receiver lets a sender send. Each level forbids all that those before it do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Admission {
    /// Messages, eagerly up to the limit.
    #[default]
    Payloads = 0,
    /// Envelopes only.
    Envelopes = 1,
    /// No new message.
    Nothing = 2,
    /// No new ordered frame of any kind.
    Silence = 3,
}

impl Admission {
    /// Each one's position is its code on the wire.
    pub const ALL: [Self; 4] = [Self::Payloads, Self::Envelopes, Self::Nothing, Self::Silence];
}

/// The sending side of a peer.
#[derive(Debug)]
pub struct Outbox {
    /// Rows of the sends and flushes that have yet to leave, oldest first.
    pub queue: Fifo<u32>,
    /// The row's latest occupant, so that one column can vet an id.
    pub peer: Peer,
    /// The bytes of the copied sends among them, and of the long ones that wait to be fetched.
    pub copied: usize,
    /// The vbuf that copies go to.
    pub staging: Staging,
    /// The peer's only queue pair, if it has just one; else `QueuePairId::NONE`.
    pub only: QueuePairId,
    /// Messages that have left.
    pub messages: u64,
    /// Their payload bytes.
    pub bytes: u64,
    /// The number of the next ordered frame.
    pub sequence: u32,
    /// Messages shorter than this go eagerly: one past the peer's limit, or zero if it wants envelopes.
    pub eager_below: u32,
    /// Where the peer stands.
    pub standing: Standing,
    /// Whether the row is on the list of peers with something to pack.
    pub scheduled: bool,
    /// Whether the session has more to say than plain messages: records, data or credits.
    pub extras: bool,
    /// Whether frames wait for a credit or for room in the device.
    pub stalled: bool,
    /// Whether a send was refused, so that an event is owed once there is room.
    pub refused: bool,
}

/// The receiving side of a peer.
#[derive(Clone, Copy, Debug)]
pub struct Inbox {
    /// Messages that have arrived.
    pub messages: u64,
    /// Their payload bytes.
    pub bytes: u64,
    /// The number of the next ordered frame.
    pub sequence: u32,
    /// How many of its messages the unexpected table holds.
    pub unexpected: u32,
    /// Whether the session holds frames that came early.
    pub holding: bool,
    /// Whether an eager message is part-way in.
    pub assembling: bool,
}

/// The columns.
#[derive(Default)]
pub struct Endpoints {
    /// The live rows.
    pub slots: Slots<Peer>,
    /// The sending sides.
    pub outbox: Vec<Outbox>,
    /// The receiving sides.
    pub inbox: Vec<Inbox>,
    /// Each peer's lasting name.
    pub identity: Vec<Identity>,
    /// The device sections of its address: a kind, a length and that many bytes, repeated.
    pub address: Vec<Box<[u8]>>,
    /// The round of its tickets.
    pub round: Vec<u32>,
    /// Whether the application has asked for it by address.
    pub named: Vec<bool>,
    /// Everything that only a peer in use needs.
    pub session: Vec<Option<Box<Session>>>,
    latest: HashTable<u32>,
    /// Peers that had not left when a later one took their identity's place in `latest`.
    superseded: Vec<Peer>,
    departed: VecDeque<Peer>,
}

impl Endpoints {
    /// An engine's table, with no peer yet.
    pub fn new(engine: Identity) -> Self {
        Self { slots: Slots::of(engine), ..Self::default() }
    }

    /// Adds a peer, which becomes the one that its identity stands for.
    pub fn insert(&mut self, identity: Identity, address: Box<[u8]>, round: u32) -> Peer {
        self.forget_departed();
        let mut superseded = std::mem::take(&mut self.superseded);
        superseded.extend(self.find(identity));
        superseded.retain(|&peer| self.standing(peer) != Standing::Gone);
        self.superseded = superseded;
        let peer = self.slots.take();
        let row = peer.row();
        let outbox = Outbox {
            queue: Fifo::default(),
            peer,
            copied: 0,
            staging: Staging::default(),
            only: QueuePairId::NONE,
            messages: 0,
            bytes: 0,
            sequence: FIRST_COUNT,
            eager_below: 0,
            standing: Standing::Known,
            // The row's last occupant may still be on that list.
            scheduled: self.outbox.get(row).is_some_and(|outbox| outbox.scheduled),
            extras: false,
            stalled: false,
            refused: false,
        };
        let (sequence, holding, assembling) = (FIRST_COUNT, false, false);
        set(&mut self.outbox, row, outbox);
        set(
            &mut self.inbox,
            row,
            Inbox { messages: 0, bytes: 0, sequence, unexpected: 0, holding, assembling },
        );
        set(&mut self.identity, row, identity);
        set(&mut self.address, row, address);
        set(&mut self.round, row, round);
        set(&mut self.named, row, false);
        set(&mut self.session, row, None);
        let of = |row: &u32| self.identity[*row as usize];
        self.latest
            .entry(fold(identity.0), |row| of(row) == identity, |row| fold(of(row).0))
            .insert(row as u32);
        peer
    }

    /// The latest peer with this identity, which may have left.
    pub fn find(&self, identity: Identity) -> Option<Peer> {
        let row =
            self.latest.find(fold(identity.0), |&row| self.identity[row as usize] == identity)?;
        Some(self.slots.occupant(*row as usize))
    }

    /// The peer with this identity and round, unless it has left. It need not be the latest: one
    /// conversation may still be draining when the next begins.
    pub fn conversation(&self, identity: Identity, round: u32) -> Option<Peer> {
        self.find(identity).into_iter().chain(self.superseded.iter().copied()).find(|&peer| {
            self.standing(peer) != Standing::Gone
                && (self.identity[peer.row()], self.round[peer.row()]) == (identity, round)
        })
    }

    /// Whether an earlier conversation with a peer's engine is still waiting for its first link.
    pub fn has_unjoined_predecessor(&self, peer: Peer) -> bool {
        let joined = |row: usize| self.session[row].as_ref().is_some_and(|session| session.joined);
        self.superseded.iter().any(|&other| {
            self.standing(other) == Standing::Draining
                && self.identity[other.row()] == self.identity[peer.row()]
                && self.round[other.row()] < self.round[peer.row()]
                && !joined(other.row())
        })
    }

    /// Where a peer stands. An id that is stale, or not of this engine, is `Gone`.
    #[inline(always)]
    pub fn standing(&self, peer: Peer) -> Standing {
        self.outbox_of(peer).map_or(Standing::Gone, |outbox| outbox.standing)
    }

    /// A peer's outbox, unless its row has gone to another.
    #[inline(always)]
    pub fn outbox_of(&self, peer: Peer) -> Option<&Outbox> {
        self.outbox.get(peer.row()).filter(|outbox| outbox.peer == peer)
    }

    /// A peer's session, made on first use.
    #[inline]
    pub fn session(&mut self, peer: Peer) -> &mut Session {
        #[cold]
        fn start(slot: &mut Option<Box<Session>>) -> &mut Session {
            slot.insert(Box::default())
        }
        match &mut self.session[peer.row()] {
            Some(session) => session,
            slot => start(slot),
        }
    }

    /// A peer's session, unless it has none or its row has gone to another.
    #[inline]
    pub fn session_of(&self, peer: Peer) -> Option<&Session> {
        self.slots.contains(peer).then(|| self.session[peer.row()].as_deref())?
    }

    /// The error for an operation on a peer that is draining or gone.
    #[cold]
    pub fn gone(&self, peer: Peer) -> Error {
        let session = self.session_of(peer);
        let fault =
            session.map(|session| session.fault.clone().unwrap_or(Cause::Disconnected.into()));
        Error::PeerGone(peer, fault.unwrap_or(Fault::from(Cause::Forgotten)))
    }

    /// A peer's address section for one kind of device.
    pub fn section(&self, peer: Peer, kind: DeviceKind) -> Option<&[u8]> {
        let mut rest = &self.address[peer.row()][..];
        while let [found, len, tail @ ..] = rest {
            let section;
            (section, rest) = tail.split_at_checked(usize::from(*len))?;
            if *found == kind as u8 {
                return Some(section);
            }
        }
        None
    }

    /// Notes that a peer has gone and that its links are closed, so that its row can be reused.
    pub fn retire(&mut self, peer: Peer) {
        self.outbox[peer.row()].queue = Fifo::default();
        self.address[peer.row()] = Box::default();
        self.departed.push_back(peer);
    }

    fn forget_departed(&mut self) {
        for _ in 0..self.departed.len().saturating_sub(DEPARTED_KEPT).min(2) {
            let Some(peer) = self.departed.pop_front() else { return };
            if self.inbox[peer.row()].unexpected > 0 {
                self.departed.push_back(peer);
                continue;
            }
            let hash = fold(self.identity[peer.row()].0);
            if let Ok(entry) = self.latest.find_entry(hash, |&row| row as usize == peer.row()) {
                entry.remove();
            }
            self.session[peer.row()] = None;
            self.slots.release(peer);
        }
    }
}
