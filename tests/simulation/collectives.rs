//! The collectives of an engine that is a rank of a job.

use std::task::Poll;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tickwire::sim::Collective;
use tickwire::{Error, Job};

use crate::actor::Actor;
use crate::drive::Drive;
use crate::history::{History, contents};
use crate::random::pick;

/// A rank's place in the job's sequence of collectives, which the seed fixes.
#[derive(Default)]
pub struct Collectives {
    seed: u64,
    /// How many it is to take part in.
    pub wanted: usize,
    started: usize,
    /// The one under way, and what it must give.
    running: Option<(Collective<u8>, Vec<u8>)>,
    pub failed: bool,
}

impl Collectives {
    pub fn new(seed: u64) -> Self {
        Self { seed, ..Self::default() }
    }

    /// How many have yet to end.
    pub fn open(&self) -> usize {
        self.wanted - self.started + usize::from(self.running.is_some())
    }

    pub fn abandon(&mut self) {
        (self.running, self.wanted) = (None, self.started);
    }

    fn start_next(&mut self, job: &mut Job) {
        self.started += 1;
        let random = &mut SmallRng::seed_from_u64(self.seed << 16 | self.started as u64);
        let (len, root) = (pick(random, &[0, 1, 90, 3000]), random.random_range(0..job.size()));
        let data = |rank| contents(self.started << 4 | rank, len);
        let (own, all) = (data(job.rank()), (0..job.size()).map(data));
        let sum = |left: Vec<u8>, right: Vec<u8>| {
            left.into_iter().zip(right).map(|(left, right)| left.wrapping_add(right)).collect()
        };
        self.running = Some(match random.random_range(0..4) {
            0 => (Collective::barrier(job), Vec::new()),
            1 => (Collective::broadcast(job, root, &own), data(root)),
            2 => (Collective::all_gather(job, &own), all.flatten().collect()),
            _ => (Collective::all_reduce(job, &own), all.reduce(sum).unwrap()),
        });
    }
}

impl Actor {
    /// Takes the rank's collectives as far as they go now, and says whether one has ended.
    pub fn step_collectives(&mut self, history: &mut History) -> bool {
        let (Drive::Rank(job), state) = (&mut self.engine, &mut self.collectives) else {
            return false;
        };
        if state.running.is_none() && state.started < state.wanted {
            state.start_next(job);
        }
        let Some((collective, expected)) = &mut state.running else {
            if state.failed {
                // Only a collective reads the notices of other ranks' failures.
                let later = Collective::barrier(job).step(job, u8::max);
                assert!(matches!(later, Poll::Ready(Err(_))), "a failure was forgotten");
            }
            return false;
        };
        let Poll::Ready(result) = collective.step(job, u8::wrapping_add) else { return false };
        match result {
            Ok(data) => assert!(data == *expected && !state.failed, "a collective is wrong"),
            Err(Error::Collective { .. })
                if !history.left.is_empty() || !history.parted.is_empty() =>
            {
                state.failed = true
            }
            Err(error) => panic!("a collective of rank {} failed: {error}", self.index),
        }
        state.running = None;
        history.clock += 1;
        true
    }
}
