//! Engines at their limits, and given keys, ids and frames that they must refuse. One thread drives
//! both ends, so each test decides who ticks.

use std::time::{Duration, Instant};

use tickwire::sim::{self, Fabric, Internals, Model};
use tickwire::{
    Allow, Cause, Completion, Config, Engine, Error, Event, Options, Peer, RemoteWindow, Request,
    Tag, Window, WindowKey,
};
use tickwire_components::ids::Id;
use tickwire_components::tables::endpoints::{EndpointState, Endpoints};
use tickwire_components::wire::Record;

const MIB: usize = 1 << 20;

fn engine(parameters: &[(&str, &str)]) -> Engine {
    let config = Config::new().set("device.include", "shm").unwrap();
    let config = config.set("thread.async_progress", false).unwrap();
    let set = |config: Config, &(name, value): &(&str, &str)| config.set(name, value).unwrap();
    Engine::with_config(&parameters.iter().fold(config, set)).unwrap()
}

fn until<T>(mut step: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(found) = step() {
            return found;
        }
        assert!(Instant::now() < deadline, "the condition never came true");
    }
}

/// An engine, and the peer by which it knows the other.
struct End {
    engine: Engine,
    peer: Peer,
}

impl End {
    /// Waits for a request while the other end stands still.
    fn alone(&mut self, request: Request) -> Completion {
        until(|| {
            self.engine.tick();
            self.engine.test(request).unwrap()
        })
    }

    fn with(&mut self, other: &mut End, request: Request) -> Completion {
        until(|| {
            other.engine.tick();
            self.engine.tick();
            self.engine.test(request).unwrap()
        })
    }

    /// Makes this end break the protocol.
    fn tamper(&mut self, change: impl FnOnce(&mut Endpoints, Peer)) {
        // SAFETY: the tests change only counts and records, which say nothing of memory in use.
        change(&mut unsafe { self.engine.core_mut() }.parts().world.endpoints, self.peer);
    }

    /// Has the other end misbehave until this one fails it, and returns the reason.
    fn expels(&mut self, other: &mut End, mut misbehave: impl FnMut(&mut End)) -> String {
        let fault = until(|| {
            misbehave(other);
            other.engine.tick();
            self.engine.tick();
            std::iter::from_fn(|| self.engine.next_event()).find_map(|event| match event {
                Event::Left(_, fault) => Some(fault),
                _ => None,
            })
        });
        assert_eq!(fault.cause(), Cause::Protocol);
        fault.to_string()
    }
}

fn pair(parameters: &[(&str, &str)]) -> (End, End) {
    let (mut one, mut other) = (engine(parameters), engine(parameters));
    let (there, back) = (one.connect(&other.address()), other.connect(&one.address()));
    let (mut one, mut other) =
        (End { engine: one, peer: there }, End { engine: other, peer: back });
    let flush = one.engine.flush(there, 0).unwrap();
    one.with(&mut other, flush).result.unwrap();
    (one, other)
}

fn open_window(owner: &mut End, allow: Allow) -> Window {
    let buffer = owner.engine.allocate(64).unwrap();
    owner.engine.open_window(buffer, allow).unwrap()
}

#[test]
fn an_engine_does_not_sleep_on_a_finished_access() {
    let (mut initiator, mut owner) = pair(&[]);
    let window = open_window(&mut owner, Allow::ALL);
    let remote = RemoteWindow::new(initiator.peer, window.key().clone());
    until(|| {
        initiator.engine.tick();
        sim::would_sleep(&mut initiator.engine).then_some(())
    });
    let add = initiator.engine.fetch_add(&remote, 0, 5, 0).unwrap();
    while initiator.engine.test(add).unwrap().is_none() {
        assert!(!sim::would_sleep(&mut initiator.engine));
        initiator.engine.tick();
    }
    assert_eq!(window.load(0), Ok(5));
}

