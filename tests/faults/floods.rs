//! Far more messages than there are receives.

use tickwire::{Error, Region, Source, Tag};

use crate::common::{Node, Plan, assert_received, heap, pattern, scaled};

#[test]
fn a_hundred_thousand_sends_queue_both_ways_before_any_receive() {
    Plan::processes().both(|node, peer| {
        let count = scaled(100_000);
        // A few go by rendezvous, and must not hold up those behind them.
        let len = |index| if index % 10_000 == 5 { 100_000 } else { 8 };
        for index in 0..count {
            node.send(peer, Tag(1), pattern(index, len(index)), index).unwrap();
        }
        node.until(|node| (node.counters().matching.unexpected == count).then_some(()));
        for index in 0..count {
            node.recv(peer, Tag(1), vec![0u8; len(index)], index).unwrap();
        }
        for _ in 0..2 * count {
            let done = node.completion();
            assert_received(&done, done.token, len(done.token));
        }
    });
}

#[test]
fn a_million_unexpected_messages_cost_the_budget_and_96_bytes_each() {
    const BUDGET: isize = 16 << 20;
    let count = scaled(1_000_000);
    Plan::shm().set("unexpected.budget", BUDGET).pair(
        move |node, peer| {
            node.greet(peer);
            let usage = heap::measure(|| {
                let arrived = |node: &mut Node| node.counters().matching.messages - 1;
                while arrived(node) < count {
                    let before = arrived(node);
                    node.until(|node| (arrived(node) > before).then_some(()));
                }
                node.expect(peer, Tag(count - 1), 1, 1024);
                node.expect(Source::Any, Tag(count / 2), 1, 1024);
                node.expect(peer, Tag(0), 1, 1024);
            });
            assert!(usage.peak <= BUDGET + 96 * count as isize, "{usage:?}");
            node.meet();
        },
        move |node, peer| {
            node.greet(peer);
            let message = Region::from_vec(pattern(1, 1024)).into_buffer().into_shared();
            for tag in 0..count {
                node.until(|node| match node.send(peer, Tag(tag), message.clone(), 0) {
                    Err(refused) if refused.error == Error::TryAgain(peer) => None,
                    posted => Some(posted.unwrap()),
                });
            }
            node.meet();
            // Failing each of the sends that nobody wants would take longer than the test.
            std::mem::forget(node.take());
        },
    );
}
