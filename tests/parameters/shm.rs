//! `shm.*`.

use tickwire::Engine;

use crate::common::pattern;
use crate::duo::{Duo, Parameters, config};

/// The receiver's limits are the ones that count, so only it is given the parameters.
fn receiver_with(parameters: Parameters) -> Duo {
    Duo::join([&[], parameters].map(|own| Engine::with_config(&config(own)).unwrap()), None)
}

/// How many messages of 1,000 bytes leave while the receiver does not tick.
fn capacity(parameters: Parameters) -> u64 {
    let mut duo = receiver_with(parameters);
    for _ in 0..1000 {
        duo.post(pattern(1, 1000).into());
        duo.sender.tick();
    }
    duo.sender.counters().coalesce.messages
}

#[test]
fn longer_messages_than_the_eager_limit_are_announced() {
    for (len, announced) in [(5000, 0), (5001, 1)] {
        let duo = receiver_with(&[("shm.eager_limit", "5000")]).stream(1, len);
        assert_eq!(duo.sender.counters().coalesce.announced, announced);
    }
}

#[test]
fn the_ring_and_the_credits_bound_what_is_in_flight() {
    assert!((20..=36).contains(&capacity(&[("shm.ring_size", "32K")])));
    assert!((52..=68).contains(&capacity(&[("shm.ring_size", "64K")])));
    assert_eq!(capacity(&[("shm.credits", "7")]), 7);
}

#[test]
fn a_message_goes_in_frames_of_the_frame_size() {
    for (size, frames) in [("16K", 2), ("4K", 3), ("1K", 11)] {
        assert_eq!(receiver_with(&[("shm.frame_size", size)]).stream(1, 10_000).frames(), frames);
    }
    // The first leaves alone, in two frames as above, and the other three share one.
    assert_eq!(receiver_with(&[("shm.frame_size", "32K")]).stream(4, 10_000).frames(), 3);
}

#[test]
fn without_single_copy_long_messages_take_the_ring_unless_they_are_in_the_pool() {
    let copied = |duo: Duo| duo.chunks()[2];
    assert_eq!(copied(receiver_with(&[]).stream(1, 300_000)), 0);
    let without = || receiver_with(&[("shm.single_copy", "false")]);
    assert_eq!(copied(without().stream(1, 300_000)), 1);

    let mut duo = without();
    let buffer = duo.sender.allocate(300_000).unwrap();
    let (_, receive) = duo.post(buffer.into());
    duo.received(receive).result.unwrap();
    assert_eq!(duo.chunks(), [1, 0, 0]);
}
