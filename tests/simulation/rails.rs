//! Scripted runs that concern links: striping, failover, and the ends of conversations.

use std::time::Duration;

use tickwire::sim::{self, Fabric, Mishap, Model};
use tickwire::{Cause, Config, Engine, Error, Event, Source, Tag};

const MIB: usize = 1 << 20;

fn pair(fabric: &Fabric, config: &Config, model: &Model) -> [Engine; 2] {
    [(); 2].map(|()| sim::engine(fabric, config, model.clone()).unwrap())
}

/// Simulated megabits a second, over `count` messages of 1 MiB with `depth` under way at a time.
fn throughput(model: &Model, (count, depth): (usize, usize)) -> f64 {
    let fabric = Fabric::new(1);
    let [mut sender, mut receiver] = pair(&fabric, &Config::new(), model);
    let peer = sender.connect(&receiver.address());
    let (mut sent, mut received) = (0, 0);
    while received < count {
        assert!(fabric.now().0 < 1_000_000_000, "the stream is stuck");
        while sent < count.min(received + depth) {
            receiver.recv(Source::Any, Tag(0), vec![0u8; MIB], 0).unwrap();
            sender.send(peer, Tag(0), vec![1u8; MIB], 0).unwrap();
            sent += 1;
        }
        fabric.advance(Duration::from_micros(1));
        sender.tick();
        receiver.tick();
        while let Some(done) = receiver.next_completion() {
            assert!(done.result.is_ok() && done.buffer.bytes() == Some(&[1; MIB]));
            received += 1;
        }
    }
    (count * MIB * 8000) as f64 / fabric.now().0 as f64
}

fn with_rails(rails: &[u32]) -> Model {
    Model { rails: rails.to_vec(), ..Model::default() }
}

#[test]
fn rails_add_up() {
    let [one, equal, unequal] = [&[10_000][..], &[10_000; 2], &[10_000, 40_000]]
        .map(|rails| throughput(&with_rails(rails), (8, 8)));
    println!(
        "simulated Mb/s: one rail {one:.0}, two equal {equal:.0}, speeds 1 and 4 {unequal:.0}"
    );
    assert!(equal >= 1.9 * one && unequal >= 0.9 * 50_000.0);
}

/// Equal stripes would give 20 Gb/s.
#[test]
fn rails_add_up_though_they_claim_the_same_speed() {
    let mut found = Vec::new();
    for (claimed, depth) in [(10_000, 1), (10_000, 8), (100_000, 1), (100_000, 8)] {
        let model = Model { nominal_speed: Some(claimed), ..with_rails(&[10_000, 40_000]) };
        found.push(throughput(&model, (400, depth)).round());
    }
    println!("simulated Mb/s: speeds 1 and 4, learnt {found:?}");
    assert!(found.iter().all(|&speed| speed >= 0.9 * 50_000.0), "{found:?}");
}

#[test]
fn a_disconnect_says_so_if_its_only_rail_fails_under_the_last_frames() {
    // The rail fails before the `Bye` is packed, before the link is closed, or as it lingers.
    // The receiver may then die, while the rail is being dialled again.
    let ways = [(true, false), (false, false), (true, true)];
    for (ticks, (replaceable, dies)) in (0..6).flat_map(|ticks| ways.map(|way| (ticks, way))) {
        let (fabric, model) = (Fabric::new(3), Model { replaceable, ..Model::default() });
        let [mut sender, receiver] = pair(&fabric, &Config::new(), &model);
        let peer = sender.connect(&receiver.address());
        sender.send_copy(peer, Tag(0), b"last words").unwrap();
        let disconnect = sender.disconnect(peer, 0).unwrap();
        sender.tick();
        fabric.advance(Duration::from_millis(1));
        (0..ticks).for_each(|_| sender.tick());
        fabric.inflict(Mishap::Cut(sim::identity(&receiver), 0));
        for step in 0..5 {
            fabric.advance(Duration::from_millis(1));
            if dies && step == 0 {
                fabric.inflict(Mishap::Kill(sim::identity(&receiver)));
            }
            sender.tick();
        }
        let result = sender.test(disconnect).unwrap().unwrap().result;
        let Err(Error::PeerGone(_, fault)) = result else { panic!("{ticks} ticks: {result:?}") };
        assert!(dies || fault.cause() == Cause::LinkFailed, "{ticks} ticks: {fault}");
    }
}

#[test]
fn a_new_conversation_does_not_overtake_one_that_is_draining() {
    for seed in 0..20 {
        let model = Model { jitter: Duration::from_micros(50), ..Model::default() };
        let fabric = Fabric::new(seed);
        let [mut sender, mut receiver] = pair(&fabric, &Config::new(), &model);
        for token in 0..2 {
            let peer = sender.connect(&receiver.address());
            sender.send_copy(peer, Tag(token), b"words").unwrap();
            sender.disconnect(peer, token).unwrap();
            receiver.recv(Source::Any, Tag(token), vec![0u8; 5], token).unwrap();
        }
        for _ in 0..100 {
            fabric.advance(Duration::from_micros(10));
            sender.tick();
            receiver.tick();
        }
        assert_eq!(std::iter::from_fn(|| receiver.next_completion()).count(), 2, "seed {seed}");
    }
}

