//! Memory under pressure: senders that never tire, and a receiver that is slow in one of several ways.

use std::time::Duration;

use rand::Rng;
use rand::rngs::SmallRng;
use tickwire::sim::{self, Fabric, Model, Queue, Stepped};
use tickwire::{Completion, Config, Engine, Error, Handle, Peer, Source, Tag};
use tickwire_components::link::QueueLimits;

use crate::memory;
use crate::random::pick;
use crate::try_seeds;

const TAG: Tag = Tag(1);
const FRAME_BYTES: usize = 1100;
const CREDITS: usize = 4;
const LONGEST: usize = 3000;
const BUDGET: usize = 16 << 10;
const MAX_COPIED: usize = 16 << 10;
const ROUND: Duration = Duration::from_micros(20);

fn model() -> Model {
    let (frame_bytes, credits) = (FRAME_BYTES as u32, CREDITS as u32);
    let limits = QueueLimits { frame_bytes, credits, window: 2, repost_batch: 1, reserve: 2 };
    Model { queues: vec![Queue::PerPeer(limits)], eager_limit: 1024, ..Model::default() }
}

/// How the receiver falls behind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Habit {
    /// It posts a receive now and then.
    PostsLate,
    /// It has a receive of many on a handle, and reads a completion now and then.
    ReadsLate,
    /// It drops most of its receive futures once they have had time to match.
    DropsFutures,
}

struct Receiver {
    server: Stepped,
    handle: Handle,
    habit: Habit,
    /// The bytes that the application has taken.
    taken: usize,
}

impl Receiver {
    fn take(&mut self, done: Completion) {
        self.taken += done.result.unwrap().len;
    }

    /// Takes one message at most.
    fn consume(&mut self, has_posted: &mut bool) {
        if self.habit != Habit::ReadsLate && !std::mem::replace(has_posted, true) {
            self.handle.recv_sized(Source::Any, TAG, LONGEST, 0).unwrap();
        }
        if let Some(done) = self.handle.next_completion() {
            *has_posted = false;
            self.take(done);
        }
    }
}

/// Offers copies until the engine says to try again, and returns the bytes that it accepted.
fn offer(engine: &mut Engine, peer: Peer, lengths: &[usize], random: &mut SmallRng) -> usize {
    let mut accepted = 0;
    for _ in 0..4 {
        let len = pick(random, lengths);
        match engine.send_buffered(peer, TAG, &[7u8; LONGEST][..len]) {
            Ok(()) => accepted += len,
            Err(Error::TryAgain(_)) => break,
            Err(error) => panic!("{error}"),
        }
    }
    accepted
}

/// Each byte that a sender has copied, and the application has not taken, is in some engine's memory:
/// among the copies, in flight, unexpected, or in a completion. So one sum checks every queue.
#[test]
fn random_backlogs_stay_within_the_limits() {
    let limits =
        [("unexpected.budget", BUDGET), ("peer.max_copied", MAX_COPIED), ("vbuf.size", 2048)];
    let set =
        |config: Config, (name, value): (_, usize)| config.set(name, &*value.to_string()).unwrap();
    let config = limits.into_iter().fold(Config::new(), set);
    try_seeds(0.1, |seed, random| {
        let fabric = Fabric::new(seed);
        let engine = || sim::engine(&fabric, &config, model()).unwrap();
        let (server, habit) = (
            Stepped::start(engine()),
            pick(random, &[Habit::PostsLate, Habit::ReadsLate, Habit::DropsFutures]),
        );
        let (wire, mut handle) = (server.async_handle(), server.handle());
        if habit == Habit::ReadsLate {
            handle.recv_many(Source::Any, TAG, LONGEST, 0).unwrap();
        }
        let mut receiver = Receiver { server, handle, habit, taken: 0 };
        let connect = |mut engine: Engine| (engine.connect(&wire.address()), engine);
        let mut senders: Vec<_> =
            (0..random.random_range(1..=3)).map(|_| connect(engine())).collect();
        // Short ones are eager, the middle ones are announced from a vbuf, and long ones from the heap.
        let lengths =
            pick(random, &[&[1000][..], &[2000], &[LONGEST], &[100, 1000, 2000, LONGEST]]);

        let each = MAX_COPIED + LONGEST + 2 * CREDITS * FRAME_BYTES;
        let limit = 2 * BUDGET + senders.len() * each;
        let (mut accepted, mut has_posted, mut futures) = (0, false, Vec::new());
        let round = |senders: &mut [(Peer, Engine)], receiver: &mut Receiver| {
            senders.iter_mut().for_each(|(_, engine)| engine.tick());
            fabric.advance(ROUND);
            receiver.server.turn();
        };
        for turn in 0..300 {
            for (peer, engine) in &mut senders {
                accepted += offer(engine, *peer, lengths, random);
            }
            if habit == Habit::DropsFutures {
                futures.push(wire.recv_sized(Source::Any, TAG, LONGEST));
                futures.drain(..futures.len().saturating_sub(3));
            }
            round(&mut senders, &mut receiver);
            if turn % 16 == 0 {
                receiver.consume(&mut has_posted);
            }
            let held = accepted - receiver.taken;
            assert!(held <= limit, "over a limit: {held} bytes are held for one that {habit:?}");
        }
        // A copy counts with its request's row, so the bytes alone stay below the limit.
        assert!(accepted - receiver.taken >= MAX_COPIED / 2, "there was no pressure");

        futures.clear();
        let drained = (0..10_000).any(|_| {
            round(&mut senders, &mut receiver);
            receiver.consume(&mut has_posted);
            receiver.taken == accepted
        });
        assert!(drained, "{} of {accepted} bytes reach one that {habit:?}", receiver.taken);
        drop(std::mem::replace(&mut receiver.handle, wire.handle()));
        (0..8).for_each(|_| round(&mut senders, &mut receiver));
        for engine in senders.iter().map(|(_, engine)| engine).chain([receiver.server.engine()]) {
            for (what, count) in memory::held(engine, false) {
                assert!(count == 0, "{count} {what} are left with one that {habit:?}");
            }
        }
    });
}

#[test]
fn random_growing_messages_leave_no_outgrown_pool() {
    let config =
        Config::new().set("pool.initial", "64K").unwrap().set("pool.increment", "64K").unwrap();
    try_seeds(0.05, |seed, random| {
        let fabric = Fabric::new(seed);
        let [mut sender, mut receiver] =
            [(); 2].map(|()| sim::engine(&fabric, &config, Model::default()).unwrap());
        let (peer, mut len) = (sender.connect(&receiver.address()), 70_000);
        for _ in 0..16 {
            len += random.random_range(0..8000);
            sender.send(peer, TAG, vec![1u8; len], 0).unwrap();
            let receive = receiver.recv_sized(Source::Any, TAG, usize::MAX, 0).unwrap();
            let done = (0..1000).find_map(|_| {
                sender.tick();
                fabric.advance(ROUND);
                receiver.tick();
                receiver.test(receive).unwrap()
            });
            assert_eq!(done.expect("the message is stuck").result.unwrap().len, len);
            let pool = receiver.stats().usage.pool_bytes_allocated as usize;
            assert!(pool <= 8 * len, "over a limit: a pool of {pool} for one message of {len}");
        }
    });
}
