//! A device's links, and the work lists that keep a tick's cost to those that are active.
//!
//! The lists are queues. A link that has had its turn and wants more goes to the back, so when the
//! poll batch or a send queue is full, those that were left out come first the next time.

mod receiving;
mod sending;
#[cfg(all(test, not(loom)))]
mod tests;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use hashbrown::HashMap;
use tickwire_components::ids::{Id, LinkId};
use tickwire_components::time::Time;

use super::control::Name;
use super::link::{Link, enlist};
use super::ports::DataPorts;
use super::reliable::{Buffers, Counters, Frame, Token};
use crate::trim::{TRIM_PERIOD, Trim};

/// Every link of a device. A list may name a link that has gone since.
pub struct Links<P: DataPorts> {
    by_name: HashMap<Name, Box<Link<P::Destination>>>,
    by_token: HashMap<Token, Name>,
    by_row: Vec<Option<(LinkId, Name)>>,
    /// For each of the ports' send queues, the links that may have something to send.
    sending: Vec<VecDeque<Name>>,
    /// Each link that has a deadline is here, with that time or an earlier one.
    timers: BinaryHeap<Reverse<(Time, Name)>>,
    /// Links that may have complete frames.
    complete: VecDeque<Name>,
    /// Links that may be able to move to their next state.
    ending: VecDeque<Name>,
    /// Links whose queues may have grown.
    active: VecDeque<Name>,
    /// When to give back unused memory. Nothing, if there is none to give.
    trim_at: Option<Time>,
    /// Reassembled frames that the engine is reading.
    reported: Vec<Frame>,
    pub buffers: Buffers,
    pub counters: Counters,
    pub datagrams_sent: u64,
    pub datagrams_received: u64,
    pub joined_receives: u64,
    pub strays: u64,
}

impl<P: DataPorts> Links<P> {
    pub fn new() -> Self {
        Self {
            by_name: HashMap::new(),
            by_token: HashMap::new(),
            by_row: Vec::new(),
            sending: Vec::new(),
            timers: BinaryHeap::with_capacity(32),
            complete: VecDeque::new(),
            ending: VecDeque::new(),
            active: VecDeque::new(),
            trim_at: None,
            reported: Vec::new(),
            buffers: Buffers::default(),
            counters: Counters::default(),
            datagrams_sent: 0,
            datagrams_received: 0,
            joined_receives: 0,
            strays: 0,
        }
    }

    pub fn insert(&mut self, link: Link<P::Destination>) {
        if self.sending.len() <= link.send_queue {
            self.sending.resize_with(link.send_queue + 1, VecDeque::new);
        }
        self.by_token.insert(link.receive_token, link.name);
        self.by_name.insert(link.name, Box::new(link));
    }

    /// Gives a link the id by which the engine knows it.
    pub fn assign(&mut self, name: Name, id: LinkId) {
        if self.by_row.len() <= id.row() {
            self.by_row.resize(id.row() + 1, None);
        }
        self.by_row[id.row()] = Some((id, name));
        if let Some(link) = self.get(name) {
            link.id = Some(id);
        }
    }

    /// Drops a link.
    pub fn remove(&mut self, name: Name, now: Time) {
        let Some(link) = self.by_name.remove(&name) else { return };
        self.by_token.remove(&link.receive_token);
        if let Some(id) = link.id {
            self.by_row[id.row()] = None;
        }
        self.trim_at.get_or_insert(now + TRIM_PERIOD);
    }

    pub fn get(&mut self, name: Name) -> Option<&mut Link<P::Destination>> {
        self.by_name.get_mut(&name).map(Box::as_mut)
    }

    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    pub fn name_of(&self, id: LinkId) -> Option<Name> {
        self.by_row.get(id.row())?.filter(|known| known.0 == id).map(|known| known.1)
    }

    /// Notes that a link may be able to move to its next state.
    pub fn mark_ending(&mut self, name: Name) {
        if let Some(link) = self.by_name.get_mut(&name) {
            enlist(&mut self.ending, &mut link.listed.ending, name);
        }
    }

    /// Whether [`next_ending`](Self::next_ending) may have a link.
    pub fn has_ending(&self) -> bool {
        !self.ending.is_empty()
    }

    /// Takes the next link that may be able to move to its next state.
    pub fn next_ending(&mut self) -> Option<Name> {
        let name = self.ending.pop_front()?;
        if let Some(link) = self.get(name) {
            link.listed.ending = false;
        }
        Some(name)
    }

    /// When [`trim`](Self::trim) next has something to do.
    pub fn trim_at(&self) -> Option<Time> {
        self.trim_at
    }

    /// Gives back the memory that has not been used for a period, if it is time to.
    #[inline]
    pub fn trim(&mut self, now: Time) {
        if self.trim_at.is_some_and(|due| due <= now) {
            self.trim_now(now);
        }
    }

    #[cold]
    fn trim_now(&mut self, now: Time) {
        // Only a link that was quiet for a whole period gives up its queues, so that steady traffic
        // allocates nothing.
        self.active.retain(|name| {
            let Some(link) = self.by_name.get_mut(name) else { return false };
            link.listed.active = std::mem::take(&mut link.listed.recent);
            if !link.listed.active {
                link.connection.trim();
            }
            link.listed.active
        });
        while self.by_row.pop_if(|row| row.is_none()).is_some() {}
        self.by_row.trim();
        self.by_name.trim();
        self.by_token.trim();
        self.timers.trim();
        let lists = [&mut self.complete, &mut self.ending, &mut self.active];
        lists.into_iter().chain(&mut self.sending).for_each(Trim::trim);
        let more = self.buffers.trim() || !self.active.is_empty();
        self.trim_at = more.then_some(now + TRIM_PERIOD);
    }
}
