//! The unused ranges of the pool's file: best fit, with neighbours merged.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

#[derive(Default)]
pub(super) struct FreeList {
    len_at: BTreeMap<usize, usize>,
    by_len: BTreeSet<(usize, usize)>,
    total: usize,
}

impl FreeList {
    /// How many bytes are free.
    pub(super) fn total(&self) -> usize {
        self.total
    }

    /// The offsets of the ranges that have `len` bytes.
    pub(super) fn at_least(&self, len: usize) -> impl Iterator<Item = usize> {
        self.by_len.range((len, 0)..).map(|&(_, offset)| offset)
    }

    /// The free parts of `bounds`.
    pub(super) fn within(&self, bounds: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let ranges = self.len_at.range(..bounds.end).rev().map(|(&at, &len)| at..at + len);
        ranges
            .take_while(move |range| range.end > bounds.start)
            .map(move |range| range.start.max(bounds.start)..range.end.min(bounds.end))
    }

    /// Takes `len` bytes from the shortest range that has them, and returns their offset.
    pub(super) fn take(&mut self, len: usize) -> Option<usize> {
        let &(found, offset) = self.by_len.range((len, 0)..).next()?;
        self.remove(offset, found);
        if found > len {
            self.insert(offset + len, found - len);
        }
        Some(offset)
    }

    /// Frees a range.
    pub(super) fn give(&mut self, mut offset: usize, mut len: usize) {
        if let Some(&after) = self.len_at.get(&(offset + len)) {
            self.remove(offset + len, after);
            len += after;
        }
        if let Some((&start, &before)) = self.len_at.range(..offset).next_back()
            && start + before == offset
        {
            self.remove(start, before);
            (offset, len) = (start, len + before);
        }
        self.insert(offset, len);
    }

    /// Takes out a free range, if there is one with exactly these bounds.
    pub(super) fn remove(&mut self, offset: usize, len: usize) -> bool {
        let found = self.by_len.remove(&(len, offset));
        if found {
            self.len_at.remove(&offset);
            self.total -= len;
        }
        found
    }

    fn insert(&mut self, offset: usize, len: usize) {
        self.len_at.insert(offset, len);
        self.by_len.insert((len, offset));
        self.total += len;
    }
}
