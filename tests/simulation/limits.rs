//! Peers that ignore the protocol's limits, and honest ones that are slow to hear of them. Each has
//! two rails of two queue pairs, so frames can overtake each other.

use std::time::Duration;

use tickwire::sim::{self, Bounds, Fabric, Model, Queue};
use tickwire::{
    Allow, Cause, Config, Engine, Error, Event, Fault, Peer, Region, RemoteWindow, Source, Tag,
};
use tickwire_components::ids::Id;
use tickwire_components::link::QueueLimits;
use tickwire_components::remote::Verb;
use tickwire_components::tables::session::Session;
use tickwire_components::window::WindowKeyExt;
use tickwire_components::wire::Record;
use tickwire_engine::kinds;
use tickwire_systems::world::World;

use crate::inspect::Inspect;

const BOUNDS: Bounds = Bounds { questions: 8, backlog: 8, early_bytes: 2000, spare_frames: 0 };
/// Several times as many rounds as a peer takes to pass any limit.
const ROUNDS: usize = 3000;

fn model(rails: [u32; 2]) -> Model {
    let queue = |frame_bytes, reserve| {
        Queue::PerPeer(QueueLimits { frame_bytes, credits: 2, window: 1, repost_batch: 1, reserve })
    };
    Model { queues: vec![queue(128, 4), queue(4096, 0)], rails: rails.into(), ..Model::default() }
}

/// A host, which keeps to the limits, and a guest, which the tests tamper with.
struct Pair {
    fabric: Fabric,
    host: Engine,
    guest: Engine,
    to_host: Peer,
    to_guest: Peer,
}

impl Pair {
    fn new(parameters: &[(&str, &str)]) -> Self {
        Self::on(1, &model([100_000; 2]), [parameters, &[]])
    }

    fn on(seed: u64, model: &Model, parameters: [&[(&str, &str)]; 2]) -> Self {
        let fabric = Fabric::new(seed);
        let [mut host, mut guest] = parameters.map(|parameters| {
            let set =
                |config: Config, &(name, value): &(&str, &str)| config.set(name, value).unwrap();
            let config = parameters.iter().fold(Config::new(), set);
            let mut engine = sim::engine(&fabric, &config, model.clone()).unwrap();
            sim::set_bounds(&mut engine, BOUNDS);
            engine
        });
        let (to_host, to_guest) = (guest.connect(&host.address()), host.connect(&guest.address()));
        guest.dial(to_host).unwrap();
        let mut pair = Self { fabric, host, guest, to_host, to_guest };
        assert_eq!(pair.run(10, |_| ()), None);
        pair
    }

    /// Acts and ticks, until the host loses the guest or for this many rounds.
    fn run(&mut self, rounds: usize, mut act: impl FnMut(&mut Self)) -> Option<Fault> {
        (0..rounds).find_map(|_| {
            act(self);
            self.guest.tick();
            self.fabric.advance(Duration::from_micros(2));
            self.host.tick();
            self.fabric.advance(Duration::from_micros(2));
            std::iter::from_fn(|| self.host.next_event()).find_map(|event| match event {
                Event::Left(_, fault) => Some(fault),
                _ => None,
            })
        })
    }

    fn expels(&mut self, reason: &str, misbehave: impl FnMut(&mut Self)) {
        let fault = self.run(ROUNDS, misbehave).expect("the guest was never failed");
        assert!(fault.cause() == Cause::Protocol && fault.to_string().contains(reason), "{fault}");
    }

    fn tamper(&mut self, change: impl FnOnce(&mut World, usize)) {
        // SAFETY: the tests change only counts and records, which say nothing of memory in use.
        change(
            unsafe { tickwire::sim::Internals::core_mut(&mut self.guest) }.parts().world,
            self.to_host.row(),
        );
    }

    fn tamper_with_session(&mut self, change: impl FnOnce(&mut Session)) {
        self.tamper(|world, row| {
            change(world.endpoints.session[row].as_mut().unwrap());
            let peer = world.endpoints.occupant[row];
            world.endpoints.has_control[row] = true;
            world.work.schedule(&mut world.endpoints.view(), peer);
        });
    }

