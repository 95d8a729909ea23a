//! Taking completions, flushing, and the counters.

use std::collections::HashSet;
use std::time::Duration;

use tickwire::{Engine, Error, Peer, Request, Tag};

use crate::common::{LONG, Plan, SHORT, assert_received, pattern, scaled};

const _: () = {
    const fn sendable<T: Send>() {}
    const fn id<T: Copy + Eq + std::hash::Hash + Send>() {}
    sendable::<Engine>();
    id::<Peer>();
    id::<Request>();
};

#[test]
fn each_request_has_exactly_one_completion_however_it_is_taken() {
    Plan::everywhere().both(|node, peer| {
        let mut open = HashSet::new();
        let mut requests = Vec::new();
        for index in 0..scaled(200).max(8) {
            let len = if index % 16 == 3 { LONG } else { SHORT };
            requests.push(node.recv(peer, Tag(index), vec![0u8; len], 2 * index).unwrap());
            requests.push(node.send(peer, Tag(index), pattern(0, len), 2 * index + 1).unwrap());
        }
        open.extend(requests.iter().copied().zip(0u64..));
        let mut taken = vec![node.wait(requests[7]).unwrap()];
        taken.push(node.until(|node| node.test(requests[2]).unwrap()));
        taken.extend(node.wait_all(&requests[9..14]).unwrap());
        while taken.len() < requests.len() {
            taken.push(node.completion());
        }
        for done in taken {
            assert!(open.remove(&(done.request, done.token)) && done.result.is_ok(), "{done:?}");
        }
        node.linger();
        assert!(node.next_completion().is_none());
    });
}

#[test]
fn more_can_be_posted_while_completions_are_taken() {
    Plan::everywhere().both(|node, peer| {
        let last = scaled(100);
        node.recv(peer, Tag(1), vec![0u64], 0).unwrap();
        node.send_copy(peer, Tag(1), &[0u64]).unwrap();
        node.until(|node| {
            while let Some(done) = node.next_completion() {
                let word = done.buffer.into_vec::<u64>().unwrap();
                assert_eq!(word, [done.token]);
                if done.token == last {
                    return Some(());
                }
                node.recv(peer, Tag(1), word, done.token + 1).unwrap();
                node.send_copy(peer, Tag(1), &[done.token + 1]).unwrap();
            }
            None
        });
    });
}

#[test]
fn blocking_calls_leave_other_completions_queued() {
    Plan::everywhere().both(|node, peer| {
        let receive = node.recv(peer, Tag(1), vec![0u8; SHORT], 0).unwrap();
        let send = node.send(peer, Tag(1), pattern(1, SHORT), 0).unwrap();
        node.greet(peer);
        node.flush_blocking(peer).unwrap();
        let queued = [node.completion().request, node.completion().request];
        assert_eq!(HashSet::from(queued), HashSet::from([receive, send]));
        assert!(node.wait_completion(Some(Duration::from_millis(2))).is_none());
    });
}

#[test]
fn a_stale_request_is_refused_and_disturbs_no_other() {
    Plan::everywhere().both(|node, peer| {
        let stale = node.send(peer, Tag(1), pattern(1, SHORT), 0).unwrap();
        node.wait(stale).unwrap().result.unwrap();
        let live = node.recv(peer, Tag(1), vec![0u8; SHORT], 0).unwrap();
        assert_eq!(node.test(stale).unwrap_err(), Error::StaleRequest);
        assert_eq!(node.wait(stale).unwrap_err(), Error::StaleRequest);
        assert_eq!(node.cancel(stale), Err(Error::StaleRequest));
        assert_eq!(node.wait_all(&[live, stale]).unwrap_err(), Error::StaleRequest);
        assert_eq!(node.wait_all(&[live, live]).unwrap_err(), Error::StaleRequest);
        assert_received(&node.wait(live).unwrap(), 1, SHORT);
    });
}

#[test]
fn after_a_flush_the_peers_engine_has_everything() {
    Plan::everywhere().pair(
        |node, peer| {
            for seed in 0..scaled(300) {
                node.send_copy(peer, Tag(1), &pattern(seed, SHORT)).unwrap();
            }
            let flush = node.flush(peer, 9).unwrap();
            let done = node.completion();
            assert_eq!((done.request, done.token, done.result.unwrap().source), (flush, 9, peer));
            node.abort_peer(peer).unwrap();
            node.meet();
        },
        |node, peer| {
            node.meet();
            assert_eq!(node.counters().matching.messages, scaled(300));
            for seed in 0..scaled(300) {
                node.expect(peer, Tag(1), seed, SHORT);
            }
        },
    );
}

#[test]
fn a_flush_waits_for_earlier_long_messages_only() {
    Plan::everywhere().each_protocol().pair(
        |node, peer| {
            node.flush_blocking(peer).unwrap();
            node.send_buffered(peer, Tag(1), &pattern(1, LONG)).unwrap();
            let flush = node.flush(peer, 0).unwrap();
            node.send_buffered(peer, Tag(2), &pattern(2, LONG)).unwrap();
            node.greet(peer);
            node.linger();
            assert!(node.test(flush).unwrap().is_none());
            node.meet();
            node.wait(flush).unwrap().result.unwrap();
            node.meet();
        },
        |node, peer| {
            node.greet(peer);
            for tag in [1, 2] {
                node.meet();
                node.expect(peer, Tag(tag), tag, LONG);
            }
        },
    );
}

#[test]
fn counters_follow_the_traffic() {
    Plan::everywhere().both(|node, peer| {
        let lengths = [[8; 40].as_slice(), &[LONG]].concat();
        for &len in &lengths {
            node.send_buffered(peer, Tag(1), &pattern(1, len)).unwrap();
        }
        for &len in &lengths {
            node.expect(peer, Tag(1), 1, len);
        }
        node.flush_blocking(peer).unwrap();
        let (counters, bytes) = (node.counters(), lengths.iter().sum::<usize>() as u64);
        let (matching, coalesce) = (&counters.matching, &counters.coalesce);
        assert_eq!((coalesce.messages, coalesce.bytes, coalesce.announced), (41, bytes, 1));
        assert_eq!((matching.messages, matching.bytes), (41, bytes));
        assert!(matching.pieces_read + matching.pieces_written + matching.pieces_copied > 0);
        assert_eq!((counters.poll.peers_joined, counters.poll.peers_left), (1, 0));
        for count in [counters.poll.frames, coalesce.frames, counters.post.batches] {
            assert!(count > 0, "{counters:?}");
        }
        assert!(counters.refill.buffers > 0 || counters.poll.frames < 64, "{counters:?}");
        assert!(counters.ticks >= counters.poll.batches);
    });
}
