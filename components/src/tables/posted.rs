//! Receives that wait for a message.
//!
//! Most programs receive in the order they post, so receives start in a plain queue. Only those
//! that a message passes over are hashed, each once. Every hashed receive is therefore older than
//! every queued one.

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::chain::Chains;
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
    fresh: VecDeque<u32>,
    chains: Chains,
    classes: SmallVec<[Class; 2]>,
    age: Vec<u64>,
    next_age: u64,
}

impl Posted {
    /// Adds the newest receive.
    #[inline]
    pub fn push(&mut self, row: usize) {
        self.fresh.push_back(row as u32);
    }

    /// Takes the oldest receive if it is a plain one that matches. This is the whole of matching
    /// for a program that receives in order.
    #[inline(always)]
    pub fn take_next(&mut self, requests: &Requests, message: &Status) -> Option<usize> {
        let row = *self.fresh.front()? as usize;
        let plain = self.classes.is_empty() && requests.state[row].kind == Kind::Receive;
        (plain && requests.pattern(row).matches(message)).then(|| {
            self.fresh.pop_front();
            row
        })
    }

    /// Finds the oldest receive that matches, and takes it out unless it is one that stays.
    pub fn take(&mut self, requests: &Requests, message: &Status) -> Option<usize> {
        let stays = |row: usize| requests.state[row].kind == Kind::ReceiveMany;
        let candidates = self.classes.iter().filter_map(|class| {
            let source = if class.any_source { ANY_SOURCE } else { message.source };
            let pattern = Pattern::new(source, message.context, message.tag, class.mask);
            self.chains.oldest(&pattern, |row| requests.pattern(row as usize))
        });
        let older =
            |one: u32, other: u32| std::cmp::min_by_key(one, other, |&row| self.age[row as usize]);
        if let Some(row) = candidates.reduce(older) {
            if !stays(row as usize) {
                self.unhash(requests, row as usize);
            }
            return Some(row as usize);
        }
        loop {
            let row = *self.fresh.front()? as usize;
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
        if self.fresh.pop_back_if(|newest| *newest as usize == row).is_none() {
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

    #[inline]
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

    #[inline]
    fn unhash(&mut self, requests: &Requests, row: usize) {
        let pattern = requests.pattern(row);
        self.chains.remove(row as u32, &pattern);
        let class = self.class_of(&pattern).expect("a hashed receive has a class");
        self.classes[class].receives -= 1;
        if self.classes[class].receives == 0 {
            self.classes.swap_remove(class);
        }
    }

    #[inline]
    fn class_of(&self, pattern: &Pattern) -> Option<usize> {
        let key = (pattern.mask, pattern.source == ANY_SOURCE);
        self.classes.iter().position(|class| (class.mask, class.any_source) == key)
    }
}
