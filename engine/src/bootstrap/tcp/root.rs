//! Rank 0's service: it collects every rank's address, hands out the table and passes on an abort
//! or a failure.
//!
//! Rank 0 calls it like any other rank, but hears everything last, since its process may exit as soon
//! as it has.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::gate::{CallerId, Callers, Host, Visit};
use super::wire::{Message, Purpose};
use crate::bootstrap::MissingRanks;

pub(super) struct Root {
    size: u32,
    ranks: HashMap<CallerId, u32>,
    present: HashMap<u32, CallerId>,
    /// The latest address of each rank that has ever joined.
    addresses: HashMap<u32, String>,
    /// Every rank's address, encoded, once all have been present together.
    table: Option<Arc<[u8]>>,
    /// The ranks that have been sent the table and have yet to confirm it.
    unconfirmed: HashSet<CallerId>,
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
        caller: CallerId,
        rank: u32,
        size: u32,
        address: String,
    ) {
        if size != self.size || rank >= size {
            return callers.dismiss(caller, &Message::SizeMismatch { size: self.size });
        }
        if self.present.contains_key(&rank) {
            return callers.dismiss(caller, &Message::DuplicateRank);
        }
        if self.table.is_some() {
            // That rank has left this job, so the caller belongs to the next one here, and will call again.
            return callers.hang_up(caller);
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
            addresses.flat_map(|address| Message::Address(address).encode()).collect();
        for (&caller, _) in self.ranks.iter().filter(|&(_, &rank)| rank != 0) {
            self.unconfirmed.insert(caller);
            callers.send_encoded(caller, Arc::clone(&table));
        }
        self.table = Some(table);
    }

    fn release_rank_zero(&mut self, callers: &mut Callers) {
        if let (Some(table), Some(&caller), false) =
            (&self.table, self.present.get(&0), self.rank_zero_has_table)
        {
            callers.send_encoded(caller, Arc::clone(table));
            self.rank_zero_has_table = true;
        }
    }

    /// A rank that came and gave up is not to blame while another has never come.
    fn missing(&self) -> MissingRanks {
        let never_came: MissingRanks =
            (0..self.size).filter(|rank| !self.addresses.contains_key(rank)).collect();
        match never_came.count() {
            0 => (0..self.size).filter(|rank| !self.present.contains_key(rank)).collect(),
            _ => never_came,
        }
    }

    fn tell_all(&self, callers: &mut Callers, message: &Message) {
        let others = self.present.iter().filter(|&(&rank, _)| rank != 0).map(|(_, caller)| caller);
        others.chain(self.present.get(&0)).for_each(|&caller| callers.send(caller, message));
    }
}

impl Host for Root {
    const PURPOSE: Purpose = Purpose::Root;

    fn visit(&mut self, callers: &mut Callers, caller: CallerId, visit: Visit) {
        let formed = self.table.is_some();
        match (visit, self.ranks.get(&caller).copied()) {
            (Visit::Admitted, _) | (Visit::Left, None) => {}
            (Visit::Said(Message::Join { rank, size, address }), None) => {
                self.join(callers, caller, rank, size, address)
            }
            (Visit::Said(Message::Expired), Some(0)) if formed => self.release_rank_zero(callers),
            (Visit::Said(Message::Expired), Some(_)) if formed => {}
            (Visit::Said(Message::Expired), Some(0)) => {
                self.tell_all(callers, &Message::Missing(self.missing()))
            }
            (Visit::Said(Message::Expired), Some(_)) => {
                callers.dismiss(caller, &Message::Missing(self.missing()))
            }
            (Visit::Said(Message::Received), Some(_)) => drop(self.unconfirmed.remove(&caller)),
            (Visit::Said(abort @ Message::Abort { .. }), Some(_)) => self.tell_all(callers, &abort),
            // Later failures mostly follow from the first. Their ranks have heard of it, and wait for no echo.
            (Visit::Said(Message::Failed { .. }), Some(_)) if self.failed => {}
            (Visit::Said(failure @ Message::Failed { .. }), Some(_)) => {
                self.failed = true;
                self.tell_all(callers, &failure);
            }
            (Visit::Said(_), _) => callers.hang_up(caller),
            (Visit::Left, Some(rank)) => {
                self.ranks.remove(&caller);
                self.present.remove(&rank);
                self.unconfirmed.remove(&caller);
            }
        }
        if self.unconfirmed.is_empty() {
            self.release_rank_zero(callers);
        }
    }
}
