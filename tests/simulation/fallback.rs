//! Scripted runs in which a peer loses its best device.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::SmallRng;
use tickwire::sim::{self, Fabric, Mishap, Model};
use tickwire::{Cause, Config, Engine, Event, Peer, Source, Tag};

use crate::inspect::Inspect;

/// Two engines with an adapter and a datagram device. Only the first knows the other's address.
struct Pair {
    fabric: Fabric,
    engines: [Engine; 2],
    peers: [Peer; 2],
    reports: Arc<Mutex<Vec<String>>>,
}

impl Pair {
    fn connected() -> Self {
        // Its frames are far shorter than the adapter's.
        let datagrams = Model::random_lossy(&mut SmallRng::seed_from_u64(1), 1);
        let (fabric, models) = (Fabric::new(1), [Model::default(), datagrams]);
        let reports = Arc::<Mutex<Vec<String>>>::default();
        let [mut dialler, mut dialled] = [(); 2].map(|()| {
            let mut engine =
                sim::engine_with_devices(&fabric, &Config::new(), models.clone()).unwrap();
            let reports = reports.clone();
            sim::set_reporter(&mut engine, move |it| reports.lock().unwrap().push(it.into()));
            engine
        });
        let peer = dialler.connect(&dialled.address());
        dialler.dial(peer).unwrap();
        for _ in 0..10 {
            fabric.advance(Duration::from_micros(10));
            dialler.tick();
            dialled.tick();
        }
        let Some(Event::Joined(back)) = dialled.next_event() else { panic!("nobody has joined") };
        Self { fabric, engines: [dialler, dialled], peers: [peer, back], reports }
    }

    fn run_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        let deadline = self.fabric.now() + Duration::from_secs(30);
        while !is_done(self) {
            assert!(self.fabric.now() < deadline, "the engines are stuck");
            let idle = self.fabric.next_arrival().is_none();
            self.fabric.advance(Duration::from_micros(if idle { 5000 } else { 5 }));
            self.engines.iter_mut().for_each(Engine::tick);
        }
    }

    fn devices(&self) -> [&'static str; 2] {
        [0, 1].map(|end| self.engines[end].device(self.peers[end]).unwrap())
    }

    /// Sends messages of every kind both ways, and checks that each comes once and in its turn.
    fn exchange(&mut self, mishap: Option<Mishap>) {
        let message = |number: u64| vec![number; [1, 2000, 40, 20_000][number as usize % 4]];
        for (engine, &peer) in self.engines.iter_mut().zip(&self.peers) {
            for number in 0..12 {
                engine
                    .recv(Source::Any, Tag(0), vec![0u64; message(number).len()], number)
                    .unwrap();
                engine.send(peer, Tag(0), message(number), number).unwrap();
            }
        }
        mishap.into_iter().for_each(|it| self.fabric.inflict_at(self.fabric.steps() + 3, it));
        let mut completions = 0;
        self.run_until(|pair| {
            for engine in &mut pair.engines {
                while let Some(done) = engine.next_completion() {
                    assert_eq!(done.result.as_ref().err(), None);
                    assert!(done.buffer.into_vec() == Some(message(done.token)));
                    completions += 1;
                }
            }
            completions == 48
        });
    }
}

#[test]
fn a_peer_fails_over_to_a_slower_device_and_comes_back() {
    let mut pair = Pair::connected();
    let identity = sim::identity(&pair.engines[0]);
    for _ in 0..2 {
        assert_eq!(pair.devices(), ["sim"; 2]);
        pair.exchange(Some(Mishap::Unplug(identity)));
        assert_eq!(pair.devices(), ["udp"; 2]);
        pair.fabric.inflict(Mishap::Restore(identity, 0));
        pair.run_until(|pair| pair.devices() == ["sim"; 2]);
        pair.exchange(None);
    }
    let reports = pair.reports.lock().unwrap();
    assert_eq!(reports.len(), 2, "each end reports once: {reports:?}");
    assert!(reports[0].contains("reached by udp, which is slower than sim: its last rail failed"));
}

#[test]
fn the_end_that_was_dialled_fails_over_while_the_dialler_is_away() {
    let Pair { fabric, engines: [dialler, mut dialled], peers: [_, peer], .. } = Pair::connected();
    fabric.inflict(Mishap::Unplug(sim::identity(&dialler)));
    for _ in 0..100 {
        fabric.advance(Duration::from_millis(5));
        dialled.tick();
    }
    assert_eq!(dialled.device(peer), Some("udp"));
    assert!(!std::iter::from_fn(|| dialled.next_event()).any(|it| matches!(it, Event::Left(..))));
}

#[test]
fn a_link_that_is_replaced_at_once_leaves_the_slower_device_alone() {
    let mut pair = Pair::connected();
    let identity = sim::identity(&pair.engines[0]);
    pair.fabric.inflict(Mishap::Unplug(identity));
    pair.fabric.inflict(Mishap::Restore(identity, 0));
    let later = pair.fabric.now() + Duration::from_secs(1);
    pair.exchange(None);
    pair.run_until(|pair| pair.fabric.now() > later);
    let failovers = pair.engines.each_ref().map(|engine| engine.counters().poll.failovers);
    let links = pair.engines[0].stats().devices.into_iter().find(|device| device.name == "udp");
    assert_eq!((failovers, links.unwrap().gauges["links"]), ([1, 1], 0));
}

#[test]
fn a_peer_that_no_device_reaches_fails() {
    let mut pair = Pair::connected();
    pair.fabric.inflict(Mishap::Cut(sim::identity(&pair.engines[0]), 0));
    let mut causes = Vec::new();
    pair.run_until(|pair| {
        for event in pair.engines.iter_mut().filter_map(Engine::next_event) {
            if let Event::Left(_, fault) = event {
                causes.push(fault.cause());
            }
        }
        causes.len() == 2
    });
    assert_eq!(causes, [Cause::LinkFailed; 2]);
}

#[test]
fn the_failed_dials_of_an_outage_that_is_over_have_no_say_in_the_next() {
    let mut pair = Pair::connected();
    pair.exchange(Some(Mishap::Unplug(sim::identity(&pair.engines[0]))));
    for (engine, &peer) in pair.engines.iter().zip(&pair.peers) {
        let session = engine.core().world().endpoints.session_of(peer).unwrap();
        assert_eq!(session.connection.fault, None);
    }
}

#[test]
fn a_first_dial_goes_on_to_the_next_device_once_each_path_has_failed_once() {
    // The first path is being dialled again when the second fails, and so on for some rounds.
    let cut_dial_times = [3, 5].map(Duration::from_secs).into();
    let adapter = Model { rails: vec![100_000; 2], cut_dial_times, ..Model::default() };
    let datagrams = Model::random_lossy(&mut SmallRng::seed_from_u64(1), 1);
    let (fabric, models) = (Fabric::new(1), [adapter, datagrams]);
    let [mut dialler, dialled] = [(); 2]
        .map(|()| sim::engine_with_devices(&fabric, &Config::new(), models.clone()).unwrap());
    sim::set_reporter(&mut dialler, |_| {});
    fabric.inflict(Mishap::Unplug(sim::identity(&dialled)));
    let peer = dialler.connect(&dialled.address());
    dialler.dial(peer).unwrap();
    for _ in 0..1100 {
        fabric.advance(Duration::from_millis(5));
        dialler.tick();
    }
    assert_eq!(dialler.device(peer), Some("udp"));
}
