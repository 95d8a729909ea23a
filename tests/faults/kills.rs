//! Peers that are killed.

use std::collections::HashMap;
use std::fs;
use std::thread;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rustix::process::{Pid, Signal, getpid, kill_process};
use tickwire::{Cause, Error, Event, Payload, Peer, Request, Source, Tag};

use crate::common::{LONG, Node, Plan, SHORT, assert_received, cause_of, pattern};

const STREAM: [usize; 5] = [SHORT, 1 << 20, 20_000, LONG, 0];

/// Keeps a window of sends and receives open with one peer, and checks each as it ends.
struct Stream {
    peer: Peer,
    /// Each request's number in its direction, and where its buffer is.
    open: HashMap<Request, (u64, *const u8)>,
    /// The next number of a send, and of a receive.
    next: [u64; 2],
    failed: usize,
}

impl Stream {
    fn start(node: &mut Node, peer: Peer) -> Self {
        let mut stream = Self { peer, open: HashMap::new(), next: [0; 2], failed: 0 };
        (0..8).for_each(|slot| stream.post(node, slot % 2));
        stream
    }

    fn post(&mut self, node: &mut Node, direction: u64) {
        let number = self.next[direction as usize];
        let len = STREAM[number as usize % STREAM.len()];
        let mut buffer: Payload = match number % 3 {
            0 => node.allocate(len).unwrap().into(),
            _ => vec![0u8; len].into(),
        };
        let start = buffer.bytes().unwrap().as_ptr();
        let posted = if direction == 0 {
            buffer.bytes_mut().unwrap().copy_from_slice(&pattern(number, len));
            node.send(self.peer, Tag(1), buffer, direction)
        } else {
            node.recv(self.peer, Tag(1), buffer, direction)
        };
        match posted {
            Ok(request) => {
                self.next[direction as usize] += 1;
                self.open.insert(request, (number, start));
            }
            Err(refused) => {
                assert!(matches!(refused.error, Error::PeerGone(..)));
                self.failed += 1;
            }
        }
    }

    fn step(&mut self, node: &mut Node, done: tickwire::Completion) {
        let (number, start) = self.open.remove(&done.request).expect("it completed twice");
        let (len, bytes) = (STREAM[number as usize % STREAM.len()], done.buffer.bytes().unwrap());
        assert_eq!((bytes.as_ptr(), bytes.len()), (start, len), "{done:?}");
        match &done.result {
            Ok(_) => assert_received(&done, number, len),
            Err(Error::PeerGone(peer, _)) if *peer == self.peer => self.failed += 1,
            Err(error) => panic!("{error}"),
        }
        if self.failed == 0 {
            self.post(node, done.token);
        }
    }
}

/// Streams with the victim and a bystander while the victim is killed. Its cause of leaving shows
/// that no time-out was waited for.
fn outlive(node: &mut Node, bystander: &mut Stream, victim: (Peer, Pid), delay: Duration) {
    node.greet(victim.0);
    let mut stream = Stream::start(node, victim.0);
    let killer = thread::spawn(move || {
        thread::sleep(delay);
        kill_process(victim.1, Signal::KILL).unwrap();
    });
    let mut left = false;
    while !left || !stream.open.is_empty() {
        match node.event() {
            Event::Completed(done) if bystander.open.contains_key(&done.request) => {
                bystander.step(node, done);
            }
            Event::Completed(done) => stream.step(node, done),
            Event::Left(peer, fault) => {
                assert_eq!((peer, fault.cause(), left), (victim.0, Cause::Died, false));
                left = true;
            }
            _ => {}
        }
    }
    assert!(stream.failed > 0 && bystander.failed == 0);
    killer.join().unwrap();
}

