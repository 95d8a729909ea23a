//! The checks of a run's record: against a plain reference matcher, and that nothing was lost in silence.

use tickwire::Peer;

use crate::history::{Fate, History, Message, Receive};

/// One message that one receive got.
#[derive(Clone, Copy, Debug)]
struct Delivery<'a> {
    /// The receive's number.
    index: usize,
    receive: &'a Receive,
    /// The message's number.
    number: usize,
    message: &'a Message,
    source: Peer,
    when: u64,
}

pub fn check(history: &History) {
    // Which receive got each message.
    let mut takers = vec![None; history.messages.len()];
    let mut deliveries = Vec::new();
    for (index, receive) in history.receives.iter().enumerate() {
        for &(number, source, when) in &receive.got {
            let message = &history.messages[number];
            let delivery = Delivery { index, receive, number, message, source, when };
            assert!(takers[number].replace(index).is_none(), "delivered twice: {delivery:?}");
            deliveries.push(delivery);
        }
    }
    for delivery in deliveries {
        check_match(history, delivery);
        check_prefix(history, delivery, &takers);
    }
    for (number, message) in history.messages.iter().enumerate() {
        let accounted = takers[number].is_some() || may_vanish(history, number, message);
        assert!(accounted, "lost in silence: {number}, {message:?}");
    }
    check_arrivals(history, &takers);
    check_counts(history, &takers);
}

/// The receive must match the message, and be the earliest that was waiting for it.
fn check_match(history: &History, delivery: Delivery<'_>) {
    let Delivery { index, receive, message, source, when, .. } = delivery;
    let takes = |receive: &Receive| receive.takes(message, Some(source));
    assert!(takes(receive), "a false match: {delivery:?}");
    assert!(message.fate != Fate::Withdrawn, "withdrawn, yet delivered: {delivery:?}");
    if let Some(count) = message.matched_before.filter(|&count| index >= count) {
        let held = history.receives[..count].iter().any(|it| it.released.is_some() && takes(it));
        assert!(held, "a synchronous send completed early: {delivery:?}");
    }
    for (earlier, passed) in history.receives[..index].iter().enumerate() {
        let waiting = (passed.many || passed.got.is_empty() && passed.spoiled.is_empty())
            && passed.given_up.is_none_or(|since| since > when);
        assert!(!waiting || !takes(passed), "passed over receive {earlier}: {delivery:?}");
    }
}

/// Each earlier message of the sender's that the receive matches must have gone to an earlier receive,
/// or have been withdrawn, or have left an error in its place.
fn check_prefix(history: &History, delivery: Delivery<'_>, takers: &[Option<usize>]) {
    let Delivery { index, receive, number, message, source, .. } = delivery;
    for (earlier, passed) in history.messages[..number].iter().enumerate() {
        if passed.conversation != message.conversation
            || takers[earlier].is_some_and(|taker| taker <= index)
            || !receive.takes(passed, Some(source))
        {
            continue;
        }
        let rivals =
            || history.receives[..=index].iter().filter(|it| it.takes(passed, Some(source)));
        // A receive that holds a message hides it from the matches that are made before it lets go.
        let mut releases = rivals().filter_map(|rival| rival.released);
        if releases.any(|release| release.receives > index && release.messages > number) {
            continue;
        }
        assert!(takers[earlier].is_none(), "overtook message {earlier}: {delivery:?}");
        let marked = passed.revocable || rivals().any(|rival| rival.spoiled.contains(&source));
        assert!(marked, "a silent gap at {earlier}, {passed:?}: {delivery:?}");
    }
}

/// Whether a message may rightly have reached no receive.
fn may_vanish(history: &History, number: usize, message: &Message) -> bool {
    let (from, to) = (message.conversation.0, message.to);
    let (sender, receiver) = (history.left.get(&from), history.left.get(&to));
    match message.fate {
        // An engine that closes or is dropped is told of every message, so this one's has died.
        Fate::Accepted => sender.is_some(),
        // The receiver's engine may have had it, and ended before the application asked.
        Fate::Confirmed | Fate::Delivered
            if receiver.is_some_and(|left| number < left.when.messages) =>
        {
            true
        }
        Fate::Confirmed => false,
        Fate::Delivered => has_hung_up_on(history, from, to),
        Fate::Reported => {
            let source = history.sources.get(&message.conversation).copied();
            let spoiled = |it: &Receive| !it.spoiled.is_empty() && it.takes(message, source);
            sender.or(receiver).is_some()
                || history.have_parted(from, to)
                || history.receives.iter().any(spoiled)
        }
        Fate::Doubtful | Fate::Withdrawn => true,
    }
}

/// Whether a receiver threw away frames that had reached its device. A sender that has parted by then
/// cannot hear of it, and it must not wait for a peer that does not tick.
fn has_hung_up_on(history: &History, from: usize, to: usize) -> bool {
    history.have_parted(from, to) && history.dropped.contains(&(from, to))
}

/// An error must count at least the messages that were lost with no failed completion of their own.
fn check_counts(history: &History, takers: &[Option<usize>]) {
    for &(conversation, before, counted) in &history.counts {
        let lost = history.messages[..before].iter().zip(takers).filter(|(message, taker)| {
            (message.conversation, message.fate) == (conversation, Fate::Reported)
                && taker.is_none()
                && !history.left.contains_key(&message.to)
                && !has_hung_up_on(history, conversation.0, message.to)
        });
        let lost = lost.count() as u64;
        assert!(lost <= counted, "{conversation:?} counted {counted} of {lost} lost messages");
    }
}

/// An engine that died must have had at least as many messages as were vouched for.
fn check_arrivals(history: &History, takers: &[Option<usize>]) {
    for (&to, left) in &history.left {
        for (from, &had) in left.arrivals.iter().flatten().enumerate() {
            let arrived = history.messages.iter().zip(takers).filter(|(message, taker)| {
                (message.conversation.0, message.to) == (from, to)
                    && (message.fate == Fate::Confirmed
                        || message.fate == Fate::Delivered
                            && !history.dropped.contains(&(from, to))
                        || taker.is_some())
            });
            let vouched = arrived.count() as u64;
            assert!(vouched <= had, "lost in silence: {to} had {had} from {from}, not {vouched}");
        }
    }
}
