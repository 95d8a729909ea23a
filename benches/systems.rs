//! Each system's time for a batch of 64 eight-byte messages, with one reading of the clock included.

mod common;

use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput};
use tickwire::sim::Internals;
use tickwire_engine::Parts;
use tickwire_engine::devices::AnyDevice;
use tickwire_engine::memory::Pool;
use tickwire_systems::protocol::slow_path;
use tickwire_systems::world::World;
use tickwire_systems::{coalesce, credit_update, matching, poll_cq, post_sends, refill_srq};

const BATCH: usize = 64;

type System = fn(&mut World, &mut [AnyDevice], &mut Pool);

/// Each system's name, whether its work is at the sender, and how to run it.
const SYSTEMS: [(&str, bool, System); 6] = [
    ("poll_cq", false, |world, devices, _| {
        poll_cq::run(devices, &mut world.batch, &mut world.work)
    }),
    ("match", false, |world, devices, pool| {
        while let Some(frame) = matching::run(world.into()) {
            slow_path::receive(world, devices, pool, frame);
        }
    }),
    ("credit_update", false, |world, _, _| {
        let World { batch, queue_pairs, endpoints, vbufs, work, .. } = world;
        credit_update::run(batch, queue_pairs, endpoints, vbufs, work);
    }),
    ("coalesce", true, |world, devices, _| {
        while let Some(peer) = coalesce::run(world.into(), devices) {
            slow_path::send(world, devices, peer);
        }
    }),
    ("post_sends", true, |world, devices, _| {
        post_sends::run(devices, &mut world.work, &mut world.counters.post);
    }),
    ("refill_srq", false, |world, devices, _| {
        let World { batch, queue_pairs, endpoints, work, counters, .. } = world;
        refill_srq::run(devices, batch, queue_pairs, endpoints, work, counters);
    }),
];

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("system");
    group.throughput(Throughput::Elements(BATCH as u64));
    let (mut sender, mut receiver) = common::pair(BATCH);
    for (timed, at_sender, _) in SYSTEMS {
        let mut batch = || {
            let mut spent = Duration::ZERO;
            receiver.receive_all(receiver.peer.into(), |_| 0);
            sender.send_all(|_| 0);
            for (end, sends) in [(&mut sender, true), (&mut receiver, false)] {
                for (name, _, system) in SYSTEMS {
                    let start = (name == timed && sends == at_sender).then(Instant::now);
                    // SAFETY: this runs the systems, in a tick's order.
                    let Parts { world, devices, pool } = unsafe { end.engine.core_mut() }.parts();
                    system(world, devices, pool);
                    spent += start.map_or(Duration::ZERO, |start| start.elapsed());
                }
            }
            common::finish(&mut sender, &mut receiver, BATCH);
            spent
        };
        group.bench_function(timed, |bencher| {
            bencher.iter_custom(|batches| (0..batches).map(|_| batch()).sum())
        });
    }
    group.finish();
    criterion.final_summary();
}