#[test]
fn a_peer_killed_at_any_moment_fails_its_own_requests_and_no_others() {
    const RANKS: usize = 9;
    Plan::processes().each_protocol().ranks(RANKS).victims(2..RANKS).run(|node| {
        let (processes, first) = (node.processes(), node.peer(0));
        if node.rank > 0 {
            node.greet(first);
            let mut stream = Stream::start(node, first);
            while stream.failed == 0 {
                let done = node.completion();
                stream.step(node, done);
            }
            return;
        }
        let second = node.peer(1);
        node.greet(second);
        let mut bystander = Stream::start(node, second);
        let mut random = SmallRng::seed_from_u64(1);
        for (rank, &process) in processes.iter().enumerate().skip(2) {
            let delay = Duration::from_micros(random.random_range(0..20_000));
            outlive(node, &mut bystander, (node.peer(rank), process), delay);
        }
        let goal = bystander.next[1] + 10;
        while bystander.next[1] < goal {
            let done = node.completion();
            bystander.step(node, done);
            assert_eq!(bystander.failed, 0);
        }
        node.abort_peer(second).unwrap();
    });
}

#[test]
fn a_peer_killed_in_mid_rendezvous_gives_every_buffer_back() {
    Plan::processes().each_protocol().victim(1).run(|node| {
        let (processes, peer) = (node.processes(), node.peer(1 - node.rank));
        node.send_copy(peer, Tag(1), &pattern(1, SHORT)).unwrap();
        // A vectored buffer cannot be read from outside, so its receive needs the sender's help.
        let helpless = Payload::vectored([pattern(2, LONG), vec![0]]);
        let mut failing = vec![node.send(peer, Tag(2), helpless, 0).unwrap()];
        failing.push(node.send(peer, Tag(3), pattern(3, LONG + 1), 0).unwrap());
        node.greet(peer);
        node.pause();
        if node.rank == 1 {
            node.meet_idle();
        }
        let open = node.recv(Source::Any, Tag(9), vec![0u8], 0).unwrap();
        for tag in [2, 4] {
            failing.push(node.recv(peer, Tag(tag), vec![0u8; LONG + 1], 0).unwrap());
        }
        let flush = node.flush(peer, 0).unwrap();
        node.linger();
        kill_process(processes[1], Signal::KILL).unwrap();
        for done in node.wait_all(&failing).unwrap() {
            assert_eq!(
                (cause_of(&done.result.unwrap_err()), done.buffer.len()),
                (Cause::Died, LONG + 1)
            );
        }
        assert_eq!(cause_of(&node.wait(flush).unwrap().result.unwrap_err()), Cause::Died);
        assert_eq!(node.await_left(peer).cause(), Cause::Died);
        node.expect(peer, Tag(1), 1, SHORT);
        assert_eq!(cause_of(&node.probe(peer, Tag(3)).unwrap_err()), Cause::Died);
        assert!(node.test(open).unwrap().is_none());
    });
}

#[test]
fn a_collective_fails_on_every_survivor() {
    Plan::processes().ranks(5).victim(3).run(|node| {
        let mut job = node.job();
        job.barrier().unwrap();
        // Until all are through, one of the victim's datagrams may need sending again.
        node.meet();
        if node.rank == 3 {
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        assert!(job.all_reduce(&mut [1u64], u64::max).is_err());
        assert!(job.barrier().is_err());
        node.meet();
    });
}

#[test]
fn a_connection_has_no_name_on_disk_for_a_kill_to_leave() {
    Plan::shm().both(|node, peer| {
        let buffer = node.allocate(LONG).unwrap();
        node.send(peer, Tag(1), buffer, 0).unwrap();
        node.recv_blocking(peer, Tag(1), &mut vec![0u8; LONG]).unwrap();

        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let shared: Vec<&str> = maps.lines().filter(|line| line.contains(" rw-s ")).collect();
        assert!(
            !shared.is_empty() && shared.iter().all(|line| line.contains(" /memfd:")),
            "{maps}"
        );

        let descriptors = fs::read_dir("/proc/self/fd").unwrap();
        let targets = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        let own: Vec<String> = targets
            .filter_map(|target| Some(target.to_str()?.strip_prefix("socket:[")?.replace(']', "")))
            .collect();
        let sockets = fs::read_to_string("/proc/self/net/unix").unwrap();
        let names: Vec<&str> = sockets
            .lines()
            .map(|line| line.split_whitespace().skip(6).collect::<Vec<_>>())
            .filter(|fields| fields.len() == 2 && own.iter().any(|inode| inode == fields[0]))
            .map(|fields| fields[1])
            .collect();
        assert!(!names.is_empty() && names.iter().all(|name| name.starts_with('@')), "{names:?}");
    });
}
