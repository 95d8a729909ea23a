//! How costs grow with peers and with queue depth. Compare the figures within a group.

mod common;
mod scaling;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicIsize, Ordering};
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, Throughput};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tickwire::{Config, Engine, Source, Tag};

/// Counts the bytes that are allocated.
struct Counting(AtomicIsize);

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size() as isize, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size() as isize, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static HEAP: Counting = Counting(AtomicIsize::new(0));

fn known_peers(criterion: &mut Criterion) {
    for known in [2, 100_000] {
        let (mut sender, mut receiver) = common::pair(1);
        scaling::introduce(&mut sender.engine, known - 1);
        let before = HEAP.0.load(Ordering::Relaxed);
        scaling::introduce(&mut receiver.engine, known - 1);
        if known > 2 {
            let each = (HEAP.0.load(Ordering::Relaxed) - before) / known as isize;
            println!("a known peer costs {each} bytes");
        }
        criterion.bench_function(&format!("idle_tick/{known}"), |bencher| {
            bencher.iter(|| sender.engine.tick())
        });
        criterion.bench_function(&format!("one_busy_peer/{known}"), |bencher| {
            bencher.iter(|| {
                receiver.receive_all(receiver.peer.into(), |_| 0);
                sender.send_all(|_| 0);
                common::finish(&mut sender, &mut receiver, 1);
            });
        });
    }
}

/// Prints the heap that a hub holds for each peer that it has exchanged a message with.
fn connected_cost(device: &str) {
    const PEERS: usize = 64;
    let config = Config::new().set("device.include", device).unwrap();
    let open = || Engine::with_config(&config.clone().set("net.include", "lo").unwrap()).unwrap();
    let held_by_hub_of = |count| {
        let (mut hub, mut spokes) = (open(), Vec::from_iter((0..count).map(|_| open())));
        for spoke in &mut spokes {
            let peers = (hub.connect(&spoke.address()), spoke.connect(&hub.address()));
            for (engine, peer) in [(&mut hub, peers.0), (&mut *spoke, peers.1)] {
                engine.recv(peer, Tag(0), vec![0u64], 0).unwrap();
                engine.send(peer, Tag(0), vec![0u64], 0).unwrap();
            }
            let mut taken = 0;
            while taken < 4 {
                for engine in [&mut hub, &mut *spoke] {
                    engine.tick();
                    taken += engine.take_completions(|done| _ = done.result.unwrap());
                }
            }
        }
        let before = HEAP.0.load(Ordering::Relaxed);
        drop(hub);
        before - HEAP.0.load(Ordering::Relaxed)
    };
    let each = (held_by_hub_of(2 * PEERS) - held_by_hub_of(PEERS)) / PEERS as isize;
    println!("a peer connected by {device} costs {each} bytes of heap");
}

/// Messages in the reverse of their receives' order, arriving after those receives or before.
fn depth(criterion: &mut Criterion) {
    for (name, any, unexpected) in
        [("posted", false, false), ("posted_any_source", true, false), ("unexpected", false, true)]
    {
        let mut group = criterion.benchmark_group(name);
        for depth in [100, 1000, 10_000, 100_000] {
            let (mut sender, mut receiver) = common::pair(depth);
            let source = if any { Source::Any } else { receiver.peer.into() };
            group.throughput(Throughput::Elements(depth as u64));
            group.bench_function(BenchmarkId::from_parameter(depth), |bencher| {
                bencher.iter(|| scaling::reversed(&mut sender, &mut receiver, source, unexpected));
            });
        }
        group.finish();
    }
}

/// A hub's time to send a message to each of its simulated peers and to receive each one's answer.
fn connected_peers(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("simulated_peers");
    for count in [10usize, 100, 1000] {
        let mut star = scaling::Star::new(count);
        let mut round = || {
            let mut spent = Duration::ZERO;
            star.round(|work| {
                let start = Instant::now();
                work();
                spent += start.elapsed();
            });
            spent
        };
        group.throughput(Throughput::Elements(count as u64));
        group.bench_function(BenchmarkId::from_parameter(count), |bencher| {
            bencher.iter_custom(|rounds| (0..rounds).map(|_| round()).sum());
        });
    }
    group.finish();
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    ["shm", "udp"].into_iter().for_each(connected_cost);
    known_peers(&mut criterion);
    depth(&mut criterion);
    connected_peers(&mut criterion);
    criterion.final_summary();
}