#[test]
fn an_access_counts_as_messaged_only_once_it_has_left() {
    let (mut initiator, mut owner) = pair(&[("window.native", "false"), ("shm.credits", "4")]);
    let window = open_window(&mut owner, Allow::ALL);
    let remote = RemoteWindow::new(initiator.peer, window.key().clone());
    // The owner does not tick, so these take every credit.
    for _ in 0..4 {
        flood(&mut initiator);
        initiator.engine.tick();
    }
    let [cancelled, kept] = [(); 2].map(|()| initiator.engine.swap(&remote, 0, 1, 0).unwrap());
    initiator.engine.tick();
    assert_eq!(initiator.engine.counters().window.messaged, 0);
    initiator.engine.cancel(cancelled).unwrap();
    assert_eq!(initiator.alone(cancelled).result, Err(Error::Cancelled));
    initiator.with(&mut owner, kept).result.unwrap();
    assert_eq!(initiator.engine.counters().window.messaged, 1);
}

/// Where a key's bytes have its rights and length, and its first entry's address and key.
const ALLOW: usize = 1;
const LEN: usize = 18;
const ADDRESS: usize = 29;
const KEY: usize = 37;

/// A key with the word at `at` changed, and a checksum to suit.
fn altered(key: &WindowKey, at: usize, change: fn(u64) -> u64) -> WindowKey {
    let mut bytes = key.to_bytes();
    bytes.truncate(bytes.len() - 8);
    let word = bytes[at..].first_chunk_mut().unwrap();
    *word = change(u64::from_le_bytes(*word)).to_le_bytes();
    let sum = bytes.iter().fold(bytes.len() as u64, |sum, &byte| {
        let word = sum ^ u64::from(byte) ^ 0x243f_6a88_85a3_08d3;
        let product = u128::from(word) * 0x9e37_79b9_7f4a_7c15;
        product as u64 ^ (product >> 64) as u64
    });
    bytes.extend(sum.to_le_bytes());
    WindowKey::from_bytes(&bytes).unwrap()
}

#[test]
fn an_altered_key_reaches_nothing_that_its_window_does_not_allow() {
    let (mut initiator, mut owner) = pair(&[]);
    let mut before = owner.engine.allocate(256).unwrap();
    before.fill(0);
    let mut writable = before.split_off(64);
    let mut after = writable.split_off(64);
    let readable = after.split_off(64);
    let writable = owner.engine.open_window(writable, Allow::ALL).unwrap();
    let readable = owner.engine.open_window(readable, Allow::GET).unwrap();
    let key = writable.key();
    for (key, offset) in [
        (altered(key, LEN, |len| 2 * len), 64),
        (altered(key, LEN, |len| 2 * len), 60),
        (altered(key, ADDRESS, |address| address + 64), 0),
        (altered(key, ADDRESS, |address| address - 8), 0),
        (altered(key, KEY, |key| key & !(1 << 31)), 0),
        (altered(readable.key(), ALLOW, |allow| allow | 7), 0),
    ] {
        let remote = || RemoteWindow::new(initiator.peer, key.clone());
        let (copied, posted) = (remote(), remote());
        let put = initiator.engine.put(&posted, offset, vec![1u8; 8], 0).unwrap();
        assert!(matches!(initiator.with(&mut owner, put).result, Err(Error::Denied(_))));
        initiator.engine.put_copy(&copied, offset, &[1u8; 8]).unwrap();
        let flush = initiator.engine.flush(initiator.peer, 0).unwrap();
        assert!(matches!(initiator.with(&mut owner, flush).result, Err(Error::Denied(_))));
    }
    assert!(before.iter().chain(after.iter()).all(|&byte| byte == 0));
    assert_eq!([writable.load(0), writable.load(56), readable.load(0)], [Ok(0), Ok(0), Ok(0)]);
}

#[test]
fn a_failed_allocation_leaves_the_pool_within_a_peers_reach() {
    let (mut initiator, mut owner) = pair(&[]);
    assert!(owner.engine.allocate(1 << 62).is_err());
    let window = open_window(&mut owner, Allow::ALL);
    let remote = RemoteWindow::new(initiator.peer, window.key().clone());
    let swap = initiator.engine.fetch_add(&remote, 0, 9, 0).unwrap();
    initiator.alone(swap).result.unwrap();
    assert_eq!(window.load(0), Ok(9));
}

