//! Queues and pools push back at their limits, and nothing is lost.

use tickwire::{Error, Event, Tag};

use crate::common::{LONG, Plan, SHORT, assert_received, pattern, scaled};

#[test]
fn a_full_queue_concerns_one_peer_and_announces_room() {
    // Past its cap on envelopes rank 1 has the sender wait, so that the queue fills.
    let plan = Plan::everywhere().ranks(3).set_on(1, "unexpected.max_envelopes", 4);
    plan.set_on(0, "peer.max_queued", 8).run(|node| match node.rank {
        0 => {
            let (full, other, mut sent) = (node.peer(1), node.peer(2), 0);
            let error = loop {
                match node.send_copy(full, Tag(1), &pattern(sent, SHORT)) {
                    Ok(()) => sent += 1,
                    Err(error) => break error,
                }
            };
            assert_eq!(error, Error::TryAgain(full));
            node.send_copy(other, Tag(1), &pattern(0, SHORT)).unwrap();
            node.share(sent);
            while !matches!(node.event(), Event::Room(peer) if peer == full) {}
            // The blocking form waits for room by itself.
            for seed in sent..sent + 100 {
                if node.send_copy(full, Tag(1), &pattern(seed, SHORT)).is_err() {
                    node.send_blocking(full, Tag(1), &pattern(seed, SHORT)).unwrap();
                }
            }
        }
        1 => {
            let sent: u64 = node.share("")[0].parse().unwrap();
            let peer = node.peer(0);
            for seed in 0..sent + 100 {
                node.expect(peer, Tag(1), seed, SHORT);
            }
        }
        _ => {
            let peer = node.peer(0);
            node.expect(peer, Tag(1), 0, SHORT);
            node.meet();
        }
    });
}

#[test]
fn past_the_payload_budget_messages_keep_their_order_and_the_last_can_be_received() {
    Plan::everywhere().set("unexpected.budget", "2K").pair(
        |node, peer| {
            for seed in 0..scaled(400).max(100) {
                node.send_copy(peer, Tag(1), &pattern(seed, 1000)).unwrap();
            }
            node.greet(peer);
            for seed in 0..20 {
                node.send_copy(peer, Tag(2), &pattern(seed, 1000)).unwrap();
            }
            node.send_copy(peer, Tag(3), &pattern(0, 1000)).unwrap();
            node.flush_blocking(peer).unwrap();
            assert!(node.counters().coalesce.announced >= 21);
        },
        |node, peer| {
            node.recv_blocking::<u8>(peer, Tag(u64::MAX), &mut []).unwrap();
            assert!(node.counters().credit.throttles > 0);
            node.send_blocking::<u8>(peer, Tag(u64::MAX), &[]).unwrap();
            node.expect(peer, Tag(3), 0, 1000);
            for (tag, count) in [(2, 20), (1, scaled(400).max(100))] {
                for seed in 0..count {
                    node.recv(peer, Tag(tag), vec![0u8; 1000], seed).unwrap();
                }
                for _ in 0..count {
                    let done = node.completion();
                    assert_received(&done, done.token, 1000);
                }
            }
        },
    );
}

#[test]
fn a_full_request_table_refuses_until_a_completion_is_taken() {
    let plan = Plan::everywhere().set("requests.initial", 2).set("requests.increment", 4);
    plan.set("requests.max", 7).both(|node, peer| {
        let receives = [(); 7].map(|()| node.recv(peer, Tag(1), vec![0u8; SHORT], 0).unwrap());
        // A handle hears of the full table with this answer.
        node.counters();
        let (error, mut buffer) =
            node.refusal(|node| node.send(peer, Tag(1), pattern(1, SHORT), 0));
        assert_eq!(error, Error::PoolFull("requests.max"));
        let sized = node.recv_sized(peer, Tag(1), 1, 0).and_then(|late| node.wait(late)?.result);
        assert_eq!(sized, Err(Error::PoolFull("requests.max")));
        // A progress thread would take a message's completion, and so free its row.
        node.meet();
        node.cancel(receives[6]).unwrap();
        assert_eq!(node.wait(receives[6]).unwrap().result, Err(Error::Cancelled));
        for _ in 0..6 {
            let send = node.send(peer, Tag(1), buffer, 0).unwrap();
            buffer = node.wait(send).unwrap().buffer;
        }
        for done in node.wait_all(&receives[..6]).unwrap() {
            assert_received(&done, 1, SHORT);
        }
    });
}

#[test]
fn full_vbufs_refuse_copies_until_messages_have_left() {
    // With no budget, copies stay at the sender until they are received.
    let plan = Plan::everywhere().set("unexpected.budget", 0).set("vbuf.initial", 10);
    plan.set("vbuf.size", "2K").set_on(0, "vbuf.max", 12).pair(
        |node, peer| {
            let mut sent = 0;
            let error = loop {
                match node.send_copy(peer, Tag(1), &pattern(sent, 2048)) {
                    Ok(()) => sent += 1,
                    Err(error) => break error,
                }
            };
            assert_eq!(error, Error::PoolFull("vbuf.max"));
            node.share(sent);
            for seed in sent..sent + 30 {
                node.until(|node| node.send_copy(peer, Tag(1), &pattern(seed, 2048)).ok());
            }
        },
        |node, peer| {
            let sent: u64 = node.share("")[0].parse().unwrap();
            for seed in 0..sent + 30 {
                node.expect(peer, Tag(1), seed, 2048);
            }
        },
    );
}

#[test]
fn a_full_pool_holds_sized_receives_until_a_buffer_is_dropped() {
    Plan::everywhere().set("pool.initial", "512K").set("pool.max", "512K").both(|node, peer| {
        let held = node.allocate(512 << 10).unwrap();
        assert_eq!(node.allocate(1).unwrap_err(), Error::PoolFull("pool.max"));
        let lengths = [LONG, SHORT, 10_000];
        let receives = lengths.map(|len| {
            node.send_buffered(peer, Tag(1), &pattern(1, len)).unwrap();
            node.recv_sized(peer, Tag(1), LONG, 0).unwrap()
        });
        node.greet(peer);
        node.linger();
        assert!(node.next_completion().is_none());
        drop(held);
        for (receive, len) in receives.into_iter().zip(lengths) {
            assert_received(&node.wait(receive).unwrap(), 1, len);
        }
    });
}
