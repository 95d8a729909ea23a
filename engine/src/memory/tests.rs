use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tickwire_components::error::Error;
use tickwire_components::memory::{Buffer, Carried, Payload, RegionInfo};

use super::Pool;
use super::sweeper::Sweeper;
use crate::config::{Config, Resolve};
use crate::housekeeping::Next;

const MIB: usize = 1 << 20;

fn pool(initial: &str, increment: &str, max: &str) -> Pool {
    let set = |config: Config, (name, value)| config.set(name, value).unwrap();
    let values = [("pool.initial", initial), ("pool.increment", increment), ("pool.max", max)];
    Pool::new(&values.into_iter().fold(Config::new(), set).resolve().unwrap().pool).unwrap()
}

#[test]
fn it_grows_by_its_increment_and_pushes_back_at_its_maximum() {
    let mut pool = pool("8K", "16K", "32K");
    assert_eq!(pool.usage(), (0, 0));
    let mut held = Vec::new();
    for mapped in [8, 8, 24, 24, 24, 24, 32, 32] {
        held.push(pool.allocate(4096).unwrap());
        assert_eq!(pool.usage(), (mapped << 10, held.len() * 4096));
    }
    assert_eq!(pool.allocate(0).unwrap_err(), Error::PoolFull("pool.max"));
    held.pop();
    assert_eq!(pool.allocate(4096).unwrap().len(), 4096);
}

#[test]
fn an_emptied_pool_serves_its_whole_maximum_at_once() {
    let mut pool = pool("4K", "4K", "64K");
    let small: Vec<_> = std::iter::from_fn(|| pool.allocate(100).ok()).collect();
    assert_eq!(small.len(), 512);
    drop(small);
    assert_eq!(pool.allocate(64 << 10).unwrap().len(), 64 << 10);
}

#[test]
fn an_impossible_size_is_an_error_that_leaves_the_pool_usable() {
    let mut pool = pool("4K", "4K", "none");
    for len in [usize::MAX, usize::MAX - 100, 1 << 62] {
        assert!(matches!(pool.allocate(len), Err(Error::OutOfMemory { .. })));
    }
    assert_eq!(pool.allocate(10).unwrap().len(), 10);
}

#[test]
fn buffers_never_overlap_and_all_come_back_from_any_thread() {
    let (mut pool, mut random) = (pool("64K", "128K", "2M"), SmallRng::seed_from_u64(1));
    let (hand_over, taken) = std::sync::mpsc::channel::<(Buffer, u8)>();
    let checker = std::thread::spawn(move || {
        taken.into_iter().all(|(buffer, mark)| *buffer == vec![mark; buffer.len()])
    });
    let mut held = Vec::new();
    for _ in 0..5000 {
        let (bits, mark) = (random.random_range(0..18), random.random());
        if let Ok(mut buffer) = pool.allocate(random.random_range(0..1 << bits)) {
            buffer.fill(mark);
            held.extend([(buffer.split_off(buffer.len() / 2), mark), (buffer, mark)]);
        }
        while held.len() > 100 {
            hand_over.send(held.swap_remove(random.random_range(0..100))).unwrap();
        }
    }
    held.into_iter().for_each(|buffer| hand_over.send(buffer).unwrap());
    drop(hand_over);
    assert!(checker.join().unwrap());
    assert_eq!(pool.usage().1, 0);
}

#[test]
fn a_small_buffer_is_reused_and_may_outlive_the_pool() {
    let mut pool = pool("4M", "4M", "none");
    pool.allocate(1000).unwrap().fill(7);
    let again = pool.allocate(900).unwrap();
    drop(pool);
    assert_eq!(*again, [7; 900]);
}

/// The pages of the pool's file, which are the same in every process that maps it.
fn resident(file: &super::MemoryFile) -> usize {
    rustix::fs::fstat(file).unwrap().st_blocks as usize * 512
}

fn filled(pool: &mut Pool, len: usize) -> Buffer {
    let mut buffer = pool.allocate(len).unwrap();
    buffer.fill(7);
    buffer
}

fn segment_of(buffer: Buffer) -> Arc<RegionInfo> {
    Payload::from(buffer).span(0, 1).unwrap().region().unwrap().clone()
}

