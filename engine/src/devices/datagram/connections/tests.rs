//! Two hosts' connections over a simulated network, with the time as an argument.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::cm::message::{Body, Frame, Message, encode};
use crate::cm::{Liveness, PREAMBLE};
use crate::config::Settings;
use crate::heap;
use crate::key::JobKey;

const SECOND: Duration = Duration::from_secs(1);

/// Two hosts joined by two rails. A remote is the number of its rail.
struct Network {
    inboxes: [VecDeque<(u64, Vec<u8>)>; 2],
    /// Everything that host 0 has sent.
    recording: Vec<(u64, Vec<u8>)>,
    cut: [bool; 2],
    loss: f64,
    random: SmallRng,
}

struct Wire(usize, Arc<Mutex<Network>>);

impl ControlPorts for Wire {
    type Remote = u64;
    const ADVICE: &'static str = "mend the wire";

    fn locate(&self, _: Identity, _: &[u8], path: PathId) -> Option<u64> {
        (path.0 < 2).then_some(path.0)
    }

    fn capacity(&self, rail: &u64) -> Capacity {
        let has_route = !self.1.lock().unwrap().cut[*rail as usize];
        Capacity {
            datagram_bytes: if has_route { 1400 + self.0 } else { 600 },
            buffer_bytes: 1 << 20,
        }
    }

    fn send(&mut self, rail: &u64, message: &[u8]) {
        assert!(message.len() <= MIN_DATAGRAM_BYTES);
        let network = &mut *self.1.lock().unwrap();
        if self.0 == 0 {
            network.recording.push((*rail, message.to_vec()));
        }
        if !network.cut[*rail as usize] && !network.random.random_bool(network.loss) {
            network.inboxes[1 - self.0].push_back((*rail, message.to_vec()));
        }
    }

    fn receive(&mut self, buffer: &mut [u8]) -> Option<Notice<u64>> {
        let (rail, message) = self.1.lock().unwrap().inboxes[self.0].pop_front()?;
        buffer[..message.len()].copy_from_slice(&message);
        Some(Notice::Message(rail, message.len()))
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }
}

struct Pair {
    hosts: [Connections<Wire>; 2],
    network: Arc<Mutex<Network>>,
    now: Time,
}

impl Pair {
    fn new(seed: u64, loss: f64, keys: [&str; 2]) -> Self {
        let (inboxes, recording, cut) = Default::default();
        let random = SmallRng::seed_from_u64(seed);
        let network = Arc::new(Mutex::new(Network { inboxes, recording, cut, loss, random }));
        let hosts = [0, 1].map(|host| {
            let (identity, key) = (Identity(host as u64), JobKey::new(keys[host].as_bytes()));
            let Settings { peer, datagram: settings, .. } = Settings::default();
            let negotiator =
                Negotiator { key: key.clone(), address: vec![0; 255], eager_limit: 100, settings };
            let (timeout, liveness) = (peer.timeout, Liveness::Probes);
            let options = Options { identity, key, timeout, liveness, advice: Wire::ADVICE };
            let seed = u128::from(2 * seed + identity.0).to_le_bytes();
            Connections::new(Wire(host, network.clone()), negotiator, options, seed)
        });
        Self { hosts, network, now: Time(1) }
    }

    /// A pair with both rails up.
    fn linked(seed: u64, loss: f64) -> Self {
        let mut pair = Self::new(seed, loss, ["key"; 2]);
        for (host, rail) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            pair.dial(host, 1 - host as u64, rail);
        }
        assert_eq!(pair.run(2 * SECOND), ["up up"; 2], "seed {seed}");
        pair
    }

    fn dial(&mut self, host: usize, peer: u64, rail: u64) {
        let (peer, path, ticket) = (Identity(peer), PathId(rail), Ticket::default());
        self.hosts[host].dial(DialOrder { peer, address: Vec::new(), path, ticket });
    }

    fn cut(&self, cut: [bool; 2]) {
        self.network.lock().unwrap().cut = cut;
    }

    fn step(&mut self, host: usize) {
        self.hosts[host].manager.set_time(self.now);
        self.hosts[host].run(self.now);
    }

    fn advance(&mut self, span: Duration) {
        let stop = self.now + span;
        while self.now < stop {
            self.now = self.now + Duration::from_millis(1);
            (0..2).for_each(|host| self.step(host));
        }
    }

    /// What each host reports over `span`.
    fn run(&mut self, span: Duration) -> [String; 2] {
        self.advance(span);
        let word = |report| match report {
            Report::Up(..) => "up".into(),
            Report::DialFailed { fault, .. } => format!("refused:{:?}", fault.cause()),
            Report::Down(_, fault) => format!("{:?}", fault.cause()),
        };
        self.hosts
            .each_mut()
            .map(|host| host.reports.drain(..).map(word).collect::<Vec<_>>().join(" "))
    }
}

