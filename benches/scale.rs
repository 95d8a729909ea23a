//! How costs grow with peers and with queue depth. Compare the figures within a group.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicIsize, Ordering};
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, Throughput};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tickwire::{Address, Config, Engine, Source, Tag};
use tickwire_components::ids::Identity;
use tickwire_engine::devices::sim::{Fabric, Model};
use tickwire_engine::{Clock, Core};
use tickwire_systems::device::Device;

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

/// Makes `count` more peers known, with addresses like those of an engine on every default device.
fn introduce(engine: &mut Engine, count: u64) {
    let model = Engine::with_config(&Config::new().set("net.include", "lo").unwrap()).unwrap();
    let sections: Vec<_> =
        model.core().devices.iter().map(|device| (device.kind(), device.address())).collect();
    let before = HEAP.0.load(Ordering::Relaxed);
    for identity in 0..count {
        engine.connect(&Address::new(Identity(identity), sections.iter().cloned()));
    }
    if count > 1000 {
        println!(
            "a known peer costs {} bytes",
            (HEAP.0.load(Ordering::Relaxed) - before) / count as isize
        );
    }
}

fn known_peers(criterion: &mut Criterion) {
    for known in [2, 100_000] {
        let (mut sender, mut receiver) = common::pair(1);
        introduce(&mut sender.engine, known - 1);
        introduce(&mut receiver.engine, known - 1);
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
                bencher.iter(|| {
                    sender.send_all(|index| depth as u64 - 1 - index);
                    while unexpected && receiver.engine.core().world.unexpected.count() < depth {
                        sender.engine.tick();
                        receiver.engine.tick();
                    }
                    receiver.receive_all(source, |index| index);
                    common::finish(&mut sender, &mut receiver, depth);
                });
            });
        }
        group.finish();
    }
}

/// A hub's time to send a message to each of its simulated peers and to receive each one's answer.
fn connected_peers(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("simulated_peers");
    for count in [10usize, 100, 1000] {
        let fabric = Fabric::new(1);
        let simulated = || {
            let (identity, clock) = (fabric.identity(), fabric.clone());
            let clock = Clock::Virtual(Box::new(move || clock.now()));
            let device = |index| Box::new(fabric.device(identity, index, Model::default())) as _;
            Engine::from_core(
                Core::with_device(Default::default(), identity, clock, device).unwrap(),
            )
        };
        let (mut hub, mut spokes) =
            (simulated(), (0..count).map(|_| simulated()).collect::<Vec<_>>());
        let peers: Vec<_> = spokes.iter().map(|spoke| hub.connect(&spoke.address())).collect();
        for engine in spokes.iter_mut().chain([&mut hub]) {
            engine.recv_many(Source::Any, Tag(0), 8, 0).unwrap();
        }
        let mut round = || {
            let (start, mut answers) = (Instant::now(), 0);
            peers.iter().for_each(|&peer| hub.send_copy(peer, Tag(0), &[0u64]).unwrap());
            let mut spent = start.elapsed();
            while answers < count {
                let start = Instant::now();
                for _ in 0..count.div_ceil(64) {
                    hub.tick();
                    answers += std::iter::from_fn(|| hub.next_completion()).count();
                }
                spent += start.elapsed();
                fabric.advance(Duration::from_millis(1));
                for spoke in &mut spokes {
                    spoke.tick();
                    if let Some(done) = spoke.next_completion() {
                        spoke.send_copy(done.result.unwrap().source, Tag(0), &[0u64]).unwrap();
                        spoke.tick();
                    }
                }
                fabric.advance(Duration::from_millis(1));
            }
            spent
        };
        round();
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
