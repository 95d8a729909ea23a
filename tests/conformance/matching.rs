//! Envelopes, wildcards, probes and MPI's ordering rules.

use std::collections::HashMap;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tickwire::{Context, Error, Options, Source, Tag};

use crate::common::{LENGTHS, LONG, Plan, SHORT, assert_received, pattern, scaled};

#[test]
fn tags_and_contexts_are_compared_whole() {
    const LAST: u32 = Context::FIRST_RESERVED.0 - 1;
    const ENVELOPES: [(u32, u64); 7] =
        [(0, 0), (0, 1), (0, 1 << 32), (0, 1 << 63), (1, 0), (1 << 16, 0), (LAST, u64::MAX)];
    Plan::everywhere().both(|node, peer| {
        let options = |(context, tag)| Options::new(Tag(tag)).context(Context(context));
        for len in [SHORT, LONG] {
            for (seed, envelope) in ENVELOPES.into_iter().enumerate() {
                node.send_buffered(peer, options(envelope), &pattern(seed as u64, len)).unwrap();
            }
            for (seed, envelope) in ENVELOPES.into_iter().enumerate().rev() {
                let status = node.expect(peer, options(envelope), seed as u64, len);
                assert_eq!((status.context.0, status.tag.0), envelope);
            }
        }
    });
}

#[test]
fn a_mask_compares_its_set_bits_within_one_context() {
    Plan::everywhere().both(|node, peer| {
        let high = Options::new(Tag(0xa7)).mask(0xf0);
        let posted = node.recv(peer, high, vec![0u8; SHORT], 0).unwrap();
        node.meet();
        node.send_copy(peer, Options::new(Tag(0xa0)).context(Context(1)), &pattern(9, 8)).unwrap();
        for tag in [0xb7, 0x1a1, 0xa2, 0xc0] {
            node.send_copy(peer, Tag(tag), &pattern(tag, SHORT)).unwrap();
        }
        let done = node.wait(posted).unwrap();
        assert_received(&done, 0x1a1, SHORT);
        assert_eq!(done.result.unwrap().tag, Tag(0x1a1));
        node.probe_blocking(peer, Tag(0xc0)).unwrap();
        assert_eq!(node.expect(peer, high, 0xa2, SHORT).tag, Tag(0xa2));
        node.expect(peer, Options::any_tag(), 0xb7, SHORT);
        node.expect(peer, Options::any_tag(), 0xc0, SHORT);
        assert_eq!(node.probe(peer, Options::any_tag()), Ok(None));
        node.expect(peer, Options::any_tag().context(Context(1)), 9, 8);
    });
}

#[test]
fn a_receive_takes_only_the_source_that_it_names() {
    Plan::everywhere().ranks(3).pair(
        |node, first| {
            let second = node.peer(2);
            let posted = node.recv(second, Tag(1), vec![0u8; SHORT], 0).unwrap();
            node.probe_blocking(first, Tag(1)).unwrap();
            assert_eq!(node.probe(second, Tag(1)), Ok(None));
            node.meet();
            assert_received(&node.wait(posted).unwrap(), 2, SHORT);
            assert_eq!(node.expect(Source::Any, Tag(1), 1, SHORT).source, first);
        },
        |node, peer| {
            let message = pattern(node.rank as u64, SHORT);
            if node.rank == 1 {
                node.send_copy(peer, Tag(1), &message).unwrap();
            }
            node.meet();
            if node.rank == 2 {
                node.send_copy(peer, Tag(1), &message).unwrap();
            }
        },
    );
}

/// The length of message `index` in a stream that mixes the protocols.
fn mixed_len(index: u64) -> usize {
    LENGTHS[SmallRng::seed_from_u64(index).random_range(0..LENGTHS.len() - 1)]
}

#[test]
fn each_senders_messages_match_in_order_across_protocols() {
    Plan::everywhere().each_protocol().ranks(3).pair(
        |node, _| {
            let mut next = HashMap::new();
            let (mut left, mut spare) = (2 * scaled(60), Vec::new());
            while left > 0 {
                let receives: Vec<_> = (0..left.min(7))
                    .map(|_| {
                        let buffer: tickwire::Payload =
                            spare.pop().unwrap_or_else(|| vec![0u8; LONG].into());
                        node.recv(Source::Any, Options::any_tag(), buffer, 0).unwrap()
                    })
                    .collect();
                for done in node.wait_all(&receives).unwrap() {
                    let index = next.entry(done.result.clone().unwrap().source).or_insert(0);
                    assert_received(&done, *index, mixed_len(*index));
                    spare.push(done.buffer);
                    (*index, left) = (*index + 1, left - 1);
                }
            }
            assert_eq!(next.len(), 2);
        },
        |node, peer| {
            for index in 0..scaled(60) {
                let (tag, bytes) = (Tag(index % 4), pattern(index, mixed_len(index)));
                match index % 3 {
                    0 => node.send_buffered(peer, tag, &bytes).unwrap(),
                    1 => drop(node.send(peer, tag, bytes, 0).unwrap()),
                    _ => drop(node.send(peer, Options::new(tag).synchronous(), bytes, 0).unwrap()),
                }
            }
            node.flush_blocking(peer).unwrap();
        },
    );
}

