//! Rank 0's service: it collects every rank's address, hands out the table and passes on an abort
//! or a failure.
//!
//! Rank 0 calls it like any other rank, but hears everything last, since its process may exit as soon
//! as it has.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use tickwire_components::error::Cause;

use super::wire::{Message, Role};
use crate::bootstrap::MissingRanks;
use crate::cm::stream::Streams;
use crate::cm::{ConnectionId, Data};

type Callers = Streams<Role>;

pub(super) struct Root {
    size: u32,
    ranks: HashMap<ConnectionId, u32>,
    present: HashMap<u32, ConnectionId>,
    /// The latest address of each rank that has ever joined.
    addresses: HashMap<u32, String>,
    /// Every rank's address, encoded, once all have been present together.
    table: Option<Arc<[u8]>>,
    /// The ranks that have been sent the table and have yet to confirm it.
    unconfirmed: HashSet<ConnectionId>,
    rank_zero_has_table: bool,
    /// Whether every rank has been told that one has failed.
    failed: bool,
}

impl Root {
    pub(super) fn new(size: u32) -> Self {
        Self {
            size,
            ranks: HashMap::new(),
            present: HashMap::new(),
            addresses: HashMap::new(),
            table: None,
            unconfirmed: HashSet::new(),
            rank_zero_has_table: false,
            failed: false,
        }
    }

    fn join(
        &mut self,
        callers: &mut Callers,
        caller: ConnectionId,
        rank: u32,
        size: u32,
        address: String,
    ) {
        if size != self.size || rank >= size {
            return self.dismiss(callers, caller, &Message::SizeMismatch { size: self.size });
        }
        if self.present.contains_key(&rank) {
            return self.dismiss(callers, caller, &Message::DuplicateRank);
        }
        if self.table.is_some() {
            // That rank has left this job, so the caller belongs to the next one here, and will call again.
            return self.hang_up(callers, caller);
        }
        self.ranks.insert(caller, rank);
        self.present.insert(rank, caller);
        self.addresses.insert(rank, address);
        if self.present.len() == self.size as usize {
            self.hand_out_table(callers);
        }
    }

    fn hand_out_table(&mut self, callers: &mut Callers) {
        let addresses = (0..self.size).filter_map(|rank| self.addresses.remove(&rank));
        let table: Arc<[u8]> =
            addresses.flat_map(|address| Data::frame(&Message::Address(address))).collect();
        for (&caller, _) in self.ranks.iter().filter(|&(_, &rank)| rank != 0) {
            self.unconfirmed.insert(caller);
            callers.send_frames(caller, Arc::clone(&table));
        }
        self.table = Some(table);
    }

    fn release_rank_zero(&mut self, callers: &mut Callers) {
        if let (Some(table), Some(&caller), false) =
            (&self.table, self.present.get(&0), self.rank_zero_has_table)
        {
            callers.send_frames(caller, Arc::clone(table));
            self.rank_zero_has_table = true;
        }
    }

    /// A rank that came and gave up is not to blame while another has never come.
    fn missing(&self) -> Message {
        let never_came: MissingRanks =
            (0..self.size).filter(|rank| !self.addresses.contains_key(rank)).collect();
        let missing = match never_came.count() {
            0 => (0..self.size).filter(|rank| !self.present.contains_key(rank)).collect(),
            _ => never_came,
        };
        Message::Missing { named: missing.named().to_vec(), count: missing.count() }
    }

    fn tell_all(&self, callers: &mut Callers, message: &Message) {
        let others = self.present.iter().filter(|&(&rank, _)| rank != 0).map(|(_, caller)| caller);
        others.chain(self.present.get(&0)).for_each(|&caller| callers.send(caller, message));
    }

    /// Sends last words, and hangs up.
    fn dismiss(&mut self, callers: &mut Callers, caller: ConnectionId, message: &Message) {
        callers.send(caller, message);
        self.hang_up(callers, caller);
    }

    fn hang_up(&mut self, callers: &mut Callers, caller: ConnectionId) {
        callers.manager.close(caller, Cause::Closed.into());
        self.ranks.remove(&caller).and_then(|rank| self.present.remove(&rank));
        self.unconfirmed.remove(&caller);
    }

    /// Acts on a caller's message. There is none if the caller has left or has sent nonsense.
    pub(super) fn hear(
        &mut self,
        callers: &mut Callers,
        caller: ConnectionId,
        message: Option<Message>,
    ) {
        let formed = self.table.is_some();
        match (message, self.ranks.get(&caller).copied()) {
            (Some(Message::Join { rank, size, address }), None) => {
                self.join(callers, caller, rank, size, address)
            }
            (Some(Message::Expired), Some(0)) if formed => self.release_rank_zero(callers),
            (Some(Message::Expired), Some(_)) if formed => {}
            (Some(Message::Expired), Some(0)) => self.tell_all(callers, &self.missing()),
            (Some(Message::Expired), Some(_)) => self.dismiss(callers, caller, &self.missing()),
            (Some(Message::Received), Some(_)) => drop(self.unconfirmed.remove(&caller)),
            (Some(abort @ Message::Abort { .. }), Some(_)) => self.tell_all(callers, &abort),
            // Later failures mostly follow from the first. Their ranks have heard of it, and wait for no echo.
            (Some(Message::Failed { .. }), Some(_)) if self.failed => {}
            (Some(failure @ Message::Failed { .. }), Some(_)) => {
                self.failed = true;
                self.tell_all(callers, &failure);
            }
            _ => self.hang_up(callers, caller),
        }
        if self.unconfirmed.is_empty() {
            self.release_rank_zero(callers);
        }
    }
}
