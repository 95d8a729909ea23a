//! Who sends what to whom in each round of a collective. Pure arithmetic.
//!
//! Two properties make failures reach every rank. Partners are always [`Ring::neighbours`], and no rank
//! finishes before it has heard, directly or not, from all the others.

use crate::Job;

/// A rank's place among the ranks of its job, which are counted round a ring.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ring {
    pub(super) rank: usize,
    pub(super) size: usize,
}

impl Ring {
    pub(super) fn of(job: &Job) -> Self {
        Self { rank: job.rank(), size: job.size() }
    }

    /// The rank `distance` places up.
    pub(super) fn above(self, distance: usize) -> usize {
        (self.rank + distance) % self.size
    }

    pub(super) fn below(self, distance: usize) -> usize {
        self.above(self.size - distance)
    }

    /// The powers of two below `size`: one for each round of a phase.
    fn distances(self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.size.next_power_of_two().ilog2()).map(|power| 1 << power)
    }

    /// The ranks at a power of two's distance either way, once each.
    pub(super) fn neighbours(self) -> Vec<usize> {
        let mut ranks: Vec<_> = self
            .distances()
            .flat_map(|distance| [self.above(distance), self.below(distance)])
            .collect();
        ranks.sort_unstable();
        ranks.dedup();
        ranks
    }
}

/// The first `blocks` blocks that a rank holds, going to or coming from `rank`. A block is one rank's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Transfer {
    pub(super) rank: usize,
    pub(super) blocks: usize,
}

/// What becomes of the data received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Keep {
    Append,
    Replace,
    /// It comes from higher ranks than what is held, so it is the operator's right side.
    Combine,
}

/// One round. A send is received in the round of the same number.
#[derive(Clone, Copy, Debug)]
pub(super) struct Round {
    pub(super) send: Option<Transfer>,
    pub(super) receive: Option<Transfer>,
    pub(super) keep: Keep,
}

/// The dissemination barrier.
pub(super) fn barrier(ring: Ring) -> Vec<Round> {
    shift(ring, |_| 0).collect()
}

/// Bruck's algorithm, which leaves each rank with all the blocks in ring order, its own first.
pub(super) fn all_gather(ring: Ring) -> Vec<Round> {
    shift(ring, |distance| distance.min(ring.size - distance)).collect()
}

/// A binomial tree, then a barrier: a leaf's failure must reach the root too.
pub(super) fn broadcast(ring: Ring, root: usize) -> Vec<Round> {
    down_the_tree(ring, root).chain(shift(ring, |_| 0)).collect()
}

/// Up a binomial tree and down again. Only rank 0 computes the result, so every rank gets the same bits.
pub(super) fn all_reduce(ring: Ring) -> Vec<Round> {
    let up = ring.distances().map(|distance| {
        let (parent, child) = edge(ring, 0, distance);
        Round { send: parent, receive: child, keep: Keep::Combine }
    });
    up.chain(down_the_tree(ring, 0)).collect()
}

fn shift(ring: Ring, blocks: impl Fn(usize) -> usize) -> impl Iterator<Item = Round> {
    ring.distances().map(move |distance| Round {
        send: Some(Transfer { rank: ring.below(distance), blocks: blocks(distance) }),
        receive: Some(Transfer { rank: ring.above(distance), blocks: blocks(distance) }),
        keep: Keep::Append,
    })
}

fn down_the_tree(ring: Ring, root: usize) -> impl Iterator<Item = Round> {
    ring.distances().rev().map(move |distance| {
        let (parent, child) = edge(ring, root, distance);
        Round { send: child, receive: parent, keep: Keep::Replace }
    })
}

/// This rank's parent or child at `distance` in the binomial tree of `root`, if it has one.
fn edge(ring: Ring, root: usize, distance: usize) -> (Option<Transfer>, Option<Transfer>) {
    let from_root = ring.below(root);
    let is_child = from_root % (2 * distance) == distance;
    let is_parent = from_root.is_multiple_of(2 * distance) && from_root + distance < ring.size;
    (
        is_child.then(|| Transfer { rank: ring.below(distance), blocks: 1 }),
        is_parent.then(|| Transfer { rank: ring.above(distance), blocks: 1 }),
    )
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// A block, as the list of the ranks whose data went into it, in order.
    type Block = Vec<usize>;

    /// Plays a schedule in lockstep, checks what holds for all of them, and returns each rank's blocks.
    fn play(size: usize, schedule: impl Fn(Ring) -> Vec<Round>) -> Vec<Vec<Block>> {
        let rounds: Vec<_> = (0..size).map(|rank| schedule(Ring { rank, size })).collect();
        assert!(rounds[0].len() as f64 <= 2.0 * (size as f64).log2().ceil());
        let mut held: Vec<_> = (0..size).map(|rank| vec![vec![rank]]).collect();
        let mut heard_from: Vec<_> = (0..size).map(|rank| BTreeSet::from([rank])).collect();
        for (number, _) in rounds[0].iter().enumerate() {
            let (held_before, heard_before) = (held.clone(), heard_from.clone());
            for rank in 0..size {
                let round = rounds[rank][number];
                if let Some(send) = round.send {
                    assert_eq!(rounds[send.rank][number].receive, Some(Transfer { rank, ..send }));
                }
                let Some(receive) = round.receive else { continue };
                assert_eq!(rounds[receive.rank][number].send, Some(Transfer { rank, ..receive }));
                assert!(Ring { rank, size }.neighbours().contains(&receive.rank));
                heard_from[rank].extend(&heard_before[receive.rank]);
                let blocks = &held_before[receive.rank][..receive.blocks];
                match round.keep {
                    Keep::Append => held[rank].extend_from_slice(blocks),
                    Keep::Replace => held[rank] = blocks.to_vec(),
                    Keep::Combine => held[rank][0].extend(&blocks[0]),
                }
            }
        }
        assert!(heard_from.iter().all(|ranks| ranks.len() == size));
        held
    }

    #[test]
    fn every_schedule_is_right_at_every_size() {
        for size in 1..=35 {
            play(size, barrier);
            for root in [0, size / 3, size - 1] {
                assert_eq!(play(size, |ring| broadcast(ring, root)), vec![[[root]]; size]);
            }
            assert_eq!(play(size, all_reduce), vec![[Vec::from_iter(0..size)]; size]);
            for (rank, blocks) in play(size, all_gather).into_iter().enumerate() {
                assert_eq!(blocks.concat(), Vec::from_iter((rank..size).chain(0..rank)));
            }
        }
    }
}
