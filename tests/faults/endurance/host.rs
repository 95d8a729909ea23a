//! The engine that survives, and what it does with each kind of client.

use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rustix::process::Signal;
use tickwire::{Cause, Engine, Error, Event, Source};

use super::census::{Census, Holdings};
use super::client::{Client, Part};
use super::talk::{self, HELLO, Parting, Talk, finish};
use crate::common::{Node, cause_of, wait_limit};

/// An engine remembers this many departed peers, so its heap is level only after as many have left.
pub const DEPARTED_KEPT: u64 = 1024;

/// `udp` remembers a link for ten seconds after its end. A long run waits that out before it counts.
const LINKS_REMEMBERED: Duration = Duration::from_secs(11);

const PROTOCOLS: [&str; 4] = ["auto", "rget", "rput", "r3"];

/// What has happened since the warm-up.
#[derive(Debug, Default)]
struct Tally {
    connections: u64,
    rounds: u64,
    killed_before_joining: u64,
    killed_in_the_first_round: u64,
    killed_later: u64,
}

impl Tally {
    fn peers_left(&self) -> u64 {
        let joined = self.killed_in_the_first_round + self.killed_later;
        self.connections + self.killed_before_joining + joined
    }
}

pub struct Host<'a> {
    node: &'a mut Node,
    devices: &'static [&'static str],
    /// A peer on each device that stays throughout, and must never notice the others.
    residents: Vec<(Talk, Client)>,
    /// After the residents, which must not see it close.
    engine: Engine,
    /// What it held before any other client came.
    at_rest: Holdings,
    random: SmallRng,
    /// Where the last kill fell in the range of delays, from 0 to 1.
    moment: f64,
    tally: Tally,
}

