//! Each system's time for a batch of 64 eight-byte messages, with one reading of the clock included.

mod common;

use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput};
use tickwire::sim::Internals;
use tickwire_engine::Core;
use tickwire_systems::{coalesce, credit_update, matching, poll_cq, post_sends, refill_srq};

const BATCH: usize = 64;

type System = fn(&mut Core);

/// Each system's name, whether its work is at the sender, and how to run it.
const SYSTEMS: [(&str, bool, System); 6] = [
    ("poll_cq", false, |core| {
        poll_cq::run(&mut core.world, &mut core.devices, core.wake.take_raised(), None)
    }),
    ("match", false, |core| matching::run(&mut core.world, &mut core.devices, &mut core.pool)),
    ("credit_update", false, |core| credit_update::run(&mut core.world)),
    ("coalesce", true, |core| coalesce::run(&mut core.world, &mut core.devices)),
    ("post_sends", true, |core| post_sends::run(&mut core.world, &mut core.devices)),
    ("refill_srq", false, |core| refill_srq::run(&mut core.world, &mut core.devices)),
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
                    system(unsafe { end.engine.core_mut() });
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
