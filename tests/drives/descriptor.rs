//! An engine in the application's own event loop.

use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use tickwire::{Cause, Engine, Error, Event, Options, Peer, Source, Tag};

use crate::{WAIT_LIMIT, engine};

fn is_readable(engine: &Engine, within: Duration) -> bool {
    let timeout = within.try_into().unwrap();
    poll(&mut [PollFd::new(engine, PollFlags::IN)], Some(&timeout)).unwrap() == 1
}

/// Waits for an event by the descriptor alone.
fn event(engine: &mut Engine) -> Event {
    loop {
        engine.tick();
        if let Some(event) = engine.next_event() {
            return event;
        }
        assert!(!engine.arm().unwrap() || is_readable(engine, WAIT_LIMIT), "it never fired");
    }
}

/// Ticks until the engine is armed and its descriptor is quiet.
fn settle(engine: &mut Engine) {
    crate::until(|| {
        engine.tick();
        (engine.arm().unwrap() && !is_readable(engine, Duration::from_millis(2))).then_some(())
    });
}

fn connected() -> [(Engine, Peer); 2] {
    connected_with(&[])
}

fn connected_with(parameters: &[(&str, &str)]) -> [(Engine, Peer); 2] {
    let (mut left, mut right) = (engine(parameters), engine(parameters));
    let peers = (left.connect(&right.address()), right.connect(&left.address()));
    left.dial(peers.0).unwrap();
    assert!(matches!((event(&mut left), event(&mut right)), (Event::Joined(_), Event::Joined(_))));
    [(left, peers.0), (right, peers.1)]
}

#[test]
fn it_fires_for_each_message_and_is_quiet_between() {
    let [(mut sender, to_receiver), (mut receiver, to_sender)] = connected();
    for number in 0..5u8 {
        receiver.recv(to_sender, Tag(1), vec![0u8], 0).unwrap();
        settle(&mut receiver);
        sender.send_blocking(to_receiver, Tag(1), &[number]).unwrap();
        assert!(is_readable(&receiver, WAIT_LIMIT));
        let Event::Completed(done) = event(&mut receiver) else { panic!("a stray event") };
        assert_eq!(done.buffer.into_vec(), Some(vec![number]));
    }
}

#[test]
fn it_fires_for_credits() {
    const MESSAGES: usize = 5000;
    let [(mut sender, to_receiver), (mut receiver, to_sender)] =
        connected_with(&[("thread.async_progress", "false")]);
    (0..MESSAGES).for_each(|_| sender.send_copy(to_receiver, Tag(1), &[1u8; 1000]).unwrap());
    settle(&mut sender);
    assert!(sender.counters().coalesce.messages < MESSAGES as u64, "the sender must have stalled");
    let receiver = thread::spawn(move || {
        for _ in 0..MESSAGES {
            receiver.recv_blocking(to_sender, Tag(1), &mut [0u8; 1000]).unwrap();
        }
        receiver.close()
    });
    assert!(is_readable(&sender, WAIT_LIMIT));
    assert!(matches!(event(&mut sender), Event::Left(..)));
    assert_eq!(sender.counters().coalesce.messages, MESSAGES as u64);
    drop(sender);
    receiver.join().unwrap().unwrap();
}

#[test]
fn it_fires_for_a_timer_and_not_again() {
    let mut engine = engine(&[]);
    for _ in 0..2 {
        let options = Options::any_tag().timeout(Duration::from_millis(20));
        engine.recv(Source::Any, options, vec![0u8], 0).unwrap();
        let Event::Completed(done) = event(&mut engine) else { panic!("a stray event") };
        assert_eq!(done.result, Err(Error::TimedOut));
        settle(&mut engine);
    }
}

#[test]
fn it_fires_for_a_peer_that_dies() {
    let [(mut survivor, to_victim), (victim, _)] = connected();
    settle(&mut survivor);
    // An engine that is dropped by a panic sends no `Bye`.
    thread::spawn(move || panic!("{victim:?} dies on purpose")).join().unwrap_err();
    assert!(is_readable(&survivor, WAIT_LIMIT));
    let Event::Left(peer, fault) = event(&mut survivor) else { panic!("a stray event") };
    assert_eq!((peer, fault.cause()), (to_victim, Cause::Died));
}

#[test]
fn arming_fails_while_there_is_work_or_a_completion() {
    let mut engine = engine(&[]);
    let me = engine.connect(&engine.address());
    engine.send_copy(me, Tag(1), &[1u8]).unwrap();
    assert!(!engine.arm().unwrap());
    engine.probe_blocking(me, Tag(1)).unwrap();
    settle(&mut engine);
    engine.recv(me, Tag(1), vec![0u8], 0).unwrap();
    assert!(!engine.arm().unwrap());
}

#[test]
fn arming_fails_if_it_completes_a_send_itself() {
    let [(mut sender, to_receiver), _receiver] = connected();
    settle(&mut sender);
    let send = sender.send(to_receiver, Tag(1), vec![1u8], 0).unwrap();
    assert!(!sender.arm().unwrap());
    sender.wait(send).unwrap().result.unwrap();
}
