//! No peer harms another: whoever has traffic waiting is served in a bounded number of ticks, however
//! busy the others are, and whatever they have left unreceived.

use std::time::Duration;

use rand::Rng;
use rand::rngs::SmallRng;
use tickwire::sim::{self, Fabric, Lossy, Mishap, Model, Queue, Stepped};
use tickwire::{Config, Engine, Error, Peer, Source, Tag};
use tickwire_components::link::QueueLimits;
use tickwire_components::poll_batch::BATCH_FRAMES;

use crate::random::pick;
use crate::try_seeds;

const NOISE: Tag = Tag(1);
const CALL: Tag = Tag(2);

/// Enough for one peer to fill every batch that its receiver polls.
const CREDITS: u32 = 3 * BATCH_FRAMES as u32;
/// The frames that three peers have in flight take 18 ticks at half a batch each.
const MAX_TICKS: u32 = 32;
/// Longer than anything takes to cross the fabric.
const ROUND: Duration = Duration::from_micros(200);

/// The better device or, with `datagrams`, the other. Neither loses anything.
fn model(datagrams: bool) -> Model {
    let queue = |frame_bytes, reserve| {
        let window = CREDITS / 8;
        Queue::PerPeer(QueueLimits {
            frame_bytes,
            credits: CREDITS,
            window,
            repost_batch: 1,
            reserve,
        })
    };
    let perfect = Lossy { loss: 0.0, duplication: 0.0, corruption: 0.0, datagram_bytes: 1472 };
    Model {
        datagrams: datagrams.then_some(perfect),
        queues: vec![queue(128, 4), queue(1400, 0)],
        eager_limit: 1024,
        read: false,
        write: false,
        ..Model::default()
    }
}

/// An engine with one of the two devices, and its peer at the server.
struct Client {
    engine: Engine,
    server: Peer,
    known_as: Peer,
}

/// A server with both devices, and its clients.
struct Star {
    fabric: Fabric,
    server: Engine,
    clients: Vec<Client>,
}

impl Star {
    /// Connects each client on a device of the seed's choice.
    fn new(seed: u64, random: &mut SmallRng, config: &Config, clients: usize) -> Self {
        let fabric = Fabric::new(seed);
        let mut server =
            sim::engine_with_devices(&fabric, config, [false, true].map(model)).unwrap();
        let client = |_| {
            let mut engine = sim::engine(&fabric, config, model(random.random())).unwrap();
            let (to_server, known_as) =
                (engine.connect(&server.address()), server.connect(&engine.address()));
            engine.dial(to_server).unwrap();
            Client { engine, server: to_server, known_as }
        };
        let mut star = Self { clients: (0..clients).map(client).collect(), server, fabric };
        (0..4).for_each(|_| star.round());
        assert!(star.clients.iter().all(|client| star.server.device(client.known_as).is_some()));
        star
    }

    fn round(&mut self) {
        self.clients.iter_mut().for_each(|client| client.engine.tick());
        self.fabric.advance(ROUND);
        self.server.tick();
    }
}

/// Offers a peer more frames than it can take in a tick.
fn flood(engine: &mut Engine, peer: Peer) {
    for _ in 0..BATCH_FRAMES + 8 {
        match engine.send_copy(peer, NOISE, &[0u8]) {
            Ok(()) | Err(Error::TryAgain(_)) => {}
            Err(error) => panic!("{error}"),
        }
    }
}

/// Takes every completion, and says whether one had this token.
fn has_completed(engine: &mut Engine, token: u64) -> bool {
    let done = std::iter::from_fn(|| engine.next_completion());
    done.filter(|done| done.result.is_ok() && done.token == token).count() > 0
}