#[test]
fn a_message_that_the_pool_can_never_hold_fails_its_receive_and_blocks_no_other() {
    for (len, posted_first) in [(5000, true), (5000, false), (MIB, true), (MIB, false)] {
        let (mut sender, mut receiver) = pair(&[("pool.initial", "4K"), ("pool.max", "4K")]);
        let post = |end: &mut End| {
            [1, 2].map(|tag| end.engine.recv_sized(end.peer, Tag(tag), MIB, 0).unwrap())
        };
        let early = posted_first.then(|| post(&mut receiver));
        let send = sender.engine.send(sender.peer, Tag(1), vec![1u8; len], 0).unwrap();
        sender.engine.send_copy(sender.peer, Tag(2), b"next").unwrap();
        let [long, short] = early.unwrap_or_else(|| {
            until(|| {
                sender.engine.tick();
                receiver.engine.tick();
                receiver.engine.probe(receiver.peer, Tag(2)).unwrap()
            });
            post(&mut receiver)
        });
        assert_eq!(receiver.with(&mut sender, long).result, Err(Error::PoolFull("pool.max")));
        assert_eq!(receiver.with(&mut sender, short).buffer.bytes(), Some(&b"next"[..]));
        sender.with(&mut receiver, send).result.unwrap();
        assert_eq!(receiver.engine.stats().usage.requests, 0);
    }
}

#[test]
fn a_receive_of_many_that_is_given_up_ends_though_a_message_is_stuck() {
    let parameters = [("pool.max", "4M"), ("rendezvous.protocol", "r3")];
    for (starved, reason) in
        [(true, Error::Cancelled), (false, Error::Cancelled), (true, Error::TimedOut)]
    {
        let (mut sender, mut receiver) = pair(&parameters);
        let _held = starved.then(|| receiver.engine.allocate(4 * MIB).unwrap());
        let send = sender.engine.send(sender.peer, Tag(1), vec![1u8; MIB], 0).unwrap();
        until(|| {
            sender.engine.tick();
            receiver.engine.tick();
            receiver.engine.probe(receiver.peer, Tag(1)).unwrap()
        });
        let mut options = Options::from(Tag(1));
        if reason == Error::TimedOut {
            options = options.timeout(Duration::from_millis(1));
        }
        let many = receiver.engine.recv_many(receiver.peer, options, MIB, 0).unwrap();
        if reason == Error::Cancelled {
            receiver.engine.cancel(many).unwrap();
        }
        for expected in [(true, Err(Error::Abandoned(receiver.peer))), (false, Err(reason))] {
            let done = until(|| {
                receiver.engine.tick();
                receiver.engine.next_completion()
            });
            assert_eq!((done.more, done.result), expected);
        }
        let again = receiver.engine.recv(receiver.peer, Tag(1), vec![0u8; MIB], 0).unwrap();
        assert!(receiver.with(&mut sender, again).into_received::<u8>().unwrap() == vec![1; MIB]);
        sender.with(&mut receiver, send).result.unwrap();
    }
}

#[test]
fn a_close_reports_a_peer_that_its_first_tick_finds_unreachable() {
    let outsider = sim::engine(&Fabric::new(1), &Config::new(), Model::default()).unwrap();
    let mut engine = engine(&[]);
    let peer = engine.connect(&outsider.address());
    engine.send_copy(peer, Tag(0), b"lost").unwrap();
    let Err(Error::PeerGone(gone, fault)) = engine.close() else { panic!("no loss was reported") };
    assert_eq!((gone, fault.cause()), (peer, Cause::Unreachable));
}

#[test]
fn the_ids_of_one_engine_mean_nothing_to_another() {
    let fabric = Fabric::new(1);
    let [(mut one, _, own), (_other, peer, request)] = [(); 2].map(|()| {
        let mut engine = sim::engine(&fabric, &Config::new(), Model::default()).unwrap();
        let peer = engine.connect(&engine.address());
        let request = engine.recv(peer, Tag(0), vec![0u8; 1], 0).unwrap();
        (engine, peer, request)
    });
    assert_eq!(one.cancel(request), Err(Error::StaleRequest));
    assert!(matches!(one.send_copy(peer, Tag(0), b"x"), Err(Error::PeerGone(..))));
    assert!(one.abort_peer(peer).is_err());
    assert_eq!(one.cancel(own), Ok(()));
}

