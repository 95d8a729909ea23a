//! Posting, receive queues, the fast path and sleeping.

use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tickwire_components::link::Closing;
use tickwire_components::poll_batch::{BATCH_FRAMES, PollBatch};
use tickwire_systems::device::Rest;

use super::*;
use crate::devices::verbs::sizes::FAST_PATH;

const WITH_RING: Parameters<'static> = &[
    ("verbs.fast_path_peers", "1"),
    ("verbs.fast_path_threshold", "3"),
    ("verbs.fast_path_slots", "4"),
];

fn is_woken(wake: &WakeSet, seconds: i64) -> bool {
    let (descriptor, timeout) = (wake.as_fd(), Timespec { tv_sec: seconds, tv_nsec: 0 });
    poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&timeout)).unwrap() == 1
}

fn earn_ring(sender: &mut Host, receiver: &mut Host) {
    for _ in 0..3 {
        sender.send(SHARED, b"earning");
    }
    receiver.receive(3);
    assert_eq!(sender.rig.next(), Seen::Gate(true));
}

#[test]
#[ignore = "needs the guest"]
fn a_tick_rings_one_doorbell_and_a_full_queue_pushes_back() {
    let (mut a, mut b) = pair(&[("verbs.send_depth", "8"), ("verbs.inline_size", "32")]);
    let sent: Vec<_> = (0..8).map(|index| pattern(29 + index, index)).collect();
    assert!(sent.iter().all(|frame| commit(&mut a, OWN, frame)));
    assert!(!commit(&mut a, OWN, b"ninth"));
    a.rig.device.submit();
    let counts = ["doorbells", "work_requests", "inline_sends"].map(|name| a.rig.counter(name));
    assert_eq!(counts, [1, 8, 4]);
    assert_eq!(a.rig.next(), Seen::Room);
    assert_eq!(b.receive(8), sent);
    a.rig.tick_until(|rig| rig.counter("send_vbufs_in_use") == 0);
    assert_eq!(a.rig.counter("completions"), 2);
}

#[test]
#[ignore = "needs the guest"]
fn senders_within_their_credits_never_find_the_receiver_unready() {
    let (mut a, mut b) = pair(&[]);
    for round in 0..30 {
        for (queue, credits, len) in [(OWN, 16, 128), (SHARED, 8, 4096)] {
            let sent: Vec<_> = (0..credits).map(|index| pattern(len - index, round)).collect();
            sent.iter().for_each(|frame| a.send(queue, frame));
            assert_eq!(b.receive(credits), sent);
            b.rig.device.repost(b.rig.link().queue_pair(queue), credits as u32);
        }
    }
    assert_eq!(b.rig.counter("port_not_ready"), 0);
}

#[test]
#[ignore = "needs the guest"]
fn an_incast_outruns_a_shared_queue_which_grows_and_loses_nothing() {
    let queues = ("verbs.receive_queues", "S,512,16,12,8");
    let pause = ("verbs.min_rnr_timer", "20");
    let mut sink = Host::new(&[queues, pause, ("verbs.shared_max", "32"), ("verbs.cq_size", "1")]);
    let mut senders: Vec<_> = (0..16).map(|_| Host::new(&[queues])).collect();
    let before = sink.rig.counter("receive_bytes");
    senders.iter_mut().for_each(|sender| sender.connect(&mut sink));
    assert_eq!(sink.rig.counter("receive_bytes"), before, "peers cost no receive memory");
    assert_eq!(sink.rig.counter("completion_queues"), 5, "for 1, 2, 4, 8 and 16 links");

    for (index, sender) in (0..).zip(&mut senders) {
        assert!((0..3).all(|serial| commit(sender, 1, &[index, serial])));
        sender.rig.device.submit();
    }
    // Until the sink ticks, it has 16 buffers for 48 frames.
    senders[0].rig.tick_until(|_| sink.rig.counter("port_not_ready") > 0);
    let mut frames = sink.receive(48);
    frames.sort_by_key(|frame| frame[0]);
    assert_eq!(frames, Vec::from_iter((0..48).map(|index| vec![index / 3, index % 3])));
    sink.rig.tick_until(|rig| rig.counter("receive_bytes") == 2 * before);
    assert_eq!(sink.rig.counter("shared_limit_events"), 1);
}

#[test]
#[ignore = "needs the guest"]
fn a_shared_queue_without_a_limit_never_grows() {
    let (mut a, mut b) =
        pair(&[("verbs.receive_queues", "S,512,8,4,8"), ("verbs.shared_limit", "0")]);
    (0..8).for_each(|_| a.send(1, b"all of it"));
    b.receive(8);
    assert_eq!((b.rig.counter("shared_limit_events"), b.rig.counter("receive_bytes")), (0, 4096));
}

