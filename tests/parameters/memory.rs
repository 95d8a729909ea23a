//! `requests.*`, `vbuf.*`, `pool.*`, `unexpected.*` and `peer.max_copied`.

use tickwire::sim::Model;
use tickwire::{Engine, Error, Event, Source, Tag};

use crate::common::pattern;
use crate::duo::{Duo, Parameters, config};

/// The sizes that `size` goes through while `use_more` is called `steps` times.
fn growth(
    parameters: Parameters,
    steps: usize,
    use_more: impl Fn(&mut Engine),
    size: impl Fn(&Engine) -> usize,
) -> Vec<usize> {
    let mut engine = Engine::with_config(&config(parameters)).unwrap();
    let mut sizes = vec![size(&engine)];
    for _ in 0..steps {
        use_more(&mut engine);
        sizes.push(size(&engine));
    }
    sizes.dedup();
    sizes
}

#[test]
fn the_request_table_grows_by_its_increment() {
    let parameters = [("requests.initial", "5"), ("requests.increment", "3")];
    let post = |engine: &mut Engine| _ = engine.recv_sized(Source::Any, Tag(1), 1, 0).unwrap();
    assert_eq!(
        growth(&parameters, 10, post, |engine| engine.stats().usage.requests_allocated as usize),
        [5, 8, 11]
    );
}

#[test]
fn vbufs_have_their_size_and_grow_by_their_increment() {
    let parameters = [("vbuf.size", "256"), ("vbuf.initial", "11"), ("vbuf.increment", "4")];
    let copy = |engine: &mut Engine| {
        let me = engine.connect(&engine.address());
        assert_eq!(engine.copy_limit(), 256);
        engine.send_copy(me, Tag(1), &[0u8; 256]).unwrap();
    };
    assert_eq!(
        growth(&parameters, 17, copy, |engine| engine.stats().usage.vbufs_allocated as usize),
        [11, 15, 19]
    );
}

#[test]
fn the_pool_grows_by_its_increment() {
    let parameters = [("pool.initial", "256K"), ("pool.increment", "512K")];
    let take = |engine: &mut Engine| std::mem::forget(engine.allocate(128 << 10).unwrap());
    let kibibytes = |engine: &Engine| engine.stats().usage.pool_bytes_allocated as usize >> 10;
    assert_eq!(growth(&parameters, 7, take, kibibytes), [0, 256, 768, 1280]);
}

#[test]
fn the_pool_shrinks_after_its_idle_timeout_even_if_the_engine_never_ticks() {
    let [brief, never] = ["1ms", "none"].map(|timeout| {
        let parameters = [("pool.initial", "256K"), ("pool.idle_timeout", timeout)];
        let mut engine = Engine::with_config(&config(&parameters)).unwrap();
        drop([100, 20 << 20].map(|len| engine.allocate(len).unwrap()));
        engine
    });
    let kibibytes = |engine: &Engine| engine.stats().usage.pool_bytes_allocated >> 10;
    let deadline = std::time::Instant::now() + crate::common::wait_limit();
    while kibibytes(&brief) != 256 {
        assert!(std::time::Instant::now() < deadline, "{} KiB stay", kibibytes(&brief));
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    assert_eq!(kibibytes(&never), 256 + (20 << 10));
}

#[test]
fn max_copied_bounds_the_bytes_that_wait_for_a_peer() {
    for (limit, accepted) in [("4000", 4), ("9000", 9)] {
        let mut duo = Duo::shm(&[("peer.max_copied", limit)]);
        let copy = |duo: &mut Duo| duo.sender.send_copy(duo.to, Tag(1), &[0u8; 1000]);
        // One more leaves within its call, and so does not wait.
        (0..=accepted).for_each(|_| copy(&mut duo).unwrap());
        assert_eq!(copy(&mut duo), Err(Error::TryAgain(duo.to)));
        duo.until(|duo| matches!(duo.sender.next_event(), Some(Event::Room(_))).then_some(()));
        copy(&mut duo).unwrap();
    }
}

/// Sends 2,000 messages one by one, with no receive posted.
fn unexpected(parameters: Parameters) -> Duo {
    let (mut duo, message) = (Duo::sim(1, &Model::default(), parameters), pattern(1, 1000));
    for _ in 0..2000 {
        duo.sender.send_copy(duo.to, Tag(1), &message).unwrap();
        duo.step();
    }
    duo.settle();
    duo
}

#[test]
fn the_budget_decides_how_many_payloads_are_kept() {
    let kept = |budget| {
        unexpected(&[("unexpected.budget", budget)]).receiver.stats().usage.unexpected_bytes
    };
    assert!(kept("8M") > 2_000_000);
    assert!((100_000..400_000).contains(&kept("400000")));
}

#[test]
fn max_envelopes_makes_the_sender_wait() {
    let arrived = |duo: &Duo| duo.receiver.counters().matching.messages;
    assert_eq!(arrived(&unexpected(&[])), 2000);
    let mut duo = unexpected(&[("unexpected.max_envelopes", "100")]);
    assert!((100..150).contains(&arrived(&duo)), "{}", arrived(&duo));
    duo.receiver.recv_many(duo.from, Tag(1), 1000, 0).unwrap();
    duo.until(|duo| (arrived(duo) == 2000).then_some(()));
}