fn parse(bytes: &[u8]) -> Message<'_> {
    let Ok(Frame::Control { message, .. }) = Frame::parse(bytes, &JobKey::new(b"")) else {
        panic!()
    };
    message
}

#[test]
fn crossing_dials_over_a_lossy_network_make_one_lasting_link_a_rail() {
    for seed in 0..20 {
        assert_eq!(Pair::linked(seed, 0.1).run(5 * SECOND), [""; 2], "seed {seed}");
    }
}

#[test]
fn a_cut_rail_fails_early_and_can_be_dialled_again() {
    let mut pair = Pair::linked(1, 0.0);
    pair.cut([true, false]);
    assert_eq!(pair.run(SECOND * 3 / 2), ["LinkFailed"; 2]);
    pair.dial(1, 0, 0);
    assert_eq!(pair.run(SECOND), [""; 2]);
    pair.cut([false; 2]);
    assert_eq!(pair.run(SECOND), ["up"; 2]);
}

#[test]
fn a_partition_fails_links_only_at_the_time_out() {
    let mut pair = Pair::linked(1, 0.0);
    for _ in 0..3 {
        pair.cut([true; 2]);
        assert_eq!(pair.run(SECOND * 96 / 10), [""; 2]);
        pair.cut([false; 2]);
        assert_eq!(pair.run(SECOND * 11 / 10), [""; 2]);
    }
    pair.cut([true; 2]);
    assert_eq!(pair.run(10 * SECOND), ["TimedOut TimedOut"; 2]);
}

#[test]
fn a_suspended_job_carries_on() {
    let mut pair = Pair::linked(1, 0.0);
    pair.now = pair.now + 600 * SECOND;
    assert_eq!(pair.run(SECOND), [""; 2]);
}

#[test]
fn a_lost_end_is_made_good_by_the_next_probe() {
    let mut pair = Pair::linked(1, 0.0);
    pair.cut([true; 2]);
    pair.hosts[0].manager.close_all(Cause::Died);
    pair.cut([false; 2]);
    assert_eq!(pair.run(SECOND / 3), ["", "Died Died"]);
}

#[test]
fn a_dial_fails_with_its_cause() {
    let outcome = |keys, peer, rail, cut| {
        let mut pair = Pair::new(1, 0.0, keys);
        pair.cut([cut; 2]);
        pair.dial(0, peer, rail);
        let [dialler, listener] = pair.run(10 * SECOND);
        assert!(listener.is_empty() && pair.hosts[1].manager.is_empty());
        dialler
    };
    assert_eq!(outcome(["one", "other"], 1, 0, false), "refused:WrongKey");
    assert_eq!(outcome(["key"; 2], 9, 0, false), "refused:Unreachable");
    assert_eq!(outcome(["key"; 2], 1, 9, false), "refused:Unreachable");
    assert_eq!(outcome(["key"; 2], 1, 0, true), "refused:TimedOut");
}

#[test]
fn a_damaged_call_is_not_taken_for_a_wrong_key() {
    let mut pair = Pair::new(1, 0.0, ["key"; 2]);
    pair.dial(0, 1, 0);
    pair.step(0);
    let (rail, call) = pair.network.lock().unwrap().inboxes[1].pop_front().unwrap();
    for at in 0..call.len() {
        let mut damaged = call.clone();
        damaged[at] ^= 1;
        pair.network.lock().unwrap().inboxes[1].push_back((rail, damaged));
    }
    assert_eq!(pair.run(SECOND), ["up"; 2]);
}

#[test]
fn a_crowd_of_links_leaves_no_memory_behind() {
    let mut pair = Pair::new(1, 0.0, ["key"; 2]);
    let usage = heap::measure(|| {
        for round in 0..500 {
            let (peer, path, ticket) = (Identity(1), PathId(0), Ticket { round, resume: false });
            pair.hosts[0].dial(DialOrder { peer, address: Vec::new(), path, ticket });
        }
        while pair.hosts.iter().any(|host| host.reports.len() < 500) {
            assert!(pair.now < Time(0) + 5 * SECOND);
            pair.advance(SECOND / 1000);
        }
        pair.hosts[0].manager.close_all(Cause::Died);
        pair.run(11 * SECOND);
        pair.hosts.iter_mut().for_each(|host| host.reports = VecDeque::new());
        let network = &mut *pair.network.lock().unwrap();
        (network.inboxes, network.recording) = Default::default();
    });
    assert!(usage.peak > 500 << 10 && usage.held < 64 << 10, "{usage:?}");
}

