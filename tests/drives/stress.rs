//! Many threads on two engines, with every kind of send, through rings that are often full.

use std::thread;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tickwire::{Error, Handle, Options, Peer, Progress, Tag};

use crate::{WAIT_LIMIT, engine};

const THREADS: u64 = 4;
const MESSAGES: u64 = 1500;
const MOST_WORDS: usize = 6000;

fn message(thread: u64, number: u64) -> Vec<u64> {
    let words = if number.is_multiple_of(97) { MOST_WORDS } else { 1 + (number * 7 % 23) as usize };
    vec![thread << 32 | number; words]
}

/// Sends a stream to the thread of the same number, and checks the stream from it.
fn converse(mut handle: Handle, peer: Peer, thread: u64) {
    let (mut random, tag) = (SmallRng::seed_from_u64(thread), Tag(thread));
    let (mut sent, mut posted, mut received, mut owed) = (0, 0, 0, 0);
    while sent < MESSAGES || received < MESSAGES || owed > 0 {
        while posted < MESSAGES.min(received + 32) {
            let options =
                if random.random() { tag.into() } else { Options::new(tag).timeout(WAIT_LIMIT) };
            handle.recv(peer, options, vec![0u64; MOST_WORDS], posted).unwrap();
            posted += 1;
        }
        let mut refused = false;
        while sent < MESSAGES && !refused && random.random_bool(0.9) {
            let result = match message(thread, sent) {
                words if random.random() => handle.send_buffered(peer, tag, &words),
                words => {
                    handle.send(peer, tag, words, u64::MAX).map(|_| owed += 1).map_err(Error::from)
                }
            };
            refused = result == Err(Error::TryAgain(peer));
            sent += u64::from(!refused && result.map(|()| true).unwrap());
        }
        let event = match refused || sent == MESSAGES && (received < MESSAGES || owed > 0) {
            true => Some(handle.wait_event(Some(WAIT_LIMIT)).unwrap()),
            false => handle.next_event(),
        };
        let Some(tickwire::Event::Completed(done)) = event else { continue };
        let words = done.result.unwrap().len / 8;
        if done.token == u64::MAX {
            owed -= 1;
        } else {
            // Receives match in order, so each has the message of its own number.
            assert_eq!(
                done.buffer.into_vec::<u64>().unwrap()[..words],
                message(thread, done.token)
            );
            received += 1;
        }
    }
}

#[test]
fn each_threads_messages_arrive_once_and_in_order() {
    let tight = [("thread.ring", "8"), ("peer.max_queued", "16"), ("wait.spin", "0s")];
    for parameters in [&tight[..], &[]] {
        let engines = [(); 2].map(|()| Progress::start(engine(parameters)).unwrap());
        thread::scope(|scope| {
            for (ours, theirs) in [(&engines[0], &engines[1]), (&engines[1], &engines[0])] {
                let peer = ours.handle().connect(&theirs.handle().address()).unwrap();
                for thread in 0..THREADS {
                    scope.spawn(move || converse(ours.handle(), peer, thread));
                }
            }
        });
        for progress in &engines {
            assert_eq!(progress.handle().counters().unwrap().matching.messages, THREADS * MESSAGES);
        }
    }
}
