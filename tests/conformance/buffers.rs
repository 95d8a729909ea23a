//! The kinds of buffer, and who owns them when.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tickwire::{Buffer, Error, Payload, Region, Tag};

use crate::common::{LONG, Node, Plan, SHORT, assert_pattern, assert_received, pattern};

#[test]
fn a_typed_vector_comes_back_as_itself() {
    Plan::everywhere().each_protocol().both(|node, peer| {
        for count in [3, 40_000] {
            let values: Vec<f64> = (0..count).map(|index| index as f64 / 3.0).collect();
            let (outgoing, mut incoming) = (values.clone(), Vec::with_capacity(count + 50));
            incoming.resize(count, 0f64);
            let before = [&outgoing, &incoming].map(|vec| (vec.as_ptr(), vec.capacity()));
            let requests = [
                node.send(peer, Tag(1), outgoing, 0).unwrap(),
                node.recv(peer, Tag(1), incoming, 0).unwrap(),
            ];
            for (done, before) in node.wait_all(&requests).unwrap().into_iter().zip(before) {
                assert_eq!(done.result.unwrap().len, count * 8);
                assert!(!done.buffer.is_vec::<u64>());
                let back = done.buffer.into_vec::<f64>().unwrap();
                assert_eq!((back.as_ptr(), back.capacity()), before);
                assert!(back == values);
            }
        }
    });
}

#[test]
fn a_receive_fills_a_vectors_length_with_unconverted_bytes() {
    Plan::everywhere().both(|node, peer| {
        node.send_copy(peer, Tag(1), &[1.5f32, 2.5]).unwrap();
        let mut roomy = Vec::with_capacity(100);
        roomy.push(0u32);
        let receive = node.recv(peer, Tag(1), roomy, 0).unwrap();
        let done = node.wait(receive).unwrap();
        assert!(matches!(done.result, Err(Error::Truncated(status)) if status.len == 8));
        assert_eq!(done.buffer.into_vec::<u32>(), Some(vec![1.5f32.to_bits()]));
    });
}

#[test]
fn vectored_buffers_gather_and_scatter() {
    Plan::everywhere().each_protocol().both(|node, peer| {
        for len in [SHORT, 10_000, LONG] {
            let whole = pattern(1, len);
            let parts = [&whole[..7], &[], &whole[7..len / 2], &whole[len / 2..]];
            let gathered = || Payload::vectored(parts.map(<[u8]>::to_vec));
            let sizes = [len / 3, 0, 1, len - len / 3 - 1];
            let scattered = || Payload::vectored(sizes.map(|size| vec![0u8; size]));
            let pairs = [
                (gathered(), scattered()),
                (gathered(), vec![0u8; len].into()),
                (whole.clone().into(), scattered()),
            ];
            for (outgoing, incoming) in pairs {
                let requests = [
                    node.send(peer, Tag(1), outgoing, 0).unwrap(),
                    node.recv(peer, Tag(1), incoming, 0).unwrap(),
                ];
                for done in node.wait_all(&requests).unwrap() {
                    assert_eq!(done.result.unwrap().len, len);
                    let parts = done.buffer.into_parts().into_iter();
                    let parts: Vec<Vec<u8>> = parts.map(|part| part.into_vec().unwrap()).collect();
                    assert_pattern(&parts.concat(), 1, len);
                }
            }
        }
    });
}

/// The ways of getting a [`Buffer`].
const SOURCES: [fn(&mut Node, usize) -> Buffer; 4] = [
    |_, len| Region::new(len).into_buffer(),
    |_, len| Region::from_vec(vec![0u8; len]).into_buffer(),
    |_, len| Region::from_owner(vec![0u8; len].into_boxed_slice()).into_buffer(),
    |node, len| node.allocate(len).unwrap(),
];

#[test]
fn ranges_of_any_region_reach_ranges_of_any_other() {
    Plan::everywhere().each_protocol().both(|node, peer| {
        for (from, to) in [(0, 0), (1, 2), (2, 3), (3, 1), (3, 3)] {
            for len in [SHORT, LONG] {
                let mut outgoing = SOURCES[from](node, 3 * len);
                let incoming = SOURCES[to](node, 3 * len);
                outgoing.copy_from_slice(&[0, 1, 2].map(|seed| pattern(seed, len)).concat());
                let starts = [outgoing.as_ptr(), incoming.as_ptr()];
                let mut requests = Vec::new();
                for (sent, room) in outgoing.into_chunks(len).zip(incoming.into_chunks(len)) {
                    requests.push(node.send(peer, Tag(1), sent, 0).unwrap());
                    requests.push(node.recv(peer, Tag(1), room, 0).unwrap());
                }
                for (index, done) in node.wait_all(&requests).unwrap().into_iter().enumerate() {
                    assert_received(&done, index as u64 / 2, len);
                    let expected = starts[index % 2].wrapping_add(index / 2 * len);
                    assert_eq!(done.buffer.into_buffer().unwrap().as_ptr(), expected);
                }
            }
        }
    });
}

