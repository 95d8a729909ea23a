use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tickwire_components::error::Error;
use tickwire_components::memory::Buffer;

use super::Pool;
use crate::config::{Config, Resolve};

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
