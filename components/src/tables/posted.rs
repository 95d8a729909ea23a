//! Receives that wait for a message.
//!
//! Most programs receive in the order they post, so receives start in a plain queue. Only those
//! that a message passes over are hashed, each once. Every hashed receive is therefore older than
//! every queued one.

use super::chain::Chains;
use super::fifo::Fifo;
use super::requests::{Kind, Requests};
use crate::envelope::{ANY_SOURCE, Pattern, Status};

/// The hashed receives that share a mask and a kind of source. A message costs one look-up a class.
struct Class {
    mask: u64,
    any_source: bool,
    receives: u32,
}

/// The posted receives, by their rows in the request table.
#[derive(Default)]
pub struct Posted {
    fresh: Fifo<u32>,
    chains: Chains,
    classes: Vec<Class>,
    age: Vec<u64>,
    next_age: u64,
}

impl Posted {
    /// Adds the newest receive.
    #[inline(always)]
    pub fn push(&mut self, row: usize) {
        self.fresh.push_back(row as u32);
    }

    /// The oldest receives in order, or none if some are hashed. For a program that receives in
    /// order, matching is a walk along these.
    #[inline(always)]
    pub fn in_order(&self) -> &[u32] {
        if self.classes.is_empty() { &self.fresh } else { &[] }
    }

    /// Takes out the first `count` of the receives [in order](Self::in_order).
    #[inline(always)]
    pub fn skip(&mut self, count: usize) {
        self.fresh.skip(count);
    }

    /// Finds the oldest receive that matches, and takes it out unless it is one that stays.
    #[inline(always)]
    pub fn take(&mut self, requests: &Requests, message: &Status) -> Option<usize> {
        let stays = |row: usize| requests.state[row].kind == Kind::ReceiveMany;
        let mut oldest: Option<u32> = None;
        for class in &self.classes {
            let source = if class.any_source { ANY_SOURCE } else { message.source };
            let pattern = Pattern::new(source, message.context, message.tag, class.mask);
            let found = self.chains.oldest(&pattern, |row| requests.pattern(row as usize));
            oldest = match (oldest, found) {
                (Some(one), Some(other)) if self.age[other as usize] < self.age[one as usize] => {
                    found
                }
                _ => oldest.or(found),
            };
        }
        if let Some(row) = oldest {
            if !stays(row as usize) {
                self.unhash(requests, row as usize);
            }
            return Some(row as usize);
        }
        loop {
            let row = *self.fresh.first()? as usize;
            if requests.pattern(row).matches(message) {
                if !stays(row) {
                    self.fresh.pop_front();
                }
                return Some(row);
            }
            self.hash_oldest(requests);
        }
    }

    /// Takes out a posted receive.
    pub fn remove(&mut self, requests: &Requests, row: usize) {
        if self.fresh.last() == Some(&(row as u32)) {
            self.fresh.remove(self.fresh.len() - 1);
        } else {
            while !self.fresh.is_empty() {
                self.hash_oldest(requests);
            }
            self.unhash(requests, row);
        }
    }

    /// How many receives are posted.
    pub fn count(&self) -> usize {
        self.fresh.len() + self.classes.iter().map(|class| class.receives as usize).sum::<usize>()
    }

    #[inline(always)]
    fn hash_oldest(&mut self, requests: &Requests) {
        let Some(row) = self.fresh.pop_front() else { return };
        if self.age.len() < requests.rows() {
            self.age.resize(requests.rows(), 0);
            self.chains.neighbours.resize(requests.rows(), Default::default());
        }
        self.age[row as usize] = self.next_age;
        self.next_age += 1;
        self.chains.append(row, |row| requests.pattern(row as usize));
        let pattern = requests.pattern(row as usize);
        match self.class_of(&pattern) {
            Some(class) => self.classes[class].receives += 1,
            None => {
                let any_source = pattern.source == ANY_SOURCE;
                self.classes.push(Class { mask: pattern.mask, any_source, receives: 1 });
            }
        }
    }

    #[inline(always)]
    fn unhash(&mut self, requests: &Requests, row: usize) {
        let pattern = requests.pattern(row);
        self.chains.remove(row as u32, &pattern);
        let class = self.class_of(&pattern).expect("a hashed receive has a class");
        self.classes[class].receives -= 1;
        if self.classes[class].receives == 0 {
            self.classes.swap_remove(class);
        }
    }

    #[inline(always)]
    fn class_of(&self, pattern: &Pattern) -> Option<usize> {
        let key = (pattern.mask, pattern.source == ANY_SOURCE);
        self.classes.iter().position(|class| (class.mask, class.any_source) == key)
    }
}