#[test]
fn a_hundred_cuts_and_repairs_lose_repeat_and_reorder_nothing() {
    let jitter = Duration::from_micros(5);
    let (fabric, model) =
        (Fabric::new(2), Model { rails: vec![10_000; 2], jitter, ..Model::default() });
    let config = Config::new().set("rails.policy", "round_robin").unwrap();
    let [mut sender, mut receiver] = pair(&fabric, &config, &model);
    let peer = sender.connect(&receiver.address());
    sender.dial(peer).unwrap();
    for _ in 0..3 {
        sender.tick();
        fabric.advance(Duration::from_millis(1));
    }
    let message = |number: u64| vec![number; [1, 40, 3000, 1, 20_000][number as usize % 5]];
    let (mut sent, mut received, mut downs, mut ups) = (0, 0, 0, 0);
    for cut in 0..100 {
        for number in sent..sent + 5 {
            receiver.recv(Source::Any, Tag(0), vec![0u64; message(number).len()], number).unwrap();
            sender.send(peer, Tag(0), message(number), number).unwrap();
        }
        sent += 5;
        let (identity, rail) = (sim::identity(&sender), cut % 2);
        fabric.inflict_at(fabric.steps() + 3 + u64::from(cut % 17), Mishap::Cut(identity, rail));
        while received < sent || ups <= cut {
            assert!(fabric.now().0 < 1_000_000_000_000, "stuck at cut {cut}");
            let repairing = received == sent && downs > cut;
            if repairing {
                fabric.inflict(Mishap::Restore(identity, rail));
            }
            let idle = fabric.next_arrival().is_none()
                && sim::would_sleep(&mut sender)
                && sim::would_sleep(&mut receiver);
            fabric.advance(Duration::from_micros(if idle { 20_000 } else { 2 }));
            sender.tick();
            receiver.tick();
            while let Some(done) = receiver.next_completion() {
                assert!(done.result.is_ok() && done.buffer.into_vec() == Some(message(done.token)));
                received += 1;
            }
            while let Some(event) = sender.next_event() {
                match event {
                    Event::Completed(done) => assert!(done.result.is_ok()),
                    Event::RailDown(..) => downs += 1,
                    Event::RailUp(_) => ups += 1,
                    event => assert!(matches!(event, Event::Joined(_)), "{event:?}"),
                }
            }
        }
    }
    assert!(sender.counters().coalesce.resent > 0 && receiver.counters().matching.duplicates > 0);
}

#[test]
fn a_last_rail_is_given_up_once_sixteen_links_in_a_row_have_carried_nothing() {
    for (futile, survives) in [(15, true), (16, false)] {
        let fabric = Fabric::new(1);
        let [mut sender, mut receiver] = pair(&fabric, &Config::new(), &Model::default());
        let (peer, identity) = (sender.connect(&receiver.address()), sim::identity(&sender));
        let flush = sender.flush(peer, 0).unwrap();
        let mut broken = 0;
        let result = loop {
            assert!(fabric.now().0 < 1_000_000_000, "the flush is stuck");
            let frames = sender.counters().coalesce.frames;
            sender.tick();
            // The flush has just left on a new link, which breaks before the receiver can answer.
            if broken < futile && sender.counters().coalesce.frames > frames {
                broken += 1;
                fabric.inflict(Mishap::Cut(identity, 0));
                fabric.inflict(Mishap::Restore(identity, 0));
            }
            receiver.tick();
            fabric.advance(Duration::from_micros(20));
            if let Some(done) = sender.test(flush).unwrap() {
                break done.result;
            }
        };
        let gone = Error::PeerGone(peer, Cause::LinkFailed.into());
        assert_eq!((broken, result.err()), (futile, (!survives).then_some(gone)));
    }
}

#[test]
fn a_peer_that_hangs_up_on_a_bye_has_not_died() {
    for hangs_up_first in [true, false] {
        let fabric = Fabric::new(1);
        let [mut leaver, mut other] = pair(&fabric, &Config::new(), &Model::default());
        let peer = leaver.connect(&other.address());
        let run = |engines: &mut [&mut Engine]| {
            for _ in 0..10 {
                fabric.advance(Duration::from_micros(20));
                engines.iter_mut().for_each(|engine| engine.tick());
            }
        };
        leaver.send_copy(peer, Tag(0), b"words").unwrap();
        run(&mut [&mut leaver, &mut other]);
        let (disconnect, frames) =
            (leaver.disconnect(peer, 0).unwrap(), leaver.counters().coalesce.frames);
        while leaver.counters().coalesce.frames == frames {
            leaver.tick();
        }
        run(&mut [if hangs_up_first { &mut other } else { &mut leaver }]);
        run(&mut [&mut leaver, &mut other]);
        assert!(leaver.test(disconnect).unwrap().unwrap().result.is_ok());
        let causes = [leaver, other].map(|mut engine| {
            std::iter::from_fn(|| engine.next_event()).find_map(|event| match event {
                Event::Left(_, fault) => Some(fault.cause()),
                _ => None,
            })
        });
        assert_eq!(causes, [Some(Cause::Disconnected), Some(Cause::Closed)]);
    }
}

#[test]
fn a_drop_reports_a_loss_unless_the_flush_that_counted_it_was_read() {
    for is_read in [false, true] {
        let fabric = Fabric::new(1);
        let [mut sender, receiver] = pair(&fabric, &Config::new(), &Model::default());
        let (reporter, reports) = std::sync::mpsc::channel();
        sim::set_reporter(&mut sender, move |report| reporter.send(report.to_owned()).unwrap());
        fabric.inflict(Mishap::Cut(sim::identity(&receiver), 0));
        let peer = sender.connect(&receiver.address());
        sender.send_copy(peer, Tag(0), b"words").unwrap();
        let flush = sender.flush(peer, 0).unwrap();
        for _ in 0..3 {
            sender.tick();
            fabric.advance(Duration::from_millis(1));
        }
        assert!(!is_read || sender.test(flush).unwrap().unwrap().result.is_err());
        drop(sender);
        let counts = reports.iter().filter(|report| report.contains("1 message was not delivered"));
        assert_eq!(counts.count(), usize::from(!is_read));
    }
}