#[test]
fn the_earlier_of_two_receives_gets_the_message() {
    Plan::everywhere().both(|node, peer| {
        let (exact, named) = (Options::new(Tag(5)), Source::Peer(peer));
        let kinds = [
            (named, exact),
            (Source::Any, exact),
            (named, Options::any_tag()),
            (Source::Any, exact.mask(1)),
        ];
        // Receives that nothing matches stand in front, so that the others have to be searched for.
        for tag in 0..50 {
            node.recv(peer, Tag(100 + tag), vec![0u8; 1], 0).unwrap();
        }
        let order = (0..4).flat_map(|first| (0..4).flat_map(move |second| [first, second]));
        let receives: Vec<_> = order
            .map(|kind| node.recv(kinds[kind].0, kinds[kind].1, vec![0u8; SHORT], 0).unwrap())
            .collect();
        node.meet();
        for seed in 0..receives.len() {
            node.send_copy(peer, Tag(5), &pattern(seed as u64, SHORT)).unwrap();
        }
        for (seed, done) in node.wait_all(&receives).unwrap().iter().enumerate() {
            assert_received(done, seed as u64, SHORT);
        }
    });
}

#[test]
fn deep_queues_match_from_the_far_end() {
    Plan::everywhere().both(|node, peer| {
        let depth = scaled(1000);
        let source = |tag| if tag % 2 == 0 { Source::Any } else { Source::Peer(peer) };
        for tag in 0..depth {
            node.recv(source(tag), Tag(tag), vec![0u64], tag).unwrap();
        }
        node.meet();
        for tag in (0..2 * depth).rev() {
            node.send_copy(peer, Tag(tag), &[tag]).unwrap();
        }
        for tag in (0..depth).rev() {
            let done = node.completion();
            assert_eq!((done.token, done.buffer.into_vec()), (tag, Some(vec![tag])));
        }
        for tag in depth..2 * depth {
            let mut word = [0u64];
            node.recv_blocking(source(tag), Tag(tag), &mut word).unwrap();
            assert_eq!(word, [tag]);
        }
    });
}

#[test]
fn a_probe_describes_the_next_message_and_leaves_it() {
    Plan::everywhere().both(|node, peer| {
        assert_eq!(node.probe(peer, Options::any_tag()), Ok(None));
        node.meet();
        for (tag, len) in [(1, LONG), (2, SHORT)] {
            node.send_buffered(peer, Tag(tag), &pattern(tag, len)).unwrap();
        }
        node.probe_blocking(peer, Tag(2)).unwrap();
        for (tag, len) in [(1, LONG), (2, SHORT)] {
            let status = node.probe(Source::Any, Options::any_tag()).unwrap().unwrap();
            assert_eq!((status.source, status.tag, status.len), (peer, Tag(tag), len));
            assert_eq!(node.probe(peer, Tag(tag)), Ok(Some(status)));
            assert_eq!(node.expect(peer, Options::any_tag(), tag, len), status);
        }
        assert_eq!(node.probe(Source::Any, Options::any_tag()), Ok(None));
    });
}

#[test]
fn a_claimed_message_goes_to_no_other_receive() {
    Plan::everywhere().each_protocol().both(|node, peer| {
        for len in [0, SHORT, LONG] {
            for seed in [1, 2] {
                node.send_buffered(peer, Tag(1), &pattern(seed, len + seed as usize - 1)).unwrap();
            }
            let claimed = node.until(|node| node.claim(Source::Any, Tag(1)).unwrap());
            assert_eq!((claimed.status().source, claimed.status().len), (peer, len));
            node.expect(peer, Tag(1), 2, len + 1);
            let receive = node.recv_claimed(claimed, vec![0u8; len], 0).unwrap();
            assert_received(&node.wait(receive).unwrap(), 1, len);
            let (error, buffer) =
                node.refusal(|node| node.recv_claimed(claimed, vec![0u8; len], 0));
            assert_eq!((error, buffer.len()), (Error::StaleRequest, len));
        }
    });
}
