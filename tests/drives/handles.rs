//! Handles: who gets what, and what happens when one is slow or its rings are full.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc;
use std::thread;

use tickwire::{Cause, Error, Event, Handle, Options, Progress, Source, Tag};
use tickwire_components::error::too_long;

use crate::{LONG, WAIT_LIMIT, alone, engine, hold, is_asleep, pair, thread_id, until};

fn event(handle: &mut Handle) -> Event {
    handle.wait_event(Some(WAIT_LIMIT)).unwrap()
}

#[test]
fn a_completion_and_its_request_belong_to_the_handle_that_posted() {
    let (progress, me) = alone(&[]);
    let (mut sender, mut receiver) = (progress.handle(), progress.handle());
    let receive = receiver.recv(me, Tag(1), vec![0u8; 3], 10).unwrap();
    let send = sender.send(me, Tag(1), vec![1u8, 2, 3], 20).unwrap();
    assert_eq!(sender.test(receive).unwrap_err(), Error::StaleRequest);
    assert_eq!(receiver.cancel(send), Err(Error::StaleRequest));

    let received = receiver.wait_completion(Some(WAIT_LIMIT)).unwrap();
    let sent = sender.wait_completion(Some(WAIT_LIMIT)).unwrap();
    assert_eq!(
        [(received.request, received.token), (sent.request, sent.token)],
        [(receive, 10), (send, 20)]
    );
    assert_eq!(received.buffer.into_vec(), Some(vec![1u8, 2, 3]));
    assert!(sender.next_completion().is_none() && receiver.next_completion().is_none());
}

#[test]
fn a_transfer_finishes_while_the_application_makes_no_call() {
    let ((progress, to_inline), (mut inline, to_driven)) = pair(&[]);
    let mut handle = progress.handle();
    let receive = handle.recv(to_inline, Tag(1), vec![0u8; LONG], 0).unwrap();
    let options = Options::new(Tag(1)).synchronous().timeout(WAIT_LIMIT);
    inline.send_blocking(to_driven, options, &vec![7u8; LONG]).unwrap();
    assert_eq!(handle.wait(receive).unwrap().buffer.into_vec(), Some(vec![7u8; LONG]));
}

#[test]
fn a_full_ring_holds_the_poster_back_and_loses_nothing() {
    for ring in [4, 64] {
        let (progress, me) = alone(&[("thread.ring", &ring.to_string())]);
        let (mut sender, mut receiver) = (progress.handle(), progress.handle());
        let (held, posted) = (hold(&progress.async_handle(), || ()), &AtomicU32::new(0));
        thread::scope(|scope| {
            let (report, poster) = mpsc::channel();
            scope.spawn(move || {
                report.send(thread_id()).unwrap();
                for number in 0..200u32 {
                    sender.send_copy(me, Tag(1), &[number]).unwrap();
                    posted.fetch_add(1, Ordering::SeqCst);
                }
            });
            let poster = poster.recv().unwrap();
            until(|| (posted.load(Ordering::SeqCst) >= ring && is_asleep(poster)).then_some(()));
            assert_eq!(posted.load(Ordering::SeqCst), ring);
            drop(held);
        });
        for number in 0..200u32 {
            let mut got = [0];
            receiver.recv_blocking(me, Tag(1), &mut got).unwrap();
            assert_eq!(got, [number]);
        }
    }
}

#[test]
fn a_handle_that_takes_no_completion_holds_up_no_other() {
    let (progress, me) = alone(&[("thread.ring", "4")]);
    let (mut slow, mut quick) = (progress.handle(), progress.handle());
    for number in 0..500u64 {
        slow.recv(me, Tag(1), vec![0u64], number).unwrap();
        quick.send_blocking(me, Options::new(Tag(1)).synchronous(), &[number]).unwrap();
    }
    for number in 0..500u64 {
        let done = slow.wait_completion(Some(WAIT_LIMIT)).unwrap();
        assert_eq!((done.token, done.buffer.into_vec()), (number, Some(vec![number])));
    }
}

#[test]
fn copies_of_every_length_cross_a_small_ring_whole() {
    let (progress, me) = alone(&[("thread.ring", "2"), ("vbuf.size", "256")]);
    let mut handle = progress.handle();
    for len in 0..300 {
        let (sent, mut got): (Vec<u8>, _) =
            ((0..len).map(|at| (at * 7 + len) as u8).collect(), vec![0; len]);
        if len > 256 {
            assert_eq!(handle.send_copy(me, Tag(1), &sent), Err(too_long(len, 256)));
        }
        handle.send_buffered(me, Tag(1), &sent).unwrap();
        assert_eq!(handle.recv_blocking(me, Tag(1), &mut got).unwrap().len, len);
        assert_eq!(got, sent);
    }
}

