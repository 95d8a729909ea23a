//! Two engines that one thread ticks in turn, so that counts are exact.

use std::time::{Duration, Instant};

use tickwire::sim::{self, Fabric, Model};
use tickwire::{Completion, Config, Engine, Payload, Peer, Request, Tag};

use crate::common::{assert_received, pattern, wait_limit};

pub type Parameters<'a> = &'a [(&'a str, &'a str)];

pub fn config(parameters: Parameters) -> Config {
    // These tests count what each tick does, so nothing else may tick.
    let base = [("device.include", "shm"), ("net.include", "lo"), ("thread.async_progress", "no")];
    let set = |config: Config, &(name, value): &(&str, &str)| config.set(name, value).unwrap();
    base.iter().chain(parameters).fold(Config::new(), set)
}

/// One of the counters that an engine's last device keeps.
pub fn device_counter(engine: &Engine, name: &str) -> u64 {
    let device = engine.stats().devices.pop().unwrap();
    *device.counters.get(name).or(device.gauges.get(name)).expect(name)
}

pub struct Duo {
    pub sender: Engine,
    pub receiver: Engine,
    /// The receiver, as the sender knows it.
    pub to: Peer,
    /// The sender, as the receiver knows it.
    pub from: Peer,
    pub fabric: Option<Fabric>,
}

impl Duo {
    pub fn shm(parameters: Parameters) -> Self {
        Self::join([(); 2].map(|()| Engine::with_config(&config(parameters)).unwrap()), None)
    }

    pub fn sim(seed: u64, model: &Model, parameters: Parameters) -> Self {
        let fabric = Fabric::new(seed);
        let engine = |()| sim::engine(&fabric, &config(parameters), model.clone()).unwrap();
        Self::join([(); 2].map(engine), Some(fabric))
    }

    pub fn join([mut sender, mut receiver]: [Engine; 2], fabric: Option<Fabric>) -> Self {
        let (to, from) = (sender.connect(&receiver.address()), receiver.connect(&sender.address()));
        sender.dial(to).unwrap();
        let mut duo = Self { sender, receiver, to, from, fabric };
        duo.until(|duo| duo.sender.device(to).and(duo.receiver.device(from)));
        duo.settle();
        duo
    }

    pub fn step(&mut self) {
        self.sender.tick();
        self.receiver.tick();
        self.fabric.iter().for_each(|fabric| fabric.advance(Duration::from_micros(1)));
    }

    /// Ticks for long enough that short exchanges are over.
    pub fn settle(&mut self) {
        (0..300).for_each(|_| self.step());
    }

    #[track_caller]
    pub fn until<T>(&mut self, mut found: impl FnMut(&mut Self) -> Option<T>) -> T {
        let deadline = Instant::now() + wait_limit();
        loop {
            if let Some(value) = found(self) {
                return value;
            }
            assert!(Instant::now() < deadline, "it never happened");
            self.step();
        }
    }

    #[track_caller]
    pub fn received(&mut self, receive: Request) -> Completion {
        self.until(|duo| duo.receiver.test(receive).unwrap())
    }

    /// Queues `count` messages of `len` bytes, moves them and checks them.
    pub fn stream(mut self, count: u64, len: usize) -> Self {
        let requests: Vec<_> =
            (0..count).map(|seed| self.post(pattern(seed, len).into())).collect();
        for (seed, (send, receive)) in (0..).zip(requests) {
            assert_received(&self.received(receive), seed, len);
            self.until(|duo| duo.sender.test(send).unwrap()).result.unwrap();
        }
        self
    }

    /// Posts a send and its receive.
    pub fn post(&mut self, buffer: Payload) -> (Request, Request) {
        let receive = self.receiver.recv(self.from, Tag(1), vec![0u8; buffer.len()], 0).unwrap();
        (self.sender.send(self.to, Tag(1), buffer, 0).unwrap(), receive)
    }

    /// How many chunks were read, written and copied.
    pub fn chunks(&self) -> [u64; 3] {
        let matching = &self.receiver.counters().matching;
        [matching.pieces_read, matching.pieces_written, matching.pieces_copied]
    }

    /// How many frames the sender has packed.
    pub fn frames(&self) -> u64 {
        self.sender.counters().coalesce.frames
    }
}