#[test]
fn a_shared_buffer_fans_out_and_cannot_be_received_into() {
    Plan::everywhere().each_protocol().ranks(3).pair(
        |node, first| {
            let shared = Region::from_vec(pattern(1, LONG)).into_buffer().into_shared();
            let (error, _) = node.refusal(|node| node.recv(first, Tag(1), shared.clone(), 0));
            assert!(matches!(error, Error::Invalid(_)));
            let mut sends = Vec::new();
            for peer in node.others() {
                sends.push(node.send(peer, Tag(1), shared.clone(), 0).unwrap());
                sends.push(node.send(peer, Tag(1), shared.slice(..SHORT), 0).unwrap());
            }
            for done in node.wait_all(&sends).unwrap() {
                done.result.unwrap();
                assert_eq!(done.buffer.into_shared().unwrap().as_ptr(), shared.as_ptr());
            }
        },
        |node, peer| {
            node.expect(peer, Tag(1), 1, LONG);
            node.expect(peer, Tag(1), 1, SHORT);
        },
    );
}

#[test]
fn a_raw_region_is_released_only_after_its_last_operation() {
    Plan::everywhere().each_protocol().pair(
        |node, peer| {
            let (mut bytes, released) = (pattern(1, LONG + 1), Arc::new(AtomicBool::new(false)));
            let (start, flag) = (NonNull::new(bytes.as_mut_ptr()).unwrap(), released.clone());
            let release = move || {
                drop(bytes);
                flag.store(true, Ordering::SeqCst);
            };
            // SAFETY: `release` owns the vector, and nothing else touches its elements.
            let mut buffer = unsafe { Region::from_raw(start, LONG + 1, release) }.into_buffer();
            drop(buffer.split_off(LONG));
            let send = node.send(peer, Tag(1), buffer, 0).unwrap();
            node.greet(peer);
            let done = node.wait(send).unwrap();
            assert!(!released.load(Ordering::SeqCst));
            drop(done);
            node.until(|_| released.load(Ordering::SeqCst).then_some(()));
        },
        |node, peer| {
            node.greet(peer);
            node.expect(peer, Tag(1), 1, LONG);
        },
    );
}

#[test]
fn a_received_buffer_can_be_sent_on_and_outlives_its_engine() {
    Plan::everywhere().both(|node, peer| {
        let (own, theirs) = (node.rank as u64, 1 - node.rank as u64);
        node.send_buffered(peer, Tag(1), &pattern(own, LONG)).unwrap();
        let receive = node.recv_sized(peer, Tag(1), LONG, 0).unwrap();
        let received = node.wait(receive).unwrap().buffer;
        let send = node.send(peer, Tag(2), received, 0).unwrap();
        node.expect(peer, Tag(2), own, LONG);
        let back = node.wait(send).unwrap();
        node.meet();
        drop(node.take());
        assert_received(&back, theirs, LONG);
    });
}

#[test]
fn dropping_an_engine_in_flight_gives_the_peer_the_message_or_an_error() {
    Plan::everywhere().each_protocol().set("peer.cancel_timeout", "5ms").pair(
        |node, peer| {
            node.send(peer, Tag(1), pattern(1, LONG), 0).unwrap();
            node.recv(peer, Tag(2), vec![0u8; LONG], 0).unwrap();
            node.greet(peer);
            node.pause();
            drop(node.take());
            // Memory that was freed too early would be reused, and be read or written by the peer.
            let reused = [vec![0x55u8; LONG], vec![0x55u8; LONG]];
            node.meet();
            assert!(reused.iter().all(|bytes| *bytes == vec![0x55; LONG]));
        },
        |node, peer| {
            node.greet(peer);
            node.pause();
            let receive = node.recv(peer, Tag(1), vec![0u8; LONG], 0);
            let send = node.send(peer, Tag(2), pattern(2, LONG), 0);
            if let Ok(receive) = receive {
                let done = node.wait(receive).unwrap();
                if !matches!(done.result, Err(Error::PeerGone(..))) {
                    assert_received(&done, 1, LONG);
                }
            }
            if let Ok(send) = send {
                let result = node.wait(send).unwrap().result;
                assert!(matches!(result, Ok(_) | Err(Error::PeerGone(..))), "{result:?}");
            }
            node.meet();
        },
    );
}
