//! Sends to oneself through a progress thread, beside what they are measured against: a cache line
//! that changes cores, the inline engine, and two threads that share one under a `Mutex`.
//!
//! It needs two cores. `cargo bench --bench progress -- ratios` alternates the sides and prints the
//! ratios of their medians; without that word, criterion times each on its own.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use criterion::Criterion;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tickwire::{Config, Engine, Handle, Payload, Peer, Progress, Tag};

/// Messages in flight in the pipelined workloads.
const WINDOW: u64 = 256;

/// Times this many steps, on these two cores.
type Workload = fn(u64, [usize; 2]) -> Duration;

/// Keeps a window of messages in flight, each with a send and a receive that have completions.
macro_rules! stream {
    ($driver:ident, $me:ident, $messages:ident, $idle:block) => {{
        let mut buffers: Vec<Payload> = (0..2 * WINDOW).map(|_| vec![0u64].into()).collect();
        let (start, mut posted, mut completions) = (Instant::now(), 0, 0);
        while completions < 2 * $messages {
            while posted < $messages && buffers.len() >= 2 {
                $driver.recv($me, Tag(1), buffers.pop().unwrap(), 0).unwrap();
                $driver.send($me, Tag(1), buffers.pop().unwrap(), 0).unwrap();
                posted += 1;
            }
            $idle
            while let Some(done) = $driver.next_completion() {
                assert!(done.result.is_ok());
                buffers.push(done.buffer);
                completions += 1;
            }
        }
        start.elapsed()
    }};
}

const WORKLOADS: [(&str, Workload); 7] = [
    ("one_cache_line", one_cache_line),
    ("round_trip", |trips, cores| through_thread(cores, true, |to| round_trips(to, trips))),
    ("round_trip_never_sleeping", |trips, cores| {
        through_thread(cores, false, |to| round_trips(to, trips))
    }),
    ("round_trip_future", future_round_trips),
    ("pipelined_thread", |messages, cores| {
        through_thread(cores, true, |(handle, me)| stream!(handle, me, messages, {}))
    }),
    ("pipelined_inline", pipelined_inline),
    ("pipelined_mutex", pipelined_mutex),
];

fn pin(cores: &[usize]) {
    let mut set = CpuSet::new();
    cores.iter().for_each(|&core| set.set(core));
    sched_setaffinity(None, &set).unwrap();
}

/// An engine that is connected to itself.
fn looped(config: Config) -> (Engine, Peer) {
    let mut engine = Engine::with_config(&config.set("device.include", "shm").unwrap()).unwrap();
    let me = engine.connect(&engine.address());
    engine.flush_blocking(me).unwrap();
    (engine, me)
}

fn start(cores: [usize; 2], sleep: bool) -> (Progress, Peer) {
    pin(&cores);
    let config = Config::new().set("thread.core", cores[1]).unwrap();
    let (engine, me) = looped(config.set("wait.sleep", sleep).unwrap());
    let progress = Progress::start(engine).unwrap();
    pin(&cores[..1]);
    (progress, me)
}

fn through_thread(
    cores: [usize; 2],
    sleep: bool,
    run: impl FnOnce((&mut Handle, Peer)) -> Duration,
) -> Duration {
    let (progress, me) = start(cores, sleep);
    run((&mut progress.handle(), me))
}

/// One move of the line: half a round trip.
fn one_cache_line(moves: u64, cores: [usize; 2]) -> Duration {
    #[repr(align(128))]
    struct Line(AtomicU64);
    let line = &Line(AtomicU64::new(0));
    let play = move |side: usize| {
        pin(&cores[side..=side]);
        for turn in (side as u64..moves).step_by(2) {
            while line.0.load(Ordering::Acquire) != turn {}
            line.0.store(turn + 1, Ordering::Release);
        }
    };
    thread::scope(|scope| {
        pin(&cores);
        scope.spawn(move || play(1));
        let start = Instant::now();
        play(0);
        start.elapsed()
    })
}

/// From posting a send until its message is back in a receive, which was posted a trip ahead.
fn round_trips((handle, me): (&mut Handle, Peer), trips: u64) -> Duration {
    let mut spare = Payload::from(vec![0u64]);
    handle.recv(me, Tag(1), vec![0u64], 0).unwrap();
    let start = Instant::now();
    for trip in 0..trips {
        handle.send_copy(me, Tag(1), &[trip]).unwrap();
        handle.recv(me, Tag(1), spare, 0).unwrap();
        let done = handle.wait_completion(None).unwrap();
        assert!(done.result.is_ok());
        spare = done.buffer;
    }
    start.elapsed()
}

