//! Cancelling, and deadlines.

use std::time::{Duration, Instant};

use tickwire::{Error, Options, Source, Tag};

use crate::common::drive::Drive;
use crate::common::{
    LONG, Plan, SHORT, assert_pattern, assert_received, pattern, scaled, wait_limit,
};

const SOON: Duration = Duration::from_millis(10);

/// Peers that tick always answer a withdrawal, however busy the machine is.
fn answering() -> Plan {
    Plan::everywhere().set("peer.cancel_timeout", "60s")
}

#[test]
fn a_cancelled_receive_returns_its_buffer_and_takes_no_message() {
    Plan::everywhere().both(|node, peer| {
        let receives = [Source::Any, peer.into(), peer.into()]
            .map(|source| node.recv(source, Tag(1), pattern(9, SHORT), 0).unwrap());
        for &receive in &receives[..2] {
            node.cancel(receive).unwrap();
            let done = node.wait(receive).unwrap();
            assert_eq!(done.result, Err(Error::Cancelled));
            assert_pattern(done.buffer.bytes().unwrap(), 9, SHORT);
        }
        node.meet();
        node.send_copy(peer, Tag(1), &pattern(1, SHORT)).unwrap();
        assert_received(&node.wait(receives[2]).unwrap(), 1, SHORT);
    });
}

#[test]
fn cancelling_a_matched_receive_is_too_late() {
    // A future's cancel has no result.
    Plan::everywhere().drives(&[Drive::Sleep, Drive::Thread]).each_protocol().both(|node, peer| {
        for len in [SHORT, LONG] {
            node.send_buffered(peer, Tag(1), &pattern(1, len)).unwrap();
            node.probe_blocking(peer, Tag(1)).unwrap();
            let receive = node.recv(peer, Tag(1), vec![0u8; len], 0).unwrap();
            assert_eq!(node.cancel(receive), Err(Error::TooLate));
            assert_received(&node.wait(receive).unwrap(), 1, len);
        }
    });
}

#[test]
fn an_unmatched_send_is_withdrawn_by_a_cancel_or_its_deadline() {
    answering().each_protocol().pair(
        |node, peer| {
            let synchronous = Options::new(Tag(1)).synchronous();
            for (options, len) in [(Options::new(Tag(1)), LONG), (synchronous, SHORT)] {
                let send = node.send(peer, options, pattern(1, len), 0).unwrap();
                node.greet(peer);
                node.cancel(send).unwrap();
                let timed = node.send(peer, options.timeout(SOON), pattern(1, len), 0).unwrap();
                for (send, error) in [(send, Error::Cancelled), (timed, Error::TimedOut)] {
                    let done = node.wait(send).unwrap();
                    assert_eq!(done.result, Err(error));
                    assert_pattern(done.buffer.bytes().unwrap(), 1, len);
                }
                let blocked = node.send_blocking(peer, options.timeout(SOON), &pattern(1, len));
                assert_eq!(blocked, Err(Error::TimedOut));
            }
            node.send_copy(peer, Tag(1), &pattern(2, SHORT)).unwrap();
            node.flush_blocking(peer).unwrap();
            node.meet();
        },
        |node, peer| {
            node.greet(peer);
            node.greet(peer);
            node.meet();
            node.expect(peer, Tag(1), 2, SHORT);
            assert_eq!(node.probe(peer, Options::any_tag()), Ok(None));
        },
    );
}

#[test]
fn a_cancelled_send_is_received_exactly_if_it_reports_success() {
    answering().each_protocol().pair(
        |node, peer| {
            // Until there is a link, every cancel succeeds.
            node.greet(peer);
            let mut delivered = Vec::new();
            for index in 0..scaled(60) {
                let len = if index % 3 == 0 { SHORT } else { LONG };
                let send = node.send(peer, Tag(index), pattern(index, len), 0).unwrap();
                (0..index % 5).for_each(|_| node.tick());
                assert!(matches!(node.cancel(send), Ok(()) | Err(Error::TooLate)));
                match node.wait(send).unwrap().result {
                    Ok(_) => delivered.push(index),
                    Err(error) => assert_eq!(error, Error::Cancelled),
                }
            }
            node.send_copy(peer, Tag(u64::MAX), &delivered).unwrap();
        },
        |node, peer| {
            node.greet(peer);
            let mut received = Vec::new();
            loop {
                let receive = node.recv_sized(peer, Options::any_tag(), LONG, 0).unwrap();
                let done = node.wait(receive).unwrap();
                let (status, bytes) = (done.result.unwrap(), done.buffer.bytes().unwrap());
                if status.tag == Tag(u64::MAX) {
                    break assert_eq!(bytes, received);
                }
                assert_pattern(bytes, status.tag.0, status.len);
                received.extend(status.tag.0.to_ne_bytes());
            }
        },
    );
}

#[test]
fn a_receive_gives_up_at_its_deadline_and_no_sooner() {
    Plan::everywhere().both(|node, peer| {
        let (start, timed) = (Instant::now(), Options::new(Tag(1)).timeout(SOON));
        let receive = node.recv(peer, timed, pattern(9, SHORT), 0).unwrap();
        let done = node.wait(receive).unwrap();
        assert!(start.elapsed() >= SOON);
        assert_eq!(done.result, Err(Error::TimedOut));
        assert_pattern(done.buffer.bytes().unwrap(), 9, SHORT);

        let past = Options::new(Tag(1)).deadline(start);
        assert_eq!(node.recv_blocking(Source::Any, past, &mut [0u8]), Err(Error::TimedOut));
        assert_eq!(node.probe_blocking(peer, timed), Err(Error::TimedOut));
        let many = node.recv_many(peer, timed, SHORT, 0).unwrap();
        assert_eq!(node.wait(many).unwrap().result, Err(Error::TimedOut));
        node.meet();
        node.send_copy(peer, Tag(1), &pattern(1, SHORT)).unwrap();
        node.expect(peer, Tag(1), 1, SHORT);
    });
}

#[test]
fn a_deadline_that_was_met_spares_the_next_request() {
    Plan::everywhere().both(|node, peer| {
        node.send_copy(peer, Tag(1), &pattern(1, SHORT)).unwrap();
        node.probe_blocking(peer, Tag(1)).unwrap();
        let met = Options::new(Tag(1)).timeout(SOON / 2);
        node.recv_blocking(peer, met, &mut [0u8; SHORT]).unwrap();
        let next = [None, Some(wait_limit()), Some(Duration::MAX)].map(|timeout| {
            let options = Options::new(Tag(2));
            let options = timeout.map_or(options, |timeout| options.timeout(timeout));
            node.recv(peer, options, vec![0u8; SHORT], 0).unwrap()
        });
        node.linger();
        node.meet();
        for receive in next {
            node.send_copy(peer, Tag(2), &pattern(2, SHORT)).unwrap();
            assert_received(&node.wait(receive).unwrap(), 2, SHORT);
        }
    });
}
