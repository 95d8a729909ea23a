//! Short exchanges on random terms over random networks. `SIMULATION_RUNS` and `SIMULATION_SEED` choose
//! the seeds, as they do for the simulation of whole engines.

use std::panic::catch_unwind;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::bottleneck::{Network, Simulation, terms};
use crate::devices::datagram::reliable::{MIN_DATAGRAM_BYTES, Terms};

const QUICK_RUNS: u64 = 100;

fn pick<T: Copy>(random: &mut SmallRng, choices: &[T]) -> T {
    *choices.choose(random).unwrap()
}

/// The simulation checks each frame on arrival, so only the counts are left to check.
fn exchange(seed: u64) {
    let random = &mut SmallRng::seed_from_u64(!seed);
    let terms = Terms {
        datagram_bytes: pick(random, &[MIN_DATAGRAM_BYTES, 1472, 8972]),
        max_flight_bytes: pick(random, &[1, 4000, 64 << 10, 4 << 20]),
        checksum: random.random(),
        retransmit_timeout: Duration::from_micros(pick(random, &[50, 1000, 30_000])),
        ..terms()
    };
    let network = Network {
        bytes_per_microsecond: pick(random, &[12, 1250]),
        queue_bytes: pick(random, &[0, 10_000, 1 << 20]),
        delay: Duration::from_micros(pick(random, &[0, 20, 5000])),
        jitter: Duration::from_micros(pick(random, &[0, 30, 3000])),
        loss: pick(random, &[0.0, 0.01, 0.1, 0.4]),
        duplication: pick(random, &[0.0, 0.2]),
        corruption: if terms.checksum { pick(random, &[0.0, 0.1]) } else { 0.0 },
        mtu: pick(random, &[usize::MAX, usize::MAX, 1300, MIN_DATAGRAM_BYTES]),
    };
    let mut simulation = Simulation::new(seed, pick(random, &[1, 1, 2]), &terms, network.clone());
    let mut counts = Vec::new();
    for end in &mut simulation.ends {
        end.backlog = [(pick(random, &[0, 3, 20, 80]), 300), (pick(random, &[0, 1, 4]), 20_000)]
            .map(|(count, most)| (0..count).map(|_| random.random_range(0..=most)).collect());
        counts.push(end.backlog.each_ref().map(Vec::len));
    }
    if random.random_bool(0.2) {
        simulation.run(Duration::from_micros(random.random_range(0..200)));
        simulation.network.loss = 1.0;
        simulation.run(Duration::from_millis(random.random_range(0..3000)));
        simulation.network.loss = network.loss;
    }
    let ended = simulation.run(Duration::from_secs(3600));
    assert!(ended, "it never ends: {terms:?} {network:?} {:?}", simulation.counters);
    for (index, end) in simulation.ends.iter().enumerate() {
        assert_eq!(end.received, counts[index ^ 1]);
        assert!(end.connection.is_drained());
    }
}

#[test]
fn frames_arrive_once_whole_and_in_order() {
    let variable = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let first = variable("SIMULATION_SEED");
    let runs = variable("SIMULATION_RUNS").unwrap_or(if first.is_some() { 1 } else { QUICK_RUNS });
    let seeds = (first.unwrap_or(0)..).take(runs as usize);
    let fails = |&seed: &u64| catch_unwind(|| exchange(seed)).is_err();
    let failed: Vec<u64> = seeds.filter(fails).take(8).collect();
    assert!(failed.is_empty(), "to replay, set SIMULATION_SEED to one of {failed:?}");
}