    fn ignore_admission(&mut self) {
        self.tamper_with_session(|session| session.admission.admitted.serial = u64::MAX);
    }

    fn say(&mut self, record: Record) {
        self.tamper_with_session(|session| session.control.records.push_back(record));
    }

    /// Has the guest keep the credits of the host's frames from now on.
    fn withhold_credits(&mut self) {
        self.tamper(|world, _| {
            world.queue_pairs.receive.iter_mut().for_each(|credits| credits.repost_batch = u32::MAX)
        });
    }

    /// Leaves the host no credit for answers, which the guest's engine would not know.
    fn gag_the_host(&mut self) {
        self.withhold_credits();
        self.run(20, |pair| pair.host.send_copy(pair.to_guest, Tag(0), b"").unwrap());
    }

    fn skip_an_ordered_frame(&mut self) {
        self.tamper(|world, row| {
            let sequence = &mut world.endpoints.send_sequence[row];
            *sequence = sequence.wrapping_add(1);
        });
    }

    fn send(&mut self) {
        let sent = self.guest.send_copy(self.to_host, Tag(0), &[0u8; 200]);
        assert!(matches!(sent, Ok(()) | Err(Error::PeerGone(..))));
    }

    fn host_session(&self) -> &Session {
        self.host.core().world().endpoints.session[self.to_guest.row()].as_ref().unwrap()
    }

    /// A window of the host's.
    fn window(&mut self) -> RemoteWindow {
        let window = self.host.open_window(Region::new(256).into_buffer(), Allow::ALL).unwrap();
        RemoteWindow::new(self.to_host, window.key().clone())
    }
}

const MESSAGE_LIMITS: [(&str, &str); 2] =
    [("unexpected.max_envelopes", "10"), ("unexpected.budget", "2K")];

#[test]
fn a_peer_that_ignores_its_admission_is_failed() {
    for limit in MESSAGE_LIMITS {
        let mut pair = Pair::new(&[limit]);
        pair.ignore_admission();
        pair.expels("admitted", Pair::send);
    }
}

#[test]
fn a_peer_that_obeys_is_not_failed_though_the_best_rail_holds_up_its_admission() {
    let bound = [("rails.policy", "binding")];
    for limit in MESSAGE_LIMITS {
        let mut pairs = (0..).map(|seed| Pair::on(seed, &model([1, 100_000]), [&[limit], &bound]));
        let mut pair = pairs.find(|pair| sim::identity(&pair.guest).0 % 2 == 1).unwrap();
        // This keeps the host's first rail busy for 30 ms, while the guest sends on the second.
        pair.host.send_copy(pair.to_guest, Tag(0), &[0u8; 4000]).unwrap();
        assert_eq!(pair.run(ROUNDS, Pair::send), None);
        assert_eq!(pair.guest.counters().matching.messages, 0);
        assert!(pair.host.core().world().unexpected.count() >= 10);
    }
}

#[test]
fn a_peer_that_sends_on_after_a_missing_frame_is_silenced_or_else_failed() {
    for heeds in [true, false] {
        let mut pair = Pair::new(&[("window.native", "no")]);
        let window = pair.window();
        pair.tamper(|world, _| world.tuning.bounds.questions = usize::MAX);
        pair.skip_an_ordered_frame();
        let talk = |pair: &mut Pair| {
            pair.send();
            let _ = pair.guest.flush(pair.to_host, 0);
            let _ = pair.guest.put(&window, 0, vec![1u8; 200], 0);
            pair.say(Record::Withdraw { send: 0 });
        };
        if heeds {
            assert_eq!(pair.run(ROUNDS, talk), None);
            assert!(pair.host_session().ordering.early_bytes < 4 * BOUNDS.early_bytes);
        } else {
            pair.ignore_admission();
            pair.expels("admitted", talk);
        }
    }
}

