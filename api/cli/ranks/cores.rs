//! Deals the cores that this process may use out to ranks.

use std::num::NonZeroUsize;

use rustix::thread::{CpuSet, sched_getaffinity};
use tickwire_engine::progress::CoreClaims;

pub struct Cores {
    /// In the order in which they are dealt.
    allowed: Vec<usize>,
    per_rank: usize,
}

impl Cores {
    pub fn allowed(per_rank: NonZeroUsize) -> Result<Self, String> {
        let set = sched_getaffinity(None)
            .map_err(|error| format!("cannot read the allowed cores: {error}"))?;
        let mut allowed: Vec<usize> =
            (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect();
        if per_rank.get() > allowed.len() {
            return Err(format!(
                "--cores-per-rank is {per_rank}, but the allowed cores are {allowed:?}"
            ));
        }
        // Two spinning ranks on one physical core halve each other's speed, so second threads go last.
        allowed.sort_by_cached_key(|&core| first_sibling(core).is_some_and(|first| first != core));
        Ok(Self { allowed, per_rank: per_rank.get() })
    }

    /// Puts first the cores that the fewest other jobs and progress threads have taken, and claims those
    /// that `ranks` ranks will get.
    pub fn claim(&mut self, ranks: u32) -> CoreClaims {
        let claims = CoreClaims::take_turn();
        // The sort is stable, so among equals second threads stay last.
        self.allowed.sort_by_cached_key(|&core| claims.load(core));
        claims.claim(&self.allowed[..self.allowed.len().min(ranks as usize * self.per_rank)]);
        claims
    }

    pub fn of_rank(&self, rank: u32) -> CpuSet {
        let mut set = CpuSet::new();
        let first = rank as usize * self.per_rank;
        (first..first + self.per_rank)
            .for_each(|index| set.set(self.allowed[index % self.allowed.len()]));
        set
    }
}

/// The lowest-numbered hardware thread of the physical core that `core` is on.
fn first_sibling(core: usize) -> Option<usize> {
    let siblings = std::fs::read_to_string(format!(
        "/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list"
    ))
    .ok()?;
    siblings.trim().split([',', '-']).next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_take_turns_through_the_allowed_cores_and_wrap() {
        let cores = Cores { allowed: vec![2, 3, 8, 9, 11], per_rank: 2 };
        let dealt = [0, 1, 2, 3].map(|rank| {
            (0..16).filter(|&core| cores.of_rank(rank).is_set(core)).collect::<Vec<_>>()
        });
        assert_eq!(dealt, [[2, 3], [8, 9], [2, 11], [3, 8]]);
    }
}
