//! In the steady state, expected eager traffic leaves the heap alone.

use tickwire::{Payload, Peer, Request, Source, Tag};

use crate::common::{Node, Plan, heap};

const READY: Tag = Tag(100);

/// Every message finds its receive posted: an end sends only once the other has said that it is ready.
/// `ready` is the receive for its next such word, unless that has come.
fn rounds(node: &mut Node, peer: Peer, ready: &mut Option<Request>, buffers: &mut Vec<Payload>) {
    let window = buffers.len() / 2;
    for _ in 0..30 {
        for index in 0..window {
            let source = if index % 2 == 0 { Source::Any } else { peer.into() };
            node.recv(source, Tag(index as u64), buffers.pop().unwrap(), 0).unwrap();
        }
        let next = node.recv(peer, READY, Payload::default(), 0).unwrap();
        node.send_copy::<u8>(peer, READY, &[]).unwrap();
        if let Some(awaited) = ready.replace(next) {
            node.wait(awaited).unwrap().result.unwrap();
        }
        // In reverse, so that the match index has work.
        for index in (1..window).rev() {
            node.send(peer, Tag(index as u64), buffers.pop().unwrap(), 0).unwrap();
        }
        node.send_blocking(peer, Tag(0), &[7u8; 8]).unwrap();
        while buffers.len() < 2 * window {
            let done = node.completion();
            done.result.unwrap();
            if Some(done.request) == *ready {
                *ready = None;
            } else {
                buffers.push(done.buffer);
            }
        }
    }
}

#[test]
fn expected_eager_traffic_allocates_nothing() {
    // Each ring is small enough to be gone round while warming up.
    for (len, ring) in [(8, "32K"), (3000, "256K"), (20_000, "256K")] {
        Plan::shm().set("shm.ring_size", ring).both(move |node, peer| {
            let mut buffers: Vec<Payload> = (0..32)
                .flat_map(|_| [vec![0u8; len].into(), node.allocate(len).unwrap().into()])
                .collect();
            let mut ready = Some(node.recv(peer, READY, Payload::default(), 0).unwrap());
            node.meet();
            // Queues grow to their greatest depth first, and timing cannot make up a factor of four.
            rounds(node, peer, &mut ready, &mut buffers);
            buffers.truncate(16);
            let usage = heap::measure(|| rounds(node, peer, &mut ready, &mut buffers));
            assert_eq!(node.counters().matching.unexpected, 0);
            assert_eq!(usage.allocations, 0, "with messages of {len} bytes");
        });
    }
}

#[test]
fn idle_ticks_allocate_nothing() {
    Plan::shm().both(|node, peer| {
        node.greet(peer);
        node.flush_blocking(peer).unwrap();
        node.meet();
        node.linger();
        assert_eq!(heap::measure(|| (0..20_000).for_each(|_| node.tick())).allocations, 0);
    });
}