/// Makes one whole sweep, and says whether another is due later.
fn sweep(pool: &Pool) -> bool {
    let (period, now) = (Duration::from_secs(1), Instant::now());
    let mut sweeper = Sweeper::new(Arc::downgrade(&pool.shared), period);
    assert_eq!(sweeper.run_at(now), Next::At(now + period));
    let mut runs = std::iter::repeat_with(|| sweeper.run_at(now + period));
    runs.find(|&next| next != Next::At(now + period)) != Some(Next::Idle)
}

#[test]
fn a_buffer_that_keeps_growing_leaves_nothing_behind() {
    let mut pool = pool("64K", "256K", "none");
    for round in 0..60 {
        let len = MIB + round * 4096;
        drop(filled(&mut pool, len));
        // A spare lease of this lands in the segment that is about to be outgrown.
        drop(filled(&mut pool, 1000));
        assert_eq!(pool.usage(), (len, 0));
        assert!(resident(&pool.file()) <= 2 * len && pool.file().size().unwrap() <= 2 * len);
    }
}

#[test]
fn a_steady_loop_keeps_its_segments_and_their_pages() {
    let mut pool = pool("64K", "256K", "none");
    let round = |pool: &mut Pool| {
        let few = [5 * MIB, 2 * MIB].map(|len| filled(pool, len));
        let few = few.map(|buffer| segment_of(buffer).id());
        drop(Vec::from_iter((0..100).map(|_| filled(pool, 60_000))));
        sweep(pool);
        (few, pool.usage(), resident(&pool.file()))
    };
    let settled = round(&mut pool);
    (0..5).for_each(|_| assert_eq!(round(&mut pool), settled));
}

#[test]
fn two_sweeps_after_a_burst_only_the_first_segment_is_left() {
    let mut pool = pool("1M", "2M", "none");
    let lengths = [100, 5000, 60_000, 100_000].repeat(100).into_iter().chain([20 * MIB]);
    drop(Vec::from_iter(lengths.map(|len| filled(&mut pool, len))));
    let burst = pool.usage();
    assert!(sweep(&pool) && pool.usage() == burst);
    assert!(!sweep(&pool));
    assert_eq!(pool.usage(), (MIB, 0));
    assert!((1..=MIB).contains(&resident(&pool.file())));
}

#[test]
fn a_buffer_that_stays_holds_only_its_own_pages_unless_an_adapter_has_them_all() {
    for registered in [false, true] {
        let mut pool = pool("4K", "4K", "none");
        let segment = segment_of(filled(&mut pool, 8 * MIB));
        if registered {
            segment.on_drop(|| ());
        }
        let [before, stays] = [3 * MIB + 64, 100_000].map(|len| filled(&mut pool, len));
        drop(before);
        assert!(sweep(&pool) && sweep(&pool));
        assert_eq!(resident(&pool.file()) >= 8 * MIB, registered);
        assert!(registered || resident(&pool.file()) < MIB);
        assert_eq!(*stays, [7; 100_000]);
        drop(stays);
        assert!(sweep(&pool) && !sweep(&pool));
        assert_eq!((pool.usage(), resident(&pool.file())), ((0, 0), 0));
    }
}

#[test]
fn a_buffer_that_outlives_the_pool_holds_only_its_own_pages() {
    let mut pool = pool("8M", "8M", "none");
    let (stays, file) = (filled(&mut pool, 100), pool.file());
    drop([7 * MIB, 8 * MIB].map(|len| filled(&mut pool, len)));
    drop(pool);
    assert!(resident(&file) < MIB && *stays == [7; 100]);
}

#[test]
fn sweeps_on_another_thread_touch_no_buffer_and_never_make_the_pool_seem_full() {
    let (mut pool, mut random) = (pool("4K", "1M", "4M"), SmallRng::seed_from_u64(2));
    let mut sweeper = Sweeper::new(Arc::downgrade(&pool.shared), Duration::ZERO);
    let sweeping = std::thread::spawn(move || {
        while sweeper.run_at(Instant::now()) != Next::Done {
            std::thread::yield_now();
        }
    });
    for _ in 0..100 {
        let lengths = (0..20).map(|_| random.random_range(1..150_000));
        let mut held = Vec::from_iter(lengths.map(|len| filled(&mut pool, len)));
        while let Some(buffer) = held.pop() {
            assert!(*buffer == vec![7; buffer.len()]);
        }
        pool.allocate(4 * MIB).unwrap();
    }
    drop(pool);
    sweeping.join().unwrap();
}
