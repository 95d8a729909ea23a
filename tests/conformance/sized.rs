//! Receives that size themselves.

use tickwire::{Cause, Error, Options, Source, Tag};

use crate::common::{
    LENGTHS, LONG, Plan, SHORT, assert_pattern, assert_received, cause_of, pattern,
};

#[test]
fn a_sized_receive_gets_a_buffer_of_the_messages_length() {
    Plan::everywhere().each_protocol().both(|node, peer| {
        let posted = LENGTHS.map(|_| node.recv_sized(peer, Tag(1), usize::MAX, 0).unwrap());
        node.meet();
        for tag in [2, 1] {
            for len in LENGTHS {
                node.send_buffered(peer, Tag(tag), &pattern(tag, len)).unwrap();
            }
        }
        let early = node.wait_all(&posted).unwrap();
        let posted = LENGTHS.map(|len| node.recv_sized(Source::Any, Tag(2), len, 0).unwrap());
        for (tag, all) in [(1, early), (2, node.wait_all(&posted).unwrap())] {
            for (done, len) in all.into_iter().zip(LENGTHS) {
                assert_eq!((done.result.unwrap().len, done.more), (len, false));
                assert_pattern(&done.buffer.into_buffer().unwrap(), tag, len);
            }
        }
    });
}

#[test]
fn a_message_over_the_maximum_is_truncated_to_it() {
    Plan::everywhere().each_protocol().both(|node, peer| {
        for len in [SHORT, 10_000, LONG] {
            let receive = node.recv_sized(peer, Tag(1), len / 2, 0).unwrap();
            node.send_blocking(peer, Tag(1), &pattern(1, len)).unwrap();
            let done = node.wait(receive).unwrap();
            assert!(matches!(done.result, Err(Error::Truncated(status)) if status.len == len));
            assert_pattern(done.buffer.bytes().unwrap(), 1, len / 2);
        }
    });
}

#[test]
fn a_recv_many_takes_every_message_until_it_is_cancelled() {
    Plan::everywhere().each_protocol().both(|node, peer| {
        let (before, after) = ([SHORT, LONG], [0, LONG + 1, 10_000, SHORT + 1]);
        for len in before {
            node.send_buffered(peer, Tag(len as u64), &pattern(1, len)).unwrap();
        }
        node.greet(peer);
        let many = node.recv_many(Source::Any, Options::any_tag(), 1 << 20, 77).unwrap();
        node.meet();
        for len in after {
            node.send_buffered(peer, Tag(len as u64), &pattern(1, len)).unwrap();
        }
        let mut expected = [&before[..], &after].concat();
        while !expected.is_empty() {
            let done = node.completion();
            assert_eq!((done.request, done.token, done.more), (many, 77, true));
            let len = done.result.unwrap().tag.0 as usize;
            assert_pattern(done.buffer.bytes().unwrap(), 1, len);
            expected.remove(expected.iter().position(|&other| other == len).unwrap());
        }
        node.cancel(many).unwrap();
        let last = node.completion();
        assert_eq!((last.request, last.more, last.result), (many, false, Err(Error::Cancelled)));
        node.meet();
        node.send_copy(peer, Tag(1), &pattern(2, SHORT)).unwrap();
        node.expect(peer, Tag(1), 2, SHORT);
    });
}

#[test]
fn a_recv_many_ends_after_its_peers_last_message() {
    Plan::everywhere().pair(
        |node, peer| {
            node.recv_many(peer, Tag(1), LONG, 0).unwrap();
            node.meet();
            for len in [SHORT, LONG] {
                assert_received(&node.completion(), 1, len);
            }
            let last = node.completion();
            assert_eq!((last.more, cause_of(&last.result.unwrap_err())), (false, Cause::Closed));
        },
        |node, peer| {
            node.meet();
            for len in [SHORT, LONG] {
                node.send_buffered(peer, Tag(1), &pattern(1, len)).unwrap();
            }
            node.take().close().unwrap();
        },
    );
}