#[test]
#[ignore = "needs the guest"]
fn a_busy_peer_earns_a_ring_while_there_are_any() {
    let parameters = [WITH_RING, &[("verbs.fast_path_frame_size", "1000")]].concat();
    let (mut a, mut b) = pair(&parameters);
    assert_eq!(a.rig.links[0].1.queues[FAST_PATH].send.frame_bytes, 1000);
    earn_ring(&mut a, &mut b);
    let completions = b.rig.counter("completions");
    for round in 0..25 {
        let sent = [0, 1, 500, 1000].map(|len| pattern(len, round));
        sent.iter().for_each(|frame| a.send(FAST_PATH, frame));
        assert_eq!(b.receive(4), sent);
    }
    assert_eq!(
        (b.rig.counter("fast_path_frames"), b.rig.counter("completions")),
        (100, completions)
    );

    let mut c = Host::new(&parameters);
    c.connect(&mut b);
    (0..8).for_each(|_| c.send(SHARED, b"too late"));
    b.receive(8);
    assert_eq!(b.rig.counter("fast_path_rings"), 1);
    let first = b.rig.links[0].0;
    b.rig.device.close(first, Closing::Abort);
    assert_eq!(b.rig.next(), Seen::Closed);
    earn_ring(&mut c, &mut b);
}

#[test]
#[ignore = "needs the guest"]
fn a_sleeper_shuts_its_ring_and_is_woken_by_sends() {
    let (mut a, mut b) = pair(WITH_RING);
    for _ in 0..10 {
        earn_ring(&mut a, &mut b);
        let Rest::For(first) = b.rig.device.arm() else { panic!("the writer has not stopped") };
        assert!(b.rig.device.arm() > Rest::For(first), "it backs off");
        a.send(FAST_PATH, b"written before it hears");
        assert_eq!(b.receive(1), [b"written before it hears"]);
        assert_eq!(a.rig.next(), Seen::Gate(false));
        // The channel may ring for a completion after that has been polled.
        b.rig.tick_until(|rig| {
            b.wake.quiet();
            rig.device.arm() == Rest::UntilWoken && !is_woken(&b.wake, 0)
        });
        a.send(SHARED, b"wake up");
        assert!(is_woken(&b.wake, 60));
        assert_eq!(b.receive(1), [b"wake up"]);
        b.rig.tick_until(|rig| rig.device.arm() == Rest::UntilWoken);
    }
    assert_eq!(b.rig.counter("fast_path_suspensions"), 10);
}

#[test]
#[ignore = "needs the guest"]
fn rings_and_the_completion_queue_share_a_batch_that_has_room_for_one_frame() {
    let parameters = [WITH_RING, &[("verbs.fast_path_peers", "2")]].concat();
    let mut sink = Host::new(&parameters);
    let mut senders = [(); 3].map(|()| Host::new(&parameters));
    senders.iter_mut().for_each(|sender| sender.connect(&mut sink));
    senders[..2].iter_mut().for_each(|sender| earn_ring(sender, &mut sink));
    // The sink does not tick from here on, so all these frames wait for it.
    for (index, sender) in (0..).zip(&mut senders) {
        let queue = if index < 2 { FAST_PATH } else { SHARED };
        // They are too long to go inline, so their vbufs come back once they have landed.
        (0..4).for_each(|_| sender.send(queue, &[index; 500]));
        sender.rig.tick_until(|rig| rig.counter("send_vbufs_in_use") == 0);
    }
    let mut served = Vec::new();
    while served.len() < 4 {
        let mut completions = PollBatch::default();
        while completions.room() > 1 {
            completions.frame(sink.rig.link().queue_pair(0), b"another device's"[..].into());
        }
        sink.rig.device.poll(&mut completions);
        served
            .extend(completions.arrivals.get(BATCH_FRAMES - 1).map(|last| last.frame.to_vec()[0]));
        sink.rig.device.refill();
    }
    assert!((0..3).all(|sender| served.contains(&sender)), "{served:?}");
}

#[test]
#[ignore = "needs the guest"]
fn send_buffers_of_a_past_burst_are_unpinned_while_the_engine_sleeps() {
    let (mut a, mut b) = pair(&[("verbs.receive_queues", "P,4096,64")]);
    let before = a.rig.counter("send_bytes");
    for round in 0..2 {
        let sent: Vec<_> = (0..30).map(|index| pattern(4000, round + index)).collect();
        assert!(sent.iter().all(|frame| commit(&mut a, OWN, frame)));
        assert!(a.rig.counter("send_bytes") > before);
        a.rig.device.submit();
        assert_eq!(b.receive(30), sent);
        a.rig.tick_until(|rig| {
            std::thread::sleep(Duration::from_millis(10));
            rig.device.arm() == Rest::UntilWoken
        });
        assert_eq!(a.rig.counter("send_bytes"), before);
    }
}
