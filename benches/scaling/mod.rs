//! Workloads that grow with peers or with queue depth, for the clock and for the instruction counter.

use std::time::Duration;

use tickwire::sim::{self, Fabric, Internals, Model};
use tickwire::{Address, Config, Engine, Peer, Source, Tag};
use tickwire_components::ids::Identity;
use tickwire_engine::address::AddressExt;
use tickwire_systems::device::Device;

use crate::common::{self, End};

/// Makes `count` more peers known, with addresses like those of an engine on every default device.
pub fn introduce(engine: &mut Engine, count: usize) {
    let model = Engine::with_config(&Config::new().set("net.include", "lo").unwrap()).unwrap();
    // SAFETY: only the devices' addresses are read.
    let devices = unsafe { model.core() }.devices();
    let sections: Vec<_> = devices.iter().map(|device| (device.kind(), device.address())).collect();
    for identity in 0..count as u64 {
        engine.connect(&Address::new(Identity(identity), sections.iter().cloned()));
    }
}

/// A message for each buffer, in the reverse of their receives' order. They arrive after those
/// receives or, if `unexpected`, before them.
pub fn reversed(sender: &mut End, receiver: &mut End, source: Source, unexpected: bool) {
    let depth = sender.buffers.len();
    sender.send_all(|index| depth as u64 - 1 - index);
    // SAFETY: only a count is read.
    while unexpected && unsafe { receiver.engine.core() }.world().unexpected.count() < depth {
        sender.engine.tick();
        receiver.engine.tick();
    }
    receiver.receive_all(source, |index| index);
    common::finish(sender, receiver, depth);
}

/// A hub, and simulated peers that answer each of its messages.
pub struct Star {
    fabric: Fabric,
    hub: Engine,
    spokes: Vec<Engine>,
    peers: Vec<Peer>,
}

impl Star {
    /// A star that has had one round, and so is connected.
    pub fn new(count: usize) -> Self {
        let fabric = Fabric::new(1);
        let engine = || {
            // They are dropped with no time passing, and each would report its last message.
            let config = Config::new().set("log.stderr", "false").unwrap();
            let mut engine = sim::engine(&fabric, &config, Model::default()).unwrap();
            engine.recv_many(Source::Any, Tag(0), 8, 0).unwrap();
            engine
        };
        let (mut hub, spokes) = (engine(), Vec::from_iter((0..count).map(|_| engine())));
        let peers = spokes.iter().map(|spoke| hub.connect(&spoke.address())).collect();
        let mut star = Self { fabric, hub, spokes, peers };
        star.round(|work| work());
        star
    }

    /// A message to each peer, and its answer. `measure` runs each part of the hub's work.
    pub fn round(&mut self, mut measure: impl FnMut(&mut dyn FnMut())) {
        let Self { fabric, hub, spokes, peers } = self;
        let mut answers = 0;
        measure(&mut || {
            peers.iter().for_each(|&peer| hub.send_copy(peer, Tag(0), &[0u64]).unwrap())
        });
        while answers < peers.len() {
            measure(&mut || {
                for _ in 0..peers.len().div_ceil(64) {
                    hub.tick();
                    answers += hub.take_completions(drop);
                }
            });
            fabric.advance(Duration::from_millis(1));
            for spoke in &mut *spokes {
                spoke.tick();
                if let Some(done) = spoke.next_completion() {
                    spoke.send_copy(done.result.unwrap().source, Tag(0), &[0u64]).unwrap();
                    spoke.tick();
                }
            }
            fabric.advance(Duration::from_millis(1));
        }
    }
}