/// The executor parks between polls, so this includes the kernel's wake-up.
fn future_round_trips(trips: u64, cores: [usize; 2]) -> Duration {
    let (progress, me) = start(cores, true);
    let (wire, start) = (progress.async_handle(), Instant::now());
    pollster::block_on(async {
        for trip in 0..trips {
            let receive = wire.recv(me, Tag(1), vec![0u64]);
            let send = wire.send(me, Tag(1), vec![trip]);
            receive.await.result.and(send.await.result).unwrap();
        }
    });
    start.elapsed()
}

fn pipelined_inline(messages: u64, cores: [usize; 2]) -> Duration {
    pin(&cores[..1]);
    let (mut engine, me) = looped(Config::new());
    stream!(engine, me, messages, { engine.tick() })
}

/// Both threads post, tick and reap, and hold the lock for one call at a time.
fn pipelined_mutex(messages: u64, cores: [usize; 2]) -> Duration {
    let (engine, me) = looped(Config::new());
    let (engine, completions) = (&Mutex::new(engine), 2 * messages);
    let (posted, taken) = (&AtomicU64::new(0), &AtomicU64::new(0));
    let work = move |side: usize| {
        pin(&cores[side..=side]);
        let mut buffers: Vec<Payload> = (0..WINDOW).map(|_| vec![0u64].into()).collect();
        while taken.load(Ordering::Relaxed) < completions {
            let batch = buffers.len() as u64 / 2;
            let first = posted.fetch_add(batch, Ordering::Relaxed);
            for _ in first..messages.min(first + batch) {
                engine.lock().unwrap().recv(me, Tag(1), buffers.pop().unwrap(), 0).unwrap();
                engine.lock().unwrap().send(me, Tag(1), buffers.pop().unwrap(), 0).unwrap();
            }
            engine.lock().unwrap().tick();
            let next = || engine.lock().unwrap().next_completion();
            let before = buffers.len();
            buffers.extend(std::iter::from_fn(next).map(|done| done.buffer));
            taken.fetch_add((buffers.len() - before) as u64, Ordering::Relaxed);
        }
    };
    thread::scope(|scope| {
        pin(&cores);
        scope.spawn(move || work(1));
        let start = Instant::now();
        work(0);
        start.elapsed()
    })
}

fn print_ratios(cores: [usize; 2]) {
    const ROUNDS: usize = 15;
    let mut samples = WORKLOADS.map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for ((name, workload), samples) in WORKLOADS.iter().zip(&mut samples) {
            let steps = match *name {
                "round_trip_future" => 2000,
                name if name.starts_with("round_trip") => 100_000,
                _ => 500_000,
            };
            samples.push(workload(steps, cores).as_secs_f64() * 1e9 / steps as f64);
        }
    }
    let medians = samples.each_mut().map(|samples| {
        samples.sort_by(f64::total_cmp);
        samples[ROUNDS / 2]
    });
    for (((name, _), median), samples) in WORKLOADS.iter().zip(medians).zip(&samples) {
        println!("{name:<26} {median:>8.1} ns  ({:.1} to {:.1})", samples[0], samples[ROUNDS - 1]);
    }
    let [line, trip, never_sleeping, _, thread, inline, mutex] = medians;
    println!("round trip / one cache line     {:.2}", trip / line);
    println!("round trip / never sleeping     {:.2}", trip / never_sleeping);
    println!("thread's rate / inline rate     {:.2}", inline / thread);
    println!("thread's rate / rate under lock {:.2}", mutex / thread);
}

fn main() {
    let allowed = sched_getaffinity(None).unwrap();
    let mut allowed = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    let cores = [(); 2].map(|()| allowed.next().expect("this benchmark needs two cores"));
    if std::env::args().any(|argument| argument == "ratios") {
        return print_ratios(cores);
    }
    let mut criterion = Criterion::default().configure_from_args();
    for (name, workload) in WORKLOADS {
        criterion
            .bench_function(name, |bencher| bencher.iter_custom(|steps| workload(steps, cores)));
    }
    criterion.final_summary();
}