impl<'a> Host<'a> {
    pub fn new(node: &'a mut Node, devices: &'static [&'static str]) -> Self {
        let mut engine = talk::engine(&devices.join(","), "auto");
        // The pool sets each size of buffer up when it is first used.
        (6..=16).for_each(|bits| drop(engine.allocate(1 << bits).unwrap()));
        // However short the warm-up, the memory of departed peers is full.
        for _ in 0..DEPARTED_KEPT + 64 {
            let peer = engine.connect(&engine.address());
            engine.abort_peer(peer).unwrap();
            talk::await_left(&mut engine, peer);
        }
        let settle_in = |device: &&str| {
            let mut client = Client::start(Part::Resident, 0, (device, "auto"), &engine.address());
            let peer = engine.connect(&client.address);
            // Dials that crossed could leave a call behind for a moment, to be counted.
            engine.dial(peer).unwrap();
            while engine.device(peer).is_none() {
                engine.wait_event(Some(wait_limit())).expect("the resident never joined");
            }
            client.go();
            (Talk::new(&mut engine, peer, true), client)
        };
        let residents = devices.iter().map(settle_in).collect();
        let (random, tally) = (SmallRng::seed_from_u64(1), Tally::default());
        let at_rest = Census::take(&engine).holdings;
        let mut host =
            Self { node, engine, devices, residents, at_rest, random, moment: 0.0, tally };
        host.talk_to_residents(1);
        host.at_rest = Census::take(&host.engine).holdings;
        host
    }

    pub fn peers_left(&self) -> u64 {
        self.tally.peers_left()
    }

    fn start(&mut self, part: Part, number: u64) -> Client {
        // The conductor takes a long silence for a hang.
        self.node.meet();
        let device = self.devices.choose(&mut self.random).unwrap();
        let protocol = PROTOCOLS.choose(&mut self.random).unwrap();
        Client::start(part, number, (device, protocol), &self.engine.address())
    }

    /// Sleeps in the engine. No request may be open.
    pub fn idle(&mut self, span: Duration) {
        let stray = self.engine.wait_completion(Some(span));
        assert!(matches!(stray, Err(Error::TimedOut)), "{stray:?}");
    }

    pub fn talk_to_residents(&mut self, rounds: u64) {
        self.wake_residents(rounds);
        self.answer_residents(rounds);
    }

    fn wake_residents(&mut self, rounds: u64) {
        for (talk, _) in &self.residents {
            self.engine.send_copy(talk.peer, HELLO, &[rounds]).unwrap();
        }
    }

    fn answer_residents(&mut self, rounds: u64) {
        for (talk, _) in &mut self.residents {
            (0..rounds).for_each(|_| talk.round(&mut self.engine).unwrap());
            talk.settle(&mut self.engine, true);
            self.tally.rounds += rounds;
        }
    }

    /// Talks to a client until it is killed, while the residents' messages arrive too.
    pub fn see_one_killed(&mut self) {
        // From 20 µs to 80 ms, with each doubling as likely, so that the short handshake gets its share.
        // Steps of about the golden ratio spread even a few kills over all of that.
        self.moment = (self.moment + self.random.random_range(0.55..0.7)).fract();
        let delay = 20.0 * (12.0 * self.moment).exp2();
        let mut victim = self.start(Part::Victim, delay as u64);
        let peer = self.engine.connect(&victim.address);
        let mut talk = Talk::new(&mut self.engine, peer, self.random.random());
        let joined_before = self.engine.counters().poll.peers_joined;
        self.wake_residents(1);
        victim.go();
        // Half of the time the two dials cross. Otherwise the victim's is alone.
        if self.random.random() {
            while self.engine.counters().poll.peers_joined == joined_before
                && victim.process.try_wait().unwrap().is_none()
            {
                self.idle(Duration::from_micros(200));
            }
        }
        let error = loop {
            if let Err(error) = talk.round(&mut self.engine) {
                break error;
            }
        };
        let cause = cause_of(&error);
        // Whoever has a dead peer's port next may leave probes unanswered.
        assert!(matches!(cause, Cause::Died | Cause::Unreachable | Cause::TimedOut), "{error}");
        assert_eq!(victim.process.wait().unwrap().signal(), Some(Signal::KILL.as_raw()));
        talk::await_left(&mut self.engine, peer);
        self.tally.rounds += talk.rounds;
        *match (self.engine.counters().poll.peers_joined > joined_before, talk.rounds) {
            (false, _) => &mut self.tally.killed_before_joining,
            (true, 0) => &mut self.tally.killed_in_the_first_round,
            (true, _) => &mut self.tally.killed_later,
        } += 1;
        talk.end(&mut self.engine);
        self.answer_residents(1);
        talk::drain(&mut self.engine);
    }

    /// Has a round on each of so many connections, which end in every way.
    pub fn see_connections(&mut self, count: u64) {
        const EACH_PROCESS: u64 = 100;
        for first in (0..count).step_by(EACH_PROCESS as usize) {
            let count = EACH_PROCESS.min(count - first);
            let mut caller = self.start(Part::Caller, count);
            caller.go();
            for connection in 0..count {
                let hello = self.engine.recv(Source::Any, HELLO, Vec::<u8>::new(), 0).unwrap();
                let peer = finish(&mut self.engine, hello).unwrap().result.unwrap().source;
                let talk = Talk::new(&mut self.engine, peer, self.random.random());
                Parting::of(connection).converse(&mut self.engine, talk, true);
            }
            while caller.process.try_wait().unwrap().is_none() {
                self.idle(Duration::from_millis(1));
            }
            assert!(caller.process.wait().unwrap().success());
            self.tally.connections += count;
            self.tally.rounds += count;
            self.talk_to_residents(1);
        }
    }

    /// Waits until the process has let go of what its clients had, as far as `settled` asks.
    fn rest(&mut self, settled: impl Fn(&Census) -> bool) -> Result<Census, Census> {
        if self.peers_left() >= DEPARTED_KEPT / 2 {
            self.idle(LINKS_REMEMBERED);
        }
        let deadline = Instant::now() + wait_limit();
        loop {
            self.idle(Duration::from_millis(10));
            talk::drain(&mut self.engine);
            while let Some(event) = self.engine.next_event() {
                assert!(!matches!(event, Event::Completed(_)), "{event:?}");
            }
            let census = Census::take(&self.engine);
            match settled(&census) {
                true => return Ok(census),
                false if Instant::now() > deadline => return Err(census),
                false => {}
            }
        }
    }

    /// Checks that `work` leaves the process holding no more than it did after the warm-up.
    pub fn holds_steady(&mut self, work: impl FnOnce(&mut Self)) {
        let at_rest = self.at_rest;
        let before = (self.rest(|census| census.holdings == at_rest))
            .unwrap_or_else(|census| panic!("the warm-up took {at_rest:?} to {census}"));
        self.tally = Tally::default();
        let start = Instant::now();
        work(self);
        let took = start.elapsed();
        let after = (self.rest(|census| census.is_within(&before)))
            .unwrap_or_else(|after| panic!("before: {before}\n after: {after}"));
        eprintln!("{:?} in {took:.0?}\nbefore: {before}\n after: {after}", self.tally);
    }
}