#[test]
fn one_missing_unordered_frame_costs_nothing_and_a_peer_that_skips_many_is_failed() {
    let mut pair = Pair::new(&[]);
    let nothing_new = Record::Admit { serial: 0, level: 0 };
    let say = |pair: &mut Pair, skipped| {
        pair.tamper_with_session(|session| {
            session.ordering.unordered_sent += skipped;
            session.control.urgent.push_back(nothing_new);
        })
    };
    say(&mut pair, 1);
    assert_eq!(pair.run(ROUNDS, |pair| say(pair, 0)), None);
    assert_eq!(pair.host_session().ordering.gaps(), 1);
    pair.expels("skipped", |pair| say(pair, 1));
}

#[test]
fn a_peer_that_asks_without_end_and_takes_no_answer_is_failed() {
    for kind in 0..6 {
        let mut pair = Pair::new(&[]);
        let (access, window, offset) = (0, pair.window().key().id().to_bits(), 0);
        let question = [
            Record::Flush { flush: 0 },
            Record::Get { access, window, offset, len: 256 },
            Record::Get { access, window, offset, len: 1 << 20 },
            Record::Put { access, window, offset, len: 0, fragment: 0 },
            Record::FetchAdd { access, window, offset, addend: 1 },
            Record::Seal { access, link: 0 },
        ][kind];
        pair.gag_the_host();
        pair.expels("await an answer", |pair| pair.say(question));
    }
}

#[test]
fn an_honest_peer_waits_for_its_answers_however_many_it_wants() {
    let mut pair = Pair::new(&[("window.native", "no")]);
    let window = pair.window();
    for _ in 0..200 {
        pair.guest.flush(pair.to_host, 0).unwrap();
    }
    for _ in 0..200 {
        pair.guest.get(&window, 0, vec![0u8; 256], 0).unwrap();
    }
    assert_eq!(pair.run(ROUNDS, |_| ()), None);
    assert_eq!(pair.guest.take_completions(|done| assert!(done.result.is_ok())), 400);
}

#[test]
fn a_peer_that_announces_without_end_is_failed_though_nothing_is_kept_as_unexpected() {
    for matched in [true, false] {
        let mut pair = Pair::new(&[]);
        pair.ignore_admission();
        pair.gag_the_host();
        if matched {
            pair.host.recv_many(Source::Any, Tag(0), 64, 0).unwrap();
        }
        pair.expels("admitted", |pair| {
            pair.say(Record::Announce { context: 0, tag: 0, len: 64, send: 0 });
            pair.say(Record::Withdraw { send: 0 });
        });
    }
}

#[test]
fn a_peer_that_asks_for_writes_without_end_is_failed() {
    // Asked for at once the writes pile up, and a few at a time the news of them does.
    for at_once in [true, false] {
        let direct = [("rendezvous.protocol", "rput")];
        let limits =
            QueueLimits { frame_bytes: 65_536, credits: 2, window: 1, repost_batch: 1, reserve: 4 };
        let model = Model { queues: vec![Queue::PerPeer(limits)], ..model([100_000; 2]) };
        let mut pair = Pair::on(1, &model, [&direct, &[("coalesce.budget", "1M")]]);
        let window = pair.guest.open_window(Region::new(64).into_buffer(), Allow::PUT).unwrap();
        let world = pair.guest.core().world();
        let rail =
            world.endpoints.session[pair.to_host.row()].as_ref().unwrap().connection.rails[0];
        let (link, domain) =
            (world.queue_pairs.link(rail).name, world.queue_pairs.link(rail).local_domain);
        let remote_key = window.key().remote_key(kinds::SIM, domain, Verb::Write).unwrap();
        let send = pair.host.send(pair.to_guest, Tag(0), vec![1u8; 1 << 20], 0).unwrap();
        pair.withhold_credits();
        pair.run(1, |_| ());
        let (send, address, key) = (send.to_bits(), remote_key.address, remote_key.key);
        let pull =
            Record::PullWrite { send, chunk: u64::MAX, offset: 0, len: 64, link, address, key };
        let ask = |pair: &mut Pair, count| (0..count).for_each(|_| pair.say(pull));
        if at_once {
            ask(&mut pair, 1100);
        }
        pair.expels("pulls", |pair| ask(pair, if at_once { 0 } else { 10 }));
    }
}
