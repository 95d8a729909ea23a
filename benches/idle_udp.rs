//! What an idle `udp` device, with a live link, adds to 8-byte latency on shared memory.
//!
//! `cargo bench --bench idle_udp` alternates rounds with and without it on two pinned threads.
//! With the argument `shm` or `shm,udp`, one thread instead plays both ends inside `counted`, for
//! `valgrind --tool=callgrind --toggle-collect='idle_udp::counted*'` and `strace -c`.

#[path = "common/connect.rs"]
mod connect;

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tickwire::{Address, Config, Engine, Peer, Source, Tag};

const ROUNDS: usize = 101;
const TRIPS: u32 = 20_000;
const BALL: Tag = Tag(1);

fn open(devices: &str) -> Engine {
    let config = Config::new().set("device.include", devices).unwrap();
    Engine::with_config(&config.set("net.include", "lo").unwrap()).unwrap()
}

/// An engine and, if it has `udp`, a peer that has used that once and then fallen silent.
fn idle(devices: &str) -> (Engine, Option<Engine>) {
    let mut engine = open(devices);
    let silent = devices.contains("udp").then(|| {
        let mut silent = open("udp");
        let peer = silent.connect(&engine.address());
        silent.send_blocking(peer, BALL, &[0u64]).unwrap();
        let source = engine.recv_blocking(Source::Any, BALL, &mut [0u64]).unwrap().source;
        assert_eq!(engine.device(source), Some("udp"));
        silent
    });
    let start = Instant::now();
    while start.elapsed() < Duration::from_millis(15) {
        engine.tick();
    }
    (engine, silent)
}

fn play(engine: &mut Engine, peer: Peer, serves: bool, trips: u32) {
    for turn in 0..2 * trips {
        if (turn % 2 == 0) == serves {
            engine.send_blocking(peer, BALL, &[0u64]).unwrap();
        } else {
            engine.recv_blocking(peer, BALL, &mut [0u64]).unwrap();
        }
    }
}

/// One end's nanoseconds a message in each round, without `udp` and with it. Housekeeping threads
/// share the end's core, as under `tickwire run`.
fn end(core: usize, serves: bool, line: (Sender<Address>, Receiver<Address>)) -> Vec<[f64; 2]> {
    let mut cores = CpuSet::new();
    cores.set(core);
    sched_setaffinity(None, &cores).unwrap();
    let time = |devices| {
        let (mut engine, _silent) = idle(devices);
        line.0.send(engine.address()).unwrap();
        let peer = engine.connect(&line.1.recv().unwrap());
        play(&mut engine, peer, serves, TRIPS / 4);
        assert_eq!(engine.device(peer), Some("shm"));
        let start = Instant::now();
        play(&mut engine, peer, serves, TRIPS);
        let nanos = start.elapsed().as_secs_f64() * 1e9 / f64::from(2 * TRIPS);
        // Neither end leaves while the other is timing.
        play(&mut engine, peer, !serves, 1);
        nanos
    };
    (0..ROUNDS).map(|_| ["shm", "shm,udp"].map(time)).collect()
}

#[inline(never)]
fn counted(ends: &mut [(&mut Engine, Peer); 2], trips: u32) {
    for _ in 0..2 * trips {
        let [(from, to_peer), (to, from_peer)] = ends;
        from.send_blocking(*to_peer, BALL, &[0u64]).unwrap();
        to.recv_blocking(*from_peer, BALL, &mut [0u64]).unwrap();
        ends.swap(0, 1);
    }
}

fn count(devices: &str) {
    let [(mut one, _first), (mut other, _second)] = [devices; 2].map(idle);
    let peers = connect::connect(&mut one, &mut other);
    counted(&mut [(&mut one, peers.0), (&mut other, peers.1)], TRIPS);
    println!("{} messages", 2 * TRIPS);
}

fn main() {
    if let Some(devices) = std::env::args().nth(1).filter(|word| word.starts_with("shm")) {
        return count(&devices);
    }
    let allowed = sched_getaffinity(None).unwrap();
    let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    let [first, second] = [(); 2].map(|()| cores.next().expect("it needs two cores"));
    let ((there, from_here), (back, from_there)) = (channel(), channel());
    let other = std::thread::spawn(move || end(second, false, (back, from_here)));
    let rounds = end(first, true, (there, from_there));
    other.join().unwrap();
    let mut ratios: Vec<f64> = rounds.iter().map(|[without, with]| with / without).collect();
    ratios.sort_by(f64::total_cmp);
    let [low, median, high] = [1, 2, 3].map(|quarter| ratios[ROUNDS * quarter / 4]);
    println!("with idle udp / without: median {median:.3}, quartiles {low:.3} and {high:.3}");
}
