//! Peers that end up on `udp`, because their rails were cut or no more memory can be locked.

use std::sync::mpsc::{self, Receiver};

use rustix::process::Resource;
use tickwire::sim;

use super::lowered::Lowered;
use super::shortages::obey_the_lock_limit;
use super::*;

/// `udp` goes over loopback, which no test cuts.
const WITH_UDP: [(&str, &str); 3] =
    [SMALL_QUEUES, ("device.include", "verbs,udp"), ("net.include", "lo,d0,d1")];

/// What the engine would write to standard error from now on.
fn reports(end: &mut End) -> Receiver<String> {
    let (sender, reports) = mpsc::channel();
    sim::set_reporter(&mut end.engine, move |report| _ = sender.send(report.to_owned()));
    reports
}

fn assert_reported_once(reports: &Receiver<String>, cause: &str) {
    let reports = Vec::from_iter(reports.try_iter());
    let [report] = &reports[..] else { panic!("not just one report: {reports:?}") };
    for words in ["reached by udp, which is slower than verbs", cause, "device.exclude = verbs"] {
        assert!(report.contains(words), "{report}");
    }
}

/// Both adapters' ports are down until this is dropped, so a failure here spoils no later test.
struct Outage;

impl Outage {
    fn begin() -> Self {
        ip("link set d0 down");
        ip("link set d1 down");
        Self
    }
}

impl Drop for Outage {
    fn drop(&mut self) {
        ip("link set d0 up");
        ip("link set d1 up");
        // The kernel fills the GID tables in the background.
        let has_address = |adapter| {
            let gid =
                std::fs::read_to_string(format!("/sys/class/infiniband/{adapter}/ports/1/gids/1"));
            gid.is_ok_and(|gid| gid.contains("ffff"))
        };
        let deadline = Instant::now() + Duration::from_secs(60);
        while !["rxe0", "rxe1"].into_iter().all(has_address) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

/// Two engines that send each other numbered messages.
struct Exchange {
    pair: Pair,
    /// What each end calls the other.
    peers: [Peer; 2],
    posted: u64,
}

impl Exchange {
    /// Empty, inline, in each class of queue, copied in frames, and in one transfer.
    const LENGTHS: [usize; 8] = [8, 3000, 0, 300_000, 100, 12_000, 20_000, 1500];
    const PIPELINED: usize = 1_200_000;
    const BATCH: u64 = 25;

    fn new(pair: Pair) -> Self {
        let [Event::Joined(back), ..] = pair.receiver.events[..] else { panic!("nobody joined") };
        Self { peers: [pair.peer, back], pair, posted: 0 }
    }

    fn message(number: u64) -> Vec<u8> {
        let lengths = Self::LENGTHS.into_iter().cycle().take(Self::BATCH as usize - 1);
        let len = lengths.chain([Self::PIPELINED]).nth((number % Self::BATCH) as usize);
        pattern(len.unwrap(), number)
    }

    /// Posts a batch each way. All have one tag, so a message out of turn lands in the wrong buffer.
    fn post(&mut self) {
        let ends = [&mut self.pair.sender, &mut self.pair.receiver];
        for (end, peer) in ends.into_iter().zip(self.peers) {
            for number in self.posted..self.posted + Self::BATCH {
                let message = Self::message(number);
                end.engine.recv(peer, Tag(2), vec![0u8; message.len()], number).unwrap();
                end.engine.send(peer, Tag(2), message, number).unwrap();
            }
        }
        self.posted += Self::BATCH;
    }

    /// Waits for the batch, and checks that each message came once and in its turn.
    fn finish(&mut self) {
        let count = 2 * Self::BATCH as usize;
        self.pair
            .until(|pair| pair.sender.done.len() >= count && pair.receiver.done.len() >= count);
        for end in [&mut self.pair.sender, &mut self.pair.receiver] {
            assert_eq!(end.done.len(), count);
            for done in end.done.drain(..) {
                let message = Self::message(done.token);
                assert_eq!(done.result.map(|status| status.len), Ok(message.len()));
                assert!(done.buffer.bytes() == Some(&message[..]), "message {}", done.token);
            }
        }
    }

    fn is_on(&self, device: &str) -> bool {
        let ends = [&self.pair.sender, &self.pair.receiver].into_iter();
        ends.zip(self.peers).all(|(end, peer)| end.engine.device(peer) == Some(device))
    }
}

#[test]
#[ignore = "needs the guest"]
fn a_peer_whose_rails_are_all_cut_goes_on_over_udp_and_comes_back() {
    for (adapters, protocol) in [("rxe0,rxe1", "rget"), ("rxe0,rxe1", "rput"), ("rxe0", "auto")] {
        let choices = [("verbs.include", adapters), ("rendezvous.protocol", protocol)];
        let mut pair = Pair::new(&[&WITH_UDP[..], &choices].concat());
        let reports = [&mut pair.sender, &mut pair.receiver].map(reports);
        let mut exchange = Exchange::new(pair);
        for cut in 0..2 {
            assert!(exchange.is_on("verbs"));
            // The first cut finds short messages on their way, and the second finds long ones.
            exchange.post();
            exchange.pair.sender.tick();
            exchange.pair.until(|pair| pair.receiver.done.len() >= 20 * cut);
            let outage = Outage::begin();
            exchange.finish();
            assert!(exchange.is_on("udp"), "{adapters}, {protocol}, cut {cut}");

            // Messages are on their way at the moment of the return, whenever that comes.
            exchange.post();
            drop(outage);
            let deadline = Instant::now() + Duration::from_secs(120);
            while !exchange.is_on("verbs") {
                assert!(Instant::now() < deadline, "it stays on udp");
                exchange.finish();
                exchange.post();
            }
            exchange.finish();

            let work_requests = exchange.pair.sender.counter("work_requests");
            exchange.post();
            exchange.finish();
            assert!(exchange.pair.sender.counter("work_requests") > work_requests);
        }
        reports.iter().for_each(|reports| assert_reported_once(reports, "its last rail failed"));
    }
}

#[test]
#[ignore = "needs the guest"]
fn peers_on_udp_for_want_of_lockable_memory_are_reported_once_with_the_remedy() {
    obey_the_lock_limit();
    // The device is not named, or an engine that cannot open it would not start.
    let parameters = [&WITH_UDP[..], &[("device.include", ""), ("device.exclude", "shm")]].concat();
    for has_opened_the_device in [true, false] {
        let receivers = [(); 2].map(|()| End::new(&parameters));
        let early = has_opened_the_device.then(|| End::new(&parameters));
        let _limit = Lowered::to(Resource::Memlock, 64 << 10);
        let mut sender = early.unwrap_or_else(|| End::new(&parameters));
        let reports = reports(&mut sender);
        let mut served = Vec::new();
        for receiver in receivers {
            let mut pair = Pair::of(sender, receiver);
            assert_eq!(pair.sender.engine.device(pair.peer), Some("udp"));
            pair.transfer(pattern(300_000, 1).into(), vec![0u8; 300_000].into());
            sender = pair.sender;
            served.push(pair.receiver);
        }
        assert_reported_once(&reports, "raise `ulimit -l`");
    }
}