#[test]
fn a_stalled_peer_pushes_back_on_its_own_sends_only_and_order_holds() {
    let ((progress, stalled), (mut inline, to_driven)) =
        pair(&[("peer.max_queued", "8"), ("thread.ring", "16")]);
    let mut handle = progress.handle();
    let me = handle.connect(&handle.address()).unwrap();
    let accepted = (0..1_000_000u64)
        .find(|&number| match handle.send_copy(stalled, Tag(1), &[number; 32]) {
            Err(error) => (assert_eq!(error, Error::TryAgain(stalled)), true).1,
            Ok(()) => false,
        })
        .expect("sends to a peer that does not tick were never refused");
    handle.send_blocking(me, Tag(1), &[1u8]).unwrap();

    for number in 0..accepted {
        let mut got = [0u64; 32];
        inline
            .recv_blocking(to_driven, Options::new(Tag(1)).timeout(WAIT_LIMIT), &mut got)
            .unwrap();
        assert_eq!(got, [number; 32]);
    }
    while !matches!(event(&mut handle), Event::Room(peer) if peer == stalled) {}
    until(|| handle.send_copy(stalled, Tag(1), &[0u8]).ok());
}

#[test]
fn every_handle_hears_of_peers() {
    let (progress, _) = alone(&[]);
    let first = progress.handle();
    let mut handles = [first.clone(), first];
    let mut client = engine(&[]);
    let host = client.connect(&handles[0].address());
    client.send_blocking(host, Tag(1), &[1u8]).unwrap();
    client.close().unwrap();
    for handle in &mut handles {
        let Event::Joined(joined) = event(handle) else { panic!("it must join first") };
        let Event::Left(left, fault) = event(handle) else { panic!("it must leave next") };
        assert_eq!((left, fault.cause()), (joined, Cause::Closed));
        assert_eq!(handle.send_copy(left, Tag(1), &[1u8]), Err(Error::PeerGone(left, fault)));
    }
}

#[test]
fn a_handle_that_is_made_in_mid_turn_hears_of_the_events_of_that_turn() {
    let (progress, me) = alone(&[]);
    let wire = progress.async_handle();
    let made = progress.handle().with(move |engine| {
        engine.dial(me).unwrap();
        (0..10).for_each(|_| engine.tick());
        wire.handle()
    });
    assert!(matches!(event(&mut made.unwrap()), Event::Joined(peer) if peer == me));
}

#[test]
fn a_flush_fails_if_a_copy_came_after_its_peer_had_closed() {
    let ((progress, gone), (inline, _)) = pair(&[]);
    let mut watcher = progress.handle();
    inline.close().unwrap();
    while !matches!(event(&mut watcher), Event::Left(..)) {}
    let mut late = progress.handle();
    late.flush_blocking(gone).unwrap();
    late.send_copy(gone, Tag(1), &[1u8]).unwrap();
    assert!(matches!(late.flush_blocking(gone), Err(Error::PeerGone(peer, _)) if peer == gone));
}

#[test]
fn a_dropped_handle_sends_on_and_takes_no_more_messages() {
    let (progress, me) = alone(&[]);
    let (mut leaving, mut staying) = (progress.handle(), progress.handle());
    leaving.recv(Source::Any, Tag(1), vec![0u8], 0).unwrap();
    leaving.send(me, Tag(2), vec![2u8; LONG], 0).unwrap();
    drop(leaving);
    let mut got = vec![0u8; LONG];
    staying.recv_blocking(me, Tag(2), &mut got).unwrap();
    assert_eq!(got, vec![2u8; LONG]);

    // This one takes its place on the thread, and must get none of its completions.
    let mut next = progress.handle();
    staying.send_blocking(me, Tag(1), &[1u8]).unwrap();
    next.recv_blocking(me, Options::new(Tag(1)).timeout(WAIT_LIMIT), &mut got).unwrap();
    assert_eq!(got[0], 1);
    assert!(next.next_completion().is_none());
}

#[test]
fn an_idle_thread_and_a_waiting_handle_sleep_unless_told_to_spin() {
    for sleep in [true, false] {
        let (progress, me) = alone(&[("wait.sleep", &sleep.to_string())]);
        let (mut waiter, mut sender) = (progress.handle(), progress.handle());
        let engine_thread = sender.with(|_| thread_id()).unwrap();
        let (report, waiting) = mpsc::channel();
        let waiter = thread::spawn(move || {
            report.send(thread_id()).unwrap();
            waiter.recv_blocking(me, Tag(1), &mut [0u8])
        });
        let threads = [engine_thread, waiting.recv().unwrap()];
        if sleep {
            until(|| threads.into_iter().all(is_asleep).then_some(()));
        } else {
            let ticks = sender.counters().unwrap().ticks;
            until(|| (sender.counters().unwrap().ticks > ticks + 100_000).then_some(()));
            until(|| (!threads.into_iter().any(is_asleep)).then_some(()));
        }
        sender.send_copy(me, Tag(1), &[1u8]).unwrap();
        assert_eq!(waiter.join().unwrap().unwrap().len, 1);
    }
}

#[test]
fn an_engine_with_a_completion_to_come_stays_off_the_thread() {
    let mut engine = engine(&[]);
    engine.recv(Source::Any, Tag(1), vec![0u8], 0).unwrap();
    assert!(matches!(Progress::start(engine), Err(Error::Invalid(_))));
}