/// Sends a message, unless the queue is full or the peer has hung up.
fn flood(end: &mut End) {
    let sent = end.engine.send_copy(end.peer, Tag(0), &[0u8; 1000]);
    assert!(matches!(sent, Ok(()) | Err(Error::TryAgain(_) | Error::PeerGone(..))));
}

fn ignore_admission(endpoints: &mut Endpoints, peer: Peer) {
    endpoints.session(peer).admission.admitted.serial = u64::MAX;
}

#[test]
fn a_peer_that_ignores_its_admission_is_failed_and_one_that_obeys_is_not() {
    for limit in [("unexpected.max_envelopes", "10"), ("unexpected.budget", "10K")] {
        let (mut sender, mut receiver) = pair(&[limit, ("shm.credits", "8")]);
        for _ in 0..3000 {
            flood(&mut sender);
            sender.engine.tick();
            receiver.engine.tick();
        }
        assert_eq!(
            // SAFETY: only the peer's state is read.
            unsafe { receiver.engine.core() }.world().endpoints.state_of(receiver.peer),
            EndpointState::Connected
        );

        let (mut sender, mut receiver) = pair(&[limit, ("shm.credits", "8")]);
        sender.tamper(ignore_admission);
        assert!(receiver.expels(&mut sender, flood).contains("admitted"));
    }
}

#[test]
fn a_peer_that_skips_an_ordered_frame_and_sends_on_is_failed() {
    let (mut sender, mut receiver) = pair(&[("shm.credits", "8")]);
    sender.tamper(ignore_admission);
    sender.tamper(|endpoints, peer| {
        let sequence = &mut endpoints.send_sequence[peer.row()];
        *sequence = sequence.wrapping_add(1);
    });
    assert!(receiver.expels(&mut sender, flood).contains("admitted"));
}

#[test]
fn a_peer_that_pulls_without_end_is_failed() {
    let (mut sender, mut receiver) = pair(&[]);
    let send = sender.engine.send(sender.peer, Tag(1), vec![1u8; MIB], 0).unwrap().to_bits();
    until(|| {
        sender.engine.tick();
        receiver.engine.tick();
        receiver.engine.probe(receiver.peer, Tag(1)).unwrap()
    });
    receiver.tamper(|endpoints, peer| {
        let pull = Record::PullCopy { send, chunk: 0, offset: 0, len: MIB as u64, link: 0 };
        endpoints.session(peer).control.records.extend([pull].repeat(10_000));
        endpoints.has_control[peer.row()] = true;
    });
    flood(&mut receiver);
    assert!(sender.expels(&mut receiver, |_| ()).contains("pulls"));
}

#[test]
fn an_announced_copy_of_any_length_counts_until_it_is_fetched() {
    for len in [101, 16 << 10, MIB] {
        let parameters = [("peer.max_copied", "1K"), ("shm.eager_limit", "100")];
        let (mut sender, mut receiver) = pair(&parameters);
        let (peer, bytes, mut accepted) = (sender.peer, vec![1u8; len], 0);
        while sender.engine.send_buffered(peer, Tag(accepted), &bytes).is_ok() {
            until(|| {
                sender.engine.tick();
                receiver.engine.tick();
                receiver.engine.probe(receiver.peer, Tag(accepted)).unwrap()
            });
            accepted += 1;
            assert!(accepted <= 1024 / 101, "copies of {len} bytes are not counted");
        }
        assert_eq!(sender.engine.send_buffered(peer, Tag(0), &bytes), Err(Error::TryAgain(peer)));
        receiver.engine.recv_many(receiver.peer, Options::any_tag(), len, 0).unwrap();
        until(|| {
            receiver.engine.tick();
            sender.engine.tick();
            sender.engine.next_event().filter(|event| matches!(event, Event::Room(_)))
        });
        assert_eq!(sender.engine.send_buffered(peer, Tag(0), &bytes), Ok(()));
    }
}