#[test]
fn another_wire_version_is_told_ours_and_fails_a_dial() {
    let mut pair = Pair::new(1, 0.0, ["key"; 2]);
    pair.cut([true; 2]);
    pair.dial(0, 1, 0);
    pair.step(0);
    pair.network.lock().unwrap().recording.clear();
    let theirs = [(1, b"tkwr\x63\0 and more".to_vec()), (0, b"tkwr\x63\0".to_vec())];
    pair.network.lock().unwrap().inboxes[0].extend(theirs);
    assert_eq!(pair.run(SECOND)[0], "refused:WireVersion { theirs: 99 }");
    assert_eq!(pair.network.lock().unwrap().recording, [(1, PREAMBLE.to_vec())]);
}

#[test]
fn replayed_or_damaged_messages_make_no_link_and_cost_no_memory_and_the_key_is_in_none() {
    let mut pair = Pair::new(1, 0.0, ["open sesame"; 2]);
    pair.dial(0, 1, 0);
    assert_eq!(pair.run(SECOND), ["up"; 2]);
    pair.hosts[0].manager.close_all(Cause::Died);
    assert_eq!(pair.run(SECOND), ["", "Died"]);
    let recording = pair.network.lock().unwrap().recording.clone();
    assert!(recording.iter().all(|(_, bytes)| bytes.windows(6).all(|part| part != b"sesame")));
    let mut random = SmallRng::seed_from_u64(1);
    // The test's own network allocates for what it carries.
    pair.cut([true; 2]);
    for _ in 0..30 {
        let before = pair.hosts[1].manager.rejected;
        for (rail, bytes) in &recording {
            let mut damaged = bytes.clone();
            damaged[random.random_range(0..bytes.len())] ^= 1 << random.random_range(0..8);
            let truncated = bytes[..random.random_range(0..bytes.len())].to_vec();
            let copies = [bytes.clone(), damaged, truncated].map(|bytes| (*rail, bytes));
            pair.network.lock().unwrap().inboxes[1].extend(copies);
        }
        assert_eq!(heap::measure(|| pair.step(1)).allocations, 0);
        assert_eq!(pair.run(SECOND), [""; 2]);
        // A call cannot be told from a new one, and is answered without a trace.
        let is_call = |bytes| matches!(parse(bytes).body, Body::Call(_));
        let calls = recording.iter().filter(|(_, bytes)| is_call(bytes)).count();
        assert_eq!(pair.hosts[1].manager.rejected - before, (3 * recording.len() - calls) as u64);
    }
    assert!(pair.hosts[1].manager.is_empty());
}

#[test]
fn a_request_cannot_take_the_name_of_a_dial() {
    let mut pair = Pair::new(1, 0.0, ["key"; 2]);
    pair.dial(0, 1, 0);
    pair.dial(1, 0, 1);
    pair.step(1);
    pair.step(0);
    // Host 0 has answered one call and made another. The answer is borrowed for a request.
    let sent = pair.network.lock().unwrap().recording.clone();
    let (Body::Challenge(challenge), call) = (parse(&sent[0].1).body, parse(&sent[1].1)) else {
        panic!()
    };
    let offer = &encode(&pair.hosts[1].manager.carrier.offer(&1));
    let request = call.reply(Body::Request { challenge, path: 1, round: 9, resume: false, offer });
    let request = request.seal(&JobKey::new(b"key")).to_vec();
    pair.network.lock().unwrap().inboxes[0].push_back((1, request));
    pair.step(0);
    assert_eq!(pair.hosts[0].manager.rejected, 1);
    assert_eq!(pair.run(SECOND), ["up up"; 2]);
}

#[test]
fn a_rail_that_was_dialled_while_cut_gets_the_mtu_of_the_repaired_path() {
    let mut pair = Pair::new(1, 0.0, ["key"; 2]);
    pair.cut([true; 2]);
    pair.dial(0, 1, 0);
    pair.advance(SECOND);
    pair.cut([false; 2]);
    pair.advance(SECOND);
    let [near, far] = pair.hosts.map(|mut host| match host.reports.pop_front() {
        Some(Report::Up(_, agreement)) => agreement,
        _ => panic!("the link is not up"),
    });
    assert_eq!([near.terms.datagram_bytes, far.terms.datagram_bytes], [1400; 2]);
    assert_eq!(
        (near.terms.send_token, far.terms.send_token),
        (far.receive_token, near.receive_token)
    );
    assert_ne!(near.receive_token, far.receive_token);
}

#[test]
fn an_offer_that_makes_no_sense_fails_the_dial_whichever_end_made_it() {
    for host in 0..2 {
        let mut pair = Pair::new(1, 0.0, ["key"; 2]);
        // Frames of this length have no room in a datagram's header.
        pair.hosts[host].manager.carrier.negotiator.settings.priority_limit.0 = 1 << 16;
        pair.dial(0, 1, 0);
        assert_eq!(pair.run(SECOND), ["refused:Protocol", ["", "up Protocol"][host]]);
    }
}