#[test]
fn random_floods_keep_no_peer_or_device_waiting() {
    let config = Config::new().set("coalesce.max_messages", "1").unwrap();
    try_seeds(0.1, |seed, random| {
        let clients = random.random_range(2..=4);
        let mut star = Star::new(seed, random, &config, clients);
        // The quiet peer need not be the last to have joined.
        star.clients.swap(0, random.random_range(0..clients));
        let both_ways = random.random();
        let busy_round = |star: &mut Star| {
            for Client { engine, server, known_as } in &mut star.clients[1..] {
                flood(engine, *server);
                if both_ways {
                    flood(&mut star.server, *known_as);
                }
            }
            star.round();
        };
        (0..4).for_each(|_| busy_round(&mut star));
        let frames = star.server.counters().poll.frames;
        busy_round(&mut star);
        let polled = (star.server.counters().poll.frames - frames) as usize;
        assert!(polled >= BATCH_FRAMES / 2, "the server is not busy: it polled {polled} frames");

        let Client { engine, server, known_as } = &mut star.clients[0];
        star.server.recv(*known_as, CALL, vec![0u8], 1).unwrap();
        star.server.send_copy(*known_as, CALL, &[1u8]).unwrap();
        engine.recv(*server, CALL, vec![0u8], 1).unwrap();
        engine.send_copy(*server, CALL, &[1u8]).unwrap();
        let (mut inward, mut outward) = (false, false);
        let served = (0..MAX_TICKS).any(|_| {
            busy_round(&mut star);
            inward |= has_completed(&mut star.server, 1);
            outward |= has_completed(&mut star.clients[0].engine, 1);
            inward && outward
        });
        assert!(served, "a quiet peer is starved: it was heard {inward}, and answered {outward}");
    });
}

#[test]
fn random_floods_keep_no_handle_waiting() {
    /// More commands than a turn takes from one handle.
    const BURST: usize = 140;
    /// Few enough that the busy handles' rings do not fill.
    const MAX_TURNS: usize = 4;
    try_seeds(0.1, |seed, random| {
        let Star { fabric, server, mut clients } = Star::new(seed, random, &Config::new(), 2);
        let mut server = Stepped::start(server);
        let mut handles: Vec<_> =
            (0..random.random_range(2..=4)).map(|_| server.handle()).collect();
        let mut quiet = handles.remove(random.random_range(0..handles.len()));
        let mut busy_round = |server: &mut Stepped, clients: &mut [Client]| {
            for handle in &mut handles {
                (0..BURST)
                    .for_each(|_| handle.send_copy(clients[1].known_as, NOISE, &[0u8]).unwrap());
            }
            server.turn();
            fabric.advance(ROUND);
            clients.iter_mut().for_each(|client| client.engine.tick());
        };
        busy_round(&mut server, &mut clients);
        clients[0].engine.recv(Source::Any, CALL, vec![0u8], 1).unwrap();
        let (peer, wire) = (clients[0].known_as, server.async_handle());
        let future = random.random::<bool>().then(|| wire.send(peer, CALL, vec![1u8]));
        if future.is_none() {
            quiet.send_copy(peer, CALL, &[1u8]).unwrap();
        }
        let served = (0..MAX_TURNS).any(|_| {
            busy_round(&mut server, &mut clients);
            has_completed(&mut clients[0].engine, 1)
        });
        assert!(served, "a quiet handle is starved");
    });
}

/// A short send completes without a receive unless its sender is throttled. Programs that send before
/// they receive count on that.
#[test]
fn random_litter_throttles_no_other_peer() {
    try_seeds(0.1, |seed, random| {
        let budget = pick(random, &[16 << 10, 64 << 10]);
        let config = Config::new().set("unexpected.budget", &*budget.to_string()).unwrap();
        let clients = random.random_range(2..=4);
        let mut star = Star::new(seed, random, &config, clients);
        for _ in 0..budget / 4000 {
            for Client { engine, server, .. } in &mut star.clients[1..] {
                (0..8).for_each(|_| engine.send_copy(*server, NOISE, &[0u8; 1000]).unwrap());
            }
            star.round();
        }
        assert!(star.server.counters().credit.throttles > 0, "the litter is within the budget");
        for Client { engine, server, .. } in &mut star.clients[1..] {
            match random.random_range(0..3) {
                0 => star.fabric.inflict(Mishap::Kill(sim::identity(engine))),
                1 => engine.abort_peer(*server).unwrap(),
                _ => {}
            }
        }
        for swap in 0..10 {
            let Client { engine, server, known_as } = &mut star.clients[0];
            let known_as = *known_as;
            engine.send(*server, CALL, vec![1u8; random.random_range(0..200)], 1).unwrap();
            (0..4).for_each(|_| star.round());
            let sent = has_completed(&mut star.clients[0].engine, 1);
            assert!(sent, "a peer is throttled for another's messages, in swap {swap}");
            star.server.recv(known_as, CALL, vec![0u8; 200], 1).unwrap();
            star.round();
            assert!(has_completed(&mut star.server, 1), "its message is held up by another's");
        }
    });
}
